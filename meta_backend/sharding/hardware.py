"""What the cost model knows of devices and links: measured, assumed, or described in a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from meta_backend.sharding.speeds import Pool, concurrent_speeds, ranks_by_place, usual_host_bandwidth
from meta_backend.sharding.speeds import Speed as Speed


class Link(NamedTuple):
    """An all-reduce between its two ends takes `seconds + nbytes / bytes_per_second`."""

    seconds: float
    bytes_per_second: float


class Kind(Protocol):
    """What this module needs to know of a kind of device. The backends describe each kind."""

    @property
    def is_accelerator(self) -> bool: ...

    @property
    def assumed_speed(self) -> Speed: ...

    def device_name(self, ordinal: int) -> str: ...


@dataclass(frozen=True)
class Hardware:
    """The devices by rank, and the links between their hosts."""

    source: Literal["measured", "assumed", "described"]
    names: Sequence[str]
    is_accelerator: Sequence[bool]
    hosts: Sequence[int]
    speeds: Sequence[Speed]
    """Of each device while the others in its pool are idle."""
    pools: Sequence[Pool]
    links: Mapping[tuple[int, int], Link]
    """By pairs of hosts in rising order. A host paired with itself stands for the link between its devices."""
    to_driver: Mapping[int, Link]
    """For each host: a call, and its inputs or results."""

    @property
    def concurrent_speeds(self) -> list[Speed]:
        """Of each device while all of them work. Shares follow these."""
        return concurrent_speeds(self.speeds, self.pools)

    def link(self, first: int, second: int) -> Link:
        return self.links[min(first, second), max(first, second)]


_WITHIN_A_HOST, _LOCAL_CALL, GIGABIT = Link(20e-6, 4e9), Link(1.5e-3, 4e9), Link(0.5e-3, 118e6)
PCIE_BYTES_PER_SECOND = 24e9
"""Copies between a GPU and pinned host memory are not timed. This is about what 16 lanes of PCIe 4.0 carry."""


def joined(
    source: Literal["assumed", "described"],
    names: Sequence[str],
    kinds: Sequence[Kind],
    hosts: Sequence[int],
    speeds: Sequence[Speed],
    pools: Sequence[Pool],
    between: Link,
) -> Hardware:
    """The driver is on the first host."""
    every = sorted(set(hosts))
    links = {(a, b): _WITHIN_A_HOST if a == b else between for a in every for b in every if a <= b}
    far = Link(_LOCAL_CALL.seconds + between.seconds, between.bytes_per_second)
    to_driver = {host: far if host else _LOCAL_CALL for host in every}
    return Hardware(source, names, [kind.is_accelerator for kind in kinds], hosts, speeds, pools, links, to_driver)


def assumed(
    names: Sequence[str],
    kinds: Sequence[Kind],
    hosts: Sequence[int],
    cores: int | None = None,
    threads: int | None = None,
) -> Hardware:
    """Each card and each core has the speed that is assumed of its kind, and gigabit Ethernet joins the hosts.

    Every host has so many `cores`, or else one for each of its CPU devices. Each of those has so many `threads`, or
    else an equal share of the cores, as in a mesh. Devices of one name on one host are actors on one card.
    """
    speeds, pools = [kind.assumed_speed for kind in kinds], []
    for ranks in ranks_by_place(zip(hosts, names, strict=True)):
        kind = kinds[ranks[0]]
        if kind.is_accelerator:
            pools.append(Pool(ranks, kind.assumed_speed))
            continue
        host_cores = cores or len(ranks)
        own_cores = min(threads or max(host_cores // len(ranks), 1), host_cores)
        bandwidth = usual_host_bandwidth(host_cores)
        for rank in ranks:
            speeds[rank] = kind.assumed_speed.times(own_cores).with_bandwidth_within(bandwidth)
        together = kind.assumed_speed.times(min(own_cores * len(ranks), host_cores))
        pools.append(Pool(ranks, together.with_bandwidth_within(bandwidth), host_cores))
    return joined("assumed", names, kinds, hosts, speeds, pools, GIGABIT)
