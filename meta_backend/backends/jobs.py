"""The numbers in the jobs that the CPU's kernels and CUDA's have in common."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.ir.dtypes import Shape, numpy_type
from meta_backend.ir.graph import Node
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Attention, Pool, Reduce, Slice
from meta_backend.ir.primitives.fused import FusedConv

ACTIVATION_CODES = {
    "gelu_tanh": 1, "gelu": 2, "quick_gelu": 3, "silu": 4, "elu": 7, "leaky_relu": 8, "snake": 9, "relu": 10,
}  # fmt: skip
"""For the activations that matmuls and convolutions apply themselves."""
_FAR = 1 << 30


def around(shape: Shape, dim: int) -> tuple[int, int, int]:
    """The elements outside a dimension, its size, and the elements inside it."""
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def strides_of(shape: Shape) -> Shape:
    """0 for a dimension of size 1, which broadcasts it."""
    return tuple(math.prod(shape[dim + 1 :]) if size > 1 else 0 for dim, size in enumerate(shape))


def broadcast_strides(result: Shape, operands: Sequence[Shape], rank: int = KERNEL_RANK) -> tuple[Shape, list[Shape]]:
    """`rank` sizes, and as many strides for each operand. Dimensions that can be walked as one are."""
    if all(shape == result for shape in operands):
        size = math.prod(result)
        return (*(1,) * (rank - 1), size), [(*(0,) * (rank - 1), int(size > 1))] * len(operands)
    aligned = [strides_of((1,) * (len(result) - len(shape)) + shape) for shape in operands]
    dims: list[tuple[int, ...]] = []
    for size, *strides in zip(result, *aligned, strict=True):
        if dims and list(dims[-1][1:]) == [size * stride for stride in strides]:
            dims[-1] = (dims[-1][0] * size, *strides)
        elif size > 1:
            dims.append((size, *strides))
    sizes, *columns = zip(*[(1, *[0] * len(operands))] * (rank - len(dims)), *dims, strict=True)
    return sizes, columns


def rope_strides(node: Node) -> tuple[Shape, Shape]:
    """Three sizes for the rows of x, and the tables' strides along them."""
    x, cos, _ = node.inputs
    sizes, (strides,) = broadcast_strides(x.shape[:-1], [cos.shape[:-1]], KERNEL_RANK - 1)
    return sizes, tuple(stride * cos.shape[-1] for stride in strides)


class Pooling(NamedTuple):
    outer: int
    length: int
    inner: int
    results: int
    size: int
    stride: int
    before: int
    largest: bool


def pooling_of(node: Node, op: Pool | Reduce) -> Pooling:
    """A reduction is a pool whose one window is the whole dimension."""
    outer, length, inner = around(node.inputs[0].shape, op.dim)
    window = (op.size, op.stride, op.padding[0]) if isinstance(op, Pool) else (length, 1, 0)
    return Pooling(outer, length, inner, node.output.shape[op.dim], *window, op.function == "max")


def run_table(op: Slice) -> list[tuple[int, int, int]]:
    """For each run, its first row in the result, its first index and its step. A last entry marks the end."""
    offsets = itertools.accumulate((run.length for run in op.runs), initial=0)
    return [(offset, run.start, run.step) for offset, run in zip(offsets, (*op.runs, op.runs[-1]), strict=True)]


def fill_bits(node: Node, op: Slice) -> int:
    """A 16-bit tensor is only ever padded with zeros."""
    return int(np.array(op.fill, numpy_type(node.output.dtype)).view(np.uint32)) if op.fill else 0


def conv_settings(node: Node, op: FusedConv) -> dict[str, float]:
    (x, filters, *_), activation = node.inputs, op.activation
    return dict(zip(("filters", "taps", "channels"), filters.shape, strict=True)) | {
        "length": x.shape[0],
        "rows": node.output.shape[0],
        "dilation": op.conv.dilation[0],
        "padding": op.conv.padding[0][0],
        "activation": ACTIVATION_CODES[activation.function] if activation else 0,
        "slope": (activation and activation.parameter) or 0,
    }


def attention_settings(node: Node, op: Attention) -> dict[str, object]:
    shapes = op.named([value.shape for value in node.inputs])
    (_, queries, heads, width), (_, keys, key_heads, value_width) = shapes["query"], shapes["value"]
    return {
        "queries": queries,
        "keys": keys,
        "group": heads // key_heads,
        "width": width,
        "value_width": value_width,
        "mask_strides": strides_of(shapes.get("mask", (1,) * 4))[:3],
        "bias_reach": shapes.get("relative_bias", (0,))[0] // 2,
        "embedding_reach": shapes.get("relative_keys", (0,))[0] // 2,
        "before": int(min(op.reach[0], _FAR)),
        "after": int(min(op.reach[1], _FAR)),
        "scale": op.scale,
        "blind": math.nan if op.blind_is_nan else 0.0,
    }


def query_blocks(op: Attention, most_queries: int) -> Iterator[tuple[int, int, int, int, int]]:
    """The spans in pieces: the row of each one's first query, and then its span, with only the keys that it sees."""
    for start, span in op.with_starts():
        for first in range(0, span.queries, most_queries):
            yield start + first, *op.narrowed(span, first, min(first + most_queries, span.queries))
