"""Attention in ggml's plain ops. Unlike our kernels it stores the scores, but ggml's fused one rounds to F16."""

import functools

import numpy as np

from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.common import only_nan
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Attention
from meta_backend.ir.primitives.attention import Span

_LARGEST = float(np.finfo(np.float32).max)


def attention(b: Builder, node: Node, op: Attention) -> Pointer:
    results = [_attend(b, op, op.named(node.inputs), start, span) for start, span in op.with_starts()]
    return functools.reduce(lambda first, second: gg.concat(b.ctx, first, second, 2), results)


def _attend(b: Builder, op: Attention, operands: dict[str, Value], start: int, span: Span) -> Pointer:
    ctx = b.ctx

    def by_head(x: Value, first: int, count: int) -> Pointer:
        return gg.cont(ctx, gg.permute(ctx, _block(b, x, (0, first, 0, 0), (None, count, None, None)), 0, 2, 1, 3))

    def product(matrix: Pointer, x: Pointer) -> Pointer:
        gg.mul_mat_set_prec(result := gg.mul_mat(ctx, matrix, x), PRECISION_F32)
        return result

    query = by_head(operands["query"], start, span.queries)
    key, value = (by_head(operands[name], span.first_key, span.keys) for name in ("key", "value"))
    scores = gg.scale_bias(ctx, product(key, query), op.scale, 0)
    if mask := operands.get("mask"):
        first, count = (start, span.queries) if mask.shape[2] > 1 else (0, 1)
        block = _block(b, mask, (0, 0, first, span.first_key), (None, None, count, span.keys))
        scores = gg.add(ctx, scores, gg.cont(ctx, block))
    for bias in _biases(b, op, operands.get("relative_bias"), span):
        scores = gg.add(ctx, scores, bias)
    mixed = product(gg.cont(ctx, gg.transpose(ctx, value)), _weights(b, scores, op.blind_is_nan))
    return gg.cont(ctx, gg.permute(ctx, mixed, 0, 2, 1, 3))


def _block(b: Builder, x: Value, starts: tuple[int, ...], sizes: tuple[int | None, ...]) -> Pointer:
    """A view of a tensor of four dimensions. None stands for a whole one."""
    strides = [F32.nbytes(x.shape[dim + 1 :]) for dim in range(4)]
    shape = [size or whole for size, whole in zip(sizes, x.shape, strict=True)]
    offset = sum(start * stride for start, stride in zip(starts, strides, strict=True))
    return gg.view_4d(b.ctx, b.tensors[x], *shape[::-1], *strides[2::-1], offset)


def _biases(b: Builder, op: Attention, table: Value | None, span: Span) -> list[Pointer]:
    """What depends on a key's distance from the query, as squares that are made once for all layers."""
    square, biases = span._replace(first_key=0), []
    if op.causal or op.window:
        if (key := ("hidden", square, op.reach)) not in b.shared:
            b.shared[key] = b.constant(np.where(op.offsets(span)[1], np.float32(-np.inf), np.float32(0)))
        biases.append(b.shared[key])
    if table:
        if (by_table := (table, square)) not in b.shared:
            (length, heads), (offsets, _) = table.shape, op.offsets(span)
            indices = (offsets + length // 2).clip(0, length - 1).astype(np.int32).ravel()
            rows = gg.get_rows(b.ctx, b.tensors[table], b.constant(indices))
            b.shared[by_table] = b.reshape(gg.cont(b.ctx, gg.transpose(b.ctx, rows)), (heads, *offsets.shape))
        biases.append(b.shared[by_table])
    return biases


def _weights(b: Builder, scores: Pointer, blind_is_nan: bool) -> Pointer:
    """The softmax. Hidden keys are kept finite and zeroed afterwards, or a query that sees none would give NaN."""
    ctx = b.ctx
    is_seen = gg.step(ctx, gg.scale_bias(ctx, scores, 0.25, _LARGEST / 2))
    # The clamp works in place and loses NaN.
    finite = gg.clamp(ctx, gg.scale_bias(ctx, scores, 1, 0), -_LARGEST, _LARGEST)
    weights = gg.add(ctx, gg.mul(ctx, gg.soft_max(ctx, finite), is_seen), only_nan(b, scores))
    totals = gg.sum_rows(ctx, weights)
    return gg.div(ctx, weights, totals if blind_is_nan else gg.scale_bias(ctx, totals, 1, 1e-30))
