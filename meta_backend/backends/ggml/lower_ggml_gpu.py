"""Ops for a GPU that has only ggml's kernels. An op that it lacks runs on the CPU."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from meta_backend.backends.backend import ne
from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.lower_ops import GGML_OPS, NORMS, loses_nan, take_rows
from meta_backend.backends.patches import without_conv2d
from meta_backend.backends.strides import around
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir.dtypes import F32, Shape
from meta_backend.ir.graph import MAX_DIMS, Node, Value
from meta_backend.ir.head_ops import head_sizes

_FLOAT_BYTES = 4
_HIDDEN = -1e30
_ACTIVATIONS = {"gelu_tanh": "gelu", "gelu": "gelu_erf", "quick_gelu": "gelu_quick", "silu": "silu"}
_ACTIVATIONS |= {name: name for name in ("tanh", "sigmoid", "elu")}


class GgmlGpuLowering:
    def __init__(self, builder: Builder) -> None:
        self._b = builder

    def lower(self, nodes: list[Node]) -> Iterator[tuple[Node, ...]]:
        """Yields the nodes of each op after adding it."""
        for node in without_conv2d(nodes):
            self._b.define(node.output, _OPS.get(node.op, _left_to_the_cpu)(self._b, node))
            yield (node,)


def _left_to_the_cpu(b: Builder, node: Node) -> Pointer:
    """No GPU takes this node."""
    return b.placeholder(node.output.shape, node.output.dtype, [b.tensors[value] for value in node.inputs])


def _filling(b: Builder, value: Value, shape: Shape) -> Pointer:
    return b.tensors[value] if ne(value.shape) == ne(shape) else gg.repeat_4d(b.ctx, b.tensors[value], *ne(shape))


def _ordered(b: Builder, node: Node) -> Pointer:
    first, second = _filling(b, node.inputs[0], node.output.shape), b.tensors[node.inputs[1]]
    return (gg.sub if node.op == "subtract" else gg.div)(b.ctx, first, second)


def _only_nan(b: Builder, tensor: Pointer) -> Pointer:
    """NaN where `tensor` is, and elsewhere 0. Adding it restores what an op of ggml's has lost."""
    return gg.scale_bias(b.ctx, gg.sigmoid(b.ctx, tensor), 0, 0)


def _relu(b: Builder, node: Node) -> Pointer:
    x = b.tensors[node.inputs[0]]
    result = gg.relu(b.ctx, x) if node.op == "relu" else gg.leaky_relu(b.ctx, x, node.attrs["slope"], False)
    return gg.add(b.ctx, result, _only_nan(b, x))


def _linear(b: Builder, node: Node) -> Pointer:
    product = GGML_OPS["linear"](b, node)
    if not loses_nan(b, node):
        return product
    return gg.add(b.ctx, product, _only_nan(b, gg.sum_rows(b.ctx, b.tensors[node.inputs[0]])))


def _transpose(b: Builder, node: Node) -> Pointer:
    dims = node.attrs["dims"]
    axes = [len(dims) - 1 - dims.index(dim) for dim in reversed(range(len(dims)))]
    return gg.cont(b.ctx, gg.permute(b.ctx, b.tensors[node.inputs[0]], *axes, *range(len(dims), MAX_DIMS)))


def _take(b: Builder, node: Node) -> Pointer:
    """ggml looks up only rows, so the dimension is brought to the front and back again."""
    if node.output.dtype != F32:
        return _left_to_the_cpu(b, node)
    ctx, dim, indices = b.ctx, node.attrs["dim"], node.attrs["indices"]
    outer, count, inner = around(node.output.shape, dim)

    def swapped(tensor: Pointer, first: int, second: int) -> Pointer:
        return gg.cont(ctx, gg.permute(ctx, b.reshape(tensor, (first, second, inner)), 0, 2, 1, 3))

    parts = [swapped(b.tensors[value], outer, value.shape[dim]) for value in node.inputs]
    parts.append(gg.repeat_4d(ctx, b.constant(np.full(1, node.attrs["fill"], np.float32)), inner, outer, 1, 1))
    size = sum(value.shape[dim] for value in node.inputs) + 1
    table = b.reshape(functools.reduce(lambda a, c: gg.concat(ctx, a, c, 2), parts), (size, outer * inner))
    return b.reshape(swapped(gg.get_rows(ctx, table, b.constant(indices % size)), count, outer), node.output.shape)


def _matmul(b: Builder, node: Node) -> Pointer:
    (left, right), batch = node.inputs, node.output.shape[:-2]
    matrix = b.tensors[right] if node.attrs["flipped"] else gg.cont(b.ctx, gg.transpose(b.ctx, b.tensors[right]))
    product = gg.mul_mat(b.ctx, matrix, _filling(b, left, batch + left.shape[-2:]))
    gg.mul_mat_set_prec(product, PRECISION_F32)
    return product


