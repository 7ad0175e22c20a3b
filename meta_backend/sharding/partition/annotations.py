"""All that a policy or a preset tells the partitioner about one axis of the device grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_backend.ir.graph import Node, Op, Value
from meta_backend.sharding.placement import Placement

# From these sizes on, it pays to take two steps (reduce-scatter, then all-gather) instead of one:
# each device then sums, adds residuals to and normalises only its own rows.
SCATTER_MIN_DEVICES = 3
SCATTER_MIN_BYTES = 256 * 1024


class Scatter(NamedTuple):
    """A sum of at least `least_bytes` is reduced by rows, in these shares."""

    shares: tuple[float, ...] = ()
    least_bytes: float = math.inf

    @classmethod
    def where_it_pays(cls, members: int, is_one_host: bool) -> "Scatter":
        return cls((1,) * members, SCATTER_MIN_BYTES if is_one_host and members >= SCATTER_MIN_DEVICES else math.inf)


class TokenSplit(NamedTuple):
    """The `sequence` preset: the members share out the tokens of every attention."""

    shares: tuple[float, ...]
    first_op: type[Op]
    """An op of this kind has its rows shared out too."""
    may_cut_heads: bool
    """Whether attention may trade its tokens for heads. A further axis cannot divide that exchange."""


class Handover(NamedTuple):
    """In a pipeline, each stage sends the next all that later stages still need, so that it never waits for those."""

    sender: int
    receiver: int
    values: Sequence[Value]
    label: str
    """The last weight or input before it, for people."""


@dataclass(frozen=True)
class Annotations:
    placements: Mapping[str, Placement]
    """Of weights and inputs, by name. One that is left out goes only to the members that need it."""
    results: Mapping[int, Placement] = field(default_factory=dict)
    """Of outputs, by position. One that is left out stays where it is computed."""
    stages: Mapping[Node, int] = field(default_factory=dict)
    """The one member that runs a node, in a pipeline."""
    handovers: Mapping[Node, Handover] = field(default_factory=dict)
    """What is sent before each node whose stage differs from the last one's."""
    scatter: Scatter = field(default_factory=Scatter)
    gathered: frozenset[str] = frozenset()
    """The weights whose product is gathered at once, if it is split."""
    tokens: TokenSplit | None = None
