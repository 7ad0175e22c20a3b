"""How fast devices are, alone and when they share a host's cores and memory bandwidth, or one card."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

# A desktop's two channels of memory carry about the first. A server has about the second for each core.
_LEAST_HOST_BYTES_PER_SECOND, _HOST_BYTES_PER_SECOND_AND_CORE = 60e9, 4e9


class Speed(NamedTuple):
    flops: float
    """Per second, in matmuls by the model's weights."""
    f32_flops: float
    bytes_per_second: float
    """Read and written by element-wise ops."""
    weight_bytes_per_second: float
    """Of the model's weights, in matmuls with few tokens."""

    def times(self, factor: float) -> "Speed":
        return Speed(*(rate * factor for rate in self))

    def with_bandwidth_within(self, bytes_per_second: float) -> "Speed":
        return self._replace(
            bytes_per_second=min(self.bytes_per_second, bytes_per_second),
            weight_bytes_per_second=min(self.weight_bytes_per_second, bytes_per_second),
        )


class Pool(NamedTuple):
    """Devices that slow each other down when they work at once: the CPU devices of a host, or the actors on a card."""

    ranks: Sequence[int]
    speed: Speed
    """The most that they reach between them."""
    cores: int | None = None
    """Those of the host, if they are known."""


def total_speed(speeds: Iterable[Speed]) -> Speed:
    return Speed(*map(sum, zip(*speeds, strict=True)))


def ranks_by_place(places: Iterable[Hashable]) -> list[list[int]]:
    """The ranks of each place, given the place of each rank."""
    ranks = defaultdict(list)
    for rank, place in enumerate(places):
        ranks[place].append(rank)
    return list(ranks.values())


def usual_host_bandwidth(cores: int) -> float:
    """The bytes per second that are assumed of a host's memory."""
    return max(_LEAST_HOST_BYTES_PER_SECOND, _HOST_BYTES_PER_SECOND_AND_CORE * cores)


def on_cores(speeds: Iterable[Speed], threads: int, cores: int) -> Speed:
    """What devices with these speeds, and so many `threads` in all, reach between them on so many `cores`."""
    return total_speed(speeds).times(min(cores / threads, 1))


def concurrent_speeds(speeds: Sequence[Speed], pools: Iterable[Pool]) -> list[Speed]:
    """The speed of each device while all of them work."""
    found = list(speeds)
    for pool in pools:
        wanted = total_speed(speeds[rank] for rank in pool.ranks)
        parts = [min(rate / total, 1) for rate, total in zip(pool.speed, wanted, strict=True)]
        for rank in pool.ranks:
            found[rank] = Speed(*(rate * part for rate, part in zip(speeds[rank], parts, strict=True)))
    return found
