"""A tensor in one of ggml's types, byte for byte."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from meta_backend.compat import ggml
from meta_backend.compat.ggml import gg
from meta_backend.errors import InputError
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.arrays import as_numpy, is_real
from meta_backend.ir.dtypes import WEIGHT_TYPES, DType, Shape

_MOST_DIMS = 4  # as in ggml
_Q4_1_BLOCK = np.dtype([("d", "<f2"), ("m", "<f2"), ("qs", "u1", 16)])
# Below this, no type's F16 scales can overflow.
_SAFE_MAGNITUDE = 1000

_Placed = TypeVar("_Placed", covariant=True)


class _Mesh(Protocol[_Placed]):
    """`mb.Mesh`, which lies in a higher layer."""

    def _place(self, tensor: "QuantTensor", placement: Any) -> _Placed: ...


def _checked(format: str, shape: Sequence[int]) -> DType:
    if not isinstance(format, str) or format.upper() not in WEIGHT_TYPES:
        raise InputError(f"the format {format!r} is unknown; choose from {', '.join(WEIGHT_TYPES).lower()}")
    dtype = WEIGHT_TYPES[format.upper()]
    if not 1 <= len(shape) <= _MOST_DIMS or not all(isinstance(size, numbers.Integral) and size >= 0 for size in shape):
        raise InputError(f"the shape is {tuple(shape)}; it must have 1 to {_MOST_DIMS} dimensions")
    if shape[-1] % dtype.block:
        raise InputError(
            f"{format} has blocks of {dtype.block}, but the last dimension of {tuple(shape)} is no multiple of that; "
            f"pad it to {-(-shape[-1] // dtype.block) * dtype.block}, or choose a format with smaller blocks"
        )
    return dtype


class QuantTensor:
    """A tensor in one of ggml's formats. It never changes, and can be a weight of `Mesh.compile`.

    Args:
        data: Its bytes, as ggml and GGUF lay them out. They are copied. To start from floats, use `quantize`.
        format: A name such as "q4_1", "q6_k" or "bf16".
        shape: In NumPy order. Blocks lie along the last dimension.

    Raises:
        InputError: The format is unknown, or the shape does not fit its blocks or the bytes.

    Example:
        >>> q = mb.QuantTensor.quantize(np.ones((64, 256)), "q4_1")
        >>> mb.QuantTensor(q.tobytes(), "q4_1", (64, 256))
        QuantTensor(q4_1[64, 256])
    """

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
        """Quantize along the last dimension, with ggml's own quantizer.

        Args:
            array: A NumPy array, a torch tensor or nested lists, of one to four dimensions.
            format: A name such as "q4_1" or "q6_k".

        Returns:
            A tensor of the same shape.

        Raises:
            InputError: The last dimension is no multiple of the format's block, the format needs an importance
                matrix, or it cannot store a value, such as NaN.

        Example:
            >>> mb.QuantTensor.quantize(np.ones((64, 256)), "q4_1").nbytes
            10240
        """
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
        """Its name in lower case, such as "q4_1"."""
        return self._stored.type.dtype.name.lower()

    @property
    def shape(self) -> Shape:
        """Its sizes, in NumPy order."""
        return self._stored.type.shape

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The length of `tobytes()`."""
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
        """A copy of its bytes, as ggml and GGUF lay them out."""
        return self._stored.data.tobytes()

    def dequantize(self, dtype: DTypeLike = np.float32) -> np.ndarray:
        """The values that it stands for.

        Args:
            dtype: A float type of NumPy.

        Returns:
            A new array of its shape.

        Raises:
            InputError: `dtype` is not a float type.

        Example:
            >>> error = np.abs(q.dequantize() - original).max()
        """
        values = read_floats(self._stored) if self.numel else np.empty(self.shape)
        try:
            return values.astype(dtype, casting="same_kind")
        except TypeError:
            raise InputError(f"dequantize gives floats such as float32 or float16, not {dtype!r}") from None

    def to(self, mesh: _Mesh[_Placed], placement: Any = None) -> _Placed:
        """Put it on a mesh's devices. Functions that take the result as a weight share that one copy.

        Args:
            mesh: An `mb.Mesh`.
            placement: `mb.split(dim)`, a SplitState, or on a grid a tuple of them. By default it is mirrored.

        Returns:
            A QuantTensor that keeps this placement whatever a policy says, and has `explain`, `sleep` and `unload`.

        Raises:
            InputError: `mesh` is not a Mesh.
            PolicyError: The placement does not fit the tensor.
            DeviceError: The devices lack the memory.

        Example:
            >>> placed = q.to(mesh, mb.split(0))
        """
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
