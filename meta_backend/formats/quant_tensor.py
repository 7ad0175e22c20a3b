"""A tensor in one of ggml's types, byte for byte."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from meta_backend.errors import InputError
from meta_backend.formats.converted_tensor import read_floats
from meta_backend.formats.lazy_tensor import ArrayTensor
from meta_backend.graph.arrays import as_numpy, is_real
from meta_backend.graph.dtypes import WEIGHT_TYPES, DType, Shape
from meta_backend.graph.ir import MAX_DIMS
from meta_backend.native import ggml
from meta_backend.native.ggml import gg

_Q4_1_BLOCK = np.dtype([("d", "<f2"), ("m", "<f2"), ("qs", "u1", 16)])
# Below this, no type's F16 scales can overflow.
_SAFE_MAGNITUDE = 1000


def _checked(format: str, shape: Sequence[int]) -> DType:
    if not isinstance(format, str) or format.upper() not in WEIGHT_TYPES:
        raise InputError(f"the format {format!r} is unknown; choose from {', '.join(WEIGHT_TYPES).lower()}")
    dtype = WEIGHT_TYPES[format.upper()]
    if not 1 <= len(shape) <= MAX_DIMS or not all(isinstance(size, numbers.Integral) and size >= 0 for size in shape):
        raise InputError(f"the shape is {tuple(shape)}; it must have 1 to {MAX_DIMS} dimensions")
    if shape[-1] % dtype.block:
        raise InputError(
            f"{format} has blocks of {dtype.block}, but the last dimension of {tuple(shape)} is no multiple of that; "
            f"pad it to {-(-shape[-1] // dtype.block) * dtype.block}, or choose a format with smaller blocks"
        )
    return dtype


class QuantTensor:
    """It never changes, and can be a weight of `Mesh.compile`. `data` is bytes as ggml and GGUF lay them out."""

    def __init__(self, data: Any, format: str, shape: Sequence[int]) -> None:
        dtype, shape = _checked(format, shape), tuple(map(int, shape))
        try:
            raw = np.frombuffer(memoryview(data).tobytes(), np.uint8)
        except TypeError:
            raise InputError(f"a QuantTensor is made of bytes, not {type(data).__name__}; use quantize") from None
        if raw.size != dtype.nbytes(shape):
            raise InputError(f"{format} of shape {shape} takes {dtype.nbytes(shape)} bytes, not {raw.size}")
        self._stored = ArrayTensor.from_bytes(raw, shape, dtype)

    @staticmethod
    def quantize(array: ArrayLike, format: str) -> "QuantTensor":
        """With ggml's own quantizer, along the last dimension. `format` is a name such as "q4_1" or "q6_k"."""
        values = as_numpy(array, "the array to quantize")
        if not is_real(values) or values.dtype == bool:
            raise InputError(f"quantize takes an array of numbers, not of {values.dtype}")
        dtype = _checked(format, values.shape)
        if gg.quantize_requires_imatrix(dtype.ggml_type):
            raise InputError(f"{format} needs an importance matrix; quantize with llama.cpp and pass in its bytes")
        if not values.size:
            return QuantTensor(b"", format, values.shape)
        largest = max(-float(values.min()), float(values.max())) if dtype.block > 1 else 0
        if not largest <= np.finfo(np.float32).max:
            raise InputError(f"the array holds {largest}, which {format} cannot store")
        data = ggml.quantize(values.reshape(-1, values.shape[-1]), dtype.ggml_type)
        result = QuantTensor(data, format, values.shape)
        with np.errstate(all="ignore"):
            if largest > _SAFE_MAGNITUDE and not np.isfinite(result.dequantize()).all():
                raise InputError(f"the array reaches {largest:g}, too much for {format}'s F16 scales; scale it down")
        return result

    @property
    def format(self) -> str:
        return self._stored.type.dtype.name.lower()

    @property
    def shape(self) -> Shape:
        return self._stored.type.shape

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._stored.data.nbytes

    @property
    def qs(self) -> np.ndarray:
        """Q4_1's codes, [..., blocks, 16]: byte j has element j in its low half, and element j + 16 in its high."""
        return self._field("qs")

    @property
    def d(self) -> np.ndarray:
        """Q4_1's scales, [..., blocks] of float16. An element is `d * code + m`."""
        return self._field("d")

    @property
    def m(self) -> np.ndarray:
        """Q4_1's minimums, [..., blocks] of float16."""
        return self._field("m")

    def tobytes(self) -> bytes:
        return self._stored.data.tobytes()

    def dequantize(self, dtype: DTypeLike = np.float32) -> np.ndarray:
        values = read_floats(self._stored) if self.numel else np.empty(self.shape)
        try:
            return values.astype(dtype, casting="same_kind")
        except TypeError:
            raise InputError(f"dequantize gives floats such as float32 or float16, not {dtype!r}") from None

    def to(self, mesh: Any, placement: Any = None) -> "QuantTensor":
        """Put it on the devices, mirrored by default. Functions that take it as a weight then use that one copy."""
        if not hasattr(mesh, "_place"):
            raise InputError(f"to takes a Mesh, not {mesh!r}")
        return mesh._place(self, placement)

    def __repr__(self) -> str:
        return f"QuantTensor({self.format}{list(self.shape)})"

    def _field(self, name: str) -> np.ndarray:
        if self.format != "q4_1":
            raise _NoFieldError(f"only q4_1 has {name}, and this is {self.format}; use tobytes or dequantize")
        return self._stored.data.view(_Q4_1_BLOCK)[name]


class _NoFieldError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""
