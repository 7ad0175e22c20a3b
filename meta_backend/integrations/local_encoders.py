"""Finds the weights of a pipeline's text encoder: in a file, in the pipeline's own files, or in its module."""

from typing import Any

import torch

from meta_backend.errors import InputError
from meta_backend.integrations.slots import Slot
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, ModuleWeights
from meta_backend.io.checkpoints.checkpoint import TYPES, Checkpoint
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.models.text.recognition import check_declared

_TORCH_TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


def checkpoint_for(slot: Slot, source: Source | None) -> tuple[Checkpoint, ModuleWeights | None]:
    """The weights to shard, and the same as torch's tensors if they are the loaded module's."""
    name, files = slot.name, slot.pipeline.name_or_path
    if slot.is_sharded:
        raise InputError(f"{name} is sharded already; load the pipeline again to change that")
    if source is not None:
        return open_checkpoint(source, None, check_declared), None
    if slot.module is not None:
        return _from_module(name, slot.module)
    if not files:
        raise InputError(f"{name} is None, and the pipeline has no files; give one, as {{{name!r}: PATH}}")
    return open_checkpoint(files, name, check_declared), None


def _from_module(name: str, module: Any) -> tuple[Checkpoint, ModuleWeights]:
    """Its weights as they are now, with whatever was fused into them. Those on the CPU are not copied."""
    checkpoint = Checkpoint(name, module.config.to_dict())
    check_declared(checkpoint)
    weights = ModuleWeights(type(module), module.config, getattr(module, "generation_config", None), {})
    for key, tensor in module.state_dict().items():
        if ".lora_" in key or ".base_layer." in key:
            raise InputError(f"{name} has a LoRA that is still separate from its weights; {ADAPTER_ADVICE}")
        if tensor.is_meta:
            raise InputError(f"{name} is offloaded; call shard_pipeline before enable_sequential_cpu_offload")
        weights.tensors[key] = tensor = tensor.cpu()
        type_name = str(tensor.dtype).removeprefix("torch.")
        if type_name in _TORCH_TYPES and type(tensor) is torch.Tensor:
            data = tensor.reshape(-1).view(torch.uint8).numpy()
            checkpoint.tensors[key] = ArrayTensor.from_bytes(data, tuple(tensor.shape), TYPES[_TORCH_TYPES[type_name]])
        else:
            checkpoint.unsupported[key] = f"{type(tensor).__name__} of {type_name}"
    return checkpoint, weights
