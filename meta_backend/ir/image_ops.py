"""The ops on images, which are [batch, channels, height, width]. Arguments mean what they do in PyTorch."""

import numbers
from collections.abc import Sequence

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import layout_ops, math_ops, ops
from meta_backend.ir.arguments import Pair, pair, resized
from meta_backend.ir.ops import Operand, floats
from meta_backend.ir.tracing import Tensor, graph_of, record


def _by_channel(op: str, name: str, operand: Operand, x: Tensor) -> Tensor:
    values = ops.as_tensor(operand, x)
    if values.shape != x.shape[1:2]:
        raise InputError(f"{op}: the {name} has shape {values.shape}, but there are {x.shape[1]} channels")
    return ops.reshape(values, values.shape + (1,) * (x.ndim - 2))


def conv2d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """For a `weight` of [out, in / groups, height, width]."""
    graph = graph_of(x, weight, bias)
    data, filters = floats("conv2d", graph, x), floats("conv2d", graph, weight)
    strides, dilations = pair("conv2d", "stride", stride, 1), pair("conv2d", "dilation", dilation, 1)
    pads = pair("conv2d", "padding", padding, 0)
    if (
        (len(data.shape), len(filters.shape)) != (4, 4)
        or not (isinstance(groups, numbers.Integral) and groups > 0)
        or data.shape[1] != filters.shape[1] * groups
        or filters.shape[0] % groups
        or 0 in filters.shape + data.shape[1:]
    ):
        raise InputError(
            f"conv2d: x has shape {data.shape} and the weight {filters.shape}, in {groups!r} groups; they must be "
            "[batch, in, height, width] and [out, in / groups, height, width]"
        )
    extents = [(taps - 1) * apart + 1 for taps, apart in zip(filters.shape[2:], dilations, strict=True)]
    sizes = [(data.shape[2 + side] + 2 * pads[side] - extents[side]) // strides[side] + 1 for side in (0, 1)]
    if min(sizes) < 1:
        raise InputError(f"conv2d: filters that span {extents} do not fit {data.shape[2:]} with padding {pads}")
    if pads[0] >= extents[0] or pads[1] >= extents[1]:  # the op itself needs every window to touch the image
        padded = layout_ops.pad(ops.as_tensor(x, Tensor(graph, data)), [(0, 0), (0, 0), *zip(pads, pads, strict=True)])
        data, pads = floats("conv2d", graph, padded), (0, 0)
    attrs = {"stride": strides, "dilation": dilations, "padding": tuple(zip(pads, pads, strict=True))}
    result = record(graph, "conv2d", (data, filters), (data.shape[0], filters.shape[0], *sizes), **attrs)
    return result if bias is None else result + _by_channel("conv2d", "bias", bias, result)


def _pool(op: str, x: Tensor, kernel_size: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool = False) -> Tensor:
    """The largest or the sum of each window, one side after the other."""
    graph, sizes = graph_of(x), pair(op, "kernel_size", kernel_size, 1)
    strides, pads = pair(op, "stride", sizes if stride is None else stride, 1), pair(op, "padding", padding, 0)
    if x.ndim < 2 or not all(0 < n >= k - 2 * p and p < k for n, k, p in zip(x.shape[-2:], sizes, pads, strict=False)):
        raise InputError(f"{op}: windows of {sizes} with padding {pads} do not fit shape {x.shape}")
    for dim, size, step, before in zip((x.ndim - 2, x.ndim - 1), sizes, strides, pads, strict=True):
        length = x.shape[dim]
        count = (length + 2 * before - size + (step - 1) * bool(ceil_mode)) // step + 1
        count -= (count - 1) * step >= length + before
        both = before, max((count - 1) * step + size - before - length, 0)
        attrs = {"dim": dim, "size": size, "stride": step, "padding": both, "largest": op == "max_pool2d"}
        x = record(graph, "pool", (floats(op, graph, x),), resized(x.shape, dim, count), **attrs)  # type: ignore[arg-type]
    return x


def max_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, ceil_mode: bool = False
) -> Tensor:
    """The largest of each window."""
    return _pool("max_pool2d", x, kernel_size, stride, padding, ceil_mode)


def avg_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window."""
    total = _pool("avg_pool2d", x, kernel_size, stride, padding)
    if count_include_pad:
        return total * (1 / np.prod(pair("avg_pool2d", "kernel_size", kernel_size, 1)))
    return total / _pool("avg_pool2d", ops.constant(np.ones(x.shape[-2:]), x), kernel_size, stride, padding)


def upsample(
    x: Tensor, scale_factor: Pair | None = None, size: Sequence[int] | None = None, mode: str = "nearest"
) -> Tensor:
    """The last two dimensions enlarged by a whole factor, or brought to `size`: "nearest" or "bilinear"."""
    graph_of(x)
    if (scale_factor is None) == (size is None) or mode not in ("nearest", "bilinear"):
        raise InputError('upsample: give either scale_factor or size, and the mode "nearest" or "bilinear"')
    if x.ndim < 2 or 0 in x.shape[-2:]:
        raise InputError(f"upsample: shape {x.shape} has no height and width")
    factors = pair("upsample", "scale_factor", 1 if scale_factor is None else scale_factor, 1)
    sizes = np.multiply(x.shape[-2:], factors) if size is None else pair("upsample", "size", size, 1)
    for dim, count in ((x.ndim - 1, sizes[1]), (x.ndim - 2, sizes[0])):
        length = x.shape[dim]
        if mode == "nearest" or count == length:
            x = layout_ops.pick([x], dim, np.arange(count) * length // count)
            continue
        places = np.maximum((np.arange(count) + 0.5) * length / count - 0.5, 0)
        low, high = (layout_ops.pick([x], dim, np.minimum(places.astype(int) + up, length - 1)) for up in (0, 1))
        x = low + (high - low) * (places % 1).reshape(-1, *[1] * (x.ndim - 1 - dim))
    return x


def group_norm(
    x: Tensor, groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Each group of channels brought to mean 0 and variance 1, for `x` of [batch, channels, ...]."""
    graph_of(x, weight, bias)
    if x.ndim < 2 or not (isinstance(groups, numbers.Integral) and 0 < groups <= x.shape[1]) or x.shape[1] % groups:
        raise InputError(f"group_norm: x of shape {x.shape} must be [batch, channels, ...], in {groups!r} equal groups")
    (batch, channels), members = x.shape[:2], x.shape[1] // groups

    # Never merging the sides keeps a split of them, so that only these small sums are exchanged.
    def group_mean(values: Tensor) -> Tensor:
        means = values.mean(range(2, x.ndim)).reshape(batch, groups, members).mean(2)
        return layout_ops.repeat(means, members, 1).reshape(batch, channels, *[1] * (x.ndim - 2))

    centred = x - group_mean(x)
    gain = 1 if weight is None else _by_channel("group_norm", "weight", weight, x)
    result = centred * (gain / math_ops.sqrt(group_mean(centred * centred) + ops.checked_eps("group_norm", eps)))
    return result if bias is None else result + _by_channel("group_norm", "bias", bias, x)
