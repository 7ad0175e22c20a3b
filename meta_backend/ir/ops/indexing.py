"""Indexing, by constants and by traced ids."""

import math
import numbers
from typing import Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import BOOL, F32, I32
from meta_backend.ir.ops.arguments import check_ids, one_dim, takes_axis
from meta_backend.ir.ops.layout import expand_dims, reshape, transpose
from meta_backend.ir.ops.types import Operand, as_integers, as_tensor, constant_array, converted, dtype_of
from meta_backend.ir.primitives import Lookup
from meta_backend.ir.primitives.layout import pick
from meta_backend.ir.runs import Run, runs_of
from meta_backend.ir.tensor import Tensor, apply, graph_of

# Lookups are in float32, which holds each half of an int32 exactly.
_HALF_OF_AN_INTEGER = 1 << 16


def embedding(ids: Operand, table: Tensor) -> Tensor:
    """`table[ids]`, for integer `ids` and a `table` of [rows, width]."""
    graph = graph_of(ids, table)
    table = as_tensor(table, graph)
    if table.ndim != 2:
        raise InputError(f"embedding: the table has shape {table.shape}; it must be [rows, width]")
    if not isinstance(ids, Tensor):
        check_ids("ids", constant_array(ids), len(table))
    elif dtype_of(ids) is not I32:
        raise InputError("embedding: ids must be integers; pass an int32 or int64 array")
    index, dtype = as_integers(ids, graph), dtype_of(table)

    def looked_up(rows: Tensor) -> Tensor:
        return converted(apply(Lookup(), index, converted(rows, F32)), dtype if dtype is BOOL else dtype_of(rows))

    if dtype is I32:
        return looked_up(table // _HALF_OF_AN_INTEGER) * _HALF_OF_AN_INTEGER + looked_up(table % _HALF_OF_AN_INTEGER)
    return looked_up(table)


@takes_axis
def take(x: Tensor, indices: Operand, dim: int | None = None) -> Tensor:
    """The elements at `indices` along `dim`, or in the flattened tensor. Traced indices cannot be negative."""
    graph_of(x)
    if dim is None:
        x, dim = reshape(x, -1), 0
    dim = one_dim("take", x.shape, dim)
    if isinstance(indices, Tensor):
        return _take_traced(x, indices, dim)
    wanted, size = constant_array(indices), x.shape[dim]
    if wanted.size and wanted.dtype.kind not in "iu":
        raise InputError(f"take: indices must be integers, not {wanted.dtype}")
    if outside := wanted[(wanted < -size) | (wanted >= size)].tolist():
        raise InputError(f"take: dimension {dim} of shape {x.shape} has no index {outside[0]}")
    picked = pick([x], dim, runs_of(wanted.ravel().astype(np.int64) % max(size, 1)))
    return reshape(picked, (*x.shape[:dim], *wanted.shape, *x.shape[dim + 1 :]))


def _take_traced(x: Tensor, ids: Tensor, dim: int) -> Tensor:
    table = transpose(x, [dim, *range(dim), *range(dim + 1, x.ndim)])
    rows = embedding(ids, reshape(table, (len(table), math.prod(table.shape[1:]))))
    rows = reshape(rows, (*ids.shape, *table.shape[1:]))
    return transpose(rows, [*range(ids.ndim, ids.ndim + dim), *range(ids.ndim), *range(ids.ndim + dim, rows.ndim)])


def _sliced(x: Tensor, key: slice, dim: int) -> Tensor:
    try:
        positions = range(*key.indices(x.shape[dim]))
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot index with {key!r}: {error}") from None
    step = positions.step if len(positions) > 1 else 1
    return pick([x], dim, (Run(positions.start, len(positions), step),) if positions else ())


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for integers, slices, None, an ellipsis, and one array of indices beside no integer."""
    if isinstance(key, slice) and x.ndim:
        return _sliced(x, key, 0)
    keys = list(key) if isinstance(key, tuple) else [key]
    arrays = [k for k in keys if not (k is None or k is ... or isinstance(k, slice | numbers.Integral))]
    if len(arrays) > 1 or (arrays and any(isinstance(k, numbers.Integral) for k in keys)):
        raise InputError("an index may hold one array, and then no integer; index in two steps")
    ellipses = [at for at, k in enumerate(keys) if k is ...]
    unnamed = x.ndim - sum(k is not None and k is not ... for k in keys)
    if unnamed < 0 or ellipses[1:]:
        raise InputError(f"the index {key!r} has too many entries for shape {x.shape}")
    if ellipses:
        keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * unnamed

    dim = 0
    for k in keys:
        rank = x.ndim
        if k is None:
            x, dim = expand_dims(x, dim), dim + 1
            continue
        x = _sliced(x, k, dim) if isinstance(k, slice) else take(x, k, dim)
        dim += 1 + x.ndim - rank
    return x
