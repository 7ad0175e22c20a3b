"""Reading and writing at positions that a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import Known, Site, Unsupported, translates
from meta_backend.ir.tensor import Tensor

Index = Tensor | np.ndarray


def _index(x: Tensor) -> Index:
    """Positions that are known become slices, which need no lookup and keep more splits."""
    return x.data if isinstance(x, Known) else x


def _flat_positions(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    """The positions in dimensions of these sizes, once they are merged. One that is out of range stays so."""
    flat: Any = 0
    for index, size in zip(indices, sizes, strict=True):
        if isinstance(index, np.ndarray) and ((index < 0) | (index >= size)).any():
            raise Unsupported("with an index that is out of range")
        flat = flat * size + index
    for index, size in zip(indices, sizes, strict=True):
        if isinstance(index, Tensor) and len(sizes) > 1:
            flat = ops.where((index >= 0) & (index < size), flat, -1)
    return flat


@translates("embedding", only_moves=True)
def _embedding(site: Site, table: Tensor, ids: Tensor, *_for_gradients: Any) -> Tensor:
    return ops.embedding(ids, table)


@translates("index_select", only_moves=True)
def _index_select(site: Site, x: Tensor, dim: int, index: Tensor) -> Tensor:
    x = x.reshape(x.shape or 1)
    return ops.take(x, _flat_positions([_index(index)], [x.shape[dim]]), dim).reshape(site.shape)


@translates("gather", only_moves=True)
def _gather(site: Site, x: Tensor, dim: int, index: Tensor, *_for_gradients: Any) -> Tensor:
    x, positions = x.reshape(x.shape or 1), _index(index).reshape(index.shape or 1)
    indices: list[Index] = list(np.indices(positions.shape, sparse=True))
    indices[dim] = positions
    return ops.take(x, _flat_positions(indices, x.shape)).reshape(site.shape)


@translates("index.Tensor _unsafe_index.Tensor", only_moves=True)
def _advanced_index(site: Site, x: Tensor, keys: Sequence[Tensor | None]) -> Tensor:
    indices: list[Any] = []
    for key in keys:
        if key is None or key.dtype != "bool":
            indices.append(key if key is None else _index(key))
        elif isinstance(key, Known) and key.ndim:
            indices += key.data.nonzero()
        else:
            raise Unsupported("with a mask")
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    sizes = [x.shape[dim] for dim in dims]
    from_the_start = [indices[dim] + (indices[dim] < 0).astype("int32") * x.shape[dim] for dim in dims]

    # As in NumPy, the result's new dimensions come first if the indexed ones are not neighbours.
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    others = [dim for dim in range(x.ndim) if dim not in dims]
    merged = x.transpose([*others[:first], *dims, *others[first:]]).flatten(first, first + len(dims) - 1)
    return ops.take(merged, _flat_positions(from_the_start, sizes), first)


def _numbered(x: Tensor, start: int = 0) -> torch.Tensor:
    return torch.arange(start, start + x.size).reshape(x.shape)


def _require_known(indices: Sequence[Any]) -> None:
    if any(isinstance(each, Tensor) and not isinstance(each, Known) for each in indices):
        raise Unsupported("at positions that depend on data")


def _picked(positions: torch.Tensor, *sources: Tensor) -> Tensor:
    """The elements at those positions of the flattened sources, laid end to end."""
    return ops.take(ops.concatenate([source.flatten() for source in sources]), positions.numpy())


@translates("diagonal as_strided", only_moves=True)
def _rearranged(site: Site, x: Tensor, *settings: Any) -> Tensor:
    """On a tensor of positions, the op itself shows where each result comes from."""
    return _picked(site.in_torch(_numbered(x), *settings), x)


@translates("diagonal_scatter", only_moves=True)
def _overwritten(site: Site, x: Tensor, source: Tensor, *settings: Any) -> Tensor:
    return _picked(site.in_torch(_numbered(x), _numbered(source, x.size), *settings), x, source)


@translates("scatter.src")
def _scatter(site: Site, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _require_known([index])
    return _picked(site.in_torch(_numbered(x), dim, index, _numbered(source, x.size)), x, source)


@translates("scatter.value")
def _scatter_value(site: Site, x: Tensor, dim: int, index: Tensor, fill: float) -> Tensor:
    _require_known([index])
    return ops.where(site.in_torch(torch.zeros(x.shape, dtype=torch.bool), dim, index, True).numpy(), fill, x)


@translates("masked_scatter")
def _masked_scatter(site: Site, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    mask = ops.broadcast_to(mask, site.shape)
    positions = ops.maximum(mask.cumsum() - 1, 0).reshape(site.shape)
    return ops.where(mask, ops.take(source, positions), x)


@translates("index_put")
def _index_put(site: Site, x: Tensor, keys: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        raise Unsupported("with accumulate=True")
    *skipped, last = keys
    if last is not None and last.dtype == "bool" and all(key is None for key in skipped):
        trailing = x.ndim - len(skipped) - last.ndim
        if math.prod(values.shape[: max(values.ndim - trailing, 0)]) == 1:  # as in `x[mask] = 0`
            return ops.where(last.reshape(last.shape + (1,) * trailing), values, x).reshape(site.shape)
    _require_known(keys)
    indices = [torch.tensor(key.data) if isinstance(key, Known) else None for key in keys]
    return _picked(site.in_torch(_numbered(x), indices, _numbered(values, x.size), False), x, values)
