"""Turns the LoRAs of one weight into the two matrices that the devices load for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.compat import ggml
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, Loadable
from meta_backend.ir.dtypes import F32, QUANT_TYPES, DType, TensorType

_Q5_1, _Q8_0 = QUANT_TYPES["Q5_1"], QUANT_TYPES["Q8_0"]


class LowRank(NamedTuple):
    """It adds `scale * up @ down` to a weight."""

    down: Loadable
    up: Loadable
    scale: float


def joined_factors(terms: Sequence[LowRank], weight: TensorType, is_exact: bool) -> tuple[ArrayTensor, ArrayTensor]:
    """One `down` and one `up` for all the terms, so that several LoRAs cost two products."""
    down = np.concatenate([read_floats(term.down) for term in terms])
    up = np.concatenate([read_floats(term.up) * np.float32(term.scale) for term in terms], axis=1)
    dtype = _type_beside(weight, is_exact)
    if dtype is not F32:
        down, up = _balanced(down, up)
        spare = -len(down) % dtype.block
        down, up = np.pad(down, ((0, spare), (0, 0))), np.pad(up, ((0, 0), (0, spare)))
    return _stored(down, dtype), _stored(up, dtype)


def _type_beside(weight: TensorType, is_exact: bool) -> DType:
    """At least as precise as the weight's, and with a kernel of about its speed."""
    if is_exact or len(weight.shape) > 2:
        return F32
    if weight.dtype.block == 1:
        return weight.dtype
    return _Q5_1 if _bits(weight.dtype) <= _bits(_Q5_1) else _Q8_0


def _bits(dtype: DType) -> float:
    return 8 * dtype.block_bytes / dtype.block


def _balanced(down: np.ndarray, up: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same product from factors of equal size. A trained `up` can be too small for a 16-bit float."""
    of_down, of_up = abs(down).max(1), abs(up).max(0)
    factor = np.sqrt(np.divide(of_up, of_down, out=np.zeros_like(of_up), where=of_down != 0))
    return down * factor[:, None], np.divide(up, factor, out=np.zeros_like(up), where=factor != 0)


def _stored(array: np.ndarray, dtype: DType) -> ArrayTensor:
    data = array if dtype is F32 else ggml.quantize(array, dtype.ggml_type)
    return ArrayTensor.from_bytes(data, array.shape, dtype)
