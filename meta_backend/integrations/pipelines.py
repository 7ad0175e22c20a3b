"""Replaces the text encoders of a diffusers pipeline with sharded ones."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from meta_backend.client.models import RemoteEncoder
from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats.model_card import EncoderCard

if TYPE_CHECKING:
    from meta_backend.cluster.mesh import Mesh
    from meta_backend.sharding.policy import Policy

try:
    import diffusers
    import torch
except ImportError as error:
    raise ImportError('shard_pipeline needs diffusers; run `pip install "meta-backend[diffusers]"`') from error

from meta_backend.integrations.lora_guard import guard_lora_loading
from meta_backend.integrations.torch_encoder import Habits, ShardedEncoder

_USAGE = 'shard_pipeline takes a diffusers pipeline, and then a Mesh such as Mesh("2xcpu") or an encoder from connect'
# By how a pipeline's class name starts. Any other gets all hidden states, for every token.
_HABITS = {
    "Flux2Klein": Habits((9, 18, 27)),
    "Flux2": Habits((10, 20, 30)),
    "QwenImage": Habits((-1,), drops_padding=True),
    "StableDiffusion": Habits((-2, -1)),
    "Wan": Habits(drops_padding=True),
    "ZImage": Habits((-2,), drops_padding=True),
}


def shard_pipeline(
    pipeline: Any,
    mesh: "Mesh | RemoteEncoder | None" = None,
    encoders: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    policy: "Policy" = "auto",
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    precision: str = "default",
    kernel: str | None = None,
) -> Any:
    """Run a pipeline's text encoders on `mesh`, and return the pipeline. Its denoiser is not sharded.

    `encoders` is "all", names such as "text_encoder_2", or a dict from names to files or loaded encoders to
    put in their place; by default, the largest. One that is None is read from the pipeline's own files.
    `layers` are the hidden states that the pipeline reads, if not its usual ones. The rest is as for `load`.

    An encoder from `connect` may take the place of `mesh`, or be in that dict. It needs no mesh.
    """
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(_USAGE)
    chosen, replacements = _chosen(pipeline, encoders), {}
    if isinstance(mesh, RemoteEncoder):
        if list(chosen.values()) != [None]:
            raise InputError('one served encoder replaces one; for more, give encoders={"text_encoder": connect(...)}')
        chosen = dict.fromkeys(chosen, mesh)
    for name, source in chosen.items():
        old = getattr(pipeline, name)
        if isinstance(source, RemoteEncoder):
            card, load, on_gpu = source._card, None, False
            _check_width(name, old, source)
        else:
            card, load, on_gpu = _local(pipeline, name, source, mesh, policy, layers, quantize, precision, kernel)
        habits = _habits(pipeline, card.depth, layers or card.layers)
        projects = "WithProjection" in (_declared_class(pipeline, name) if old is None else type(old).__name__)
        if projects and not card.projection:
            raise ModelFileError(f"{name} needs 'text_projection.weight', which its replacement lacks")
        width, projection = card.width, card.projection if projects else card.width
        config = getattr(old, "config", SimpleNamespace(hidden_size=width, d_model=width, projection_dim=projection))
        like = torch.empty(0, dtype=_result_type(pipeline, old), device=getattr(old, "device", pipeline.device))
        replacements[name] = ShardedEncoder(load() if load else source, card, habits, projects, config, like, on_gpu)

    # Only now, so that a failure above leaves the pipeline as it was.
    offloads = bool(getattr(pipeline, "_all_hooks", None))
    if offloads:
        pipeline.remove_all_hooks()
    for name, replacement in replacements.items():
        setattr(pipeline, name, replacement)
    if offloads:
        pipeline.enable_model_cpu_offload(device=pipeline._offload_device)
    guard_lora_loading(pipeline)
    return pipeline


def _local(
    pipeline: Any, name: str, source: Any, mesh: Any, policy: "Policy", layers: Sequence[int] | None,
    quantize: str | None, precision: str, kernel: str | None,
) -> tuple[EncoderCard, Callable[[], Any] | None, bool]:  # fmt: skip
    """Its card, what loads it if it is not loaded, and whether it is on a GPU."""
    # Imported here, so that a pipeline whose encoders are all on a server loads neither Ray nor ggml.
    from meta_backend.cluster.mesh import Mesh
    from meta_backend.device.matmul_kernels import KernelOptions
    from meta_backend.integrations.local_encoders import checkpoint_for
    from meta_backend.models.recognition import recognise
    from meta_backend.tasks.encoder_card import encoder_card
    from meta_backend.tasks.recipe import EncoderRecipe
    from meta_backend.tasks.text_encoder import TextEncoder

    if not isinstance(mesh, Mesh):
        raise InputError(_USAGE)
    options, on_gpu = KernelOptions(precision, kernel), set(mesh.devices) != {"cpu"}
    if isinstance(source, TextEncoder):
        return encoder_card(source._recipe), None, on_gpu
    checkpoint = checkpoint_for(pipeline, name, source)
    habits = _habits(pipeline, recognise(checkpoint, None, [0]).settings.layers, layers)
    recipe = EncoderRecipe(checkpoint, layers=habits.layers, quantize=quantize, precision=precision)
    return encoder_card(recipe), functools.partial(TextEncoder, recipe, mesh, policy, options), on_gpu


def _check_width(name: str, old: Any, served: RemoteEncoder) -> None:
    width = getattr(getattr(old, "config", None), "hidden_size", served._card.width)
    if width != served._card.width:
        raise InputError(
            f"{name} is {width} wide, but {served!r} is {served._card.width}; choose another with connect's model=, "
            "or name the encoder to replace"
        )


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


def _habits(pipeline: Any, total: int, layers: Sequence[int] | None) -> Habits:
    names = [kind.__name__ for kind in type(pipeline).__mro__ if kind.__module__.startswith("diffusers.pipelines.")]
    usual = next((habits for start, habits in _HABITS.items() if names[0].startswith(start)), Habits())
    fitting = usual.layers if usual.layers and max(usual.layers) <= total else None
    return Habits(fitting if layers is None else layers, usual.drops_padding)


def _declared_class(pipeline: Any, name: str) -> str:
    return str(inspect.signature(type(pipeline).__init__).parameters[name].annotation)


def _result_type(pipeline: Any, old: Any) -> torch.dtype:
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    return getattr(old or denoiser, "dtype", pipeline.dtype)
