"""Random functions, with a random valid split for every tensor and the answer from NumPy and PyTorch."""

import math
import random

import numpy as np
import reference_ops

import meta_backend as mb

UNARY = [
    "relu",
    "gelu_tanh",
    "gelu",
    "silu",
    "tanh",
    "sigmoid",
    "elu",
    "softplus",
    "abs",
    "sin",
    "cos",
    "erf",
    "negative",
]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum"]
MOST_ELEMENTS = 6000


class RandomProgram:
    """`source` is a seed or a `random.Random`. A step is a function of the ops, weights and earlier values."""

    def __init__(self, source, grid):
        self.random = r = random.Random(source) if isinstance(source, int) else source
        self.rng = np.random.default_rng(r.randrange(1000))
        self.weights, self.wide, self.steps = {}, {}, []
        rank = r.choice([1, 2, 2, 3, 3, 4, 4, 4, 5])
        shape = tuple(r.choice([1, 2, 3, 4, 5, 6, 8, 9][: 4 if rank == 5 else None]) for _ in range(rank))
        if len(shape) < 4 and r.random() > 0.8:
            self.x, table = self.rng.integers(7, size=shape), self._weight(7, 6)
            self.steps.append(lambda o, w, v: o.embedding(v[0], w[table]))
        else:
            self.x = self.rng.standard_normal(shape, np.float32)
            self.steps.append(lambda o, w, v: v[0])
        self.values = [self.x if self.x.dtype.kind == "i" else self.x.astype(np.float64)]
        self.values.append(self.steps[0](reference_ops, self.wide, self.values))
        for _ in range(r.randint(1, 8)):
            x = self.values[-1]
            kinds = [kind for kind, ranks in KINDS.items() if x.ndim in ranks]
            self._append(getattr(self, f"_{r.choice(kinds)}")(x))
            if np.abs(self.values[-1]).max() > 8:  # or rounding errors would grow from step to step
                self._append(lambda o, w, v: o.tanh(v[-1] * 0.125))
        self.expected = self._results(self.values)
        self.policy = {name: self._placement(x.shape, grid) for name, x in {**self.weights, "x": self.x}.items()}

    def __call__(self, w, x):
        values = [x]
        for step in self.steps:
            values.append(step(mb.ops, w, values))
        return self._results(values)

    @staticmethod
    def _results(values):
        return values[-1], values[(len(values) + 1) // 2]

    def _append(self, step):
        value = np.asarray(step(reference_ops, self.wide, self.values), np.float64)
        if 0 < value.size <= MOST_ELEMENTS:
            self.steps.append(step)
            self.values.append(value)

    def _weight(self, *shape, fan_in=4):
        name = f"w{len(self.weights)}"
        self.weights[name] = np.asarray(self.rng.standard_normal(shape) / math.sqrt(fan_in), np.float32)
        self.wide[name] = self.weights[name].astype(np.float64)
        return name

    def _like(self, x):
        """An earlier value of the same shape."""
        return self.random.choice([i for i, value in enumerate(self.values) if i and value.shape == x.shape])

    def _broadcasting(self, shape):
        r = self.random
        return [size if r.random() < 0.6 else 1 if size > 1 else 3 for size in shape[r.randint(0, len(shape)) :]]

    def _unary(self, x):
        name = self.random.choice(UNARY)
        return lambda o, w, v: getattr(o, name)(v[-1])

    def _curves(self, x):
        return lambda o, w, v: o.log(v[-1] ** 2 + 1) / o.sqrt(o.exp(-abs(v[-1])) + 1) - (abs(v[-1]) + 1) ** 0.3

    def _residual(self, x):
        name, other = self.random.choice(BINARY), self._like(x)
        return lambda o, w, v: getattr(o, name)(v[other], v[-1])

    def _broadcast(self, x):
        name, a = self.random.choice(BINARY), self._weight(*self._broadcasting(x.shape))
        return lambda o, w, v: getattr(o, name)(w[a], v[-1]) + 0.5

    def _where(self, x):
        a, other = self._weight(*self._broadcasting(x.shape)), self._like(x)
        return lambda o, w, v: o.where(w[a] > 0, v[-1], 1 - v[other])

    def _linear(self, x):
        outputs = self.random.choice([x.shape[-1], 1, 5, 8, 35])
        a, b = self._weight(outputs, x.shape[-1], fan_in=x.shape[-1]), self._weight(outputs)
        return self.random.choice([lambda o, w, v: v[-1] @ w[a].T, lambda o, w, v: o.linear(v[-1], w[a], w[b])])

    def _matmul(self, x):
        a = self._weight(*self._broadcasting(x.shape[:-2]), x.shape[-1], self.random.randint(1, 7), fan_in=x.shape[-1])
        return lambda o, w, v: v[-1] @ w[a]

    def _attention(self, x):
        r, key, value, length = self.random, self._like(x), self._like(x), x.shape[-2]
        options = {"causal": r.random() > 0.5, "window": r.choice([None, None, 1, 3])}
        if length > 1 and r.random() > 0.6:
            options["lengths"] = [first := r.randint(1, length - 1), length - first]
        extras = {"mask": self._weight(r.choice([1, length]), length)} if r.random() > 0.6 else {}
        if x.ndim > 2 and r.random() > 0.7:
            extras["relative_bias"] = self._weight(r.choice([1, 5]), x.shape[-3])
        return lambda o, w, v: o.attention(v[-1], v[key], v[value], **{k: w[a] for k, a in extras.items()}, **options)

    def _written_out(self, x):
        """What the passes recognise."""
        a, b = self._weight(x.shape[-1]), self._weight(x.shape[-2])

        def step(o, w, v):
            h = v[-1] * o.rsqrt((v[-1] * v[-1]).mean(-1, keepdims=True) + 0.1) * w[a]
            return o.softmax(h @ h.swapaxes(-1, -2) / 3 + w[b]) @ v[-1]

        return step

    def _rope(self, x):
        rows = [size if self.random.random() < 0.6 else 1 for size in x.shape[:-1]]
        a, interleaved = self._weight(*rows, x.shape[-1]), self.random.random() > 0.5
        return lambda o, w, v: o.rope(o.repeat(v[-1], 2, -1), o.cos(w[a]), o.sin(w[a]), interleaved)

    def _cumsum(self, x):
        dim = self.random.randrange(x.ndim)
        return lambda o, w, v: o.cumsum(v[-1], dim)

    def _casts(self, x):
        """Of a weight, whose bits are the same everywhere, so that rounding cannot go either way."""
        a, dtype = self._weight(*x.shape[::-1]), self.random.choice(["float16", "bfloat16", "int32"])
        return lambda o, w, v: v[-1] + o.astype(w[a] * 4, dtype).T

    def _conv_transpose(self, x):
        r = self.random
        taps, stride = ([r.randint(1, 3) for _ in x.shape[2:]] for _ in range(2))
        a = self._weight(x.shape[1], r.randint(1, 3), *taps, fan_in=x.shape[1])
        return lambda o, w, v: getattr(o, f"conv_transpose{x.ndim - 2}d")(v[-1], w[a], None, stride)

    def _norm(self, x):
        a, b = self._weight(x.shape[-1]), self._weight(x.shape[-1])
        forms = [lambda o, w, v: o.rms_norm(v[-1], w[a], 0.1), lambda o, w, v: o.layer_norm(v[-1], w[a], w[b], 0.1)]
        return self.random.choice(forms)

    def _group_norm(self, x):
        groups, a = self.random.choice(divisors(x.shape[1])), self._weight(x.shape[1])
        return lambda o, w, v: o.group_norm(v[-1], groups, w[a], eps=0.1)

    def _softmax(self, x):
        dim = self.random.randrange(x.ndim)
        return lambda o, w, v: o.softmax(v[-1], dim)

    def _reduce(self, x):
        r = self.random
        name, keepdims = r.choice(["sum", "mean", "max", "min", "var"]), r.random() > 0.4
        dims = tuple(r.sample(range(x.ndim), r.choice([1, 1, x.ndim])))
        return lambda o, w, v: getattr(o, name)(v[-1], axis=dims, keepdims=keepdims)

    def _reshape(self, x):
        shape = []
        for _ in range(self.random.randint(0, 4)):
            shape.append(self.random.choice(divisors(x.size // math.prod(shape))))
        return lambda o, w, v: v[-1].reshape(*shape, -1)

    def _transpose(self, x):
        dims = self.random.sample(range(x.ndim), x.ndim)
        return lambda o, w, v: v[-1].transpose(dims)

    def _slice(self, x):
        r, dim = self.random, self.random.randrange(x.ndim)
        size = x.shape[dim]
        ends = [r.choice([None, r.randint(-size, size)]) for _ in range(2)]
        key = r.choice([slice(*ends, r.choice([1, 1, 2, 3, -1])), r.randrange(size), r.choices(range(size), k=5)])
        return lambda o, w, v: v[-1][(slice(None),) * dim + (key,)]

    def _pad(self, x):
        r = self.random
        widths = [(r.choice([0, 0, 1, 3]), r.choice([0, 0, 2])) for _ in x.shape]
        options = r.choice([{}, {"constant_values": -1.5}, {"mode": "edge"}, {"mode": "reflect"}, {"mode": "wrap"}])
        return lambda o, w, v: o.pad(v[-1], widths, **options)

    def _concatenate(self, x):
        dim, other = self.random.randrange(x.ndim), self._like(x)
        a = self._weight(*x.shape[:dim], self.random.randint(1, 3), *x.shape[dim + 1 :])
        return lambda o, w, v: o.concatenate([v[-1], w[a], v[other]], dim)

    def _conv(self, x):
        r = self.random
        groups = r.choice([1, *divisors(x.shape[1])])
        taps, stride, dilation = (
            [r.choice(each) for _ in x.shape[2:]] for each in ([3, 1, 2, 4], [1, 2, 3], [1, 1, 2])
        )
        least = [max(((k - 1) * d + 2 - n) // 2, 0) for k, d, n in zip(taps, dilation, x.shape[2:], strict=True)]
        padding, out, depth = [p + r.choice([0, 1, 2]) for p in least], groups * r.randint(1, 5), x.shape[1] // groups
        a, b = self._weight(out, depth, *taps, fan_in=depth * math.prod(taps)), self._weight(out)
        return lambda o, w, v: getattr(o, f"conv{x.ndim - 2}d")(v[-1], w[a], w[b], stride, padding, dilation, groups)

    def _pool(self, x):
        r = self.random
        size, stride = [r.randint(1, min(n, 4)) for n in x.shape[2:]], [r.randint(1, 3), r.randint(1, 3)]
        padding, flag = [r.randint(0, k // 2) for k in size], r.random() > 0.5
        if r.random() > 0.5:
            return lambda o, w, v: o.max_pool2d(v[-1], size, stride, padding, ceil_mode=flag)
        return lambda o, w, v: o.avg_pool2d(v[-1], size, stride, padding, count_include_pad=flag)

    def _upsample(self, x):
        factor, mode = (
            (self.random.randint(1, 3), self.random.randint(1, 2)),
            self.random.choice(["nearest", "bilinear"]),
        )
        return lambda o, w, v: o.upsample(v[-1], factor, mode=mode)

    def _placement(self, shape, grid):
        if isinstance(grid, tuple):
            return tuple(self._placement(shape, size) for size in grid)
        r = self.random
        if not shape or r.random() < 0.3:
            return mb.MIRRORED
        dim = r.randrange(len(shape))
        if r.random() < 0.5 or len(shape) - dim > 4:  # ggml has only four axes
            return mb.split(dim)
        segments = r.choice([1, 1, 2])
        cuts = sorted(r.randint(0, shape[dim]) for _ in range(segments * grid - 1))
        return {"axis": len(shape) - 1 - dim, "ne": np.diff([0, *cuts, shape[dim]]).tolist(), "n_segments": segments}


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


# The ranks that each kind of step takes.
KINDS = dict.fromkeys(["unary", "curves", "residual", "broadcast", "where", "reshape", "casts"], range(6))
KINDS |= dict.fromkeys(["linear", "norm", "softmax", "reduce", "slice", "pad", "concatenate"], range(1, 6))
KINDS |= dict.fromkeys(["rope", "cumsum"], range(1, 6))
KINDS |= dict.fromkeys(["matmul", "attention", "written_out", "group_norm", "transpose"], range(2, 6))
KINDS |= dict.fromkeys(["conv", "conv_transpose"], range(3, 6))
KINDS |= dict.fromkeys(["pool", "upsample"], range(4, 5))
