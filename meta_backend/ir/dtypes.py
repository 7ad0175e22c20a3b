"""Element types. Numbers and block sizes are ggml's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Each exists once in a process, so types compare by identity."""

    name: str
    ggml_type: GGMLQuantizationType
    block: int
    """Elements that are stored together along the innermost dimension."""
    block_bytes: int

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _dtype(name: str) -> DType:
    ggml_type = GGMLQuantizationType[name]
    return DType(name, ggml_type, *GGML_QUANT_SIZES[ggml_type])


_FLOAT_NAMES = ("F32", "F16", "BF16")
_QUANT_NAMES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
_CODEBOOK_NAMES = ("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")

WEIGHT_TYPES = {name: _dtype(name) for name in _FLOAT_NAMES + _QUANT_NAMES + _CODEBOOK_NAMES}
QUANT_TYPES = {name: WEIGHT_TYPES[name] for name in _QUANT_NAMES}
"""The block formats that our own kernels decode. The IQ types are left to ggml."""
F32, F16, BF16 = (WEIGHT_TYPES[name] for name in _FLOAT_NAMES)
I32 = _dtype("I32")
BOOL = DType("BOOL", GGMLQuantizationType.F32, 1, 4)
"""Booleans. Devices store them as the floats 0 and 1, so that arithmetic can read them as they are."""
COUNT = DType("COUNT", GGMLQuantizationType.F32, 1, 4)
"""A sum of booleans. In arithmetic it is their number, and as a mask it is their `or`, as in NumPy."""
U8 = DType("U8", GGMLQuantizationType.I8, 1, 1)
"""Raw bytes in a file, which never reach a device."""
F8, I8 = (DType(name, GGMLQuantizationType.I8, 1, 1) for name in ("F8", "I8"))
"""The operands of 8-bit matmuls: floats with three bits of mantissa, and integers. Only passes make them."""
HALVES = (F16, BF16)
TRUTHS = (BOOL, COUNT)
_BY_NAME = WEIGHT_TYPES | {dtype.name: dtype for dtype in (I32, BOOL, COUNT, U8, F8, I8)}


def _named(name: str) -> DType:
    return _BY_NAME[name]


def is_float32(dtype: DType) -> bool:
    """Whether the elements are stored as float32, as booleans are too."""
    return dtype.ggml_type is GGMLQuantizationType.F32


def common_type(dtypes: Iterable[DType]) -> DType:
    """The type of a result whose elements are picked from tensors of these types, which must be stored alike."""
    found = set(dtypes)
    if len(found) == 1:
        return found.pop()
    if not all(map(is_float32, found)):
        raise TypeError(f"the types {' and '.join(sorted(map(str, found)))} need a cast")
    return F32 if F32 in found else COUNT


def numpy_type(dtype: DType) -> type[np.generic]:
    """The type in which NumPy holds such a tensor. It has no bfloat16, so that is a rounded float32."""
    return np.int32 if dtype is I32 else np.float16 if dtype is F16 else np.float32


def has_decoder(dtype: DType) -> bool:
    return dtype.block == 1 or dtype.name in QUANT_TYPES


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
