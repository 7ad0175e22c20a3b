"""The ops that every device leaves to ggml. Every result is contiguous, and no op is given an empty tensor."""

import math

from meta_backend.backends.backend import ne
from meta_backend.backends.builder import Builder
from meta_backend.backends.jobs import around
from meta_backend.backends.lowering import LowerOp
from meta_backend.compat import ggml
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.primitives import (
    Attention,
    Constant,
    Conv,
    Elementwise,
    GgmlOp,
    Lookup,
    Reduce,
    Reshape,
    Slice,
    Softmax,
)
from meta_backend.ir.primitives.attention import Span

MOST_SLICE_VIEWS = 8
"""A slice of more runs than this becomes a lookup of rows."""
MOST_SCORE_BYTES = 128 << 20
"""Attention in ggml's plain ops stores no more scores at once. Every Vulkan device can bind a tensor of this size."""
_TILE_ROWS = 64


def sum_along(b: Builder, node: Node, op: Reduce) -> Pointer:
    x, (outer, size, inner) = b.tensors[node.inputs[0]], around(node.inputs[0].shape, op.dim)
    if inner > 1:
        x = gg.cont(b.ctx, gg.transpose(b.ctx, b.reshape(x, (outer, size, inner))))
    return b.reshape(gg.sum_rows(b.ctx, b.reshape(x, (outer * inner, size))), node.output.shape)


def linear(b: Builder, node: Node) -> Pointer:
    x, weight = node.inputs
    product = gg.mul_mat(b.ctx, b.tensors[weight], b.reshape(b.tensors[x], (math.prod(x.shape[:-1]), x.shape[-1])))
    stored = b.weights.get(weight)
    if not (stored and stored.kernel) or stored.kernel.always_f32:
        gg.mul_mat_set_prec(product, PRECISION_F32)
    return b.reshape(product, node.output.shape)


def loses_nan(b: Builder, linear: Node) -> bool:
    """Whether ggml rounds this matmul's activations to integers, which turns NaN into a number."""
    weight = linear.inputs[1]
    stored = b.weights.get(weight)
    return bool(stored and stored.kernel and not stored.kernel.always_f32 and weight.dtype.block > 1)


def only_nan(b: Builder, tensor: Pointer) -> Pointer:
    """NaN where `tensor` is, and elsewhere 0. Adding it restores what an op of ggml's has lost."""
    return gg.scale_bias(b.ctx, gg.sigmoid(b.ctx, tensor), 0, 0)


def _as_the_user_built_it(b: Builder, node: Node, op: GgmlOp) -> Pointer:
    def as_type(tensor: Pointer, wanted: int) -> Pointer:
        return tensor if ggml.fields(tensor).type == wanted else gg.cast(b.ctx, tensor, wanted)

    operands = map(as_type, b.operands(node.inputs), op.operand_types)
    result = gg.new_tensor_4d(b.ctx, op.result_type, *ne(node.output.shape))
    ggml.make_op(result, op.code, op.parameters, dict(zip(op.slots, operands, strict=True)))
    return as_type(result, node.output.dtype.ggml_type)


COMMON_OPS: dict[type[Op], LowerOp] = {
    Constant: lambda b, node, op: b.constant(op.data),
    GgmlOp: _as_the_user_built_it,
    Reshape: lambda b, node, op: b.reshape(b.tensors[node.inputs[0]], op.shape),
    Softmax: lambda b, node, op: gg.soft_max(b.ctx, b.tensors[node.inputs[0]]),
}


def query_blocks(query: Value, span: Span) -> range:
    """The first query of each block that attends at once. The range's step is the size of a block."""
    batch, _, heads, _ = query.shape
    rows = max(MOST_SCORE_BYTES // max(F32.nbytes((batch, heads, span.keys)), 1), 1)
    return range(0, span.queries, rows - rows % _TILE_ROWS or rows)


def tensors_needed(node: Node) -> int:
    """At least as many as any backend creates for `node`: ggml aborts when a context is full."""
    op = node.op
    if isinstance(op, Attention):
        later_blocks = sum(len(query_blocks(node.inputs[0], span)[1:]) for span in op.spans)
        return 64 * len(op.spans) + (64 if op.extras or op.causal or op.window else 12) * later_blocks
    if isinstance(op, Conv):
        return 24 * node.inputs[1].shape[1] if op.channels_last else 24
    if isinstance(op, Lookup):
        return 16 * len(op.rows(node.inputs[1])) + 4
    if isinstance(op, Slice):
        return 8 * min(len(op.runs), MOST_SLICE_VIEWS) + 20
    if isinstance(op, Elementwise):
        return 24
    return 2 if isinstance(op, Reshape | Constant) else 16
