"""Pooling and resizing of images, which are [..., height, width]. Arguments mean what they do in PyTorch."""

from collections.abc import Sequence

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.ops.arguments import Pair, for_each_side
from meta_backend.ir.ops.types import as_tensor, computes_in_float32, floats
from meta_backend.ir.primitives import Pool
from meta_backend.ir.primitives.layout import pick
from meta_backend.ir.runs import runs_of
from meta_backend.ir.tensor import Tensor, apply, graph_of


def _pool(op: str, x: Tensor, kernel_size: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool = False) -> Tensor:
    """The largest or the sum of each window, one side after the other."""
    x, sizes = floats(op, graph_of(x), x), for_each_side(op, "kernel_size", kernel_size, 1)
    strides = for_each_side(op, "stride", sizes if stride is None else stride, 1)
    pads = for_each_side(op, "padding", padding, 0)
    if x.ndim < 2 or not all(0 < n >= k - 2 * p and p < k for n, k, p in zip(x.shape[-2:], sizes, pads, strict=False)):
        raise InputError(f"{op}: windows of {sizes} with padding {pads} do not fit shape {x.shape}")
    for dim, size, step, before in zip((x.ndim - 2, x.ndim - 1), sizes, strides, pads, strict=True):
        length = x.shape[dim]
        count = (length + 2 * before - size + (step - 1 if ceil_mode else 0)) // step + 1
        if (count - 1) * step >= length + before:  # the last window would be all padding
            count -= 1
        after = max((count - 1) * step + size - before - length, 0)
        x = apply(Pool("max" if op == "max_pool2d" else "sum", dim, size, step, (before, after)), x)
    return x


@computes_in_float32
def max_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, ceil_mode: bool = False
) -> Tensor:
    """The largest of each window."""
    return _pool("max_pool2d", x, kernel_size, stride, padding, ceil_mode)


@computes_in_float32
def avg_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, count_include_pad: bool = True
) -> Tensor:
    """The mean of each window."""
    total = _pool("avg_pool2d", x, kernel_size, stride, padding)
    if count_include_pad:
        return total * (1 / np.prod(for_each_side("avg_pool2d", "kernel_size", kernel_size, 1)))
    return total / _pool("avg_pool2d", as_tensor(np.ones(x.shape[-2:]), graph_of(x)), kernel_size, stride, padding)


@computes_in_float32
def upsample(
    x: Tensor, scale_factor: Pair | None = None, size: Sequence[int] | None = None, mode: str = "nearest"
) -> Tensor:
    """The last two dimensions enlarged by a whole factor, or brought to `size`: "nearest" or "bilinear"."""
    graph_of(x)
    if (scale_factor is None) == (size is None) or mode not in ("nearest", "bilinear"):
        raise InputError('upsample: give either scale_factor or size, and the mode "nearest" or "bilinear"')
    if x.ndim < 2 or 0 in x.shape[-2:]:
        raise InputError(f"upsample: shape {x.shape} has no height and width")
    factors = for_each_side("upsample", "scale_factor", 1 if scale_factor is None else scale_factor, 1)
    sizes = np.multiply(x.shape[-2:], factors) if size is None else for_each_side("upsample", "size", size, 1)
    for dim, count in ((x.ndim - 1, sizes[1]), (x.ndim - 2, sizes[0])):
        length = x.shape[dim]
        if mode == "nearest" or count == length:
            x = pick([x], dim, runs_of(np.arange(count) * length // count))
            continue
        places = np.maximum((np.arange(count) + 0.5) * length / count - 0.5, 0)
        low, high = (pick([x], dim, runs_of(np.minimum(places.astype(int) + up, length - 1))) for up in (0, 1))
        x = low + (high - low) * (places % 1).reshape(-1, *[1] * (x.ndim - 1 - dim))
    return x
