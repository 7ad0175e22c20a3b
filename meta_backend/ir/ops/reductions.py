"""The ops that combine elements along dimensions. Those with `keepdims` take one dimension, several, or all."""

import math

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import BOOL, I32, TRUTHS
from meta_backend.ir.ops.arguments import Dims, one_dim, some_dims, takes_axis
from meta_backend.ir.ops.layout import reshape
from meta_backend.ir.ops.math import exp, log, negative, square, where
from meta_backend.ir.ops.types import computes_in_float32, converted, dtype_of, floats, widened
from meta_backend.ir.primitives import Reduce, Scan, Softmax
from meta_backend.ir.primitives.layout import pick
from meta_backend.ir.primitives.reductions import Reduction
from meta_backend.ir.runs import Run, padding
from meta_backend.ir.tensor import Tensor, apply, graph_of

_MOST_ARGMAX_CANDIDATES = 1 << 24


def _reduced(function: Reduction, x: Tensor, dim: Dims, keepdims: bool) -> Tensor:
    graph_of(x)
    dims = some_dims(function, x.shape, dim)
    kept = [1 if each in dims else size for each, size in enumerate(x.shape) if keepdims or each not in dims]
    for each in sorted(dims, reverse=True):
        size = x.shape[each]
        if function == "max" and not size:
            raise InputError(f"max: dimension {each} of shape {x.shape} is empty")
        if dtype_of(x) is I32:  # the end of a scan, because devices add their partial results as floats
            x = pick([apply(Scan(function, each), x)], each, (Run(size - 1, 1) if size else padding(1),))
        else:
            x = apply(Reduce(function, each), x)
    return reshape(x, kept)


@takes_axis
@computes_in_float32
def sum(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The sum over one dimension, several, or all."""
    return _reduced("sum", x, dim, keepdims)


@takes_axis
@computes_in_float32
def mean(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The mean over one dimension, several, or all."""
    x = widened(x, graph_of(x))
    count = math.prod(x.shape[each] for each in some_dims("mean", x.shape, dim))
    return sum(x, dim, keepdims) * (1 / count if count else math.nan)


@takes_axis
@computes_in_float32
def var(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The mean squared distance from the mean."""
    return mean(square(x - mean(x, dim, keepdims=True)), dim, keepdims)


@takes_axis
@computes_in_float32
def max(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The largest along one dimension, several, or all."""
    return _reduced("max", x, dim, keepdims)


@takes_axis
@computes_in_float32
def min(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The smallest along one dimension, several, or all."""
    graph_of(x)
    if dtype_of(x) is I32:  # `-x` would overflow on the least integer
        return -1 - max(-1 - x, dim, keepdims)
    smallest = -max(negative(x), dim, keepdims)
    return converted(smallest, dtype_of(x)) if dtype_of(x) in TRUTHS else smallest


@takes_axis
@computes_in_float32
def argmax(x: Tensor, dim: int | None = None, keepdims: bool = False) -> Tensor:
    """The position of the first largest element along `dim`, or in the flattened tensor. NaN counts as the largest."""
    graph_of(x)
    if dim is None:
        return reshape(argmax(reshape(x, -1), 0), (1,) * x.ndim if keepdims else ())
    dim = one_dim("argmax", x.shape, dim)
    size = x.shape[dim]
    if not 0 < size <= _MOST_ARGMAX_CANDIDATES:
        raise InputError(
            f"argmax: dimension {dim} of shape {x.shape} must have 1 to {_MOST_ARGMAX_CANDIDATES:,} elements"
        )
    # Two maxima, so that of a split dimension only each device's best is exchanged.
    is_best = (x == max(x, dim, keepdims=True)) | (x != x)
    from_the_end = np.arange(size, 0, -1, dtype=np.float32).reshape(-1, *[1] * (x.ndim - 1 - dim))
    return converted(size - max(where(is_best, from_the_end, 0), dim, keepdims), I32)


@takes_axis
@computes_in_float32
def cumsum(x: Tensor, dim: int | None = None) -> Tensor:
    """The running sum along `dim`, or of the flattened tensor. Booleans give integers."""
    graph_of(x)
    if dim is None:
        x, dim = reshape(x, -1), 0
    return apply(Scan("sum", one_dim("cumsum", x.shape, dim)), converted(x, I32) if dtype_of(x) is BOOL else x)


@takes_axis
@computes_in_float32
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    x = floats("softmax", graph_of(x), x)
    if one_dim("softmax", x.shape, dim) == x.ndim - 1 or not x.size:
        return apply(Softmax(), x)
    powers = exp(x - max(x, dim, keepdims=True))
    return powers / sum(powers, dim, keepdims=True)


@takes_axis
@computes_in_float32
def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`log(softmax(x))` along `dim`, in a form that stays exact for unlikely elements."""
    x = floats("log_softmax", graph_of(x), x)
    if not x.shape[one_dim("log_softmax", x.shape, dim)]:
        return x
    shifted = x - max(x, dim, keepdims=True)
    return shifted - log(sum(exp(shifted), dim, keepdims=True))
