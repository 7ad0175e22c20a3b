"""Matrix products."""

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.ops.types import Operand, computes_in_float32, floats
from meta_backend.ir.primitives import Matmul
from meta_backend.ir.tensor import Tensor, apply, graph_of, value_of


@computes_in_float32
def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`, batched and broadcast as in NumPy. `x @ weight.T` keeps a quantized weight as it is."""
    graph = graph_of(a, b)
    left, right = floats("matmul", graph, a), floats("matmul", graph, b)
    problem = f"matmul: shapes {left.shape} and {right.shape}"
    if not (left.ndim and right.ndim) or left.shape[-1] != right.shape[-min(2, right.ndim)]:
        raise InputError(f"{problem} do not fit; they must be [..., rows, inner] and [..., inner, columns]")
    if right.ndim == 1:
        return matmul(left, right[:, None]).squeeze(-1)
    if left.ndim == 1 and right.ndim > 2:
        return matmul(left[None], right).squeeze(-2)
    try:
        np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    except ValueError:
        raise InputError(f"{problem} have leading dimensions that do not broadcast") from None
    return apply(Matmul(), left, right)


@computes_in_float32
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`, for `x` of [..., in] and `weight` of [out, in]."""
    graph = graph_of(x, weight, bias)
    data, matrix = floats("linear", graph, x), floats("linear", graph, weight)
    label = f"weight {value_of(matrix).name!r}" if value_of(matrix).name else "the weight"
    if matrix.ndim != 2 or data.shape[-1:] != matrix.shape[1:]:
        raise InputError(
            f"linear: x has shape {data.shape} and {label} has {matrix.shape}; x must be [..., in] and the weight "
            "[out, in]"
        )
    product = apply(Matmul(transposed=True), data, matrix)
    if bias is None:
        return product
    offset = floats("linear", graph, bias)
    if offset.shape != matrix.shape[:1]:
        raise InputError(f"linear: the bias has shape {offset.shape}, but {label} needs {matrix.shape[:1]}")
    # An op of its own, so that a partial sum is reduced across devices before the bias joins it, once.
    return product + offset
