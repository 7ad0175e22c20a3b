"""The ops that ggml does on every device. Every result is contiguous, and no op is given an empty tensor."""

import functools
import math
from collections.abc import Callable

import numpy as np

from meta_backend.backends import patches
from meta_backend.backends.backend import ne
from meta_backend.backends.builder import Builder
from meta_backend.backends.strides import around
from meta_backend.compat import ggml
from meta_backend.compat.ggml import PRECISION_F32, Pointer, gg
from meta_backend.ir.dtypes import F32, I32
from meta_backend.ir.graph import Node, Value

NORMS = ("rms_norm", "head_norm", "layer_norm")
_ELEMENT_BYTES = 4


def _zeros(b: Builder, node: Node) -> Pointer:
    return gg.repeat_4d(b.ctx, b.constant(np.zeros(1, np.float32)), *ne(node.output.shape))


def _slice(b: Builder, node: Node) -> Pointer:
    outer, size, inner = around(node.inputs[0].shape, node.attrs["dim"])
    row = inner * _ELEMENT_BYTES
    views = [
        gg.view_2d(b.ctx, b.tensors[node.inputs[0]], (stop - start) * inner, outer, size * row, start * row)
        for start, stop in node.attrs["ranges"]
    ]
    joined = functools.reduce(lambda a, c: gg.concat(b.ctx, a, c, 0), (gg.cont(b.ctx, view) for view in views))
    return b.reshape(joined, node.output.shape)


def take_rows(b: Builder, x: Value, start: int, stop: int, repeat_edges: bool = False) -> Pointer:
    """As ne [width, rows]."""
    length, width = x.shape[0], math.prod(x.shape[1:])

    def inside(first: int, count: int) -> Pointer:
        view = gg.view_1d(b.ctx, b.tensors[x], count * width, first * width * _ELEMENT_BYTES)
        return b.reshape(gg.cont(b.ctx, view), (count, width))

    def outside(edge: int, count: int) -> Pointer:
        row = inside(edge, 1) if repeat_edges else b.constant(np.zeros(1, np.float32))
        return gg.repeat_4d(b.ctx, row, *ne((count, width)))

    counts = min(stop, 0) - start, min(stop, length) - max(start, 0), stop - max(start, length)
    makers = zip((outside, inside, outside), (0, max(start, 0), length - 1), counts, strict=True)
    return functools.reduce(lambda a, c: gg.concat(b.ctx, a, c, 1), (make(at, n) for make, at, n in makers if n > 0))


def _snake(b: Builder, node: Node) -> Pointer:
    x, frequency, gain = (b.tensors[value] for value in node.inputs)
    sine = gg.sin(b.ctx, gg.mul(b.ctx, x, frequency))
    return gg.add(b.ctx, x, gg.mul(b.ctx, gg.mul(b.ctx, sine, sine), gain))


def _commutative(b: Builder, node: Node) -> Pointer:
    # ggml broadcasts only the second operand.
    full, other = node.inputs if ne(node.inputs[0].shape) == ne(node.output.shape) else node.inputs[::-1]
    first = b.tensors[full]
    if ne(full.shape) != ne(node.output.shape):
        first = gg.repeat_4d(b.ctx, first, *ne(node.output.shape))
    return (gg.add if node.op == "add" else gg.mul)(b.ctx, first, b.tensors[other])


def _sum(b: Builder, node: Node) -> Pointer:
    x, (outer, size, inner) = b.tensors[node.inputs[0]], around(node.inputs[0].shape, node.attrs["dim"])
    if inner > 1:
        x = gg.cont(b.ctx, gg.transpose(b.ctx, b.reshape(x, (outer, size, inner))))
    return b.reshape(gg.sum_rows(b.ctx, b.reshape(x, (outer * inner, size))), node.output.shape)


def _same_name(b: Builder, node: Node) -> Pointer:
    return getattr(gg, node.op)(b.ctx, b.tensors[node.inputs[0]])


def _ggml(b: Builder, node: Node) -> Pointer:
    """One of ggml's ops that we have no form of, as the user's graph had it."""

    def as_type(tensor: Pointer, wanted: int) -> Pointer:
        return tensor if ggml.fields(tensor).type == wanted else gg.cast(b.ctx, tensor, wanted)

    attrs = node.attrs
    operands = (as_type(b.tensors[v], kind) for v, kind in zip(node.inputs, attrs["operand_types"], strict=True))
    result = gg.new_tensor_4d(b.ctx, attrs["type"], *ne(node.output.shape))
    ggml.make_op(result, attrs["code"], attrs["parameters"], dict(zip(attrs["slots"], operands, strict=True)))
    return as_type(result, node.output.dtype.ggml_type)


def _embedding(b: Builder, node: Node) -> Pointer:
    ctx, count, table = b.ctx, math.prod(node.inputs[0].shape), b.tensors[node.inputs[1]]
    ids = b.reshape(b.tensors[node.inputs[0]], (count,))
    if "rows" not in node.attrs:
        return b.reshape(gg.get_rows(ctx, table, ids), node.output.shape)

    # This device has only some rows. Any other id looks up one of them and is then zeroed.
    # The halves are there because backends disagree on step(0).
    ids, terms, held = gg.cast(ctx, ids, F32.ggml_type), [], 0
    for start, stop in node.attrs["rows"]:
        local = gg.clamp(ctx, gg.scale_bias(ctx, ids, 1, held - start), held, held + stop - start - 1)
        from_start = gg.step(ctx, gg.scale_bias(ctx, ids, 1, 0.5 - start))
        before_stop = gg.step(ctx, gg.scale_bias(ctx, ids, -1, stop - 0.5))
        mine = b.reshape(gg.mul(ctx, from_start, before_stop), (count, 1))
        terms.append(gg.mul(ctx, gg.get_rows(ctx, table, gg.cast(ctx, local, I32.ggml_type)), mine))
        held += stop - start
    return b.reshape(functools.reduce(lambda a, c: gg.add(ctx, a, c), terms), node.output.shape)


def _linear(b: Builder, node: Node) -> Pointer:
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


GGML_OPS: dict[str, Callable[[Builder, Node], Pointer]] = {
    "constant": lambda b, node: b.constant(node.attrs["data"]),
    "zeros": _zeros,
    "slice": _slice,
    "to_float": lambda b, node: gg.cast(b.ctx, b.tensors[node.inputs[0]], F32.ggml_type),
    "add": _commutative,
    "multiply": _commutative,
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos"), _same_name),
    "softmax": lambda b, node: gg.soft_max(b.ctx, b.tensors[node.inputs[0]]),
    "ggml": _ggml,
    "reshape": lambda b, node: b.reshape(b.tensors[node.inputs[0]], node.output.shape),
    "rows": lambda b, node: b.reshape(take_rows(b, node.inputs[0], **node.attrs), node.output.shape),
    "snake": _snake,
    "sum": _sum,
    "embedding": _embedding,
    "linear": _linear,
}


def tensors_needed(node: Node) -> int:
    """At least as many as lowering `node` creates: ggml aborts when a context is full."""
    pieces = len(node.attrs.get("ranges", node.attrs.get("rows", ())))
    pieces += 2 * node.inputs[1].shape[1] if node.op == "conv1d" else node.op == "rows"
    pieces += {"take": 2, "matmul": 1, "linear": 1, "ggml": 1, "conv2d": 2 * patches.MOST_NODES}.get(node.op, 0)
    return 6 + 12 * pieces + 36 * (len(node.attrs.get("lengths", ())) + (node.op == "rope"))
