"""Pools and interpolation. Each works on one side after the other, so a split of any side needs only a halo."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import Site, Unsupported, for_each_side, translates
from meta_backend.ir.primitives import Pool
from meta_backend.ir.primitives.reductions import Reduction
from meta_backend.ir.tensor import Tensor, apply

# With more taps than this for each result, one matmul is quicker than a slice for each tap.
_MOST_TAPS = 6
# Bicubic interpolation reads the most: four rows, or when it shrinks with antialiasing, four for each result.
_WIDEST_FILTER = 4
# PyTorch's antialiasing goes wrong on an image that is one pixel wide.
_OTHER_SIDES = 2


def _sides(site: Site) -> int:
    """Such an op has their number in its name, as in `avg_pool2d`."""
    return int(next(letter for letter in str(site.op) if letter.isdigit()))


def _pooled(site: Site, function: Reduction, x: Tensor, size: Any, stride: Any, padding: Any) -> Tensor:
    sides = _sides(site)
    settings = [for_each_side(each, sides) for each in (size, stride or size, padding)]
    for dim, extent, step, before in zip(range(x.ndim - sides, x.ndim), *settings, strict=True):
        after = max((site.shape[dim] - 1) * step + extent - before - x.shape[dim], 0)
        x = apply(Pool(function, dim, extent, step, (before, after)), x)
    return x


@translates("max_pool1d max_pool2d max_pool3d")
def _max_pool(site: Site, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, *_: Any) -> Tensor:
    if set(for_each_side(dilation, 1)) != {1}:
        raise Unsupported("with a dilation")
    return _pooled(site, "max", x.astype("float32"), size, stride, padding)


@translates("avg_pool1d avg_pool2d avg_pool3d")
def _avg_pool(site: Site, x: Tensor, size: Any, stride: Any, padding: Any, *rest: Any) -> Tensor:
    """A pool of ones shows the divisor of each window, which the padding and several settings decide."""
    ones = torch.ones(1, 1, *x.shape[-_sides(site) :], dtype=torch.float64)
    means = site.in_torch(ones, size, stride, padding, *rest)[0, 0].numpy()
    counts = _pooled(site._replace(shape=means.shape), "sum", ops.asarray(ones[0, 0].numpy(), x), size, stride, padding)
    return _pooled(site, "sum", x.astype("float32"), size, stride, padding) * (means / counts)


def _resampled(site: Site, x: Tensor, along_side: Callable[[torch.Tensor, int], torch.Tensor]) -> Tensor:
    """`along_side(probe, side)` runs the op on a probe whose other sides keep their length, which is `_OTHER_SIDES`."""
    sides = _sides(site)
    for side in reversed(range(sides)):
        dim = x.ndim - sides + side
        length, count = x.shape[dim], site.shape[dim]

        def run(signals: np.ndarray, side: int = side, count: int = count) -> np.ndarray:
            probe = torch.tensor(signals).reshape(len(signals), 1, -1, *[1] * (sides - 1))
            probe = probe.expand(-1, -1, -1, *[_OTHER_SIDES] * (sides - 1)).movedim(2, 2 + side).contiguous()
            return along_side(probe, side).movedim(2 + side, 2).flatten(2).unflatten(2, (count, -1))[:, 0, :, 0].numpy()

        if "nearest" in str(site.op):
            x = ops.take(x, run(np.arange(length, dtype=np.float32)[None])[0].astype(int), dim)
        else:
            x = _filtered(x.astype("float32"), dim, *_taps(run, length, count))
    return x


def _taps(run: Callable[[np.ndarray], np.ndarray], length: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions that each result reads and their weights, both as [taps, count].

    The teeth of a comb lie so far apart that a result meets only one. So a comb shows that tooth's weight, and a comb
    whose teeth are their own positions shows which tooth it was.
    """
    period = min(_WIDEST_FILTER * math.ceil(length / count) + 2, length)
    combs = (np.arange(length) % period == np.arange(period)[:, None]).astype(np.float64)
    weights = run(combs)
    is_read = weights != 0
    positions = np.rint(run(combs * np.arange(length)) / np.where(is_read, weights, 1)).astype(int)
    order = np.argsort(np.where(is_read, positions, length), axis=0)[: is_read.sum(0).max()]
    positions, weights = (np.take_along_axis(each, order, 0) for each in (positions, weights))
    return np.where(weights != 0, positions, positions[0]), weights


def _filtered(x: Tensor, dim: int, positions: np.ndarray, weights: np.ndarray) -> Tensor:
    taps, count = weights.shape
    if count == 1 and taps == x.shape[dim] and np.allclose(weights, 1 / taps, rtol=1e-9, atol=0):
        return ops.mean(x, dim, keepdims=True)
    if taps > _MOST_TAPS:
        matrix = np.zeros((x.shape[dim], count))
        np.add.at(matrix, (positions, np.arange(count)), weights)
        return (x.swapaxes(dim, -1) @ matrix).swapaxes(dim, -1)
    columns = weights.reshape(taps, count, *[1] * (x.ndim - 1 - dim))
    terms = [ops.take(x, read, dim) * weight for read, weight in zip(positions, columns, strict=True)]
    return functools.reduce(operator.add, terms)


def _only(side: int, values: Any, others: float) -> Any:
    return values and [value if each == side else others for each, value in enumerate(values)]


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_avg_pool(site: Site, x: Tensor, _: Any) -> Tensor:
    sizes = site.shape[-_sides(site) :]
    return _resampled(site, x, lambda probe, side: site.in_torch(probe, _only(side, sizes, _OTHER_SIDES)))


@translates(
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec _upsample_nearest_exact1d.vec "
    "_upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec upsample_linear1d.vec upsample_bilinear2d.vec "
    "upsample_trilinear3d.vec upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec"
)
def _interpolate(site: Site, x: Tensor, sizes: Any, *rest: Any) -> Tensor:
    *align_corners, factors = rest
    if not site.dtype.is_floating_point and "nearest" not in str(site.op):
        raise Unsupported("for integers")

    def along_side(probe: torch.Tensor, side: int) -> torch.Tensor:
        return site.in_torch(probe, _only(side, sizes, _OTHER_SIDES), *align_corners, _only(side, factors, 1.0))

    return _resampled(site, x, along_side)
