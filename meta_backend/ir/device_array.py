"""An array in a CUDA GPU's memory, described without the library that owns it."""

import dataclasses
import math

import numpy as np

from meta_backend.ir.dtypes import Shape


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """Its elements are contiguous, in row-major order."""

    address: int
    shape: Shape
    dtype: np.dtype
    ordinal: int = 0
    """The GPU's number in this process."""
    stream: int = 0
    """The CUDA stream on which its owner uses it. Work that is queued there comes before any of ours."""
    owner: object = None
    """The memory lives as long as this does."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, start: int, shape: Shape) -> "DeviceArray":
        """The elements from `start` on, as an array of that shape."""
        return dataclasses.replace(self, address=self.address + start * self.dtype.itemsize, shape=shape)
