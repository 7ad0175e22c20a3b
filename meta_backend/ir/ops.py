"""The ops that most models need. Every op checks its shapes, because ggml aborts the process on a bad one."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_numpy, is_real
from meta_backend.ir.dtypes import F32, I32
from meta_backend.ir.graph import Graph, Meaning, Role, Value
from meta_backend.ir.tracing import NONE_IS_NO_NUMBER, Tensor, graph_of, record, value_of

Operand = Tensor | ArrayLike


def constant_array(data: object) -> np.ndarray:
    """An operand that is not traced, as an array of booleans, integers or floats."""
    if data is None:
        raise InputError(NONE_IS_NO_NUMBER)
    if isinstance(data, numbers.Real) and not isinstance(data, numbers.Integral):
        return np.asarray(float(data))
    array = as_numpy(data, "an operand")
    if array.dtype == object and all(isinstance(element, numbers.Real) for element in array.flat):
        return array.astype(np.float64)  # such as integers of over 64 bits
    if not is_real(array):
        found = f"an array of {array.dtype}" if array.ndim else type(data).__name__
        raise InputError(f"expected a tensor, an array or a number, not {found}")
    return array


def _constant(graph: Graph, data: Any, dtype: type[np.generic]) -> Value:
    given = constant_array(data)
    array = np.array(given, dtype=dtype, order="C")
    value = value_of(record(graph, "constant", (), array.shape, I32 if dtype is np.int32 else F32, data=array))
    if given.dtype == bool:
        value.meaning = Meaning.BOOLEAN
    return value


def floats(op: str, graph: Graph, operand: Operand, role: Role = Role.DENSE) -> Value:
    if not isinstance(operand, Tensor):
        return _constant(graph, operand, np.float32)
    value = value_of(operand, role)
    if value.dtype == I32:
        raise InputError(
            f"{op} needs floats, but {value.name or 'an operand'!r} holds integers; pass it as float32, "
            "or if it is a mask, as booleans"
        )
    return value


def unary(op: str, x: Tensor, **attrs: Any) -> Tensor:
    graph = graph_of(x)
    return record(graph, op, (floats(op, graph, x),), x.shape, **attrs)


def elementwise(op: str, *operands: Operand) -> Tensor:
    """With NumPy's broadcasting."""
    graph = graph_of(*operands)
    values = tuple(floats(op, graph, operand) for operand in operands)
    shapes = [value.shape for value in values]
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        raise InputError(f"{op}: shapes {' and '.join(map(str, shapes))} do not broadcast") from None
    return record(graph, op, values, shape)


def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`, with NumPy's broadcasting."""
    return elementwise("add", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    """`a * b`, with NumPy's broadcasting."""
    return elementwise("multiply", a, b)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return unary("relu", x)


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU in its tanh form, which T5 1.1 was trained with."""
    return unary("gelu_tanh", x)


def gelu(x: Tensor) -> Tensor:
    """GELU in its exact form."""
    return unary("gelu", x)


def quick_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return unary("quick_gelu", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return unary("silu", x)


def as_tensor(operand: Operand, beside: Tensor) -> Tensor:
    return operand if isinstance(operand, Tensor) else constant(operand, beside)


def constant(data: ArrayLike, beside: Tensor) -> Tensor:
    """Floats that several ops of the same trace as `beside` share."""
    graph = graph_of(beside)
    return Tensor(graph, _constant(graph, data, np.float32))


def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of [..., in] and `weight` of [out, in]."""
    graph = graph_of(x, weight, bias)
    data, matrix = floats("linear", graph, x), floats("linear", graph, weight, Role.MATMUL)
    label = f"weight {matrix.name!r}" if matrix.name else "the weight"
    if len(matrix.shape) != 2 or data.shape[-1:] != matrix.shape[1:]:
        raise InputError(
            f"linear: x has shape {data.shape} and {label} has {matrix.shape}; x must be [..., in] and the weight "
            "[out, in]"
        )
    product = record(graph, "linear", (data, matrix), (*data.shape[:-1], matrix.shape[0]))
    if bias is None:
        return product
    offset = floats("linear", graph, bias)
    if offset.shape != matrix.shape[:1]:
        raise InputError(f"linear: the bias has shape {offset.shape}, but {label} needs {matrix.shape[:1]}")
    # An op of its own, so that a partial sum is reduced across devices before the bias joins it, once.
    return record(graph, "add", (value_of(product), offset), product.shape)


def embedding(ids: Operand, table: Tensor) -> Tensor:
    """`table[ids]`, for integer `ids` and a `table` of [rows, width]."""
    graph = graph_of(ids, table)
    rows = floats("embedding", graph, table, Role.TABLE)
    if len(rows.shape) != 2:
        raise InputError(f"embedding: the table has shape {rows.shape}; it must be [rows, width]")
    if isinstance(ids, Tensor):
        index = value_of(ids)
        if index.dtype != I32:
            raise InputError("embedding: ids must be integers; pass an int32 or int64 array")
    else:
        check_ids("ids", constant_array(ids), rows.shape[0])
        index = _constant(graph, ids, np.int32)
    return record(graph, "embedding", (index, rows), (*index.shape, rows.shape[1]))


def check_ids(name: str, ids: np.ndarray, limit: int) -> None:
    if ids.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers, not {ids.dtype}")
    outside = np.flatnonzero((ids < 0) | (ids >= limit))
    if outside.size:
        raise InputError(f"{name} holds {ids.flat[outside[0]]}, but the table only has rows 0 to {limit - 1}")


def rms_norm(x: Tensor, weight: Operand | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    graph = graph_of(x, weight)
    data = floats("rms_norm", graph, x)
    gain = floats("rms_norm", graph, np.ones(data.shape[-1:]) if weight is None else weight)
    if not data.shape or gain.shape != data.shape[-1:]:
        raise InputError(f"rms_norm: x has shape {data.shape}, so the weight needs {data.shape[-1:]}, not {gain.shape}")
    return record(graph, "rms_norm", (data, gain), data.shape, eps=checked_eps("rms_norm", eps))


def checked_eps(op: str, eps: float) -> float:
    if not (isinstance(eps, numbers.Real) and eps >= 0):
        raise InputError(f"{op}: eps must be zero or more, not {eps}")
    return float(eps)


def layer_norm(x: Tensor, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension."""
    graph = graph_of(x, weight, bias)
    data = floats("layer_norm", graph, x)
    gain = floats("layer_norm", graph, np.ones(data.shape[-1:]) if weight is None else weight)
    offset = floats("layer_norm", graph, np.zeros(data.shape[-1:]) if bias is None else bias)
    if not data.shape or not gain.shape == offset.shape == data.shape[-1:]:
        raise InputError(f"layer_norm: x has shape {data.shape}, so the weight and bias need {data.shape[-1:]}")
    return record(graph, "layer_norm", (data, gain, offset), data.shape, eps=checked_eps("layer_norm", eps))


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The same elements in a new shape. One size may be -1."""
    graph, data = graph_of(x), value_of(x)
    if shape is None:  # NumPy would take it for -1
        raise InputError("reshape: the shape is None; give whole numbers")
    try:
        result = np.broadcast_to(np.uint8(0), (math.prod(data.shape),)).reshape(shape).shape
    except (TypeError, ValueError):
        raise InputError(f"reshape: cannot turn shape {data.shape} into {shape}") from None
    return x if result == x.shape else record(graph, "reshape", (data,), result, data.dtype)
