"""The lowering for a device that has only ggml's kernels. What it lacks is decomposed, or runs on the host."""

import functools
import math
from collections.abc import Callable
from typing import Any

from meta_backend.backends.backend import ne
from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml import common
from meta_backend.backends.ggml.lower_attention import attention
from meta_backend.backends.ggml.lower_conv import conv, takes_conv
from meta_backend.backends.ggml.lower_slices import filled, slice_along, takes_slice
from meta_backend.backends.lowering import Lowering, LowerOp
from meta_backend.compat import ggml
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir import primitives
from meta_backend.ir.dtypes import BF16, BOOL, F32, I32, Shape, is_float32
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK

# ggml's tanh GELU and quick GELU are left out: on a CPU they go through F16 tables.
_UNARY = {name: name for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "elu", "silu")}
_UNARY |= {"gelu": "gelu_erf"}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_RELUS = ("relu", "leaky_relu")
_EXTREMES = ("maximum", "minimum")
HOST_FUNCTIONS = frozenset(
    ("erf", "power", "floor_divide", "remainder", "greater", "greater_equal", "equal", "not_equal")
)
"""The element-wise functions that ggml lacks. They run on the host, as does all arithmetic on integers."""
HOST_OPS = (primitives.Pool, primitives.Scan)


def _broadcast(b: Builder, value: Value, shape: Shape) -> Pointer:
    return b.tensors[value] if ne(value.shape) == ne(shape) else gg.repeat_4d(b.ctx, b.tensors[value], *ne(shape))


def _select(b: Builder, takes_second: Pointer, first: Pointer, second: Pointer, shape: Shape) -> Pointer:
    """Each element is looked up in a table of its two candidates. A mask as a factor would turn infinity into NaN."""
    count = math.prod(shape)
    pairs = gg.concat(b.ctx, b.reshape(first, (count, 1, 1)), b.reshape(second, (count, 1, 1)), 1)
    rows = gg.cast(b.ctx, b.reshape(takes_second, (count, 1)), I32.ggml_type)
    return b.reshape(gg.get_rows(b.ctx, pairs, rows), shape)


def _extreme(b: Builder, node: Node, function: str) -> Pointer:
    ctx, shape = b.ctx, node.output.shape
    first, second = (_broadcast(b, value, shape) for value in node.inputs)
    lead = gg.sub(ctx, second, first) if function == "maximum" else gg.sub(ctx, first, second)
    chosen = _select(b, gg.step(ctx, lead), first, second, shape)
    return gg.add(ctx, gg.add(ctx, chosen, common.only_nan(b, first)), common.only_nan(b, second))


def _elementwise(b: Builder, node: Node, op: primitives.Elementwise) -> Pointer:
    x, shape = b.tensors[node.inputs[0]], node.output.shape
    if op.function in _UNARY:
        return getattr(gg, _UNARY[op.function])(b.ctx, x)
    if op.function in _RELUS:
        result = gg.relu(b.ctx, x) if op.parameter is None else gg.leaky_relu(b.ctx, x, op.parameter, False)
        return gg.add(b.ctx, result, common.only_nan(b, x))
    if op.function in _EXTREMES:
        return _extreme(b, node, op.function)
    if op.function == "where":
        condition, if_true, if_false = (_broadcast(b, value, shape) for value in node.inputs)
        return _select(b, condition, if_false, if_true, shape)
    # ggml broadcasts only the second operand.
    first, second = node.inputs
    if op.function in ("add", "multiply") and ne(first.shape) != ne(shape):
        first, second = second, first
    return getattr(gg, _BINARY[op.function])(b.ctx, _broadcast(b, first, shape), b.tensors[second])


def _transpose(b: Builder, node: Node, op: primitives.Transpose) -> Pointer:
    rank = len(op.dims)
    axes = [rank - 1 - op.dims.index(dim) for dim in reversed(range(rank))]
    return gg.cont(b.ctx, gg.permute(b.ctx, b.tensors[node.inputs[0]], *axes, *range(rank, KERNEL_RANK)))


