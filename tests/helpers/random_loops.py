"""Random graphs of moves, norms, RoPE and sums, in sizes that mix vector and scalar accesses, beside NumPy in F64."""

import numpy as np

import meta_backend as mb

ops = mb.ops
_WIDTHS = (4, 6, 8, 16, 24, 48, 64, 272)


def _normed(x, is_centred):
    x = x - x.mean(-1, keepdims=True) if is_centred else x
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1)


def _rotated(x, cos, sin, is_interleaved):
    half = x.shape[-1] // 2
    first, second = (x[..., ::2], x[..., 1::2]) if is_interleaved else (x[..., :half], x[..., half:])
    sides = first * cos - second * sin, second * cos + first * sin
    return np.stack(sides, -1 if is_interleaved else -2).reshape(x.shape)


def _steps(rng, shape):
    """Pairs of functions of two tensors of that shape: one in our ops, and one in NumPy."""
    dim, order, flag = int(rng.integers(3)), rng.permutation(3).tolist(), bool(rng.integers(2))
    cut = (slice(None),) * dim + (slice(int(rng.choice([0, 1, 8])) % shape[dim], None, int(rng.choice([1, 1, 2]))),)
    padding = [(int(rng.choice([1, 8])), 8) if each == dim else (0, 0) for each in range(3)]
    factor = rng.normal(size=[size if rng.integers(2) else 1 for size in shape])
    regrouped = (shape[0] * shape[1], 2, -1) if shape[2] % 2 == 0 else (1, shape[0], -1)
    alike = [
        lambda x, y: x + y,
        lambda x, y: x * factor - y,
        lambda x, y: x[cut],
        lambda x, y: x.transpose(order),
        lambda x, y: x.swapaxes(0, 1),
        lambda x, y: x.reshape(regrouped),
        lambda x, y: x.reshape(shape[0], 1, -1),
    ]
    steps = [(each, each) for each in alike] + [
        (lambda x, y: ops.tanh(x), lambda x, y: np.tanh(x)),
        (lambda x, y: ops.concatenate([x, y[cut]], dim), lambda x, y: np.concatenate([x, y[cut]], dim)),
        (lambda x, y: ops.pad(x, padding), lambda x, y: np.pad(x, padding)),
        (lambda x, y: x - ops.max(y, dim, True), lambda x, y: x - y.max(dim, keepdims=True)),
        (lambda x, y: x + ops.mean(y, dim, True), lambda x, y: x + y.mean(dim, keepdims=True)),
    ]
    norm = ops.layer_norm if flag else ops.rms_norm
    steps += [(lambda x, y: norm(x, eps=0.1), lambda x, y: _normed(x, flag))] * 3
    if shape[2] % 2 == 0:
        cos, sin = rng.normal(size=(2, shape[0], 1, shape[2] // 2))
        steps += [(lambda x, y: ops.rope(x, cos, sin, interleaved=flag), lambda x, y: _rotated(x, cos, sin, flag))] * 2
    return steps


class RandomLoops:
    """Call it as a model. `expected` has its results for the input `x`."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.x = rng.standard_normal((rng.choice([1, 2, 8]), rng.choice([1, 3, 8]), rng.choice(_WIDTHS)), np.float32)
        values, self._steps = [np.float64(self.x)], []
        while len(values) < 12:
            first = max(len(values) - int(rng.choice([1, 1, 1, 2, 4])), 0)
            second = rng.choice([at for at, value in enumerate(values) if value.shape == values[first].shape])
            steps = _steps(rng, values[first].shape)
            ours, theirs = steps[rng.integers(len(steps))]
            if (result := theirs(values[first], values[second])).size < 30_000:
                values.append(result)
                self._steps.append((ours, first, second))
        self._returned = [-1, *rng.integers(1, len(values), rng.integers(3))]
        self.expected = [values[at] for at in self._returned]

    def __call__(self, w, x):
        values = [x]
        for step, first, second in self._steps:
            values.append(step(values[first], values[second]))
        return [values[at] for at in self._returned]
