"""Replaces the text encoders of a diffusers pipeline with sharded ones."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from meta_backend.client.models import RemoteEncoder
from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.outputs.model_card import EncoderCard

if TYPE_CHECKING:
    from meta_backend.api.mesh import Mesh
    from meta_backend.sharding.layout import Policy

try:
    import diffusers
    import torch
except ImportError as error:
    raise ImportError('shard_pipeline needs diffusers; run `pip install "meta-backend[diffusers]"`') from error

from meta_backend.compat.diffusers import offloading_renewed, patch_lora_loading, patch_saving
from meta_backend.integrations.lora_guard import lora_check_for
from meta_backend.integrations.saving import unsharded
from meta_backend.integrations.slots import Slot
from meta_backend.integrations.torch_encoder import EncoderHandle, ModuleWeights, Origin, ShardedEncoder

Pipeline = TypeVar("Pipeline")
_USAGE = 'shard_pipeline takes a diffusers pipeline, and then a Mesh such as Mesh("2xcpu") or an encoder from connect'


class _Candidate(NamedTuple):
    """An encoder for a slot. Its weights reach the devices only when `load` is called."""

    card: EncoderCard
    load: Callable[[], Any]
    on_gpu: bool = False
    vocabulary: int | None = None
    weights: ModuleWeights | None = None


def shard_pipeline(
    pipeline: Pipeline,
    mesh: "Mesh | RemoteEncoder | None" = None,
    encoders: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    policy: "Policy" = "auto",
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    precision: str = "default",
    kernel: str | None = None,
) -> Pipeline:
    """Run a diffusers pipeline's text encoders on a mesh. Its denoiser is not sharded.

    Args:
        pipeline: It is changed in place, and only if every encoder fits.
        mesh: The devices, or an encoder from `connect`, which needs none.
        encoders: "all", names such as "text_encoder_2", or a dict from names to what takes their place: a file, or
            an encoder from `load` or `connect`. The default is the largest. One that the pipeline holds as None is
            read from the pipeline's own files.
        layers: The hidden states that the pipeline reads, if they are not its usual ones.
        policy, quantize, precision, kernel: As for `load`.

    Returns:
        The same pipeline.

    Raises:
        InputError: An encoder is of the wrong kind or size for its place, has an unfused LoRA, or is given images.
        ModelFileError: An encoder's files are missing, damaged or of an unsupported architecture.
        DeviceError: The devices cannot hold the encoders.

    Example:
        >>> pipe = FluxPipeline.from_pretrained("black-forest-labs/FLUX.1-dev", text_encoder_2=None)
        >>> mb.shard_pipeline(pipe, mb.Mesh("2xcpu"))
    """
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(_USAGE)
    chosen = _chosen(pipeline, encoders)
    if isinstance(mesh, RemoteEncoder):
        if list(chosen.values()) != [None]:
            raise InputError('one served encoder replaces one; for more, give encoders={"text_encoder": connect(...)}')
        chosen = dict.fromkeys(chosen, mesh)

    checked = []
    for name, source in chosen.items():
        slot = Slot(pipeline, name)
        slot.check_takes_only_text()
        if isinstance(source, RemoteEncoder):
            candidate = _served(source)
        else:
            candidate = _local(slot, source, mesh, policy, layers, quantize, precision, kernel)
        if source is not None:
            slot.check_fits(candidate.card, candidate.vocabulary, str(source))
        if slot.projects and not candidate.card.projection:
            raise ModelFileError(f"{name} needs 'text_projection.weight', which its replacement lacks")
        checked.append((slot, candidate, source is not None))

    _install(pipeline, {slot.name: _loaded(slot, candidate, given, layers) for slot, candidate, given in checked})
    return pipeline


def _served(encoder: RemoteEncoder) -> _Candidate:
    return _Candidate(encoder._card, lambda: encoder)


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
        raise InputError(_USAGE)
    options = KernelOptions(precision, kernel)
    on_gpu = any(kind_of(name).is_accelerator for name in mesh.devices)
    if isinstance(source, TextEncoder):
        return _Candidate(source._spec.card(), lambda: source, on_gpu, source._spec.architecture.vocabulary)
    checkpoint, weights = checkpoint_for(slot, source)
    depth = recognise(checkpoint, None, [0]).settings.layers
    spec = EncoderSpec(checkpoint, layers=slot.profile(depth, layers).layers, quantize=quantize, precision=precision)
    load = functools.partial(spec.bind, mesh, policy, options)
    return _Candidate(spec.card(), load, on_gpu, spec.architecture.vocabulary, weights)


def _loaded(slot: Slot, candidate: _Candidate, is_replacement: bool, layers: Sequence[int] | None) -> ShardedEncoder:
    """It takes over the old encoder's config, type and device, which the pipeline reads."""
    pipeline, old, card = slot.pipeline, slot.module, candidate.card
    projection = card.projection if slot.projects else card.width
    sizes = SimpleNamespace(hidden_size=card.width, d_model=card.width, projection_dim=projection)
    like = torch.empty(0, dtype=_result_type(pipeline, old), device=getattr(old, "device", pipeline.device))
    files = str(pipeline.name_or_path) if pipeline.name_or_path else None
    origin = Origin(slot.name, files, candidate.weights, is_replacement)
    handle = EncoderHandle(candidate.load(), card, origin, candidate.on_gpu)
    profile = slot.profile(card.depth, layers or card.layers)
    return ShardedEncoder(handle, profile, slot.projects, getattr(old, "config", sizes), like)


def _install(pipeline: Any, replacements: Mapping[str, ShardedEncoder]) -> None:
    patch_saving(unsharded)
    patch_lora_loading(pipeline, lora_check_for)
    with offloading_renewed(pipeline):
        for name, replacement in replacements.items():
            setattr(pipeline, name, replacement)


def _chosen(pipeline: Any, encoders: Any) -> Mapping[str, Any]:
    parts = {name: part for name, part in sorted(pipeline.components.items()) if name.startswith("text_encoder")}
    at_hand = [name for name, part in parts.items() if part is not None or pipeline.name_or_path]
    if encoders is None and at_hand:
        return {max(reversed(at_hand), key=lambda name: _size(parts[name])): None}
    names = at_hand if encoders in (None, "all") else [encoders] if isinstance(encoders, str) else encoders
    if not names or not set(names) <= parts.keys():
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
