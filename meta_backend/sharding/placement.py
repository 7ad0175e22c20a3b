"""How one tensor lies on the devices along one axis of the device grid."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.interpreter import Ranges


@dataclass(frozen=True)
class Mirrored:
    """Every device holds all of it."""

    def __repr__(self) -> str:
        return "MIRRORED"


@dataclass(frozen=True)
class Partial:
    """Every device holds one term of a sum that has not been reduced yet."""

    def __repr__(self) -> str:
        return "PARTIAL"


@dataclass(frozen=True)
class Split:
    """Cut along `dim` into segments, each of which is shared out: `segments[s][member]` is a size."""

    dim: int
    segments: tuple[tuple[int, ...], ...]

    def sizes(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(*self.segments, strict=True)))

    def cuts(self) -> list[int]:
        return list(itertools.accumulate(itertools.chain(*self.segments), initial=0))

    def ranges(self, member: int) -> Ranges:
        """The non-empty (start, stop) pieces that one member of the group holds, in order."""
        pieces = list(itertools.pairwise(self.cuts()))[member :: len(self.segments[0])]
        return tuple((start, stop) for start, stop in pieces if stop > start)

    def moved(self, dim: int, multiply: int = 1, divide: int = 1) -> "Split":
        """The same division of another dimension, whose size is this one's times `multiply / divide`."""
        if multiply == divide:
            return Split(dim, self.segments)
        return Split(dim, tuple(tuple(size * multiply // divide for size in sizes) for sizes in self.segments))


@dataclass(frozen=True)
class Overlapping:
    """The rows along `dim` that each member gets, with their halo."""

    spans: tuple[tuple[int, int], ...]
    dim: int = 0

    def sizes(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.spans)

    def ranges(self, member: int) -> Ranges:
        return (self.spans[member],) if self.spans[member][1] > self.spans[member][0] else ()


Placement = Mirrored | Partial | Split | Overlapping
MIRRORED = Mirrored()
PARTIAL = Partial()

Group = tuple[int, ...]
"""The ranks along one axis of the device grid. A placement's members are positions in it."""


@functools.lru_cache(256)
def local_shapes(shape: Shape, placement: Placement, members: int) -> tuple[Shape, ...]:
    if not isinstance(placement, Split | Overlapping):
        return (shape,) * members
    before, after = shape[: placement.dim], shape[placement.dim + 1 :]
    return tuple((*before, size, *after) for size in placement.sizes())


def indices_in(ranges: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges or ((0, 0),)])


@functools.lru_cache(16)
def positions(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the member that has it, and where in its part."""
    members = len(split.segments[0])
    owners = np.tile(np.arange(members), len(split.segments)).repeat(np.ravel(split.segments))
    places = np.empty_like(owners)
    places[np.argsort(owners, kind="stable")] = indices_in(tuple((0, size) for size in split.sizes()))
    return owners, places


def within(outer: Ranges, inner: Ranges) -> Ranges:
    """`inner` counts along the pieces of `outer`. The same rows, counted as `outer` is."""
    starts = list(itertools.accumulate((stop - start for start, stop in outer), initial=0))
    return tuple(
        (start + max(first - at, 0), min(stop, start + last - at))
        for first, last in inner
        for (start, stop), at in zip(outer, starts, strict=False)
        if first < at + stop - start and at < last
    )
