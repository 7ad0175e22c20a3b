"""Declares the layers of an audio model. Each checks its tensors at once, and is a function of weights and a signal."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from meta_backend import ops
from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.io.tensors.derived_tensor import DerivedTensor
from meta_backend.ir.tracing import Tensor
from meta_backend.models.audio import convolutions

Weights = Mapping[str, Tensor]
Layer = Callable[[Weights, Tensor], Tensor]
_ALL = slice(None)


def in_turn(*layers: Layer) -> Layer:
    return lambda w, x: functools.reduce(lambda state, layer: layer(w, state), layers, x)


def residual(*layers: Layer) -> Layer:
    return lambda w, x: in_turn(*layers)(w, x) + x


def plain(function: Callable[..., Tensor], *arguments: float) -> Layer:
    return lambda w, x: function(x, *arguments)


def _padding(halo: int, causal: bool) -> convolutions.Padding:
    return (halo, 0) if causal else (halo // 2, halo - halo // 2)


def _filters(weight: np.ndarray, outputs: slice, inputs: slice, gain: float) -> np.ndarray:
    return np.atleast_3d(weight)[outputs, inputs].swapaxes(1, 2) * gain


def _transposed(weight: np.ndarray, stride: int, gain: float) -> np.ndarray:
    return convolutions.transposed_filters(weight, stride) * gain


def _some(vector: np.ndarray, outputs: slice) -> np.ndarray:
    return vector[outputs]


def _reciprocal_of_exp(beta: np.ndarray) -> np.ndarray:
    return 1 / (np.exp(beta) + np.float32(1e-9))


class Layers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.weights: dict[str, DerivedTensor] = {}

    def derived(self, key: str, shape: tuple[int, ...], derive: Callable[..., np.ndarray], *sources: Weight) -> str:
        self.weights[key] = DerivedTensor(shape, derive, sources)
        return key

    def stored(self, name: str, *shape: int) -> str:
        return self.derived(name, shape, np.asarray, self.checkpoint.require(name, shape))

    def count(self, pattern: str, first: int = 0, step: int = 1) -> int:
        """How many numbers in a row give a tensor's name."""
        found = 0
        while pattern.format(first + found * step) in self.checkpoint:
            found += 1
        return found

    def outputs_of(self, name: str) -> int:
        return self._weight(name, None).type.shape[0]

    def conv(
        self, name: str, channels: int, out: int | None = None, *, dilation: int = 1, causal: bool = False,
        biased: bool = True, outputs: slice = _ALL, inputs: slice = _ALL, part: str = "", gain: float = 1,
    ) -> Layer:  # fmt: skip
        """PyTorch's Conv1d or Linear, keeping the length. With `outputs` or `inputs`, a `part` of it.

        `gain` multiplies its input.
        """
        weight = self._weight(name, out, channels)
        out, _, taps = (*weight.type.shape, 1)[:3]
        shape, halo = (len(range(out)[outputs]), taps, len(range(channels)[inputs])), (taps - 1) * dilation
        key = self.derived(
            f"{name}{part}.weight",
            shape,
            functools.partial(_filters, outputs=outputs, inputs=inputs, gain=gain),
            weight,
        )
        bias = f"{name}{part}.bias"
        if biased:
            self.derived(
                bias,
                shape[:1],
                functools.partial(_some, outputs=outputs),
                self.checkpoint.require(f"{name}.bias", (out,)),
            )
        padding = _padding(halo, causal)
        return lambda w, x: convolutions.conv1d(x, w[key], w[bias] if biased else None, padding, dilation)

    def strided(
        self, name: str, channels: int, out: int, *, biased: bool = True, repeat_edges: bool = False
    ) -> tuple[Layer, int]:
        """Causal, with a kernel of twice its stride, and padded to fill the last. Returns the stride too."""
        weight = self.checkpoint.require(f"{name}.weight", (out, channels, None))
        stride = self._stride(name, weight, weight.type.shape[2] // 2)
        arrange = functools.partial(convolutions.strided_filters, stride=stride)
        key = self.derived(f"{name}.weight", (out, 2, stride * channels), arrange, weight)
        bias = self.stored(f"{name}.bias", out) if biased else None

        def layer(w: Weights, x: Tensor) -> Tensor:
            padding = (stride, -x.shape[0] % stride)
            return convolutions.strided_conv1d(x, w[key], w[bias] if bias else None, padding, repeat_edges)

        return layer, stride

    def transposed(
        self, name: str, channels: int, out: int, stride: int, *, causal: bool = False, gain: float = 1
    ) -> Layer:
        """Trimmed to `stride` times the length: at the end if `causal`, and otherwise at both."""
        weight = self.checkpoint.require(f"{name}.weight", (channels, out, None))
        kernel, stride = weight.type.shape[2], self._stride(name, weight, stride)
        arrange = functools.partial(_transposed, stride=stride, gain=gain)
        key = self.derived(f"{name}.weight", (stride * out, kernel // stride, channels), arrange, weight)
        repeat = functools.partial(np.tile, reps=stride)
        bias = self.derived(f"{name}.bias", (stride * out,), repeat, self.checkpoint.require(f"{name}.bias", (out,)))
        before = 0 if causal else (kernel - stride) // 2
        return lambda w, x: convolutions.transposed_conv1d(
            x, w[key], w[bias], stride, (before, kernel - stride - before)
        )

    def depthwise(self, name: str, channels: int, *, dilation: int = 1, causal: bool = False) -> Layer:
        weight = self.checkpoint.require(f"{name}.weight", (channels, 1, None))
        key = self.derived(f"{name}.weight", (weight.type.shape[2], channels), np.transpose, weight)
        bias, halo = self.stored(f"{name}.bias", channels), (weight.type.shape[2] - 1) * dilation
        padding = _padding(halo, causal)
        return lambda w, x: convolutions.depthwise_conv1d(x, w[key], w[bias], padding, dilation)

    def layer_norm(
        self, name: str, channels: int, eps: float = 1e-5, parts: tuple[str, str] = ("weight", "bias")
    ) -> Layer:
        gain, bias = (self.stored(f"{name}.{part}", channels) for part in parts)
        return lambda w, x: ops.layer_norm(x, w[gain], w[bias], eps)

    def rms_norm(self, name: str, channels: int, eps: float) -> Layer:
        gain = self.stored(f"{name}.weight", channels)
        return lambda w, x: ops.rms_norm(x, w[gain], eps)

    def scale(self, name: str, channels: int) -> Layer:
        key = self.stored(name, channels)
        return lambda w, x: x * w[key]

    def snake(self, name: str, channels: int) -> Layer:
        """Its factors are stored as logarithms."""
        frequency, gain = (
            self.derived(f"{name}.{part}", (channels,), derive, self.checkpoint.require(f"{name}.{part}", (channels,)))
            for part, derive in (("alpha", np.exp), ("beta", _reciprocal_of_exp))
        )
        return lambda w, x: ops.snake(x, w[frequency], w[gain])

    def _weight(self, name: str, out: int | None, channels: int | None = None) -> Weight:
        found = self.checkpoint.tensors.get(f"{self.checkpoint.prefix}{name}.weight")
        is_linear = found is not None and len(found.type.shape) == 2
        return self.checkpoint.require(f"{name}.weight", (out, channels) if is_linear else (out, channels, None))

    def _stride(self, name: str, weight: Weight, stride: int) -> int:
        if stride < 1 or weight.type.shape[2] % stride:
            raise ModelFileError(
                f"{self.checkpoint.source}: the kernel of {name!r}, {weight.type.shape[2]}, does not fit its stride"
            )
        return stride
