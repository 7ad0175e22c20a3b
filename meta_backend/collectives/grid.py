"""A device's communicators: one with all the others, and one along each axis of the grid."""

import math
from collections.abc import Callable, Mapping

from meta_backend.collectives.interface import Communicator
from meta_backend.native.ggml import Pointer
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective


def groups_of(rank: int, grid: tuple[int, ...]) -> list[Group]:
    """By lane. Every member of a group has it in the same lane."""
    lines = [tuple(range(math.prod(grid)))]
    for axis, size in enumerate(grid):
        step = math.prod(grid[axis + 1 :])
        first = rank - rank // step % size * step
        lines += [tuple(range(first, first + size * step, step))] * (size > 1)
    return list(dict.fromkeys(lines))


class GridCommunicator:
    def __init__(self, by_group: Mapping[Group, Communicator]) -> None:
        self._by_group = by_group

    def begin(self, epoch: int) -> None:
        for communicator in self._by_group.values():
            communicator.begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[int | None, int | None]:
        return self._by_group[step.group].homes(step, index)

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self._by_group[step.group].prepare(step, source, result)
