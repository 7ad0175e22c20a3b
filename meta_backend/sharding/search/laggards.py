"""Finds the devices that may only delay the rest, and says why a layout gives a device no work, or only weights."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rich import filesize

from meta_backend.sharding.explain.names import devices_called
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.placement import Group

# A device or a link counts as slow beside one that is this many times as fast.
_GAP = 2
# Each subset is planned under several presets, which takes time at load.
_MOST_SUBSETS = 3


class Laggards(NamedTuple):
    """Devices that a layout treats alike, and for the same reason."""

    ranks: Group
    hold_weights: bool
    """Whether they hold the weights that the faster devices have no room for. Otherwise they are left out."""
    why: str

    def __str__(self) -> str:
        is_one = len(self.ranks) == 1
        if self.hold_weights:
            return f"{devices_called(self.ranks)} {'holds' if is_one else 'hold'} weights: {self.why}"
        return f"{devices_called(self.ranks)} {'is' if is_one else 'are'} left out: {self.why}"


def is_slow(rank: int, hardware: Hardware) -> bool:
    return hardware.speeds[rank].flops * _GAP <= max(speed.flops for speed in hardware.speeds)


def promising_subsets(hardware: Hardware) -> list[Group]:
    """Sets of two or more devices that may be faster without the others. Like devices on one host have none."""
    ranks = range(len(hardware.hosts))
    by_speed = list(_without_slow_devices(ranks, hardware))
    by_link = list(_without_far_hosts(hardware))
    by_both = [subset for near in by_link for subset in _without_slow_devices(near, hardware)]
    subsets = dict.fromkeys(subset for subset in (*by_speed, *by_link, *by_both) if 1 < len(subset) < len(ranks))
    return list(subsets)[:_MOST_SUBSETS]


def _without_slow_devices(ranks: Collection[int], hardware: Hardware) -> Iterator[Group]:
    """The devices above each gap in speed."""
    rates = sorted({hardware.speeds[rank].flops for rank in ranks}, reverse=True)
    for faster, slower in itertools.pairwise(rates):
        if faster >= _GAP * slower:
            yield tuple(rank for rank in ranks if hardware.speeds[rank].flops >= faster)


def _without_far_hosts(hardware: Hardware) -> Iterator[Group]:
    """The devices of the strongest host, and then also those above each gap in the speed of their links to it."""
    flops: dict[int, float] = defaultdict(float)
    for host, speed in zip(hardware.hosts, hardware.concurrent_speeds, strict=True):
        flops[host] += speed.flops
    home = max(flops, key=flops.__getitem__)
    rates = {host: hardware.link(home, host).bytes_per_second for host in flops if host != home}
    yield tuple(rank for rank, host in enumerate(hardware.hosts) if host == home)
    for faster, slower in itertools.pairwise(sorted(set(rates.values()), reverse=True)):
        if faster >= _GAP * slower:
            yield tuple(rank for rank, host in enumerate(hardware.hosts) if host == home or rates[host] >= faster)


def laggards_of(working: Sequence[int], for_memory: Collection[int], hardware: Hardware) -> list[Laggards]:
    """`working` has the devices that a layout uses, and `for_memory` those whose shares it raised in order to fit."""
    fastest = max(working, key=lambda rank: hardware.speeds[rank].flops)
    alike: dict[tuple[bool, str], list[int]] = defaultdict(list)
    for rank in range(len(hardware.hosts)):
        if rank not in working:
            alike[False, _why_left_out(rank, working, fastest, hardware)].append(rank)
        elif rank in for_memory and is_slow(rank, hardware):
            alike[True, "the faster devices lack the memory"].append(rank)
    return [Laggards(tuple(ranks), hold_weights, why) for (hold_weights, why), ranks in alike.items()]


def _why_left_out(rank: int, working: Sequence[int], fastest: int, hardware: Hardware) -> str:
    times = hardware.speeds[fastest].flops / hardware.speeds[rank].flops
    if times >= _GAP:
        return f"device {fastest} is {times:,.0f} times as fast"
    host, used_hosts = hardware.hosts[rank], {hardware.hosts[other] for other in working}
    if host not in used_hosts:
        rate = min(hardware.link(host, other).bytes_per_second for other in used_hosts)
        return f"exchanges at {filesize.decimal(int(rate))}/s would take longer than they save"
    pool = next((pool for pool in hardware.pools if rank in pool.ranks), None)
    if pool and sum(hardware.speeds[other].flops for other in pool.ranks if other in working) >= pool.speed.flops:
        return f"the {'card is' if hardware.is_accelerator[rank] else 'cores are'} busy already"
    return "dividing the work further would not be faster"
