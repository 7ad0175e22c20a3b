"""What the cost model knows of devices and links: measured, assumed, or described in a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol


class Link(NamedTuple):
    """An all-reduce between its two ends takes `seconds + nbytes / bytes_per_second`."""

    seconds: float
    bytes_per_second: float


class Speed(NamedTuple):
    flops: float
    """Per second, in matmuls by the model's weights."""
    f32_flops: float
    bytes_per_second: float
    """Read and written by element-wise ops."""
    weight_bytes_per_second: float
    """Of the model's weights, in matmuls with few tokens."""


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
    links: Mapping[tuple[int, int], Link]
    """By pairs of hosts in rising order. A host paired with itself stands for the link between its devices."""
    to_driver: Mapping[int, Link]
    """For each host: a call, and its inputs or results."""

    def link(self, first: int, second: int) -> Link:
        return self.links[min(first, second), max(first, second)]


_WITHIN_A_HOST, _LOCAL_CALL, GIGABIT = Link(20e-6, 4e9), Link(1.5e-3, 4e9), Link(0.5e-3, 118e6)


def joined(
    source: Literal["assumed", "described"],
    names: Sequence[str],
    kinds: Sequence[Kind],
    hosts: Sequence[int],
    speeds: Sequence[Speed],
    between: Link,
) -> Hardware:
    """The driver is on the first host."""
    every = sorted(set(hosts))
    links = {(a, b): _WITHIN_A_HOST if a == b else between for a in every for b in every if a <= b}
    far = Link(_LOCAL_CALL.seconds + between.seconds, between.bytes_per_second)
    to_driver = {host: far if host else _LOCAL_CALL for host in every}
    return Hardware(source, names, [kind.is_accelerator for kind in kinds], hosts, speeds, links, to_driver)


def assumed(names: Sequence[str], kinds: Sequence[Kind], hosts: Sequence[int]) -> Hardware:
    """Each device has the speed that is assumed of its kind, and gigabit Ethernet joins the hosts."""
    return joined("assumed", names, kinds, hosts, [kind.assumed_speed for kind in kinds], GIGABIT)
