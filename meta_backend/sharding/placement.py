"""How one tensor lies on the devices along one axis of the device grid."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meta_backend.ir.dtypes import Shape, resized
from meta_backend.ir.ranges import Ranges, indices_in, length_of, union


@dataclass(frozen=True, eq=False)
class Mirrored:
    """Every device holds all of it."""

    def __repr__(self) -> str:
        return "MIRRORED"

    def __reduce__(self) -> str:
        return "MIRRORED"  # there is only one


@dataclass(frozen=True, eq=False)
class Partial:
    """Every device holds one term of a sum that has not been reduced yet."""

    def __repr__(self) -> str:
        return "PARTIAL"

    def __reduce__(self) -> str:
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

    @property
    def pieces(self) -> tuple[Ranges, ...]:
        return _pieces(self.segments)

    def ranges(self, member: int) -> Ranges:
        """The non-empty (start, stop) pieces that one member of the group holds, in order."""
        return self.pieces[member]

    def moved(self, dim: int, multiply: int = 1, divide: int = 1) -> "Split":
        """The same division of another dimension, whose size is this one's times `multiply / divide`."""
        if multiply == divide:
            return self if dim == self.dim else Split(dim, self.segments)
        return Split(dim, tuple(tuple(size * multiply // divide for size in sizes) for sizes in self.segments))


@functools.lru_cache(256)
def _pieces(segments: tuple[tuple[int, ...], ...]) -> tuple[Ranges, ...]:
    pieces, members = list(itertools.pairwise(Split(0, segments).cuts())), len(segments[0])
    return tuple(tuple(piece for piece in pieces[member::members] if piece[1] > piece[0]) for member in range(members))


class Overlapping(NamedTuple):
    """Each member has some rows along `dim`. Neighbours may have the same rows, as a halo, and some may be nowhere."""

    pieces: tuple[Ranges, ...]
    dim: int = 0

    def sizes(self) -> tuple[int, ...]:
        return tuple(map(length_of, self.pieces))

    def ranges(self, member: int) -> Ranges:
        return self.pieces[member]

    def moved(self, dim: int, multiply: int = 1, divide: int = 1) -> "Overlapping":
        """As for a Split. The rows are rounded outwards to whole steps of `divide`."""
        if multiply == divide == 1:
            return self if dim == self.dim else Overlapping(self.pieces, dim)
        scaled = (union((a // divide * multiply, -(-b // divide) * multiply) for a, b in own) for own in self.pieces)
        return Overlapping(tuple(scaled), dim)


class Held(NamedTuple):
    """Some members have all of it, and the others nothing. A pipeline's tensors lie so."""

    members: frozenset[int]


Cut = Split | Overlapping
Placement = Mirrored | Partial | Split | Overlapping | Held
MIRRORED = Mirrored()
PARTIAL = Partial()
NOWHERE = Held(frozenset())

Group = tuple[int, ...]
"""The ranks along one axis of the device grid. A placement's members are positions in it."""


def cut_into(pieces: Sequence[Ranges], dim: int, size: int) -> Cut:
    """A Split if the pieces follow each other from the first row to the last."""
    end = 0
    for own in pieces:
        if own and (len(own) > 1 or own[0][0] != end):
            return Overlapping(tuple(pieces), dim)
        end = own[0][1] if own else end
    return Split(dim, (tuple(map(length_of, pieces)),)) if end == size else Overlapping(tuple(pieces), dim)


@functools.lru_cache(256)
def holders(placement: Placement, members: int) -> frozenset[int]:
    """The members that have any of it."""
    if isinstance(placement, Cut):
        return frozenset(member for member in range(members) if placement.ranges(member))
    return placement.members if isinstance(placement, Held) else frozenset(range(members))


def whole_on(some: frozenset[int], members: int) -> Placement:
    return MIRRORED if len(some) == members else Held(some)


def covering(first: Placement, second: Placement, shape: Shape, members: int) -> Placement:
    """A placement that gives each member what either of these does."""
    if first == second:
        return first
    if first is MIRRORED or second is MIRRORED:
        return MIRRORED
    dims = {each.dim for each in (first, second) if isinstance(each, Cut)}
    if len(dims) != 1:
        return whole_on(holders(first, members) | holders(second, members), members)
    dim = dims.pop()
    both = [along(each, dim, shape, members) for each in (first, second)]
    return Overlapping(tuple(union(a + b) for a, b in zip(*(each.pieces for each in both), strict=True)), dim)


def along(placement: Placement, dim: int, shape: Shape, members: int) -> Overlapping:
    """The same placement as rows along `dim`. A member that has a cut of another dimension counts as having all."""
    if isinstance(placement, Cut) and placement.dim == dim:
        return Overlapping(placement.pieces, dim)
    some, everything = holders(placement, members), union([(0, shape[dim])])
    return Overlapping(tuple(everything if member in some else () for member in range(members)), dim)


@functools.lru_cache(256)
def local_shapes(shape: Shape, placement: Placement, members: int) -> tuple[Shape, ...]:
    if isinstance(placement, Cut):
        before, after = shape[: placement.dim], shape[placement.dim + 1 :]
        return tuple([(*before, size, *after) for size in placement.sizes()])
    if isinstance(placement, Held):
        return tuple(shape if member in placement.members else resized(shape, 0, 0) for member in range(members))
    return (shape,) * members


@functools.lru_cache(16)
def positions(split: Split) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the member that has it, and where in its part."""
    members = len(split.segments[0])
    owners = np.tile(np.arange(members), len(split.segments)).repeat(np.ravel(split.segments))
    places = np.empty_like(owners)
    places[np.argsort(owners, kind="stable")] = indices_in(tuple((0, size) for size in split.sizes()))
    return owners, places
