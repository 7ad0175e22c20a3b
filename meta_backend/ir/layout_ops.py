"""The ops that move elements and compute nothing.

Slices, padding, joins and repeats are all one op, `take`, so that the planner and the devices need know no more.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import ops
from meta_backend.ir.arguments import one_dim, resized, some_dims, takes_axis
from meta_backend.ir.dtypes import F32, I32
from meta_backend.ir.graph import Meaning
from meta_backend.ir.ops import Operand
from meta_backend.ir.tracing import Tensor, graph_of, record, value_of

FILL = -1
"""As an index: the fill value, not an element."""
_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pick(sources: Sequence[Tensor], dim: int, indices: np.ndarray, fill: float = 0.0) -> Tensor:
    """Along `dim`, the elements at `indices` of one tensor, or of two laid end to end."""
    graph, first = graph_of(*sources), sources[0]
    if len(sources) == 1 and np.array_equal(indices, np.arange(first.shape[dim])):
        return first
    values, shape = tuple(map(value_of, sources)), resized(first.shape, dim, len(indices))
    if not first.size and values[0].dtype == F32:
        is_boolean = values[0].meaning is not Meaning.NUMBER and fill in (0, 1)
        return ops.constant(np.full(shape, fill, bool if is_boolean else float), first)
    return record(graph, "take", values, shape, values[0].dtype, dim=dim, indices=indices.astype(np.int32), fill=fill)


@takes_axis
def transpose(x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The dimensions in the order `dims`, or reversed."""
    graph, same = graph_of(x), list(range(x.ndim))
    order = same[::-1] if dims is None else some_dims("transpose", x.shape, dims)
    if len(order) != x.ndim:
        raise InputError(f"transpose: {dims} does not name each dimension of shape {x.shape}")
    if order == same:
        return x
    data = value_of(x)
    result = record(graph, "transpose", (data,), tuple(x.shape[dim] for dim in order), data.dtype, dims=tuple(order))
    result._flipped = x if order == [*same[:-2], same[-1], same[-2]] else None
    return result


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    """Two dimensions exchanged."""
    graph_of(x)
    a, b = (one_dim("swapaxes", x.shape, dim) for dim in (first, second))
    return transpose(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


def _tensors(op: str, operands: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(operands, list | tuple):
        raise InputError(f"{op} takes a list of tensors, not {type(operands).__name__}")
    graph_of(*operands)
    beside = next(operand for operand in operands if isinstance(operand, Tensor))
    return [ops.as_tensor(operand, beside) for operand in operands]


@takes_axis
def concatenate(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Joined along a dimension that they have."""
    parts = _tensors("concatenate", tensors)
    dim, shapes = one_dim("concatenate", parts[0].shape, dim), [part.shape for part in parts]
    if len({(len(shape), resized(shape, dim, 0)) for shape in shapes}) > 1:
        raise InputError(f"concatenate: shapes {shapes} may differ only in dimension {dim}")
    if len({part._source.dtype == I32 for part in parts}) > 1:
        raise InputError("concatenate: some hold integers and some floats")
    return _join([part for part in parts if part.shape[dim]] or parts[:1], dim)


def _join(parts: list[Tensor], dim: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    halves = _join(parts[: len(parts) // 2], dim), _join(parts[len(parts) // 2 :], dim)
    return pick(halves, dim, np.arange(sum(half.shape[dim] for half in halves)))


@takes_axis
def stack(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Joined along a new dimension."""
    parts = _tensors("stack", tensors)
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"stack: shapes {[part.shape for part in parts]} must be equal")
    shape, dim = parts[0].shape, one_dim("stack", (*parts[0].shape, len(parts)), dim)
    return concatenate([ops.reshape(part, (*shape[:dim], 1, *shape[dim:])) for part in parts], dim)


@takes_axis
def split(x: Tensor, sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    """So many equal parts, or the parts between the given positions."""
    graph_of(x)
    dim = one_dim("split", x.shape, dim)
    try:
        parts = np.split(np.arange(x.shape[dim]), sections)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"split: cannot cut dimension {dim} of shape {x.shape} into {sections!r}") from None
    return [pick([x], dim, indices) for indices in parts]


@takes_axis
def take(x: Tensor, indices: Operand, dim: int | None = None) -> Tensor:
    """The elements at `indices` along `dim`, or in the flattened tensor. Traced indices work along dimension 0."""
    graph_of(x)
    if dim is None:
        x, dim = ops.reshape(x, -1), 0
    dim = one_dim("take", x.shape, dim)
    if isinstance(indices, Tensor):
        if dim:
            raise InputError(f"take: traced indices look up dimension 0, not {dim}; transpose the tensor first")
        rows = ops.embedding(indices, ops.reshape(x, (len(x), -1)))
        return ops.reshape(rows, (*indices.shape, *x.shape[1:]))
    wanted, size = ops.constant_array(indices), x.shape[dim]
    if wanted.size and wanted.dtype.kind not in "iu":
        raise InputError(f"take: indices must be integers, not {wanted.dtype}")
    if outside := wanted[(wanted < -size) | (wanted >= size)].tolist():
        raise InputError(f"take: dimension {dim} of shape {x.shape} has no index {outside[0]}")
    picked = pick([x], dim, wanted.ravel().astype(np.int64) % max(size, 1))
    return ops.reshape(picked, (*x.shape[:dim], *wanted.shape, *x.shape[dim + 1 :]))


def index(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, for integers, slices, None, an ellipsis, and one array of indices beside no integer."""
    keys = list(key) if isinstance(key, tuple) else [key]
    arrays = [k for k in keys if not (k is None or k is ... or isinstance(k, slice | numbers.Integral))]
    if len(arrays) > 1 or (arrays and any(isinstance(k, numbers.Integral) for k in keys)):
        raise InputError("an index may hold one array, and then no integer; index in two steps")
    ellipses = [at for at, k in enumerate(keys) if k is ...]
    unnamed = x.ndim - sum(k is not None and k is not ... for k in keys)
    if unnamed < 0 or ellipses[1:]:
        raise InputError(f"the index {key!r} has too many entries for shape {x.shape}")
    at = ellipses[0] if ellipses else len(keys)
    keys[at : at + 1] = [slice(None)] * unnamed

    dim = 0
    for k in keys:
        rank = x.ndim
        if k is None:
            x, dim = ops.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:])), dim + 1
            continue
        try:
            x = take(x, np.arange(*k.indices(x.shape[dim])) if isinstance(k, slice) else k, dim)
        except InputError:
            raise
        except (TypeError, ValueError) as error:
            raise InputError(f"cannot index with {k!r}: {error}") from None
        dim += 1 + x.ndim - rank
    return x


def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: float = 0.0) -> Tensor:
    """As NumPy's, in the modes constant, edge, reflect, symmetric and wrap."""
    graph_of(x)
    if mode not in _PAD_MODES or not isinstance(constant_values, numbers.Real | np.bool_):
        raise InputError(f"pad: the modes are {', '.join(_PAD_MODES)}, and constant_values is one number")
    if x._source.dtype == I32 and constant_values:
        raise InputError("pad: integer ids can be padded only with 0")
    fill: dict[str, Any] = {"constant_values": FILL} if mode == "constant" else {}
    try:
        widths = np.broadcast_to(pad_width, (x.ndim, 2))
        indices = [np.pad(np.arange(size), both, mode, **fill) for size, both in zip(x.shape, widths, strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            f"pad: cannot pad shape {x.shape} by {pad_width!r}; give (before, after) for each dimension, zero or more"
        ) from None
    for dim, each in enumerate(indices):
        x = pick([x], dim, each, float(constant_values))
    return x


@takes_axis
def repeat(x: Tensor, repeats: int, dim: int) -> Tensor:
    """Each element `repeats` times along `dim`."""
    graph_of(x)
    if not isinstance(repeats, numbers.Integral) or repeats < 0:
        raise InputError(f"repeat: repeats must be a whole number, zero or more, not {repeats!r}")
    dim = one_dim("repeat", x.shape, dim)
    return pick([x], dim, np.arange(x.shape[dim]).repeat(repeats))


def tile_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeated whole until it fills `shape`."""
    x = ops.reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    for dim, size in enumerate(shape):
        x = pick([x], dim, np.arange(size) % max(x.shape[dim], 1))
    return x


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As NumPy's."""
    graph_of(x)
    try:
        return tile_to(x, np.broadcast_to(np.broadcast_to(0, x.shape), shape).shape)
    except InputError:
        raise
    except (TypeError, ValueError):
        raise InputError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}") from None
