"""Lets ComfyUI's own loaders build a model from a file, while no weight is read and none takes any memory."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from meta_backend.integrations.comfyui.llama_cpp_files import as_comfyui_stores_it
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.io.checkpoints.checkpoint import Checkpoint, is_a_note
from meta_backend.io.checkpoints.signature import GGUF, identify
from meta_backend.io.checkpoints.state_dict import open_state_dict


class ModelFile(NamedTuple):
    tensors: dict[str, torch.Tensor]
    """Its weights are stand-ins that claim to be float32, so ComfyUI sees no quantization."""
    metadata: dict[str, str] | None


def read_headers(path: str) -> ModelFile:
    """Open a safetensors or GGUF file, and read none of its weights."""
    checkpoint = open_state_dict(Path(path))
    checkpoint.refuse_stray_scales()
    tensors = {name: _tensor(checkpoint, name) for name in checkpoint.names() if not is_a_note(name)}
    if "token_embd.weight" in tensors:
        return ModelFile(as_comfyui_stores_it(tensors, checkpoint), None)
    if identify(Path(path)) == GGUF:
        return ModelFile(tensors, None)
    with safetensors.safe_open(path, "np") as opened:
        return ModelFile(tensors, opened.metadata())


def _tensor(checkpoint: Checkpoint, name: str) -> torch.Tensor:
    """Integers, such as a tokenizer's bytes, are read now. An empty tensor is a mark, such as `v_pred`."""
    shape = checkpoint.any_shape(name)
    if 0 in shape:
        return torch.empty(shape)
    if name in checkpoint.plain and name not in checkpoint.decoded:
        return torch.tensor(checkpoint.array(name))
    return StandIn.of(checkpoint.require(name, shape), torch.float32)


class NoAllocation(torch.overrides.TorchFunctionMode):
    """While it is entered, a layer that this thread makes gets blank stand-ins in place of its uninitialised weights.

    The meta device would also take in the tables that a model computes, such as its noise levels.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty and (like := function(*args, **kwargs | {"device": "meta"})).is_floating_point():
            return StandIn.blank(like.shape, like.dtype)
        return function(*args, **kwargs)
