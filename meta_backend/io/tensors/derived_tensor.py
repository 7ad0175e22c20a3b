"""F32 weights that a device computes from a file's as it loads, such as rearranged filters."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from meta_backend.io.tensors.converted_tensor import Weight, read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, part_type
from meta_backend.ir.dtypes import F32, Shape, TensorType
from meta_backend.ir.ranges import Ranges, take_ranges


@dataclass(frozen=True)
class DerivedTensor:
    shape: Shape
    derive: Callable[..., np.ndarray]
    sources: tuple[Weight, ...]
    dim: int = 0
    ranges: Ranges | None = None

    @property
    def type(self) -> TensorType:
        whole = TensorType(self.shape, F32)
        return whole if self.ranges is None else part_type(whole, self.dim, self.ranges)

    def part(self, dim: int, ranges: Ranges) -> "DerivedTensor":
        return dataclasses.replace(self, dim=dim, ranges=ranges)

    def array(self) -> np.ndarray:
        whole = np.asarray(self.derive(*map(read_floats, self.sources)), np.float32).reshape(self.shape)
        return whole if self.ranges is None else take_ranges(whole, self.dim, self.ranges)

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        return ArrayTensor.from_bytes(self.array(), self.type.shape, F32).chunks(chunk_bytes)
