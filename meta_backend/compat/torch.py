"""Every trick with torch's and transformers' modules that relies on their insides. Importing this imports torch."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class MoveAwareModule(torch.nn.Module):
    """A module that is told when `to`, `cpu` or an offloading hook has moved it. torch has no public hook for that."""

    def moved(self, before: torch.device, after: torch.device) -> None:
        """Is called after each conversion, with the devices of the module's first parameter."""

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        before = next(self.parameters()).device
        super()._apply(*arguments, **options)
        self.moved(before, next(self.parameters()).device)
        return self


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped, or else `module` itself."""
    return getattr(module, "_orig_mod", module)


def module_that_saves_nothing(kind: Any) -> Any:
    """An empty instance of one of transformers' classes, whose `save_pretrained` writes no file."""
    module = kind.__new__(kind)
    torch.nn.Module.__init__(module)
    module.save_pretrained = lambda folder: None
    return module


def is_saved(module: torch.nn.Module, name: str) -> bool:
    """Whether `state_dict()` has the parameter or buffer of that name."""
    path, _, own_name = name.rpartition(".")
    return own_name not in module.get_submodule(path)._non_persistent_buffers_set


def walk(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[torch.Tensor], list[int]]]:
    """Each submodule, with its own tensors and the ids of its hooks. It is quick enough for every call."""
    for part in module.modules():
        yield part, own_tensors(part), hook_ids(part)


def initial_buffers(module: torch.nn.Module, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The values of those buffers on the meta device that their modules know how to make again."""
    found = {}
    for name in names:
        path, _, own_name = name.rpartition(".")
        owner, steps = module.get_submodule(path), path.split(".")
        ancestors = [module.get_submodule(".".join(steps[:count])) for count in range(len(steps), -1, -1)]
        # transformers fills such buffers in its models' `_init_weights`, and FSDP asks for `reset_parameters`.
        initialize = next((each._init_weights for each in ancestors if hasattr(each, "_init_weights")), None)
        results = []
        for start in (0, 1):  # what is still as it started has not been written
            twin = copy.copy(owner)
            twin._modules = copy.deepcopy({key: each for key, each in owner._modules.items() if _is_all_meta(each)})
            twin._parameters = {key: _on_meta(each) for key, each in owner._parameters.items()}
            twin._buffers = {key: _filled(each, start) for key, each in owner._buffers.items()}
            with torch.no_grad():
                if initialize:
                    initialize(twin)
                elif hasattr(twin, "reset_parameters"):
                    twin.reset_parameters()
            results.append(twin._buffers[own_name])
        if not results[0].is_meta and torch.equal(*results):
            found[name] = results[0]
    return found


def _is_all_meta(module: torch.nn.Module | None) -> bool:
    return module is None or all(each.is_meta for each in module.parameters())


def _on_meta(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else torch.nn.Parameter(tensor.detach().to("meta"), requires_grad=False)


def _filled(tensor: torch.Tensor | None, value: int) -> torch.Tensor | None:
    return None if tensor is None else torch.full(tensor.shape, value, dtype=tensor.dtype, device="cpu")


def current_names(module: torch.nn.Module, stored: Sequence[str]) -> dict[str, str]:
    """For each name in a checkpoint, what the module's library calls that tensor today."""
    if not any(hasattr(each, "_init_weights") and hasattr(each, "base_model_prefix") for each in module.modules()):
        return {name: name for name in stored}
    from transformers import conversion_mapping, core_model_loading

    changes = conversion_mapping.get_model_conversion_mapping(module)
    renamings = [each for each in changes if isinstance(each, core_model_loading.WeightRenaming)]
    return {name: core_model_loading.rename_source_key(name, renamings, [])[0] for name in stored}


def own_modules(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """Unlike `named_children`, it has a shared submodule under each of its names."""
    return [(name, each) for name, each in module._modules.items() if each is not None]


def own_tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in (*module._parameters.values(), *module._buffers.values()) if each is not None]


def hook_ids(module: torch.nn.Module) -> list[int]:
    return [*module._forward_pre_hooks, *module._forward_hooks]


def clear_hooks(module: torch.nn.Module) -> None:
    module._forward_pre_hooks.clear()
    module._forward_hooks.clear()


class WrapperTensor(torch.Tensor):
    """A tensor without memory, whose subclass answers every op in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def without_data(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Self:
        with torch.inference_mode(False):  # or it could not be changed outside that mode
            return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def laid_out_as(cls, like: torch.Tensor) -> Self:
        """It claims to be on the CPU."""
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device="cpu")

    def take_description_of(self, other: Self) -> None:
        """Its shape, its type and its device."""
        torch._C.TensorBase.data.__set__(self, other)


def written_operands(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that an ATen op changes in place."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch._C._is_alias_of(first, second)


class DispatchMode(TorchDispatchMode):
    """While it is entered, its `__torch_dispatch__` answers every ATen op of this thread."""


map_tensors = torch.utils._pytree.tree_map_only
"""Takes a class, a function and a nest, and applies the function to the nest's tensors of that class."""
