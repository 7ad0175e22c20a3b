"""The layout of a .npy or .safetensors file whose arrays are too large to hold, so that rows can be put in place."""

import io
import json
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

FORMAT_VERSION = "1"
_SAFETENSORS_TYPES = {"float32": "F32", "int64": "I64", "bool": "BOOL"}


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    row_dim: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ArrayFile:
    def __init__(self, suffix: str, arrays: Mapping[str, ArrayType]) -> None:
        """A .npy file takes only the first array."""
        first = next(iter(arrays))
        # The widest elements first, so that all are aligned.
        names = [first] if suffix == ".npy" else sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)
        self.arrays = {name: arrays[name] for name in names}
        self._starts, size = {}, 0
        for name, array in self.arrays.items():
            self._starts[name], size = size, size + array.nbytes
        self.header = _npy_header(arrays[first]) if suffix == ".npy" else self._safetensors_header()
        self.nbytes = len(self.header) + size

    def write_rows(self, descriptor: int, name: str, rows: list[int], values: np.ndarray) -> None:
        array = self.arrays[name]
        total = array.shape[array.row_dim]
        by_outer = values.reshape(-1, len(rows), math.prod(array.shape[array.row_dim + 1 :]))
        for outer, block in enumerate(by_outer):
            for row, value in zip(rows, block, strict=True):
                data = np.ascontiguousarray(value, array.dtype).data.cast("B")
                at = len(self.header) + self._starts[name] + (outer * total + row) * len(data)
                while data:
                    written = os.pwrite(descriptor, data, at)
                    data, at = data[written:], at + written

    def _safetensors_header(self) -> bytes:
        entries: dict[str, object] = {"__metadata__": {"format_version": FORMAT_VERSION}}
        for name, array in self.arrays.items():
            span = [self._starts[name], self._starts[name] + array.nbytes]
            entries[name] = {"dtype": _SAFETENSORS_TYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
        text = json.dumps(entries).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text


def _npy_header(array: ArrayType) -> bytes:
    description = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(header := io.BytesIO(), description)
    return header.getvalue()
