"""A pipeline's denoiser or VAE, whose modules stay diffusers' own while their forward passes run on a mesh."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from meta_backend.compat.diffusers import OUTER_FORWARD
from meta_backend.compat.torch import uncompiled
from meta_backend.errors import InputError
from meta_backend.integrations.part_runner import shard_part
from meta_backend.integrations.parts import module_from
from meta_backend.integrations.sharded_forward import PartOptions as PartOptions
from meta_backend.integrations.sharded_forward import ShardedForward, sharded_forward
from meta_backend.integrations.stand_ins import StandIn, put_stand_ins, remove_stand_ins
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.tensors.file_copies import files_of
from meta_backend.ir.dtypes import QUANT_TYPES
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.search.capacity import require_capacity


class ShardedPart:
    """A pipeline's denoiser or VAE on a mesh, as `sharded_parts` gives it."""

    def __init__(self, module: torch.nn.Module, options: PartOptions, original: torch.nn.Module | None) -> None:
        """`original` is what the pipeline had in this place, which may be `module` itself."""
        self._module, self._options, self._original = module, options, original

    def explain(self) -> Explanation:
        """Say which device held what in the last call, and what moved. Of a VAE it shows the larger half that has run.

        Raises:
            InputError: The part has not run yet.
        """
        if not (used := [each for each in self._forwards() if each.has_run]):
            raise InputError(f"{self._options.name} has not run yet; make a picture first")
        return max(used, key=ShardedForward.weight_count).explain()

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        for forward in self._forwards():
            forward.sleep()

    def __repr__(self) -> str:
        return f"<{type(self._module).__name__} on {self._options.mesh!r}>"

    def _pieces(self) -> list[torch.nn.Module]:
        """The modules that run on the mesh. A VAE's own code calls them, and loops over frames or tiles."""
        if not self._options.is_vae:
            return [self._module]
        return [child for child in self._module.children() if next(child.parameters(), None) is not None]

    def _forwards(self) -> list[ShardedForward]:
        return list(filter(None, map(sharded_forward, self._pieces())))

    def _take_over(self) -> None:
        put_stand_ins(self._module)
        self._module._sharded, self._module.save_pretrained = self, self._save
        for piece in self._pieces():
            piece.forward = forward = ShardedForward(piece, self._options)
            forward.runner()  # a mistake in the policy is reported now

    def _let_go(self) -> None:
        """The module runs in PyTorch again."""
        self.sleep()
        for piece in self._pieces():
            for name in OUTER_FORWARD & vars(piece).keys():
                del vars(piece)[name]
        del self._module._sharded, self._module.save_pretrained
        remove_stand_ins(self._module)

    def _given_back(self) -> torch.nn.Module | None:
        self.sleep()
        if self._original is self._module:
            self._let_go()
        return self._original

    def _save(
        self, save_directory: str | Path, safe_serialization: bool = True, variant: str | None = None,
        max_shard_size: int | str = "10GB", **others: Any,
    ) -> None:  # fmt: skip
        """The module's `save_pretrained`, whose arguments a pipeline looks for by name."""
        plain = copy.deepcopy(self._module, {} if self._original is self._module else {id(self._original): None})
        plain._sharded._let_go()
        real = plain.state_dict()
        for name, tensor in self._module.state_dict(keep_vars=True).items():
            files = files_of(tensor.weight(name)) if isinstance(tensor, StandIn) else ()
            if any(file.path.parent.resolve() == Path(save_directory).resolve() for file in files):
                tensor.data = real[name]  # its file is about to be replaced
        options = {"safe_serialization": safe_serialization, "variant": variant, "max_shard_size": max_shard_size}
        plain.save_pretrained(save_directory, **options, **others)


def checked_part(pipeline: Any, options: PartOptions, source: Source | None) -> ShardedPart:
    """Raises if the part cannot be sharded. The pipeline is not changed yet."""
    original = getattr(pipeline, options.name)
    if hasattr(original, "_sharded"):
        raise InputError(f"{options.name} is sharded already; call unshard_pipeline first to change that")
    if original is not None and uncompiled(original) is not original:
        raise InputError(f"{options.name} has been through torch.compile; shard the plain module")
    if source is None and original is not None:
        if any(each.is_meta for each in original.parameters()):
            raise InputError(f"{options.name} is offloaded or has no weights; load it plainly, or as None")
        module = original
    else:
        module = module_from(pipeline, options.name, source)
    _require_room(module, options)
    return ShardedPart(module, options, original)


def _require_room(module: torch.nn.Module, options: PartOptions) -> None:
    """Refuse a part whose weights alone are too large, before anything is captured."""
    least = QUANT_TYPES[options.quantize.upper()] if options.quantize else None
    needed = 0
    for name, tensor in module.named_parameters():
        stored = tensor.weight(name).type if isinstance(tensor, StandIn) else None
        nbytes = stored.dtype.nbytes(stored.shape) if stored else tensor.nbytes
        needed += min(nbytes, tensor.numel() * least.block_bytes // least.block) if least else nbytes
    require_capacity(options.name, needed, shard_part(options.mesh, options.kernels, {}, (), "mirrored").limits())


def sharded_together(parts: Sequence[ShardedPart]) -> dict[str, torch.nn.Module]:
    """The parts' modules by name. If one of them is refused, all are left as they were."""
    begun = []
    try:
        for part in parts:
            begun.append(part)
            part._take_over()
    except BaseException:
        for part in begun:
            part._given_back()
        raise
    return {part._options.name: part._module for part in parts}
