"""The ops that change a tensor's shape or join tensors, and compute nothing."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import HALVES, I32, resized
from meta_backend.ir.ops.arguments import Dims, one_dim, some_dims, takes_axis
from meta_backend.ir.ops.types import (
    Operand,
    are_integers,
    as_integers,
    as_tensor,
    converted,
    dtype_of,
    shared_half,
    widened,
)
from meta_backend.ir.primitives import Reshape, Transpose
from meta_backend.ir.primitives.layout import join, padded_runs, pick
from meta_backend.ir.runs import Run, Runs, runs_of
from meta_backend.ir.tensor import Tensor, apply, graph_of

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The same elements in a new shape. One size may be -1."""
    graph_of(x)
    if shape is None:  # NumPy would take it for -1
        raise InputError("reshape: the shape is None; give whole numbers")
    try:
        result = np.ndarray((x.size,), np.uint8, bytes(1), strides=(0,)).reshape(shape).shape
    except (TypeError, ValueError):
        raise InputError(f"reshape: cannot turn shape {x.shape} into {shape}") from None
    return x if result == x.shape else apply(Reshape(result), x)


@takes_axis
def squeeze(x: Tensor, dim: Dims = None) -> Tensor:
    """Without those dimensions of size 1, or without all of them."""
    graph_of(x)
    dims = (
        [each for each, size in enumerate(x.shape) if size == 1] if dim is None else some_dims("squeeze", x.shape, dim)
    )
    if any(x.shape[each] != 1 for each in dims):
        raise InputError(f"squeeze: dimension {dim} of shape {x.shape} does not have size 1")
    return reshape(x, [size for each, size in enumerate(x.shape) if each not in dims])


