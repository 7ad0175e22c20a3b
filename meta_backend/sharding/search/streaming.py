"""Chooses the weights that a device streams from host memory, so that their copies hide behind its matmuls."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from meta_backend.sharding.footprint import Footprint
from meta_backend.sharding.program import WeightKey

# Larger weights need larger staging buffers, but leave more choice of where to copy.
# That choice is worth streaming this many times the fewest bytes.
_ALLOWANCE = 1.03
# A weight that is this many times smaller than a staging buffer wastes the buffer's turn.
_SMALL = 16
# The rates of copying that are tried each exceed the last by this factor. The highest takes every weight.
_RATE_STEP, _RATES = 1.005, 16384


class _Pool(NamedTuple):
    """The weights up to some size, which decides the size of the staging buffers."""

    sizes: Mapping[WeightKey, int]
    least_total: int
    """The device's bytes if all of them are streamed."""


def least_bytes(footprint: Footprint) -> int:
    """The least memory to which streaming can bring the device."""
    return min([footprint.total_bytes, *(pool.least_total for pool in _pools(footprint))])


def streamed_down_to(footprint: Footprint, nbytes: float) -> Footprint:
    """Stream just enough further weights for the device to need at most `nbytes`, or else as little as it can."""
    nbytes = max(nbytes, least_bytes(footprint))
    if footprint.total_bytes <= nbytes:
        return footprint
    # What a pool has beyond the need may stay on the device.
    options = [
        (sum(pool.sizes.values()) - (nbytes - pool.least_total), pool)
        for pool in _pools(footprint)
        if pool.least_total <= nbytes
    ]
    least = min(needed for needed, _ in options)
    needed, pool = next(option for option in reversed(options) if option[0] <= least * _ALLOWANCE)

    largest = max(pool.sizes.values())
    preferred = {
        key: size
        for key, size in pool.sizes.items()
        if size * _SMALL >= largest and footprint.streamable[key].times == 1  # each use is another copy
    }
    sizes = preferred if sum(preferred.values()) >= needed else pool.sizes
    return footprint.streaming(_evenly_spaced(footprint, sizes, needed))


def _pools(footprint: Footprint) -> Iterator[_Pool]:
    """One pool for each size among the resident weights that could be streamed, the smallest first."""
    sizes = {key: footprint.weights[key].nbytes for key in footprint.streamable if key not in footprint.streamed}
    for most in sorted(set(sizes.values())):
        within = {key: size for key, size in sizes.items() if size <= most}
        yield _Pool(within, footprint.streaming(within).total_bytes)


def _evenly_spaced(footprint: Footprint, sizes: Mapping[WeightKey, int], needed: float) -> list[WeightKey]:
    """Weights of `needed` bytes in all, whose copies keep pace with the work at the lowest steady rate."""
    elapsed = list(itertools.accumulate(use.flops_before + 1 for use in footprint.streamable.values()))
    # The first copy also needs some work to hide behind.
    lead = max(sizes.values()) / 2

    def chosen_at(step: int) -> list[WeightKey]:
        bytes_per_flop = needed / elapsed[-1] * _RATE_STEP**step
        chosen, copied = [], 0
        for key, flops in zip(footprint.streamable, elapsed, strict=True):
            if key in sizes and copied < needed and copied + lead <= bytes_per_flop * flops:
                chosen.append(key)
                copied += sizes[key]
        return chosen

    def is_enough(step: int) -> bool:
        return sum(sizes[key] for key in chosen_at(step)) >= needed

    return chosen_at(bisect.bisect_left(range(_RATES), True, key=is_enough))
