"""Weights that are described now and read later, one device's part at a time."""

import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from meta_backend.errors import InputError, ModelFileError
from meta_backend.ir.arrays import as_numpy, is_bfloat16, is_real
from meta_backend.ir.dtypes import BF16, F16, F32, DType, Shape, TensorType
from meta_backend.ir.ranges import Ranges, take_ranges, within


class Loadable(Protocol):
    """What a device needs of a weight."""

    @property
    def type(self) -> TensorType: ...
    def part(self, dim: int, ranges: Ranges) -> "Loadable": ...
    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]: ...


def part_type(whole: TensorType, dim: int, ranges: Ranges) -> TensorType:
    size = sum(stop - start for start, stop in ranges)
    return TensorType((*whole.shape[:dim], size, *whole.shape[dim + 1 :]), whole.dtype)


def file_stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class FileTensor:
    path: Path
    stamp: tuple[int, int]
    offset: int
    whole: TensorType
    dim: int = 0
    ranges: Ranges | None = None

    @property
    def type(self) -> TensorType:
        return self.whole if self.ranges is None else part_type(self.whole, self.dim, self.ranges)

    def part(self, dim: int, ranges: Ranges) -> "FileTensor":
        return dataclasses.replace(self, dim=dim, ranges=ranges)

    def rows(self, start: int, stop: int) -> "FileTensor":
        """As a whole tensor of their own."""
        offset = self.offset + self.whole.dtype.nbytes((start, *self.whole.shape[1:]))
        return FileTensor(self.path, self.stamp, offset, part_type(self.whole, 0, ((start, stop),)))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        """The bytes in order. They are read, not mapped, and each chunk reuses the last one's memory."""
        buffer = np.empty(min(chunk_bytes, self.type.dtype.nbytes(self.type.shape)), np.uint8)
        view, filled = buffer.data, 0
        try:
            if file_stamp(self.path) != self.stamp:
                raise ModelFileError(f"{self.path} changed after it was opened; load the model again")
            with open(self.path, "rb", buffering=0) as file:
                for offset, size in self._runs():
                    while size:
                        count = os.preadv(file.fileno(), [view[filled : filled + size]], offset)
                        if not count:
                            raise ModelFileError(f"{self.path} is truncated; download it again")
                        offset, size, filled = offset + count, size - count, filled + count
                        if filled == len(buffer):
                            yield buffer
                            filled = 0
        except OSError as error:
            raise ModelFileError(f"cannot read {self.path}: {error.strerror}") from None
        if filled:
            yield buffer[:filled]

    def _runs(self) -> Iterator[tuple[int, int]]:
        shape, dtype = self.whole.shape, self.whole.dtype
        if self.ranges is None:
            yield self.offset, dtype.nbytes(shape)
            return
        inner, stride = shape[self.dim + 1 :], dtype.nbytes(shape[self.dim :])
        spans = [(dtype.nbytes((start, *inner)), dtype.nbytes((stop - start, *inner))) for start, stop in self.ranges]
        for outer in range(math.prod(shape[: self.dim])):
            for start, size in spans:
                yield self.offset + outer * stride + start, size


@dataclass(frozen=True)
class ArrayTensor:
    type: TensorType
    data: np.ndarray
    """Bytes, shaped like the tensor but for the innermost dimension."""

    @classmethod
    def from_bytes(cls, data: np.ndarray, shape: Shape, dtype: DType) -> "ArrayTensor":
        flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        return cls(TensorType(shape, dtype), flat.reshape(*shape[:-1], dtype.nbytes(shape[-1:])))

    @classmethod
    def copy_of(cls, name: str, weight: object) -> "ArrayTensor":
        """A private copy, so that later changes to the caller's array cannot reach a reload."""
        if isinstance(weight, ArrayTensor):
            return weight
        array = as_numpy(weight, f"weight {name!r}")
        if not is_real(array) or array.dtype.kind in "iu":
            raise InputError(f"weight {name!r} has dtype {array.dtype}; convert it to float32, float16 or bfloat16")
        if is_bfloat16(weight):
            upper_halves = np.asarray(array, np.float32).view(np.uint32) >> 16
            return cls.from_bytes(upper_halves.astype(np.uint16), array.shape, BF16)
        if array.dtype.name == "float16":
            return cls.from_bytes(np.array(array, np.float16, order="C"), array.shape, F16)
        return cls.from_bytes(np.array(array, np.float32, order="C"), array.shape, F32)

    def part(self, dim: int, ranges: Ranges) -> "ArrayTensor":
        dtype, part = self.type.dtype, part_type(self.type, dim, ranges)
        if dim == len(self.type.shape) - 1:
            ranges = tuple((dtype.nbytes((start,)), dtype.nbytes((stop,))) for start, stop in ranges)
        return ArrayTensor(part, np.ascontiguousarray(take_ranges(self.data, dim, ranges)))

    def rows(self, start: int, stop: int) -> "ArrayTensor":
        return self.part(0, ((start, stop),))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        flat = self.data.reshape(-1)
        for start in range(0, flat.size, chunk_bytes):
            yield flat[start : start + chunk_bytes]