@takes_axis
def expand_dims(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """With a dimension of size 1 at each of those places of the result."""
    graph_of(x)
    added = list(dim) if isinstance(dim, Sequence) else [dim]
    rank, sizes = x.ndim + len(added), iter(x.shape)
    dims = some_dims("expand_dims", x.shape + (1,) * len(added), added)
    return reshape(x, [1 if each in dims else next(sizes) for each in range(rank)])


def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """The dimensions from `start_dim` to `end_dim`, both included, as one."""
    graph_of(x)
    shape = x.shape or (1,)
    first, last = one_dim("flatten", shape, start_dim), one_dim("flatten", shape, end_dim)
    if first > last:
        raise InputError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(x, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@takes_axis
def transpose(x: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The dimensions in the order `dims`, or reversed."""
    graph_of(x)
    same = list(range(x.ndim))
    order = same[::-1] if dims is None else some_dims("transpose", x.shape, dims)
    if len(order) != x.ndim:
        raise InputError(f"transpose: {dims} does not name each dimension of shape {x.shape}")
    return x if order == same else apply(Transpose(tuple(order)), x)


def swapaxes(x: Tensor, first: int, second: int) -> Tensor:
    """Two dimensions exchanged."""
    graph_of(x)
    a, b = (one_dim("swapaxes", x.shape, dim) for dim in (first, second))
    return transpose(x, [{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


def _of_one_type(op: str, operands: Sequence[Operand]) -> list[Tensor]:
    if not isinstance(operands, list | tuple):
        raise InputError(f"{op} takes a list of tensors, not {type(operands).__name__}")
    graph = graph_of(*operands)
    if half := shared_half(operands):
        return [converted(as_tensor(operand, graph), half) for operand in operands]
    convert = as_integers if are_integers(operands) else widened
    return [convert(operand, graph) for operand in operands]


@takes_axis
def concatenate(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Joined along a dimension that they have."""
    parts = _of_one_type("concatenate", tensors)
    dim, shapes = one_dim("concatenate", parts[0].shape, dim), [part.shape for part in parts]
    if len({(len(shape), resized(shape, dim, 0)) for shape in shapes}) > 1:
        raise InputError(f"concatenate: shapes {shapes} may differ only in dimension {dim}")
    return join([part for part in parts if part.shape[dim]] or parts[:1], dim)


@takes_axis
def stack(tensors: Sequence[Operand], dim: int = 0) -> Tensor:
    """Joined along a new dimension."""
    parts = _of_one_type("stack", tensors)
    if len({part.shape for part in parts}) > 1:
        raise InputError(f"stack: shapes {[part.shape for part in parts]} must be equal")
    dim = one_dim("stack", (*parts[0].shape, len(parts)), dim)
    return join([expand_dims(part, dim) for part in parts], dim)


@takes_axis
def split(x: Tensor, sections: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    """So many equal parts, or the parts between the given positions."""
    graph_of(x)
    dim = one_dim("split", x.shape, dim)
    try:
        parts = np.split(np.arange(x.shape[dim]), sections)
    except (TypeError, ValueError, ZeroDivisionError):
        raise InputError(f"split: cannot cut dimension {dim} of shape {x.shape} into {sections!r}") from None
    return [pick([x], dim, runs_of(indices)) for indices in parts]


def pad(x: Tensor, pad_width: Any, mode: str = "constant", constant_values: float = 0.0) -> Tensor:
    """As NumPy's, in the modes constant, edge, reflect, symmetric and wrap."""
    graph = graph_of(x)
    if mode not in _PAD_MODES or not isinstance(constant_values, numbers.Real | np.bool_):
        raise InputError(f"pad: the modes are {', '.join(_PAD_MODES)}, and constant_values is one number")
    fill, dtype = float(constant_values), dtype_of(x)
    if dtype is I32 and not (fill.is_integer() and -(2**31) <= fill < 2**31):
        raise InputError(f"pad: integers cannot be padded with {constant_values}; convert them with `astype`")
    if fill and dtype in HALVES:
        return converted(pad(widened(x, graph), pad_width, mode, fill), dtype)
    try:
        widths = np.broadcast_to(pad_width, (x.ndim, 2))
        if widths.size and (widths.dtype.kind not in "iu" or widths.min() < 0):
            raise ValueError
        runs = [_padding_runs(size, *both, mode) for size, both in zip(x.shape, widths.tolist(), strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            f"pad: cannot pad shape {x.shape} by {pad_width!r}; give (before, after) for each dimension, zero or more"
        ) from None
    if not x.size and fill:
        filled = np.full(widths.sum(1) + x.shape, fill)
        return converted(as_tensor(filled, graph), dtype) if dtype is I32 else as_tensor(filled, graph)
    for dim, each in enumerate(runs):
        x = pick([x], dim, each, fill) if widths[dim].any() else x
    return x


def _padding_runs(size: int, before: int, after: int, mode: Any) -> Runs:
    if mode == "constant" or not (before or after):
        return padded_runs(-before, size + after, size)
    if mode == "edge" and size:
        return tuple(run for run in (Run(0, before, 0), Run(0, size), Run(size - 1, after, 0)) if run.length)
    return runs_of(np.pad(np.arange(size), (before, after), mode))


@takes_axis
def repeat(x: Tensor, repeats: int, dim: int) -> Tensor:
    """Each element `repeats` times along `dim`."""
    graph_of(x)
    if not isinstance(repeats, numbers.Integral) or repeats < 0:
        raise InputError(f"repeat: repeats must be a whole number, zero or more, not {repeats!r}")
    dim = one_dim("repeat", x.shape, dim)
    if repeats == 1:
        return x
    return pick([x], dim, tuple(Run(index, int(repeats), 0) for index in range(x.shape[dim]) if repeats))


def tile_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeated whole until it fills `shape`."""
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    for dim, (size, wanted) in enumerate(zip(x.shape, shape, strict=True)):
        if size != wanted:
            x = pick(
                [x], dim, (Run(0, wanted, 0),) if size == 1 and wanted else runs_of(np.arange(wanted) % max(size, 1))
            )
    return x


def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """As NumPy's."""
    graph_of(x)
    try:
        full = np.broadcast_to(np.broadcast_to(0, x.shape), shape).shape
    except (TypeError, ValueError):
        raise InputError(f"broadcast_to: shape {x.shape} does not broadcast to {shape}") from None
    return tile_to(x, full)
