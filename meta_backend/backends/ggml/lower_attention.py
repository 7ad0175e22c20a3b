"""Attention in ggml's plain ops, since its fused one rounds to F16. It stores the scores of one block of queries."""

import functools
from collections.abc import Sequence

import numpy as np

from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.common import only_nan, query_blocks
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Attention
from meta_backend.ir.primitives.attention import Span

_LARGEST = float(np.finfo(np.float32).max)


def attention(b: Builder, node: Node, op: Attention) -> Pointer:
    operands, results = op.named(node.inputs), []

    @functools.cache
    def keys_and_values(first: int, count: int) -> tuple[Pointer, Pointer]:
        """As matrices for each head. The blocks that see the same keys share them."""
        key, value = (_rows(b, operands[name], first, count) for name in ("key", "value"))
        return gg.cont(b.ctx, gg.permute(b.ctx, key, 0, 2, 1, 3)), gg.cont(b.ctx, gg.permute(b.ctx, value, 1, 2, 0, 3))

    for start, span in op.with_starts():
        blocks = query_blocks(operands["query"], span)
        for first in blocks:
            block = op.narrowed(span, first, min(first + blocks.step, span.queries)) if blocks[1:] else span
            key, value = keys_and_values(block.first_key, block.keys)
            mixed = _product(b, value, _weights(b, op, operands, key, start + first, block))
            results.append(gg.cont(b.ctx, gg.permute(b.ctx, mixed, 0, 2, 1, 3)))
    return _joined(b, results)


def _joined(b: Builder, results: Sequence[Pointer]) -> Pointer:
    """They are joined in halves, so that the first is not copied once for each of the others."""
    if len(results) == 1:
        return results[0]
    half = len(results) // 2
    return gg.concat(b.ctx, _joined(b, results[:half]), _joined(b, results[half:]), 2)


def _product(b: Builder, matrix: Pointer, x: Pointer) -> Pointer:
    result = gg.mul_mat(b.ctx, matrix, x)
    gg.mul_mat_set_prec(result, PRECISION_F32)
    return result


def _weights(b: Builder, op: Attention, operands: dict[str, Value], key: Pointer, start: int, span: Span) -> Pointer:
    """The softmax of the scores of the span whose first query is in the row `start`."""
    ctx = b.ctx
    query = gg.cont(ctx, gg.permute(ctx, _rows(b, operands["query"], start, span.queries), 0, 2, 1, 3))
    scores = _product(b, key, gg.scale_bias(ctx, query, op.scale, 0))
    biases = _biases(b, op, operands.get("relative_bias"), span)
    if mask := operands.get("mask"):
        first, count = (start, span.queries) if mask.shape[2] > 1 else (0, 1)
        biases.insert(0, gg.cont(ctx, _block(b, mask, (0, 0, first, span.first_key), (None, None, count, span.keys))))
    if not biases:
        return gg.soft_max(ctx, scores)
    for bias in biases:
        scores = gg.add(ctx, scores, bias)
    return _masked_softmax(b, scores, op.blind_is_nan)


def _rows(b: Builder, x: Value, first: int, count: int) -> Pointer:
    return _block(b, x, (0, first, 0, 0), (None, count, None, None))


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


def _masked_softmax(b: Builder, scores: Pointer, blind_is_nan: bool) -> Pointer:
    """Hidden keys are kept finite and zeroed afterwards, or a query that sees none would give NaN."""
    ctx = b.ctx
    is_seen = gg.step(ctx, gg.scale_bias(ctx, scores, 0.25, _LARGEST / 2))
    # The clamp works in place and loses NaN.
    finite = gg.clamp(ctx, gg.scale_bias(ctx, scores, 1, 0), -_LARGEST, _LARGEST)
    weights = gg.add(ctx, gg.mul(ctx, gg.soft_max(ctx, finite), is_seen), only_nan(b, scores))
    totals = gg.sum_rows(ctx, weights)
    return gg.div(ctx, weights, totals if blind_is_nan else gg.scale_bias(ctx, totals, 1, 1e-30))
