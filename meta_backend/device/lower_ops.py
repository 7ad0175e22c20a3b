"""Each op as ggml nodes. Every result is contiguous, and no op is given an empty tensor."""

import ctypes
import functools
import math
from collections.abc import Callable

import numpy as np

from meta_backend.device.backend import ne
from meta_backend.device.builder import Builder
from meta_backend.device.lower_matmul import lower_linear
from meta_backend.graph.dtypes import F32, I32, Shape
from meta_backend.graph.ir import Node
from meta_backend.native.ggml import Pointer, gg
from meta_backend.native.kernels import AttentionJob, RowsJob, library

_ELEMENT_BYTES = 4


def _around(shape: Shape, dim: int) -> tuple[int, int, int]:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def _zeros(b: Builder, node: Node) -> Pointer:
    return gg.repeat_4d(b.ctx, b.constant(np.zeros(1, np.float32)), *ne(node.output.shape))


def _slice(b: Builder, node: Node) -> Pointer:
    outer, size, inner = _around(node.inputs[0].shape, node.attrs["dim"])
    row = inner * _ELEMENT_BYTES
    views = [
        gg.view_3d(b.ctx, b.tensors[node.inputs[0]], inner, stop - start, outer, row, size * row, start * row)
        for start, stop in node.attrs["ranges"]
    ]
    joined = functools.reduce(lambda a, c: gg.concat(b.ctx, a, c, 1), (gg.cont(b.ctx, view) for view in views))
    return b.reshape(joined, node.output.shape)


def _commutative(b: Builder, node: Node) -> Pointer:
    # ggml broadcasts only the second operand.
    full, other = node.inputs if ne(node.inputs[0].shape) == ne(node.output.shape) else node.inputs[::-1]
    first = b.tensors[full]
    if ne(full.shape) != ne(node.output.shape):
        first = gg.repeat_4d(b.ctx, first, *ne(node.output.shape))
    return (gg.add if node.op == "add" else gg.mul)(b.ctx, first, b.tensors[other])


def _sum(b: Builder, node: Node) -> Pointer:
    x = b.reshape(b.tensors[node.inputs[0]], _around(node.inputs[0].shape, node.attrs["dim"]))
    return b.reshape(gg.sum_rows(b.ctx, gg.cont(b.ctx, gg.transpose(b.ctx, x))), node.output.shape)


def _embedding(b: Builder, node: Node) -> Pointer:
    ctx, count, table = b.ctx, math.prod(node.inputs[0].shape), b.tensors[node.inputs[1]]
    ids = b.reshape(b.tensors[node.inputs[0]], (count,))
    if "rows" not in node.attrs:
        return b.reshape(gg.get_rows(ctx, table, ids), node.output.shape)

    # This device has only some rows. Any other id looks up one of them and is then zeroed.
    ids, terms, held = gg.cast(ctx, ids, F32.ggml_type), [], 0
    for start, stop in node.attrs["rows"]:
        local = gg.clamp(ctx, gg.scale_bias(ctx, ids, 1, held - start), held, held + stop - start - 1)
        from_start = gg.step(ctx, gg.scale_bias(ctx, ids, 1, 1 - start))
        before_stop = gg.step(ctx, gg.scale_bias(ctx, ids, -1, stop))
        mine = b.reshape(gg.mul(ctx, from_start, before_stop), (count, 1))
        terms.append(gg.mul(ctx, gg.get_rows(ctx, table, gg.cast(ctx, local, I32.ggml_type)), mine))
        held += stop - start
    return b.reshape(functools.reduce(lambda a, c: gg.add(ctx, a, c), terms), node.output.shape)


def _by_rows(b: Builder, node: Node) -> Pointer:
    shape = node.output.shape
    job = RowsJob(rows=math.prod(shape[:-1]), width=ne(shape)[0], eps=node.attrs.get("eps", 0))
    operands = {field: b.tensors[value] for field, value in zip(("x", "gain"), node.inputs, strict=False)}
    return b.native(node.op, job, shape, **operands)


def _attention(b: Builder, node: Node) -> Pointer:
    lengths, (offsets, heads) = node.attrs["lengths"], node.inputs[3].shape
    job = AttentionJob(sequences=len(lengths), heads=heads, head_dim=node.output.shape[1] // heads, reach=offsets // 2)
    job.lengths, job.scale = (ctypes.c_int64 * len(lengths))(*lengths), node.attrs["scale"]
    job.scratch = b.backend.scratch(library().mb_attention_scratch(job.reach + 1, job.head_dim))
    fields = ("query", "key", "value", "bias", "key_mask")
    operands = {field: b.tensors[value] for field, value in zip(fields, node.inputs, strict=True)}
    return b.native("attention", job, node.output.shape, **operands)


LOWERINGS: dict[str, Callable[[Builder, Node], Pointer]] = {
    "constant": lambda b, node: b.constant(node.attrs["data"]),
    "zeros": _zeros,
    "slice": _slice,
    "add": _commutative,
    "multiply": _commutative,
    "relu": lambda b, node: gg.relu(b.ctx, b.tensors[node.inputs[0]]),
    "gelu_tanh": _by_rows,
    "rms_norm": _by_rows,
    "reshape": lambda b, node: b.reshape(b.tensors[node.inputs[0]], node.output.shape),
    "sum": _sum,
    "embedding": _embedding,
    "linear": lower_linear,
    "attention": _attention,
}


def tensors_needed(node: Node) -> int:
    """At least as many as lowering `node` creates: ggml aborts when a context is full."""
    return 6 + 12 * len(node.attrs.get("ranges", node.attrs.get("rows", ())))