@dataclass(frozen=True)
class JoinedTensor:
    """The rows of several whole tensors of one type, one after another."""

    pieces: tuple["LazyTensor", ...]

    @property
    def type(self) -> TensorType:
        rows = sum(piece.type.shape[0] for piece in self.pieces)
        return part_type(self.pieces[0].type, 0, ((0, rows),))

    def part(self, dim: int, ranges: Ranges) -> "JoinedTensor":
        if dim > 0:
            return JoinedTensor(tuple(piece.part(dim, ranges) for piece in self.pieces))
        return JoinedTensor(tuple(self.rows(start, stop) for start, stop in ranges or ((0, 0),)))

    def rows(self, start: int, stop: int) -> "JoinedTensor":
        kept = []
        for piece in self.pieces:
            count = piece.type.shape[0]
            kept.append(piece.rows(min(max(start, 0), count), min(max(stop, 0), count)))
            start -= count
            stop -= count
        return JoinedTensor(tuple(kept))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        runs = (chunk for piece in self.pieces for chunk in piece.chunks(chunk_bytes))
        return in_chunks(runs, self.type, chunk_bytes)


@dataclass(frozen=True)
class SelectedRows:
    """Rows of a file's tensor in any order, where they are too many to be described as a tensor each."""

    source: FileTensor
    """It may be cut along any dimension but the first."""
    selected: Ranges

    @property
    def type(self) -> TensorType:
        return part_type(self.source.type, 0, self.selected)

    def part(self, dim: int, ranges: Ranges) -> "SelectedRows":
        if dim > 0:
            return SelectedRows(self.source.part(dim, ranges), self.selected)
        return SelectedRows(self.source, within(self.selected, ranges))

    def rows(self, start: int, stop: int) -> "SelectedRows":
        return self.part(0, ((start, stop),))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        if self.source.ranges is None:
            return self.source.part(0, self.selected).chunks(chunk_bytes)
        return _CutAgain(self.source, 0, self.selected).chunks(chunk_bytes)


@dataclass(frozen=True)
class MissingTensor:
    """A weight that a model has and its file lacks. That is an error only if it is read."""

    type: TensorType
    message: str

    def part(self, dim: int, ranges: Ranges) -> "MissingTensor":
        return MissingTensor(part_type(self.type, dim, ranges), self.message)

    def rows(self, start: int, stop: int) -> "MissingTensor":
        return self.part(0, ((start, stop),))

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        raise ModelFileError(self.message)


def in_chunks(runs: Iterable[np.ndarray], whole: TensorType, chunk_bytes: int) -> Iterator[np.ndarray]:
    """A tensor's bytes, which come in runs of any length, in chunks that each reuse the last one's memory."""
    buffer = np.empty(min(chunk_bytes, whole.dtype.nbytes(whole.shape)), np.uint8)
    filled = 0
    for run in runs:
        rest = run.reshape(-1)
        while rest.size:
            count = min(rest.size, buffer.size - filled)
            buffer[filled : filled + count] = rest[:count]
            rest = rest[count:]
            filled += count
            if filled == buffer.size:
                yield buffer
                filled = 0
    if filled:
        yield buffer[:filled]


LazyTensor = FileTensor | ArrayTensor | JoinedTensor | SelectedRows | MissingTensor


@dataclass(frozen=True)
class _CutAgain:
    """A part of a part, which the device cuts once it has read the first."""

    source: Loadable
    dim: int
    ranges: Ranges

    @property
    def type(self) -> TensorType:
        return part_type(self.source.type, self.dim, self.ranges)

    def part(self, dim: int, ranges: Ranges) -> "_CutAgain":
        return _CutAgain(self, dim, ranges)

    def chunks(self, chunk_bytes: int) -> Iterator[np.ndarray]:
        shape, dtype = self.source.type.shape, self.source.type.dtype
        whole = ArrayTensor.from_bytes(next(self.source.chunks(dtype.nbytes(shape))), shape, dtype)
        return whole.part(self.dim, self.ranges).chunks(chunk_bytes)


def block_of(weight: Loadable, block: Mapping[int, Ranges]) -> Loadable:
    for index, (dim, ranges) in enumerate(sorted(block.items())):
        weight = (
            _CutAgain(weight, dim, ranges)
            if index and not isinstance(weight, ArrayTensor)
            else weight.part(dim, ranges)
        )
    return weight
