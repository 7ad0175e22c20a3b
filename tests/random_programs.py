"""Seeded random functions, with a random valid split for every tensor and the answer from plain numpy."""

import numpy as np

import meta_backend as mb


class RandomProgram:
    def __init__(self, seed, devices):
        self.rng = rng = np.random.default_rng(seed)
        self.weights, self.steps = {}, []
        shape = tuple(rng.choice([1, 2, 3, 4, 6, 8, 12], rng.integers(1, 4)).tolist())
        if rng.random() < 0.3:
            self.x = rng.integers(7, size=shape)
            table = self._weight(7, 6)
            self.first = lambda w, x: mb.ops.embedding(x, w[table])
            values = [self.weights[table][self.x].astype(np.float64)]
        else:
            self.x = rng.standard_normal(shape, np.float32)
            self.first = lambda w, x: x
            values = [self.x.astype(np.float64)]
        for _ in range(rng.integers(1, 8)):
            step, value = self._draw(values)
            self.steps.append(step)
            values.append(np.asarray(value))
        self.expected = (values[-1], values[len(values) // 2])
        self.policy = {name: self._state(x.shape, devices) for name, x in {**self.weights, "x": self.x}.items()}

    def __call__(self, w, x):
        values = [self.first(w, x)]
        for step in self.steps:
            values.append(step(w, values))
        return values[-1], values[len(values) // 2]

    def _weight(self, *shape):
        name = f"w{len(self.weights)}"
        self.weights[name] = self.rng.standard_normal(shape, np.float32) / 2
        return name

    def _draw(self, values):
        rng, x, held = self.rng, values[-1], self.weights
        kinds = ["linear", "linear", "residual", "broadcast", "relu", "gelu", "norm", "reshape", "mean"]
        kind = rng.choice(kinds) if x.ndim else "reshape"
        if kind == "linear":
            outputs = int(rng.choice([x.shape[-1], 1, 5, 8, 35]))
            a, b = self._weight(outputs, x.shape[-1]), self._weight(outputs)
            if rng.random() < 0.5:
                return lambda w, v: mb.ops.linear(v[-1], w[a]), x @ held[a].T
            return lambda w, v: mb.ops.linear(v[-1], w[a], w[b]), x @ held[a].T + held[b]
        if kind == "residual":
            other = int(rng.choice([i for i, value in enumerate(values) if value.shape == x.shape]))
            return lambda w, v: v[other] + v[-1], values[other] + x
        if kind == "broadcast":
            a = self._weight(
                *[size if rng.random() < 0.6 else 1 if size > 1 else 3 for size in x.shape[rng.integers(2) :]]
            )
            return lambda w, v: w[a] * v[-1] + 0.5, held[a] * x + 0.5
        if kind == "relu":
            return lambda w, v: mb.ops.relu(v[-1]), x * (x > 0)
        if kind == "gelu":
            return lambda w, v: mb.ops.gelu_tanh(v[-1]), x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))
        if kind == "norm":
            a = self._weight(x.shape[-1])
            return lambda w, v: mb.ops.rms_norm(v[-1], w[a], 0.1), x * held[a] / np.sqrt(
                (x**2).mean(-1)[..., None] + 0.1
            )
        if kind == "mean":
            dim = int(rng.integers(x.ndim)) if rng.random() < 0.8 else None
            return lambda w, v: mb.ops.mean(v[-1], dim), x.mean(dim)
        outer = int(rng.choice([size for size in range(1, x.size + 1) if x.size % size == 0]))
        return lambda w, v: mb.ops.reshape(v[-1], (outer, -1)), x.reshape(outer, -1)

    def _state(self, shape, devices):
        rng = self.rng
        if not shape or rng.random() < 0.25:
            return mb.MIRRORED
        dim = int(rng.integers(len(shape)))
        if rng.random() < 0.4:
            return mb.split(dim)
        segments = int(rng.integers(1, 3))
        sizes = rng.multinomial(shape[dim], rng.dirichlet(np.ones(segments * devices)))
        return {"axis": len(shape) - 1 - dim, "ne": sizes.tolist(), "n_segments": segments}
