"""Checks on the ops' arguments that are not tensors."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import Shape

Dims = int | Sequence[int] | None
Pair = int | Sequence[int]
Op = TypeVar("Op", bound=Callable[..., Any])


def takes_axis(op: Op) -> Op:
    """Lets NumPy's `axis=` and `axes=` stand for `dim=` and `dims=`."""

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **{{"axis": "dim", "axes": "dims"}.get(name, name): value for name, value in kwargs.items()})

    return cast(Op, call)


def one_dim(op: str, shape: Shape, dim: Any) -> int:
    if not isinstance(dim, numbers.Integral) or not -len(shape) <= int(dim) < len(shape):
        raise InputError(f"{op}: shape {shape} has no dimension {dim}")
    return int(dim) % len(shape)


def some_dims(op: str, shape: Shape, dims: Dims) -> list[int]:
    """All of them for None."""
    given = range(len(shape)) if dims is None else dims if isinstance(dims, Sequence) else [dims]
    found = [one_dim(op, shape, dim) for dim in given]
    if len(set(found)) < len(found):
        raise InputError(f"{op}: {dims} names a dimension twice")
    return found


def pair(op: str, name: str, given: Pair, least: int) -> tuple[int, int]:
    """For the height and the width."""
    both = tuple(given) if isinstance(given, Sequence) else (given, given)
    if len(both) != 2 or not all(isinstance(each, numbers.Integral) and each >= least for each in both):
        raise InputError(f"{op}: {name} is {given!r}; give one or two whole numbers of at least {least}")
    return int(both[0]), int(both[1])


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])
