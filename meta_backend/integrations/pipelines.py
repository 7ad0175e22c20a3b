"""Replaces the text encoders of a diffusers pipeline with sharded ones."""

import inspect
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats.checkpoint import TYPES, Checkpoint
from meta_backend.formats.lazy_tensor import ArrayTensor
from meta_backend.formats.model_source import Source, open_checkpoint
from meta_backend.models.recognition import check_declared, recognise
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.recipe import EncoderRecipe
from meta_backend.tasks.text_encoder import TextEncoder

try:
    import diffusers
    import torch
except ImportError as error:
    raise ImportError('shard_pipeline needs diffusers; run `pip install "meta-backend[diffusers]"`') from error

from meta_backend.integrations.lora_guard import guard_lora_loading
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, Habits, ShardedEncoder

# By how a pipeline's class name starts. Any other gets all hidden states, for every token.
_HABITS = {
    "Flux2Klein": Habits((9, 18, 27)),
    "Flux2": Habits((10, 20, 30)),
    "QwenImage": Habits((-1,), drops_padding=True),
    "StableDiffusion": Habits((-2, -1)),
    "Wan": Habits(drops_padding=True),
    "ZImage": Habits((-2,), drops_padding=True),
}
_TORCH_TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}

Replacement = Source | TextEncoder | None


def shard_pipeline(
    pipeline: Any,
    mesh: Mesh,
    encoders: str | Sequence[str] | Mapping[str, Replacement] | None = None,
    *,
    policy: Policy = "auto",
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    precision: str = "default",
    kernel: str | None = None,
) -> Any:
    """Run a pipeline's text encoders on `mesh`, and return the pipeline. Its denoiser is not sharded.

    `encoders` is "all", names such as "text_encoder_2", or a dict from names to files or loaded encoders to
    put in their place; by default, the largest. One that is None is read from the pipeline's own files.
    `layers` are the hidden states that the pipeline reads, if not its usual ones. The rest is as for `load`.
    """
    if not isinstance(pipeline, diffusers.DiffusionPipeline) or not isinstance(mesh, Mesh):
        raise InputError('shard_pipeline takes a diffusers pipeline, and then a Mesh such as Mesh("2xcpu")')
    options, replacements = KernelOptions(precision, kernel), {}
    for name, source in _chosen(pipeline, encoders).items():
        old = getattr(pipeline, name)
        if isinstance(source, TextEncoder):
            recipe = source._recipe
            habits = _habits(pipeline, recipe.architecture.settings.layers, layers or recipe.layers)
        else:
            checkpoint = _checkpoint(pipeline, name, source)
            habits = _habits(pipeline, recognise(checkpoint, None, [0]).settings.layers, layers)
            recipe = EncoderRecipe(checkpoint, layers=habits.layers, quantize=quantize, precision=precision)
        width, results = recipe.architecture.settings.width, recipe.trace([1])[1]
        projects = "WithProjection" in (_declared_class(pipeline, name) if old is None else type(old).__name__)
        if projects and "text_embeds" not in results:
            raise ModelFileError(f"{name} needs 'text_projection.weight', which its replacement lacks")
        projection = results["text_embeds"].shape[1] if projects else width
        config = getattr(old, "config", SimpleNamespace(hidden_size=width, d_model=width, projection_dim=projection))
        like = torch.empty(0, dtype=_result_type(pipeline, old), device=getattr(old, "device", pipeline.device))
        encoder = source if isinstance(source, TextEncoder) else TextEncoder(recipe, mesh, policy, options)
        on_gpu = set(mesh.devices) != {"cpu"}
        replacements[name] = ShardedEncoder(encoder, habits, projects, config, like, on_gpu)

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


def _chosen(pipeline: Any, encoders: Any) -> Mapping[str, Replacement]:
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


def _checkpoint(pipeline: Any, name: str, source: Source | None) -> Checkpoint:
    module = getattr(pipeline, name)
    if isinstance(module, ShardedEncoder):
        raise InputError(f"{name} is sharded already; load the pipeline again to change that")
    if source is not None:
        return open_checkpoint(source, None, check_declared)
    if module is None and not pipeline.name_or_path:
        raise InputError(f"{name} is None, and the pipeline has no files; give one, as {{{name!r}: PATH}}")
    return (
        open_checkpoint(pipeline.name_or_path, name, check_declared) if module is None else _from_module(name, module)
    )


def _from_module(name: str, module: Any) -> Checkpoint:
    """Its weights as they are now, with whatever was fused into them. Those on the CPU are not copied."""
    checkpoint = Checkpoint(name, module.config.to_dict())
    check_declared(checkpoint)
    for key, tensor in module.state_dict().items():
        if ".lora_" in key or ".base_layer." in key:
            raise InputError(f"{name} has a LoRA that is still separate from its weights; {ADAPTER_ADVICE}")
        if tensor.is_meta:
            raise InputError(f"{name} is offloaded; call shard_pipeline before enable_sequential_cpu_offload")
        type_name = str(tensor.dtype).removeprefix("torch.")
        if type_name in _TORCH_TYPES and type(tensor) is torch.Tensor:
            data = tensor.cpu().reshape(-1).view(torch.uint8).numpy()
            checkpoint.tensors[key] = ArrayTensor.from_bytes(data, tuple(tensor.shape), TYPES[_TORCH_TYPES[type_name]])
        else:
            checkpoint.unsupported[key] = f"{type(tensor).__name__} of {type_name}"
    return checkpoint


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
