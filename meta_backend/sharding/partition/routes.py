"""The table of reshards: how a tensor gets from the placements that it has to one that an op wants.

| From | To | Route |
|---|---|---|
| anything that covers it | anything | a local slice |
| partial | a split | reduce-scatter |
| partial | anything else | all-reduce |
| a split | a split of another dimension | all-to-all |
| a split | other rows of that dimension, most of them at hand | halo exchange |
| a split | anything else | all-gather |
"""

from collections.abc import Collection
from typing import Literal, NamedTuple

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import Value
from meta_backend.ir.ranges import length_of, located
from meta_backend.sharding.placement import MIRRORED, PARTIAL, Cut, Placement, Split, holders
from meta_backend.sharding.program import CollectiveKind


class Route(NamedTuple):
    kind: CollectiveKind | Literal["local"]
    source: Placement
    nbytes: float = 0
    """What crosses between devices, counted so that an all-gather moves the tensor's size."""


def find_route(value: Value, placements: Collection[Placement], wanted: Placement, members: int) -> Route:
    """The first of `placements` is the one in which the value was made."""
    if wanted in placements:
        return Route("local", wanted)
    if MIRRORED in placements:
        return Route("local", MIRRORED)
    if PARTIAL in placements:
        if isinstance(wanted, Split):
            return Route("reduce_scatter", PARTIAL, value.nbytes)
        return Route("all_reduce", PARTIAL, 2 * value.nbytes)
    for placement in placements:
        if not value.nbytes or _covers(placement, wanted, value.shape, members):
            return Route("local", placement)

    split = next(placement for placement in placements if isinstance(placement, Split))
    if isinstance(wanted, Split) and wanted.dim != split.dim:
        return Route("all_to_all", split, value.nbytes / members)
    if isinstance(wanted, Cut) and wanted.dim == split.dim:
        pairs = [(split.ranges(member), wanted.ranges(member)) for member in range(members)]
        lacking = sum(length_of(rows) - length_of(located(held, rows)) for held, rows in pairs)
        share_of_a_gather = lacking / (value.shape[split.dim] * (members - 1))
        if share_of_a_gather <= 0.5:
            return Route("halo_exchange", split, value.nbytes * share_of_a_gather)
    return Route("all_gather", split, value.nbytes)


def _covers(held: Placement, wanted: Placement, shape: Shape, members: int) -> bool:
    """Whether each member already has what it wants."""
    if not isinstance(held, Cut):
        return holders(wanted, members) <= holders(held, members)
    everything = ((0, shape[held.dim]),)
    if isinstance(wanted, Cut) and wanted.dim == held.dim:
        pairs = list(zip(held.pieces, wanted.pieces, strict=True))
    else:
        pairs = [(held.pieces[member], everything) for member in holders(wanted, members)]
    return all(length_of(located(own, rows)) == length_of(rows) for own, rows in pairs)
