"""Slices, paddings, joins and repeats in ggml's plain ops."""

import functools

import numpy as np

from meta_backend.backends.backend import ne
from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.common import MOST_SLICE_VIEWS
from meta_backend.backends.jobs import around
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, I32, Shape, is_float32
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import Slice
from meta_backend.ir.runs import FILL, Run, Runs, indices_of


def filled(b: Builder, value: float, shape: Shape) -> Pointer:
    return gg.repeat_4d(b.ctx, b.constant(np.full(1, value, np.float32)), *ne(shape))


def joined_runs(b: Builder, source: Pointer, sizes: tuple[int, int, int], runs: Runs, fill: float = 0) -> Pointer:
    """Those runs of a tensor of [outer, length, inner], as [outer, the rest]. None of them may go backwards."""
    outer, length, inner = sizes
    row_bytes = F32.nbytes((inner,))

    def piece(run: Run) -> Pointer:
        shape = outer, run.length * inner
        if run.start == FILL:
            return filled(b, fill, shape)
        if run.step > 1:
            strides = run.step * row_bytes, length * row_bytes, outer * length * row_bytes
            view = gg.view_4d(b.ctx, source, inner, run.length, outer, 1, *strides, run.start * row_bytes)
            return b.reshape(gg.cont(b.ctx, view), shape)
        rows = run.length if run.step else 1
        copy = gg.cont(b.ctx, gg.view_2d(b.ctx, source, rows * inner, outer, length * row_bytes, run.start * row_bytes))
        return copy if run.step else gg.repeat_4d(b.ctx, copy, *ne(shape))

    return functools.reduce(lambda first, second: gg.concat(b.ctx, first, second, 0), map(piece, runs))


def _repeats_each_row(node: Node, op: Slice) -> bool:
    """Whether it gives every row of one operand equally often, as upsampling and broadcasting do."""
    length = node.inputs[0].shape[op.dim]
    if len(node.inputs) > 1 or op.length % length:
        return False
    return np.array_equal(indices_of(op.runs), np.arange(length).repeat(op.length // length))


def takes_slice(node: Node, op: Slice) -> bool:
    """Integers are only repeated, as a timestep is for a batch: Vulkan's other copies treat them as floats."""
    if node.output.dtype is I32:
        return _repeats_each_row(node, op)
    return all(is_float32(value.dtype) for value in (*node.inputs, node.output))


def slice_along(b: Builder, node: Node, op: Slice) -> Pointer:
    ctx, shape, (outer, count, inner) = b.ctx, node.output.shape, around(node.output.shape, op.dim)
    length = sum(value.shape[op.dim] for value in node.inputs)
    if _repeats_each_row(node, op):
        rows = b.reshape(b.tensors[node.inputs[0]], (outer, length, 1, inner))
        return b.reshape(gg.repeat_4d(ctx, rows, *ne((outer, length, count // length, inner))), shape)
    sources = [b.reshape(b.tensors[value], (outer, value.shape[op.dim] * inner)) for value in node.inputs]
    source = functools.reduce(lambda first, second: gg.concat(ctx, first, second, 0), sources)
    if op.is_join(node):
        return b.reshape(source, shape)
    if len(op.runs) <= MOST_SLICE_VIEWS and all(run.step >= 0 for run in op.runs):
        return b.reshape(joined_runs(b, source, (outer, length, inner), op.runs, op.fill), shape)

    # ggml looks up only rows, so the dimension is brought to the front and back again.
    def swapped(tensor: Pointer, first: int, second: int) -> Pointer:
        return gg.cont(ctx, gg.permute(ctx, b.reshape(tensor, (first, second, inner)), 0, 2, 1, 3))

    table = gg.concat(ctx, swapped(source, outer, length), filled(b, op.fill, (outer, inner)), 2)
    indices = b.constant((indices_of(op.runs) % (length + 1)).astype(np.int32))
    rows = gg.get_rows(ctx, b.reshape(table, (length + 1, outer * inner)), indices)
    return b.reshape(swapped(rows, count, outer), shape)
