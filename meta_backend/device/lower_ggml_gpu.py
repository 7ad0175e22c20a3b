"""Ops for a GPU that has only ggml's kernels. An op that it lacks runs on the CPU."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from meta_backend.device.builder import Builder
from meta_backend.device.lower_ops import GGML_OPS
from meta_backend.graph.ir import Node, Value
from meta_backend.native.ggml import Pointer, gg

_FLOAT_BYTES = 4


class GgmlGpuLowering:
    def __init__(self, builder: Builder) -> None:
        self._b = builder

    def lower(self, nodes: list[Node]) -> Iterator[tuple[Node, ...]]:
        """Yields the nodes of each op after adding it."""
        for node in nodes:
            self._b.define(node.output, _OPS[node.op](self._b, node))
            yield (node,)


def _rms_norm(b: Builder, node: Node) -> Pointer:
    x, gain = (b.tensors[value] for value in node.inputs)
    return gg.mul(b.ctx, gg.rms_norm(b.ctx, x, node.attrs["eps"]), gain)


def _square_bias(b: Builder, bias: Value, length: int) -> Pointer:
    """The bias as ne [keys, queries, heads], made once for all layers."""
    if (key := ("bias", bias, length)) not in b.shared:
        (offsets, heads), position = bias.shape, np.arange(length, dtype=np.int32)
        rows = gg.get_rows(b.ctx, b.tensors[bias], b.constant((offsets // 2 + position - position[:, None]).ravel()))
        b.shared[key] = b.reshape(gg.cont(b.ctx, gg.transpose(b.ctx, rows)), (heads, length, length))
    return b.shared[key]


def _attention(b: Builder, node: Node) -> Pointer:
    ctx, lengths, heads, width = b.ctx, node.attrs["lengths"], node.inputs[3].shape[1], node.output.shape[1]
    head_dim, row_bytes, results = width // heads, width * _FLOAT_BYTES, []
    for length, start in zip(lengths, itertools.accumulate(lengths, initial=0), strict=False):
        by_head = (head_dim, length, heads, row_bytes, head_dim * _FLOAT_BYTES, start * row_bytes)
        q, k, v = (gg.cont(ctx, gg.view_3d(ctx, b.tensors[value], *by_head)) for value in node.inputs[:3])
        scores = gg.scale_bias(ctx, gg.mul_mat(ctx, k, q), node.attrs["scale"], 0)
        mask = gg.cont(ctx, gg.view_1d(ctx, b.tensors[node.inputs[4]], length, start * _FLOAT_BYTES))
        weights = gg.soft_max(ctx, gg.add(ctx, gg.add(ctx, scores, _square_bias(b, node.inputs[3], length)), mask))
        mixed = gg.mul_mat(ctx, gg.cont(ctx, gg.transpose(ctx, v)), weights)
        results.append(b.reshape(gg.cont(ctx, gg.permute(ctx, mixed, 0, 2, 1, 3)), (length, width)))
    return functools.reduce(lambda first, second: gg.concat(ctx, first, second, 1), results)


_OPS = GGML_OPS | {
    "gelu_tanh": lambda b, node: gg.gelu(b.ctx, b.tensors[node.inputs[0]]),
    "rms_norm": _rms_norm,
    "attention": _attention,
}
