"""Ops that bring numbers into the range of a small type. A backend's passes make them, so they have no rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import F8, F16, F32, I8, DType, TensorType, resized
from meta_backend.ir.graph import Op, Value
from meta_backend.ir.primitives.checks import require_float32

PEAKS = {F16: 16384.0, F8: 448.0, I8: 127.0}
"""For each type, what the largest magnitude of a row becomes."""
LEAST_SCALE = 1e-30
"""The scale of a row of zeros."""


def row_scales(x: np.ndarray, dtype: DType) -> np.ndarray:
    return np.maximum(np.abs(x).max(-1, keepdims=True) / np.float32(PEAKS[dtype]), np.float32(LEAST_SCALE))


def scaled_rows(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Each row over its scale, rounded to `dtype`, as float32."""
    x = x / row_scales(x, dtype)
    if dtype is F8:
        # It has four significant bits, and no exponent below that of 1/64.
        step = np.ldexp(np.float32(1), np.maximum(np.frexp(x)[1], -5) - 4)
        return np.rint(x / step) * step
    return np.rint(x) if dtype is I8 else x.astype(np.float16).astype(np.float32)


def product_scale(row_sums: np.ndarray) -> float:
    """The divisor that keeps a matrix's products within F16's range, when its input comes from `scaled_rows`.

    `row_sums` has the sum of each row's magnitudes. The scale is a power of two, so that the parts of a split matrix
    round as the whole does, although each has its own.
    """
    largest = row_sums.max(initial=LEAST_SCALE, where=np.isfinite(row_sums))
    return 2.0 ** math.floor(math.log2(largest))


def weight_scales(weight: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype is F16:
        return np.array([product_scale(np.abs(weight).sum(-1))], np.float32)
    return row_scales(weight, dtype)[:, 0]


def scaled_weight(weight: np.ndarray, dtype: DType) -> np.ndarray:
    """A matrix over its `WeightScales`. In F16 it loses nothing by that, because the matmul divides its sums."""
    return weight / weight_scales(weight, dtype) if dtype is F16 else scaled_rows(weight, dtype)


@dataclass(frozen=True)
class Quantize(Op):
    """The rows of x in `dtype`, and for each the scale that it must be multiplied by to give x again."""

    NAME = "quantize"
    dtype: DType

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require_float32(x)
        return [TensorType(x.shape, self.dtype), TensorType(resized(x.shape, len(x.shape) - 1, 1), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [scaled_rows(arrays[0], self.dtype), row_scales(arrays[0], self.dtype)]


@dataclass(frozen=True)
class WeightScales(Op):
    """The scales of a matrix that a matmul reads in `dtype`. A device works them out as it loads the matrix.

    In 8 bits, each row has its own. In F16, the whole matrix has its `product_scale`.
    """

    NAME = "weight_scales"
    dtype: DType

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType((1,) if self.dtype is F16 else operands[0].shape[:1], F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [weight_scales(arrays[0], self.dtype)]