def _norm(b: Builder, node: Node) -> Pointer:
    x, gain, *bias = (b.tensors[value] for value in node.inputs)
    (width,), shape = node.inputs[1].shape, node.output.shape
    rows = b.reshape(x, (math.prod(shape) // width, width))
    scaled = gg.mul(b.ctx, (gg.norm if bias else gg.rms_norm)(b.ctx, rows, node.attrs["eps"]), gain)
    return b.reshape(gg.add(b.ctx, scaled, *bias) if bias else scaled, shape)


def _rope(b: Builder, node: Node) -> Pointer:
    ctx, (rows, width), half = b.ctx, node.output.shape, node.inputs[1].shape[1] // 2

    def halves(tensor: Pointer, size: int, apart: int) -> list[Pointer]:
        """Each row of `size` is made of pairs of runs of `apart`."""
        run = apart * _FLOAT_BYTES
        sides = (
            gg.view_3d(ctx, tensor, apart, size // apart // 2, rows, 2 * run, size * _FLOAT_BYTES, at)
            for at in (0, run)
        )
        return [b.reshape(gg.cont(ctx, side), (rows, size // half // 2, half)) for side in sides]

    apart = 1 if node.attrs["adjacent"] else half
    x, y = halves(b.tensors[node.inputs[0]], width, apart)
    cos, sin = halves(b.tensors[node.inputs[1]], 2 * half, half)
    first = gg.sub(ctx, gg.mul(ctx, x, cos), gg.mul(ctx, y, sin))
    second = gg.add(ctx, gg.mul(ctx, y, cos), gg.mul(ctx, x, sin))
    runs = (rows, width // apart // 2, apart)
    return b.reshape(gg.concat(ctx, b.reshape(first, runs), b.reshape(second, runs), 0), node.output.shape)


def _square_bias(b: Builder, bias: Value, length: int) -> Pointer:
    """The bias as ne [keys, queries, heads], made once for all layers."""
    if (key := ("bias", bias, length)) not in b.shared:
        (offsets, heads), position = bias.shape, np.arange(length, dtype=np.int32)
        rows = gg.get_rows(b.ctx, b.tensors[bias], b.constant((offsets // 2 + position - position[:, None]).ravel()))
        b.shared[key] = b.reshape(gg.cont(b.ctx, gg.transpose(b.ctx, rows)), (heads, length, length))
    return b.shared[key]


def _conv1d(b: Builder, node: Node) -> Pointer:
    """A matmul for each tap."""
    (x, filters), terms = node.inputs, []
    out, taps, channels = filters.shape
    for tap in range(taps):
        start = tap * node.attrs["dilation"] - node.attrs["padding"][0]
        matrix = gg.view_1d(b.ctx, b.tensors[filters], out * channels, tap * out * channels * _FLOAT_BYTES)
        shifted = take_rows(b, x, start, start + node.output.shape[0])
        terms.append(gg.mul_mat(b.ctx, b.reshape(gg.cont(b.ctx, matrix), (out, channels)), shifted))
    return functools.reduce(lambda first, second: gg.add(b.ctx, first, second), terms)


def _attention(b: Builder, node: Node) -> Pointer:
    if node.inputs[5:]:  # relative tables
        return _left_to_the_cpu(b, node)
    ctx, lengths, (_, head_dim, _), results = b.ctx, node.attrs["lengths"], head_sizes(node), []

    def by_head(value: Value, start: int, length: int) -> Pointer:
        width, row = value.shape[1], value.shape[1] * _FLOAT_BYTES
        strides = (row, head_dim * _FLOAT_BYTES, start * row)
        return gg.cont(ctx, gg.view_3d(ctx, b.tensors[value], head_dim, length, width // head_dim, *strides))

    for length, start in zip(lengths, itertools.accumulate(lengths, initial=0), strict=False):
        q, k, v = (by_head(value, start, length) for value in node.inputs[:3])
        scores = gg.scale_bias(ctx, gg.mul_mat(ctx, k, q), node.attrs["scale"], 0)
        mask = gg.cont(ctx, gg.view_1d(ctx, b.tensors[node.inputs[4]], length, start * _FLOAT_BYTES))
        scores = gg.add(ctx, gg.add(ctx, scores, _square_bias(b, node.inputs[3], length)), mask)
        # Kept finite and zeroed afterwards, or a query that sees no key would give NaN.
        # The clamp works in place and loses NaN, so it has to be the later operand.
        scores = gg.add(ctx, _only_nan(b, scores), gg.clamp(ctx, scores, 2 * _HIDDEN, -_HIDDEN))
        weights = gg.mul(ctx, gg.soft_max(ctx, scores), gg.step(ctx, gg.scale_bias(ctx, scores, 1, -_HIDDEN)))
        mixed = gg.mul_mat(ctx, gg.cont(ctx, gg.transpose(ctx, v)), weights)
        results.append(b.reshape(gg.cont(ctx, gg.permute(ctx, mixed, 0, 2, 1, 3)), (length, node.output.shape[1])))
    return functools.reduce(lambda first, second: gg.concat(ctx, first, second, 1), results)


def _activation(b: Builder, node: Node) -> Pointer:
    return getattr(gg, _ACTIVATIONS[node.op])(b.ctx, b.tensors[node.inputs[0]])


_OPS = GGML_OPS | dict.fromkeys(_ACTIVATIONS, _activation) | dict.fromkeys(NORMS, _norm)
_OPS |= {"rope": _rope, "attention": _attention, "conv1d": _conv1d, "subtract": _ordered, "divide": _ordered}
_OPS |= {"transpose": _transpose, "take": _take, "matmul": _matmul, "linear": _linear}
_OPS |= {"relu": _relu, "leaky_relu": _relu}
