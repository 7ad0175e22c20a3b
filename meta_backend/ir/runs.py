"""A list of indices as evenly spaced runs, so that a slice of a million rows is three numbers."""

from typing import NamedTuple

import numpy as np

from meta_backend.ir.ranges import Ranges

FILL = -1
"""As an index, it stands for padding and not for an element."""


class Run(NamedTuple):
    start: int
    length: int
    step: int = 1


Runs = tuple[Run, ...]


def padding(length: int) -> Run:
    return Run(FILL, length, 0)


def runs_of(indices: np.ndarray) -> Runs:
    steps, is_fill = np.diff(indices), indices == FILL
    steps[is_fill[1:] != is_fill[:-1]] = _BREAK
    # The last position of each stretch of equal steps.
    ends = [*(np.flatnonzero(np.diff(steps)) + 1).tolist(), len(steps)]
    runs, at = [], 0
    for end in ends:
        while at < end:
            step = int(steps[at])
            runs.append(_single(int(indices[at])) if step == _BREAK else Run(int(indices[at]), end + 1 - at, step))
            at += runs[-1].length
    if at < len(indices):
        runs.append(_single(int(indices[at])))
    return tuple(runs)


_BREAK = np.iinfo(np.int32).max


def _single(index: int) -> Run:
    return padding(1) if index == FILL else Run(index, 1)


def runs_over(ranges: Ranges) -> Runs:
    runs: list[Run] = []
    for start, stop in ranges:
        if runs and runs[-1].start + runs[-1].length == start:
            start = runs.pop().start
        runs.append(Run(start, stop - start))
    return tuple(runs)


def indices_of(runs: Runs) -> np.ndarray:
    starts, lengths, steps = np.array(runs, np.int64).reshape(-1, 3).T
    places = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.repeat(starts, lengths) + places * np.repeat(steps, lengths)


def cropped(runs: Runs, wanted: Ranges) -> Runs:
    """The indices that stand at the `wanted` positions of the list."""
    kept = []
    for first, last in wanted:
        at = 0
        for start, length, step in runs:
            low, high = max(first - at, 0), min(last - at, length)
            if low < high:
                kept.append(Run(start + low * step, high - low, step))
            at += length
    return tuple(kept)


def bounds(runs: Runs) -> tuple[int, int] | None:
    """The range that holds every index, or None if all is padding."""
    ends = [end for start, length, step in runs if start != FILL for end in (start, start + (length - 1) * step)]
    return (min(ends), max(ends) + 1) if ends else None
