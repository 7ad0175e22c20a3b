"""Checks on the ops' arguments that are not tensors."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import Shape

WHOLE_NUMBER = (int, numbers.Integral)
"""For `isinstance`, which is ten times quicker on the first."""
Dims = int | Sequence[int] | None
Pair = int | Sequence[int]
Function = TypeVar("Function", bound=Callable[..., Any])


def takes_axis(op: Function) -> Function:
    """Lets NumPy's `axis=` and `axes=` stand for `dim=` and `dims=`."""

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return op(*args)
        return op(*args, **{{"axis": "dim", "axes": "dims"}.get(name, name): value for name, value in kwargs.items()})

    return cast(Function, call)


def one_dim(op: str, shape: Shape, dim: Any) -> int:
    if not isinstance(dim, WHOLE_NUMBER) or not -len(shape) <= int(dim) < len(shape):
        raise InputError(f"{op}: shape {shape} has no dimension {dim}")
    return int(dim) % len(shape)


def some_dims(op: str, shape: Shape, dims: Dims) -> list[int]:
    """All of them for None."""
    given = range(len(shape)) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    found = [one_dim(op, shape, dim) for dim in given]
    if len(set(found)) < len(found):
        raise InputError(f"{op}: {dims} names a dimension twice")
    return found


def for_each_side(op: str, name: str, given: Pair, least: int, sides: int = 2) -> tuple[int, ...]:
    """One number for all the sides of an image or a signal, or one for each."""
    if isinstance(given, int) and given >= least:
        return (int(given),) * sides
    each = tuple(given) if isinstance(given, Sequence) else (given,) * sides
    if len(each) != sides or not all(isinstance(size, WHOLE_NUMBER) and size >= least for size in each):
        count = {1: "one whole number", 2: "one or two whole numbers", 3: "one or three whole numbers"}[sides]
        raise InputError(f"{op}: {name} is {given!r}; give {count} of at least {least}")
    return tuple(map(int, each))


def checked_eps(op: str, eps: float) -> float:
    if not (isinstance(eps, numbers.Real) and eps >= 0):
        raise InputError(f"{op}: eps must be zero or more, not {eps}")
    return float(eps)


def check_ids(name: str, ids: np.ndarray, limit: int) -> None:
    if ids.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers, not {ids.dtype}")
    outside = np.flatnonzero((ids < 0) | (ids >= limit))
    if outside.size:
        raise InputError(f"{name} holds {ids.flat[outside[0]]}, but the table only has rows 0 to {limit - 1}")
