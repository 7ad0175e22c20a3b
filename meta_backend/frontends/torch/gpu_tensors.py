"""Describes torch's CUDA tensors to the runtime, which knows nothing of torch."""

from collections.abc import Sequence

import numpy as np
import torch

from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.dtypes import numpy_type
from meta_backend.ir.graph import Value

_TORCH_TYPES = {np.float32: torch.float32, np.float16: torch.float16, np.int32: torch.int32}


class Gpu:
    """The GPU of one call's tensors, with the stream that is current on the caller's thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.current_stream(device).cuda_stream

    @classmethod
    def of(cls, inputs: Sequence[torch.Tensor]) -> "Gpu | None":
        """That of the first input, where the results go too. torch also calls AMD's GPUs "cuda"."""
        return cls(inputs[0].device) if inputs and inputs[0].is_cuda and torch.version.cuda else None

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def as_input(self, tensor: torch.Tensor) -> DeviceArray:
        """In float32, as devices hold floats and booleans."""
        return self._described(tensor.detach().resolve_neg().to(torch.float32).contiguous(), np.float32)

    def place_for(self, result: Value) -> DeviceArray:
        dtype = numpy_type(result.dtype)
        return self._described(torch.empty(result.shape, dtype=_TORCH_TYPES[dtype], device=self.device), dtype)

    def _described(self, tensor: torch.Tensor, dtype: type[np.generic]) -> DeviceArray:
        shape, ordinal = tuple(tensor.shape), self.device.index
        return DeviceArray(tensor.data_ptr(), shape, np.dtype(dtype), ordinal, self._stream, tensor)


def as_tensor(result: np.ndarray | DeviceArray) -> torch.Tensor:
    if isinstance(result, np.ndarray):
        return torch.from_numpy(result)
    assert isinstance(result.owner, torch.Tensor)
    return result.owner
