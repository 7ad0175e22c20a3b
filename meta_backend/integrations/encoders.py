"""Chooses a pipeline's text encoders, checks what is to take their places, and loads that."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from meta_backend.client.models import RemoteEncoder
from meta_backend.compat.diffusers import lora_parts
from meta_backend.errors import InputError, ModelFileError
from meta_backend.integrations.encoder_loras import EncoderLoras
from meta_backend.integrations.own_files import has_own_files
from meta_backend.integrations.slots import Slot
from meta_backend.integrations.torch_encoder import EncoderHandle, ModuleWeights, Origin, ShardedEncoder
from meta_backend.io.outputs.model_card import EncoderCard

if TYPE_CHECKING:
    from meta_backend.sharding.layout import Policy

USAGE = 'shard_pipeline takes a diffusers pipeline, and then a Mesh such as Mesh("2xcpu") or an encoder from connect'


class _Candidate(NamedTuple):
    """An encoder for a slot. Its weights reach the devices only when `load` is called."""

    card: EncoderCard
    load: Callable[[bool], Any]
    """It is told whether the encoder takes turns in memory."""
    on_gpu: bool = False
    vocabulary: int | None = None
    weights: ModuleWeights | None = None


def checked_encoder(
    slot: Slot, source: Any, mesh: Any, policy: "Policy", layers: Sequence[int] | None, quantize: str | None,
    precision: str, kernel: str | None,
) -> Callable[[bool], ShardedEncoder]:  # fmt: skip
    """Raises if `source` does not fit the slot. The result loads it, and is told whether it takes turns in memory."""
    slot.check_takes_only_text()
    if isinstance(source, RemoteEncoder):
        candidate = _served(source)
    else:
        candidate = _local(slot, source, mesh, policy, layers, quantize, precision, kernel)
    if source is not None:
        slot.check_fits(candidate.card, candidate.vocabulary, str(source))
    if slot.projects and not candidate.card.projection:
        raise ModelFileError(f"{slot.name} needs 'text_projection.weight', which its replacement lacks")
    return functools.partial(_loaded, slot, candidate, source, layers)


def _served(encoder: RemoteEncoder) -> _Candidate:
    return _Candidate(encoder._card, lambda takes_turns: encoder)


def _local(
    slot: Slot, source: Any, mesh: Any, policy: "Policy", layers: Sequence[int] | None, quantize: str | None,
    precision: str, kernel: str | None,
) -> _Candidate:  # fmt: skip
    # Imported here, so that a pipeline whose encoders are all on a server loads neither Ray nor ggml.
    from meta_backend.api.mesh import Mesh
    from meta_backend.backends.kinds import kind_of
    from meta_backend.backends.matmul_kernels import KernelOptions
    from meta_backend.integrations.local_encoders import checkpoint_for
    from meta_backend.models.text.recognition import recognise
    from meta_backend.tasks.encoder_spec import EncoderSpec
    from meta_backend.tasks.text_encoder import TextEncoder

    if not isinstance(mesh, Mesh):
        raise InputError(USAGE)
    options = KernelOptions(precision, kernel)
    on_gpu = any(kind_of(name).is_accelerator for name in mesh.devices)
    if isinstance(source, TextEncoder):
        return _Candidate(source._spec.card(), lambda takes_turns: source, on_gpu, source._spec.architecture.vocabulary)
    checkpoint, weights = checkpoint_for(slot, source)
    depth = recognise(checkpoint, None, [0]).settings.layers
    spec = EncoderSpec(checkpoint, layers=slot.profile(depth, layers).layers, quantize=quantize, precision=precision)
    load = functools.partial(TextEncoder, spec, mesh, policy, options, None)
    return _Candidate(spec.card(), load, on_gpu, spec.architecture.vocabulary, weights)


def _loaded(
    slot: Slot, candidate: _Candidate, source: Any, layers: Sequence[int] | None, takes_turns: bool
) -> ShardedEncoder:
    """It takes over the old encoder's config, type and device, which the pipeline reads."""
    pipeline, old, card = slot.pipeline, slot.module, candidate.card
    projection = card.projection if slot.projects else card.width
    sizes = SimpleNamespace(hidden_size=card.width, d_model=card.width, projection_dim=projection)
    like = torch.empty(0, dtype=_result_type(pipeline, old), device=getattr(old, "device", pipeline.device))
    files = str(pipeline.name_or_path) if pipeline.name_or_path else None
    origin = Origin(slot.name, files, candidate.weights, source is not None, old is not None)
    encoder, loras = candidate.load(takes_turns), None
    # diffusers matches a LoRA's keys only to CLIP's layers.
    if not isinstance(encoder, RemoteEncoder) and card.architecture == "CLIP" and slot.name in lora_parts(pipeline):
        loras = EncoderLoras(encoder, is_the_users=encoder is source)
    handle = EncoderHandle(None if loras else encoder, card, origin, candidate.on_gpu, loras)
    profile = slot.profile(card.depth, layers or card.layers)
    return ShardedEncoder(handle, profile, slot.projects, getattr(old, "config", sizes), like)


def chosen_encoders(pipeline: Any, encoders: Any, may_be_none: bool) -> Mapping[str, Any]:
    """By name, with what replaces each. Where `may_be_none`, other parts are sharded, so no encoder has to be."""
    parts = {name: part for name, part in sorted(pipeline.components.items()) if name.startswith("text_encoder")}
    at_hand = [name for name, part in parts.items() if part is not None or pipeline.name_or_path]
    if may_be_none and encoders in (None, "all"):
        at_hand = [name for name in at_hand if parts[name] is not None or has_own_files(pipeline, name)]
        if encoders is None and any(isinstance(part, ShardedEncoder) for part in parts.values()):
            return {}
    if encoders is None and at_hand:
        return {max(reversed(at_hand), key=lambda name: _size(parts[name])): None}
    names = at_hand if encoders in (None, "all") else [encoders] if isinstance(encoders, str) else encoders
    if not (names or may_be_none) or not set(names) <= parts.keys():
        raise InputError(
            f"give the encoders to shard by name, or as a dict from names to files; this pipeline has {list(parts)}"
        )
    return names if isinstance(names, Mapping) else dict.fromkeys(names)


def _size(module: Any) -> float:
    """One that was left out to save memory counts as the largest, and so does one that is sharded."""
    return (
        float("inf")
        if module is None or isinstance(module, ShardedEncoder)
        else sum(map(torch.numel, module.parameters()))
    )


def _result_type(pipeline: Any, old: Any) -> torch.dtype:
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    return getattr(old or denoiser, "dtype", pipeline.dtype)
