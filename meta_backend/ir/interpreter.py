"""Each op in numpy, so that a graph or a plan can run with no device."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from meta_backend.ir.graph import Node, Value

Array = np.ndarray
Ranges = tuple[tuple[int, int], ...]


def take_ranges(array: Array, dim: int, ranges: Ranges) -> Array:
    """The (start, stop) pieces of `array` along `dim`, joined."""
    pieces = [array[(slice(None),) * dim + (slice(start, stop),)] for start, stop in ranges or ((0, 0),)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dim)


def _embedding(ids: Array, table: Array, rows: Ranges | None = None) -> Array:
    if rows is None:
        return np.asarray(table[ids])
    held = np.concatenate([np.arange(start, stop) for start, stop in rows])
    position = np.minimum(np.searchsorted(held, ids), len(held) - 1)
    return np.where((held[position] == ids)[..., None], table[position], 0)


def _attention(
    query: Array, key: Array, value: Array, bias: Array, key_mask: Array, *near: Array,
    lengths: tuple[int, ...], scale: float, causal: bool, window: int | None,
) -> Array:  # fmt: skip
    reach, heads = bias.shape[0] // 2, bias.shape[1]
    results, start = [], 0
    for length in lengths:
        rows, position = slice(start, start + length), np.arange(length)
        by_head = [x[rows].reshape(length, -1, query.shape[1] // heads).swapaxes(0, 1) for x in (query, key, value)]
        q, k, v = (np.repeat(x, heads // len(x), 0) for x in by_head)
        scores = q @ k.swapaxes(1, 2) * scale + key_mask[rows]
        scores += bias[reach + position - position[:, None]].transpose(2, 0, 1)
        if near:
            is_at = (position - position[:, None] + len(near[0]) // 2)[..., None] == np.arange(len(near[0]))
            scores += np.einsum("hio,ijo->hij", q @ near[0].T * scale, is_at)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e30))
        weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
        mixed = weights @ v + (np.einsum("hij,ijo->hio", weights, is_at) @ near[1] if near else 0)
        results.append(mixed.swapaxes(0, 1).reshape(length, -1))
        start += length
    return np.concatenate(results)


def _rows(x: Array, start: int, stop: int, repeat_edges: bool) -> Array:
    wanted = np.arange(start, stop)
    nearest = wanted.clip(0, len(x) - 1)
    return np.asarray((x[nearest].T * (repeat_edges | (wanted == nearest))).T)


def _conv1d(x: Array, filters: Array, padding: tuple[int, int], dilation: int) -> Array:
    padded = np.pad(x, (padding, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (filters.shape[1] - 1) * dilation + 1, 0)
    return np.asarray(np.einsum("tik,oki->to", windows[..., ::dilation], filters))


def _rms_norm(x: Array, gain: Array, eps: float) -> Array:
    x = x.reshape(-1, len(gain))
    return np.asarray(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + eps) * gain)


def _rope(x: Array, turns: Array, adjacent: bool) -> Array:
    cos, sin = np.split(turns[:, None], 2, -1)
    axis, pairs = (-1, (cos.shape[-1], 2)) if adjacent else (-2, (2, cos.shape[-1]))
    first, second = np.moveaxis(x.reshape(len(x), -1, *pairs), axis, 0)
    return np.stack([first * cos - second * sin, second * cos + first * sin], axis)


def _take(*sources: Array, dim: int, indices: Array, fill: float) -> Array:
    joined = np.concatenate(sources, dim)
    filler = np.full((*joined.shape[:dim], 1, *joined.shape[dim + 1 :]), fill, joined.dtype)
    return np.concatenate([joined, filler], dim).take(indices, dim)


def _windows(x: Array, dim: int, extent: int, stride: int, padding: tuple[int, int], fill: float = 0) -> Array:
    """Each window lies along a new last dimension."""
    padded = np.pad(x, [padding if each == dim else (0, 0) for each in range(x.ndim)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, extent, dim)
    return windows[(slice(None),) * dim + (slice(None, None, stride),)]


def _pool(x: Array, dim: int, size: int, stride: int, padding: tuple[int, int], largest: bool) -> Array:
    windows = _windows(x, dim, size, stride, padding, -np.inf if largest else 0)
    return np.asarray(windows.max(-1) if largest else windows.sum(-1))


def _conv2d(x: Array, filters: Array, stride: tuple[int, ...], dilation: tuple[int, ...], padding: Ranges) -> Array:
    groups = x.shape[1] // filters.shape[1]
    for side, taps in enumerate(filters.shape[2:]):
        extent = (taps - 1) * dilation[side] + 1
        x = _windows(x, 2 + side, extent, stride[side], padding[side])[..., :: dilation[side]]
    x, filters = x.reshape(len(x), groups, -1, *x.shape[2:]), filters.reshape(groups, -1, *filters.shape[1:])
    return np.asarray(np.einsum("ngchwij,gocij->ngohw", x, filters))


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


_OPS: dict[str, Callable[..., Array]] = {
    "constant": lambda data: data,
    "zeros": lambda shape: np.zeros(shape),
    "slice": take_ranges,
    "to_float": lambda ids: ids.astype(np.float32),
    "add": np.add,
    "multiply": np.multiply,
    "relu": lambda x: np.maximum(x, 0),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "quick_gelu": lambda x: 0.5 * x * (1 + np.tanh(0.851 * x)),
    "silu": lambda x: 0.5 * x * (1 + np.tanh(0.5 * x)),
    "tanh": np.tanh,
    "sigmoid": lambda x: 0.5 * (1 + np.tanh(0.5 * x)),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "snake": lambda x, frequency, gain: x + gain * np.sin(frequency * x) ** 2,
    "rows": _rows,
    "conv1d": _conv1d,
    "linear": lambda x, weight: x @ weight.T,
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    "head_norm": _rms_norm,
    "layer_norm": lambda x, gain, bias, eps: _rms_norm(x - x.mean(-1, keepdims=True), gain, eps) + bias,
    "rope": _rope,
    "reshape": lambda x: x,
    "sum": lambda x, dim: x.sum(dim),
    "attention": _attention,
    **{name: getattr(np, name) for name in ("subtract", "divide", "power", "maximum", "minimum", "where")},
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "sin", "cos", "abs")},
    "greater": lambda a, b: np.greater(a, b).astype(np.float32),
    "greater_equal": lambda a, b: np.greater_equal(a, b).astype(np.float32),
    "erf": np.vectorize(math.erf),
    "max": lambda x, dim: x.max(dim),
    "softmax": _softmax,
    "matmul": lambda a, b, flipped: a @ (b.swapaxes(-1, -2) if flipped else b),
    "transpose": lambda x, dims: x.transpose(dims),
    "take": _take,
    "pool": _pool,
    "conv2d": _conv2d,
}


def run_nodes(nodes: Iterable[Node], values: dict[Value, Array]) -> None:
    """Evaluate `nodes` in order, reading operands from `values` and adding results to it."""
    for node in nodes:
        result = _OPS[node.op](*(values[operand] for operand in node.inputs), **node.attrs)
        values[node.output] = np.reshape(result, node.output.shape)