def _lookup(b: Builder, node: Node, op: primitives.Lookup) -> Pointer:
    """An id whose row is not here looks up one that is, and is then zeroed."""
    ctx, count, table = b.ctx, math.prod(node.inputs[0].shape), b.tensors[node.inputs[1]]
    ids, terms, held = gg.cast(ctx, b.reshape(b.tensors[node.inputs[0]], (count,)), F32.ggml_type), [], 0
    for start, stop in op.rows(node.inputs[1]):
        local = gg.clamp(ctx, gg.scale_bias(ctx, ids, 1, held - start), held, held + stop - start - 1)
        # The halves are there because backends disagree on step(0).
        from_start = gg.step(ctx, gg.scale_bias(ctx, ids, 1, 0.5 - start))
        before_stop = gg.step(ctx, gg.scale_bias(ctx, ids, -1, stop - 0.5))
        mine = b.reshape(gg.mul(ctx, from_start, before_stop), (count, 1))
        terms.append(gg.mul(ctx, gg.get_rows(ctx, table, gg.cast(ctx, local, I32.ggml_type)), mine))
        held += stop - start
    return b.reshape(functools.reduce(lambda first, second: gg.add(ctx, first, second), terms), node.output.shape)


def _matmul(b: Builder, node: Node, op: primitives.Matmul) -> Pointer:
    left, right = node.inputs
    if op.is_linear(node):
        product = common.linear(b, node)
        if not common.loses_nan(b, node):
            return product
        return gg.add(b.ctx, product, common.only_nan(b, gg.sum_rows(b.ctx, b.tensors[left])))
    matrix = b.tensors[right] if op.transposed else gg.cont(b.ctx, gg.transpose(b.ctx, b.tensors[right]))
    if len(node.output.shape) == KERNEL_RANK and ne(right.shape)[3] < node.output.shape[0]:
        # Vulkan's matmul does not broadcast along the outermost dimension.
        matrix = gg.repeat_4d(b.ctx, matrix, *ggml.fields(matrix).ne[:3], node.output.shape[0])
    product = gg.mul_mat(b.ctx, matrix, _broadcast(b, left, node.output.shape[:-2] + left.shape[-2:]))
    gg.mul_mat_set_prec(product, PRECISION_F32)
    return product


def _norm(b: Builder, node: Node, op: primitives.Norm) -> Pointer:
    x, gain, *bias = b.operands(node.inputs)
    scaled = gg.mul(b.ctx, (gg.norm if op.centred else gg.rms_norm)(b.ctx, x, op.eps), gain)
    return gg.add(b.ctx, scaled, *bias) if bias else scaled


_OPS: dict[type[Op], LowerOp] = {
    **common.COMMON_OPS,
    primitives.Attention: attention,
    primitives.Cast: lambda b, node, op: gg.cast(b.ctx, b.tensors[node.inputs[0]], op.dtype.ggml_type),
    primitives.Conv: conv,
    primitives.Elementwise: _elementwise,
    primitives.Lookup: _lookup,
    primitives.Matmul: _matmul,
    primitives.Norm: _norm,
    primitives.Reduce: common.sum_along,
    primitives.Slice: slice_along,
    primitives.Transpose: _transpose,
    primitives.Zeros: lambda b, node, op: filled(b, 0, op.shape),
}


def _is_float32(node: Node) -> bool:
    return all(is_float32(value.dtype) for value in (*node.inputs, node.output))


def _takes_elementwise(node: Node, op: primitives.Elementwise) -> bool:
    if op.function == "where":  # its condition becomes an index, so it must be 0 or 1
        return node.inputs[0].dtype is BOOL and _is_float32(node)
    return op.function in (*_UNARY, *_BINARY, *_RELUS, *_EXTREMES) and _is_float32(node)


# For the ops of which it takes only some nodes, which those are.
_LIMITS: dict[type[Op], Callable[[Node, Any], bool]] = {
    primitives.Attention: lambda node, op: "relative_keys" not in op.extras,
    # ggml's cast to integers does not saturate. Vulkan's to BF16 rounds some NaNs to zero.
    primitives.Cast: lambda node, op: op.dtype not in (I32, BF16),
    primitives.Conv: takes_conv,
    primitives.Elementwise: _takes_elementwise,
    primitives.Reduce: lambda node, op: op.function == "sum",
    primitives.Slice: takes_slice,
    primitives.Transpose: lambda node, op: _is_float32(node),
    primitives.Zeros: lambda node, op: _is_float32(node),
}


def _supports(node: Node) -> bool:
    kind = type(node.op)
    return kind in _OPS and (kind not in _LIMITS or _LIMITS[kind](node, node.op))


GGML_LOWERING = Lowering(_OPS, _supports, passes=lambda kernels: ())
