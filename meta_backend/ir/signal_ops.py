"""The ops on signals, which are [time, channels].

There is one convolution, with a stride of 1. The others are made of it, `rows` and `reshape`, so that
the planner and the devices need know no more.
"""

import functools
import numbers
import operator

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import ops
from meta_backend.ir.graph import Role
from meta_backend.ir.tracing import Tensor, graph_of, record, value_of

Padding = tuple[int, int]


def rows(x: Tensor, start: int, stop: int, repeat_edges: bool = False) -> Tensor:
    """`x[start:stop]`, where rows before the first and after the last are zeros, or repeat the nearest."""
    if not x.shape or stop <= start or not x.shape[0]:
        raise InputError(f"rows: cannot take {start}:{stop} of shape {x.shape}")
    if (start, stop) == (0, x.shape[0]):
        return x
    shape = (stop - start, *x.shape[1:])
    return record(graph_of(x), "rows", (value_of(x),), shape, start=start, stop=stop, repeat_edges=repeat_edges)


def conv1d(x: Tensor, filters: Tensor, bias: Tensor | None, padding: Padding, dilation: int = 1) -> Tensor:
    """For `filters` of [out, taps, in]: in row t, tap k meets `x[t + k * dilation - padding[0]]`."""
    if len(x.shape) != 2 or len(filters.shape) != 3 or filters.shape[2] != x.shape[1]:
        raise InputError(
            f"conv1d: x of shape {x.shape} must be [time, in], and filters {filters.shape} [out, taps, in]"
        )
    (out, taps, _), operands = filters.shape, (value_of(x), value_of(filters, Role.FILTER))
    length = x.shape[0] + sum(padding) - (taps - 1) * dilation
    if length < 1 or dilation < 1 or not 0 <= min(padding) <= max(padding) <= (taps - 1) * dilation:
        raise InputError(f"conv1d: padding {padding} does not fit {x.shape[0]} rows and {taps} taps, {dilation} apart")
    result = record(graph_of(x, filters), "conv1d", operands, (length, out), padding=padding, dilation=dilation)
    return result if bias is None else result + bias


def strided_conv1d(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Padding, repeat_edges: bool = False
) -> Tensor:
    """`filters` come from `strided_filters`, which fixes the stride. Rows that fill no stride are dropped."""
    stride, (length, channels) = filters.shape[2] // x.shape[1], x.shape
    steps = (length + sum(padding)) // stride
    padded = rows(x, -padding[0], steps * stride - padding[0], repeat_edges)
    return conv1d(ops.reshape(padded, (steps, stride * channels)), filters, bias, (0, 0))


def strided_filters(weight: np.ndarray, stride: int) -> np.ndarray:
    """From PyTorch's [out, in, kernel], where the stride divides the kernel."""
    return weight.swapaxes(1, 2).reshape(len(weight), -1, stride * weight.shape[1])


def transposed_conv1d(x: Tensor, filters: Tensor, bias: Tensor | None, stride: int, trim: Padding) -> Tensor:
    """`filters` come from `transposed_filters`, and `bias` is repeated `stride` times. Each row yields that many."""
    overlap = filters.shape[1] - 1
    whole = ops.reshape(conv1d(x, filters, bias, (overlap, overlap)), (-1, filters.shape[0] // stride))
    return rows(whole, trim[0], whole.shape[0] - trim[1])


def transposed_filters(weight: np.ndarray, stride: int) -> np.ndarray:
    """From PyTorch's [in, out, kernel], where the stride divides the kernel."""
    channels, out, _ = weight.shape
    return (
        weight.reshape(channels, out, -1, stride)[:, :, ::-1].transpose(3, 1, 2, 0).reshape(stride * out, -1, channels)
    )


def depthwise_conv1d(x: Tensor, filters: Tensor, bias: Tensor, padding: Padding, dilation: int = 1) -> Tensor:
    """For `filters` of [taps, channels]."""
    taps = filters.shape[0]
    padded = rows(x, -padding[0], x.shape[0] + padding[1])
    length = padded.shape[0] - (taps - 1) * dilation
    terms = (rows(padded, tap * dilation, tap * dilation + length) * rows(filters, tap, tap + 1) for tap in range(taps))
    return functools.reduce(operator.add, terms) + bias


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return ops.unary("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.unary("sigmoid", x)


def elu(x: Tensor) -> Tensor:
    """`x` where it is positive, and elsewhere `exp(x) - 1`."""
    return ops.unary("elu", x)


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and elsewhere `slope * x`."""
    if not (isinstance(slope, numbers.Real) and 0 <= slope <= 1):
        raise InputError(f"leaky_relu: the slope must be from 0 to 1, not {slope}")
    return ops.unary("leaky_relu", x, slope=float(slope))


def snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    """`x + gain * sin(frequency * x) ** 2`, with one of each for every channel."""
    if not frequency.shape == gain.shape == x.shape[-1:]:
        raise InputError(f"snake: x has shape {x.shape}, so its factors need {x.shape[-1:]}")
    return record(graph_of(x, frequency, gain), "snake", tuple(map(value_of, (x, frequency, gain))), x.shape)
