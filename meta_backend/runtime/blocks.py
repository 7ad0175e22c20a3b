"""Tells whether a device's part of a tensor can be used where it lies."""

import itertools
import math

from meta_backend.ir.dtypes import Shape
from meta_backend.sharding.program import Block


def start_if_contiguous(shape: Shape, block: Block) -> int | None:
    """The index of the block's first element in the flattened tensor, or None if it is not one run of elements."""
    start, leading = 0, 1
    for dim, size in enumerate(shape):
        ranges = [(first, stop) for first, stop in block.get(dim, ((0, size),)) if stop > first]
        if not ranges or any(before[1] != after[0] for before, after in itertools.pairwise(ranges)):
            return None
        first, stop = ranges[0][0], ranges[-1][1]
        if stop - first < size and leading > 1:
            return None
        start += first * math.prod(shape[dim + 1 :])
        leading *= stop - first
    return int(start)
