"""NumPy's arithmetic, comparisons, logic, reductions and matmul."""

import builtins
import math
import numbers

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import ops
from meta_backend.ir.arguments import Dims, one_dim, resized, some_dims, takes_axis
from meta_backend.ir.dtypes import I32
from meta_backend.ir.graph import Meaning
from meta_backend.ir.ops import Operand, elementwise, floats, unary
from meta_backend.ir.tracing import Tensor, graph_of, record, value_of


def subtract(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    difference = elementwise("subtract", a, b)
    if isinstance(a, int) and a == 1 and isinstance(b, Tensor) and b._source.meaning is Meaning.BOOLEAN:
        difference._source.meaning = Meaning.BOOLEAN  # `1 - mask` is a common way to write `~mask`
    return difference


def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`."""
    return elementwise("divide", a, b)


def power(a: Operand, b: Operand) -> Tensor:
    """`a ** b`."""
    if isinstance(a, Tensor) and isinstance(b, numbers.Real) and b in (0.5, 2, 3):
        return sqrt(a) if b == 0.5 else a * a if b == 2 else a * a * a
    return elementwise("power", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair."""
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair."""
    return elementwise("minimum", a, b)


def _comparable(operand: Operand) -> Operand:
    """Ids can be compared, as floats. That is exact up to 2 ** 24."""
    if isinstance(operand, Tensor) and operand._source.dtype == I32:
        return record(graph_of(operand), "to_float", (value_of(operand),), operand.shape)
    return operand


def greater(a: Operand, b: Operand) -> Tensor:
    return elementwise("greater", _comparable(a), _comparable(b))


def greater_equal(a: Operand, b: Operand) -> Tensor:
    return elementwise("greater_equal", _comparable(a), _comparable(b))


def equal(a: Operand, b: Operand) -> Tensor:
    a, b = _comparable(a), _comparable(b)
    return greater_equal(a, b) * greater_equal(b, a)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return 1 - equal(a, b)


def _booleans(symbol: str, operand: Operand, beside: Tensor) -> Tensor:
    """`operand` as zeros and ones."""
    tensor = ops.as_tensor(operand, beside)
    if tensor._source.meaning is Meaning.NUMBER:
        raise InputError(f"`{symbol}` needs booleans, but an operand holds numbers; compare it first, as in `x != 0`")
    return tensor if tensor._source.meaning is Meaning.BOOLEAN else greater(tensor, 0)


def logical_not(x: Tensor) -> Tensor:
    return 1 - _booleans("~", x, x)


def logical_and(a: Tensor, b: Operand) -> Tensor:
    return _booleans("&", a, a) * _booleans("&", b, a)


def logical_or(a: Tensor, b: Operand) -> Tensor:
    return maximum(_booleans("|", a, a), _booleans("|", b, a))


def logical_xor(a: Tensor, b: Operand) -> Tensor:
    return not_equal(_booleans("^", a, a), _booleans("^", b, a))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is true or not zero, and elsewhere `b`."""
    return elementwise("where", _comparable(condition), a, b)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x`, but at least `low` and at most `high`."""
    graph_of(x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return ops.multiply(x, -1)


def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return ops.multiply(x, x)


def abs(x: Tensor) -> Tensor:
    """The magnitude."""
    return unary("abs", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return unary("sqrt", x)


def exp(x: Tensor) -> Tensor:
    """e to the power of `x`."""
    return unary("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return unary("log", x)


def sin(x: Tensor) -> Tensor:
    """The sine."""
    return unary("sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return unary("cos", x)


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return unary("erf", x)


def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return ops.relu(x) + log(1 + exp(-abs(x)))


def _kept_or_dropped(result: Tensor, shape: tuple[int, ...], dims: list[int], keepdims: bool) -> Tensor:
    return ops.reshape(result, [1 if d in dims else size for d, size in enumerate(shape) if keepdims or d not in dims])


@takes_axis
def sum(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The sum over one dimension, several, or all."""
    graph, total = graph_of(x), x
    dims = some_dims("sum", x.shape, dim)
    for each in sorted(dims, reverse=True):
        shape = total.shape[:each] + total.shape[each + 1 :]
        total = record(graph, "sum", (floats("sum", graph, total),), shape, dim=each)
    return _kept_or_dropped(total, x.shape, dims, keepdims)


@takes_axis
def mean(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The mean over one dimension, several, or all."""
    graph_of(x)
    count = math.prod(x.shape[each] for each in some_dims("mean", x.shape, dim))
    return sum(x, dim, keepdims) * (1 / count if count else math.nan)


@takes_axis
def var(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The mean squared distance from the mean."""
    return mean(square(x - mean(x, dim, keepdims=True)), dim, keepdims)


@takes_axis
def max(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The largest along one dimension, several, or all."""
    graph, top = graph_of(x), x
    dims = some_dims("max", x.shape, dim)
    for each in sorted(dims, reverse=True):
        if not x.shape[each]:
            raise InputError(f"max: dimension {each} of shape {x.shape} is empty")
        top = record(graph, "max", (floats("max", graph, top),), resized(top.shape, each, 1), dim=each)
    return _kept_or_dropped(top, x.shape, dims, keepdims)


@takes_axis
def min(x: Tensor, dim: Dims = None, keepdims: bool = False) -> Tensor:
    """The smallest along one dimension, several, or all."""
    smallest = -max(negative(x), dim, keepdims)
    smallest._source.meaning = x._source.meaning
    return smallest


@takes_axis
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
    graph_of(x)
    if one_dim("softmax", x.shape, dim) == x.ndim - 1 or not x.size:
        return unary("softmax", x)
    powers = exp(x - max(x, dim, keepdims=True))
    return powers / sum(powers, dim, keepdims=True)


def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, batched and broadcast as in NumPy. `x @ weight.T` keeps a quantized weight as it is."""
    graph = graph_of(a, b)
    beside = a if isinstance(a, Tensor) else b
    assert isinstance(beside, Tensor)
    left, right = ops.as_tensor(a, beside), ops.as_tensor(b, beside)
    problem = f"matmul: shapes {left.shape} and {right.shape}"
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-builtins.min(2, right.ndim)]:
        raise InputError(f"{problem} do not fit; they must be [..., rows, inner] and [..., inner, columns]")
    if right.ndim == 1:
        return ops.reshape(matmul(left, ops.reshape(right, (len(right), 1))), left.shape[:-1])
    if right._flipped is not None and right.ndim == 2:
        return ops.linear(left, right._flipped)
    if left.ndim == 1:
        return ops.reshape(matmul(left[None], right), right.shape[:-2] + right.shape[-1:])
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise InputError(f"{problem} have leading dimensions that do not broadcast") from None
    flipped = right._flipped is not None
    operands = (
        floats("matmul", graph, left),
        floats("matmul", graph, right if right._flipped is None else right._flipped),
    )
    return record(graph, "matmul", operands, (*batch, left.shape[-2], right.shape[-1]), flipped=flipped)
