"""Element types. Numbers and block sizes are ggml's."""

import math
from dataclasses import dataclass

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

Shape = tuple[int, ...]


@dataclass(frozen=True)
class DType:
    name: str
    ggml_type: GGMLQuantizationType
    block: int
    """Elements that are stored together along the innermost dimension."""
    block_bytes: int

    def nbytes(self, shape: Shape) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    def __str__(self) -> str:
        return self.name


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
"""Tells the tracer that an input or a weight holds booleans. In the graph they are F32."""
U8 = DType("U8", GGMLQuantizationType.I8, 1, 1)
"""Raw bytes in a file, which never reach a device."""


def has_decoder(dtype: DType) -> bool:
    return dtype.block == 1 or dtype.name in QUANT_TYPES


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType
