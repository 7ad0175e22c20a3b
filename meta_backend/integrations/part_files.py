"""Opens the files of one part of a pipeline, such as its denoiser or its VAE. Only their headers are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.checkpoints.part_source import open_part_checkpoint
from meta_backend.io.tensors.converted_tensor import Weight


@dataclass(frozen=True)
class PartFiles:
    """A part of a pipeline as its files hold it, under diffusers' names and shapes."""

    config: dict[str, Any]
    """`kind.from_config(config)` builds the module that the tensors belong to."""
    weights: dict[str, Weight]
    """The float entries of that module's `state_dict()`."""
    source: str
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The other entries, such as counters."""


def open_part(
    source: Source, kind: Any, config: Mapping[str, Any] | None, name: str, headers_only: bool = False
) -> PartFiles:
    checkpoint = open_part_checkpoint(source, name, headers_only)
    found = dict(checkpoint.settings or config or {})
    with torch.device("meta"):
        state = kind.from_config(found).state_dict()
    weights, arrays = {}, {}
    old_names = {".to_q.": ".query.", ".to_k.": ".key.", ".to_v.": ".value.", ".to_out.0.": ".proj_attn."}
    for key, tensor in state.items():
        stored = next((each for new, old in old_names.items() if (each := key.replace(new, old)) in checkpoint), key)
        if tensor.is_floating_point():
            weights[key] = checkpoint.require(stored, tuple(tensor.shape))
        else:
            arrays[key] = checkpoint.array(stored, tuple(tensor.shape))
    checkpoint.refuse_unused()
    if not weights:
        raise ModelFileError(f"{checkpoint.source} holds no tensors")
    return PartFiles(found, weights, checkpoint.source, arrays)
