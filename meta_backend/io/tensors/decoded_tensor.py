"""Weights in layouts that no kernel takes. A device decodes its part as it loads, a few rows at a time."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from meta_backend.compat import ggml
from meta_backend.io.tensors.converted_tensor import ConvertedTensor, read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, FileTensor, in_chunks, part_type
from meta_backend.ir.dtypes import DType, Shape, TensorType
from meta_backend.ir.ranges import Ranges, within

_BATCH_ELEMENTS = 1 << 18


@dataclass(frozen=True, kw_only=True)
class DecodedTensor(ConvertedTensor):
    """A subclass says how to get the floats of some rows. Rows are decoded whole, so parts agree with the whole."""

    SCALE_NAMES: ClassVar[tuple[str, ...]] = ()
    """The scales of its layer that it applies."""

    shape: Shape
    """Of all that `source` stands for."""
    kept_rows: Ranges | None = None
    dim: int = 0
    ranges: Ranges | None = None
    """A cut along `dim`, which is not the first dimension."""

    @property
    def type(self) -> TensorType:
        rows = part_type(TensorType(self.shape, self.dtype), 0, self._rows)
        return rows if self.ranges is None else part_type(rows, self.dim, self.ranges)

    @property
    def is_rounded(self) -> bool:
        return True

    def part(self, dim: int, ranges: Ranges) -> Self:
        if dim == 0:
            return dataclasses.replace(self, kept_rows=within(self._rows, ranges))
        return dataclasses.replace(self, dim=dim, ranges=ranges)

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        return in_chunks(self._batches(), self.type, chunk_bytes)

    def floats(self, start: int, stop: int) -> np.ndarray:
        """The values of those rows, as a matrix."""
        raise NotImplementedError

    def encoded(self, start: int, stop: int) -> np.ndarray:
        """The bytes of those rows in `dtype`."""
        return ggml.quantize(self.floats(start, stop), self.dtype.ggml_type)

    @property
    def _rows(self) -> Ranges:
        return ((0, self.shape[0]),) if self.kept_rows is None else self.kept_rows

    def _batches(self) -> Iterator[np.ndarray]:
        step = max(1, _BATCH_ELEMENTS // math.prod(self.shape[1:]))
        for first, last in self._rows:
            for start in range(first, last, step):
                stop = min(start + step, last)
                batch = ArrayTensor.from_bytes(self.encoded(start, stop), (stop - start, *self.shape[1:]), self.dtype)
                yield batch.data if self.ranges is None else batch.part(self.dim, self.ranges).data


@dataclass(frozen=True, kw_only=True)
class BlockStream(DecodedTensor):
    """ggml's blocks in one run, which need not end where a row does."""

    @classmethod
    def of(cls, blocks: FileTensor, shape: Shape, dtype: DType) -> Self:
        flat = TensorType((math.prod(shape),), blocks.type.dtype)
        return cls(dataclasses.replace(blocks, whole=flat), dtype, shape=shape)

    def floats(self, start: int, stop: int) -> np.ndarray:
        width, block = math.prod(self.shape[1:]), self.source.type.dtype.block
        first = start * width // block * block
        last = math.ceil(stop * width / block) * block
        values = read_floats(self.source.rows(first, last))
        return values[start * width - first : stop * width - first].reshape(-1, width)
