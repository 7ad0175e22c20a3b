"""Sets of positions along one dimension, as (start, stop) pairs."""

import itertools
from collections.abc import Iterable

import numpy as np

Ranges = tuple[tuple[int, int], ...]


def length_of(ranges: Ranges) -> int:
    length = 0
    for start, stop in ranges:
        length += stop - start
    return length


def take_ranges(array: np.ndarray, dim: int, ranges: Ranges) -> np.ndarray:
    """Those pieces of `array` along `dim`, joined."""
    pieces = [array[(slice(None),) * dim + (slice(start, stop),)] for start, stop in ranges or ((0, 0),)]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, dim)


def indices_in(ranges: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in ranges or ((0, 0),)])


def union(pieces: Iterable[tuple[int, int]]) -> Ranges:
    """The same positions in order, with no two ranges that overlap or touch."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pieces):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif stop > start:
            merged.append((start, stop))
    return tuple(merged)


def within(outer: Ranges, inner: Ranges) -> Ranges:
    """`inner` counts along the pieces of `outer`. Returns the same positions, counted as `outer` is."""
    starts = list(itertools.accumulate((stop - start for start, stop in outer), initial=0))
    return tuple(
        (start + max(first - at, 0), min(stop, start + last - at))
        for first, last in inner
        for (start, stop), at in zip(outer, starts, strict=False)
        if first < at + stop - start and at < last
    )


def located(held: Ranges, wanted: Ranges) -> Ranges:
    """Where the positions of `wanted` lie in the joined pieces of `held`. Those that it lacks are left out."""
    if len(held) == len(wanted) == 1:  # as nearly always
        ((start, stop),), ((first, last),) = held, wanted
        return ((max(first - start, 0), min(last, stop) - start),) if first < stop and start < last else ()
    offsets = itertools.accumulate((stop - start for start, stop in held), initial=0)
    pieces = sorted(zip(held, offsets, strict=False))
    return tuple(
        (at + max(first - start, 0), at + min(last, stop) - start)
        for first, last in wanted
        for (start, stop), at in pieces
        if first < stop and start < last
    )
