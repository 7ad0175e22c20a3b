"""The convolutions of signals, which are [time, channels].

All are made of the one with a stride of 1, which has the fastest kernels. Their filters are rearranged once, at load.
"""

import functools
import operator

import numpy as np

from meta_backend import ops
from meta_backend.ir.tracing import Tensor

Padding = tuple[int, int]


def conv1d(x: Tensor, filters: Tensor, bias: Tensor | None, padding: Padding, dilation: int = 1) -> Tensor:
    """For `filters` of [out, taps, in]: in row t, tap k meets `x[t + k * dilation - padding[0]]`."""
    return ops.conv1d(x, filters, bias, padding=[padding], dilation=dilation, channels_last=True)


def strided_conv1d(
    x: Tensor, filters: Tensor, bias: Tensor | None, padding: Padding, repeat_edges: bool = False
) -> Tensor:
    """`filters` come from `strided_filters`, which fixes the stride. The padding must fill the last stride."""
    padded = ops.pad(x, [padding, (0, 0)], "edge" if repeat_edges else "constant")
    return conv1d(padded.reshape(-1, filters.shape[2]), filters, bias, (0, 0))


def strided_filters(weight: np.ndarray, stride: int) -> np.ndarray:
    """From PyTorch's [out, in, kernel], where the stride divides the kernel."""
    return weight.swapaxes(1, 2).reshape(len(weight), -1, stride * weight.shape[1])


def transposed_conv1d(x: Tensor, filters: Tensor, bias: Tensor | None, stride: int, trim: Padding) -> Tensor:
    """`filters` come from `transposed_filters`, and `bias` is repeated `stride` times. Each row yields that many."""
    overlap = filters.shape[1] - 1
    whole = conv1d(x, filters, bias, (overlap, overlap)).reshape(-1, len(filters) // stride)
    return whole[trim[0] : len(whole) - trim[1]]


def transposed_filters(weight: np.ndarray, stride: int) -> np.ndarray:
    """From PyTorch's [in, out, kernel], where the stride divides the kernel."""
    channels, out, _ = weight.shape
    by_phase = weight.reshape(channels, out, -1, stride)[:, :, ::-1].transpose(3, 1, 2, 0)
    return by_phase.reshape(stride * out, -1, channels)


def depthwise_conv1d(x: Tensor, filters: Tensor, bias: Tensor, padding: Padding, dilation: int = 1) -> Tensor:
    """For `filters` of [taps, channels]."""
    padded = ops.pad(x, [padding, (0, 0)])
    length = len(padded) - (len(filters) - 1) * dilation
    terms = (padded[tap * dilation : tap * dilation + length] * filters[tap : tap + 1] for tap in range(len(filters)))
    return functools.reduce(operator.add, terms) + bias
