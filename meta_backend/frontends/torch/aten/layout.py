"""Views, copies, casts and joins. Our tensors have no strides, so a view is a value like any other."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import Site, Unsupported, translates
from meta_backend.ir.ops.layout import tile_to
from meta_backend.ir.tensor import Tensor

CASTS = "_to_copy to.dtype to.dtype_layout to.device type_as"


def along(x: Tensor, dim: int, key: Any) -> Tensor:
    """`x` indexed along one dimension."""
    return x[(slice(None),) * (dim % x.ndim) + (key,)]


@translates(f"alias clone contiguous detach lift_fresh_copy {CASTS}", only_moves=True)
def _same(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x


@translates(
    "view _unsafe_view reshape view_as reshape_as flatten.using_ints unflatten.int unsqueeze squeeze squeeze.dim "
    "squeeze.dims",
    only_moves=True,
)
def _reshape(site: Site, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(site.shape)


@translates("permute", only_moves=True)
def _permute(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return ops.transpose(x, dims)


@translates("transpose.int t", only_moves=True)
def _transpose(site: Site, x: Tensor, first: int = 0, second: int = 1) -> Tensor:
    return x.swapaxes(first, second) if x.ndim > 1 else x


@translates("expand expand_as repeat", only_moves=True)
def _tile(site: Site, x: Tensor, *_: Any) -> Tensor:
    return tile_to(x, site.shape)


@translates("copy fill.Tensor", only_moves=True)
def _copy(site: Site, target: Tensor, source: Tensor, *_: Any) -> Tensor:
    return tile_to(source.reshape(source.shape[max(source.ndim - target.ndim, 0) :]), site.shape)


@translates("repeat_interleave.self_int", only_moves=True)
def _repeat_interleave(site: Site, x: Tensor, repeats: int, dim: int | None, *_: Any) -> Tensor:
    return ops.repeat(x.flatten(), repeats, 0) if dim is None else ops.repeat(x, repeats, dim)


@translates("slice.Tensor", only_moves=True)
def _slice(site: Site, x: Tensor, dim: int, start: int | None, stop: int | None, step: int) -> Tensor:
    return along(x, dim, slice(start, stop, step))


@translates("select.int", only_moves=True)
def _select(site: Site, x: Tensor, dim: int, index: int) -> Tensor:
    return along(x, dim, index)


@translates("unbind.int", only_moves=True)
def _unbind(site: Site, x: Tensor, dim: int) -> list[Tensor]:
    return [along(x, dim, index) for index in range(x.shape[dim])]


@translates("split_with_sizes", only_moves=True)
def _split_with_sizes(site: Site, x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    return ops.split(x, list(itertools.accumulate(sizes[:-1])), dim)


@translates("split.Tensor chunk", only_moves=True)
def _split_evenly(site: Site, x: Tensor, _: int, dim: int) -> list[Tensor]:
    """Every part but the last is as large as the first."""
    size = max(site.shape[dim], 1)
    return ops.split(x, list(range(size, x.shape[dim], size)), dim)


@translates("flip", only_moves=True)
def _flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims if x.ndim else ():
        x = along(x, dim, slice(None, None, -1))
    return x


@translates("cat", only_moves=True)
def _cat(site: Site, parts: Sequence[Tensor], dim: int) -> Tensor:
    """An empty vector may stand beside tensors of any shape."""
    return ops.concatenate([part for part in parts if part.size], dim)


@translates("stack", only_moves=True)
def _stack(site: Site, parts: Sequence[Tensor], dim: int) -> Tensor:
    return ops.stack(list(parts), dim)


@translates("slice_scatter", only_moves=True)
def _slice_scatter(
    site: Site, x: Tensor, source: Tensor, dim: int, start: int | None, stop: int | None, step: int
) -> Tensor:
    """What assigning to a slice becomes."""
    size = x.shape[dim]
    written = range(size)[start:stop:step]
    if len(written) in (0, size):
        return source if written else x
    if step == 1:
        before, after = along(x, dim, slice(written.start)), along(x, dim, slice(written.stop, None))
        return ops.concatenate([before, source, after], dim)
    positions = np.arange(size)
    positions[written] = size + np.arange(len(written))
    return ops.take(ops.concatenate([x, source], dim), positions, dim)


@translates("select_scatter", only_moves=True)
def _select_scatter(site: Site, x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    start = index % x.shape[dim]
    return _slice_scatter(site, x, ops.expand_dims(source, dim), dim, start, start + 1, 1)


def _padded(x: Tensor, sizes: Sequence[int], mode: str, fill: float = 0) -> Tensor:
    """`sizes` starts with the last dimension. A negative one crops."""
    pairs = np.zeros((x.ndim, 2), int)
    pairs[x.ndim - len(sizes) // 2 :] = np.reshape(sizes, (-1, 2))[::-1]
    x = ops.pad(x, pairs.clip(0), mode, fill)
    for dim, (before, after) in enumerate((-pairs).clip(0).tolist()):
        x = along(x, dim, slice(before, x.shape[dim] - after))
    return x


@translates("constant_pad_nd")
def _constant_pad(site: Site, x: Tensor, sizes: Sequence[int], fill: float) -> Tensor:
    return _padded(x, sizes, "constant", fill if site.dtype.is_floating_point else int(fill))


@translates("pad")
def _pad(site: Site, x: Tensor, sizes: Sequence[int], mode: str, fill: float | None) -> Tensor:
    if mode == "constant":
        return _constant_pad(site, x, sizes, fill or 0)
    if mode == "circular" and min(sizes) < 0:
        raise Unsupported("with a negative size")
    return _padded(x, sizes, {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode])


@translates("reflection_pad1d reflection_pad2d reflection_pad3d", only_moves=True)
def _reflection_pad(site: Site, x: Tensor, sizes: Sequence[int]) -> Tensor:
    return _padded(x, sizes, "reflect")


@translates("replication_pad1d replication_pad2d replication_pad3d", only_moves=True)
def _replication_pad(site: Site, x: Tensor, sizes: Sequence[int]) -> Tensor:
    return _padded(x, sizes, "edge")


@translates("unfold", only_moves=True)
def _unfold(site: Site, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.reshape(site.shape)
    dim %= x.ndim
    windows = ops.take(x, np.arange(site.shape[dim])[:, None] * step + np.arange(size), dim)
    return windows.transpose([*range(dim + 1), *range(dim + 2, windows.ndim), dim + 1])
