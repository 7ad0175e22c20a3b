"""Seeded random networks of every kind of convolution, with the answer from PyTorch."""

import numpy as np
import torch
from torch.nn import functional

import meta_backend as mb
from meta_backend.models.audio import convolutions


class RandomSignalNetwork:
    def __init__(self, seed):
        self.rng, self.weights, self.steps = np.random.default_rng(seed), {}, []
        self.x = self._normal(int(self.rng.choice([1, 2, 5, 30, 64, 450])), int(self.rng.choice([1, 3, 16, 70])))
        state = torch.tensor(self.x.T[None]).double()
        for _ in range(self.rng.integers(1, 6)):
            step, state = self._draw(state)
            self.steps.append(step)
        self.expected = state[0].T.numpy()

    def __call__(self, w, x):
        for step in self.steps:
            x = step(w, x)
        return x

    def random_policy(self):
        return {
            name: mb.split(int(self.rng.choice([0, -1]))) for name in [*self.weights, "x"] if self.rng.random() < 0.7
        }

    def _normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def _keep(self, array):
        self.weights[name := f"w{len(self.weights)}"] = np.ascontiguousarray(array)
        return name

    def _draw(self, x):
        rng, channels = self.rng, x.shape[1]
        kind = rng.choice(["plain", "residual", "strided", "transposed", "depthwise", "activation"])
        taps, step = int(rng.choice([1, 2, 3, 7])), int(rng.choice([1, 2, 3, 9]))
        out = channels if kind in ("residual", "depthwise") else int(rng.choice([1, 5, 16, 40]))
        bias, halo = self._normal(out), (taps - 1) * step
        padding = (halo, 0) if rng.random() < 0.5 else (halo // 2, halo - halo // 2)

        def torch_conv(function, signal, weight, **options):
            return function(signal, torch.tensor(weight).double(), torch.tensor(bias).double(), **options)

        if kind == "activation":
            return self._activation(x)
        if kind == "depthwise":
            weight = self._normal(out, 1, taps)
            a, b = self._keep(weight[:, 0].T), self._keep(bias)
            expected = torch_conv(functional.conv1d, functional.pad(x, padding), weight, dilation=step, groups=out)
            return lambda w, x: convolutions.depthwise_conv1d(x, w[a], w[b], padding, step), expected
        if kind == "strided":
            weight, repeats = self._normal(out, channels, 2 * step) / channels**0.5, bool(rng.integers(2))
            a, b, ends = (
                self._keep(convolutions.strided_filters(weight, step)),
                self._keep(bias),
                (step, -x.shape[2] % step),
            )
            expected = torch_conv(
                functional.conv1d, functional.pad(x, ends, "replicate" if repeats else "constant"), weight, stride=step
            )
            return lambda w, x: convolutions.strided_conv1d(x, w[a], w[b], ends, repeats), expected
        if kind == "transposed":
            stride = min(step, 3)
            weight, cut = self._normal(channels, out, 2 * stride) / channels**0.5, int(rng.integers(stride + 1))
            a, b = self._keep(convolutions.transposed_filters(weight, stride)), self._keep(np.tile(bias, stride))
            expected = torch_conv(functional.conv_transpose1d, x, weight, stride=stride)[
                ..., cut : cut + stride * x.shape[2]
            ]
            return lambda w, x: convolutions.transposed_conv1d(x, w[a], w[b], stride, (cut, stride - cut)), expected
        weight = self._normal(out, channels, taps) / (channels * taps) ** 0.5
        a, b = self._keep(weight.swapaxes(1, 2)), self._keep(bias)
        activate, activated = self._activation(x) if kind == "residual" else (None, x)
        expected = torch_conv(functional.conv1d, functional.pad(activated, padding), weight, dilation=step)
        if activate:
            return lambda w, x: x + convolutions.conv1d(activate(w, x), w[a], w[b], padding, step) + x, expected + 2 * x
        return lambda w, x: convolutions.conv1d(x, w[a], w[b], padding, step), expected

    def _activation(self, x):
        kind = self.rng.choice(["leaky", "snake", "elu", "gate"])
        if kind == "leaky":
            return lambda w, x: mb.ops.leaky_relu(x, 0.1), functional.leaky_relu(x, 0.1)
        if kind == "elu":
            return lambda w, x: mb.ops.elu(x), functional.elu(x)
        if kind == "gate":
            return lambda w, x: mb.ops.tanh(x) * mb.ops.sigmoid(x), x.tanh() * x.sigmoid()
        factors = self._normal(2, x.shape[1])
        (a, b), (frequency, gain) = map(self._keep, factors), torch.tensor(factors)[..., None]
        return lambda w, x: mb.ops.snake(x, w[a], w[b]), x + gain * torch.sin(frequency * x) ** 2
