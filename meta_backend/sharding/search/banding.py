"""Chooses into how many bands of rows a graph must be cut for each to fit in memory."""

import math
from collections.abc import Mapping, Sequence

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph
from meta_backend.sharding.footprint import Footprint, activation_bytes_on
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import Planner
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit, capacity

MOST_BANDS = 256
# A step also holds the inputs that it has finished with.
_SPARE = 1.2
# A step's operands and results are copied to shared memory and to the caller.
# To leave room for those copies, bands aim to be this many times smaller than a device's free memory.
_COPIES = 6


def plan_bands(graph: Graph, types: Mapping[str, TensorType], limits: Sequence[Limit], devices: int) -> Plan | None:
    """A plan with a program for each band. None if the graph fits as it is, or if no bands would make it fit."""
    planner = Planner(graph)
    left = [each._replace(nbytes=each.nbytes - _fixed_bytes(graph, each) * len(each.ranks)) for each in limits]
    room = capacity(left, devices) / devices

    kinds = {limit.kind for limit in limits} or {None}

    def planned(count: int) -> tuple[Plan, int]:
        plan = planner.partition(Layout.of("rows", types, graph.inputs, count))
        # A band may run on a device of any of the kinds.
        return plan, max(max(activation_bytes_on(plan, [kind] * count)) for kind in kinds)

    count = devices
    _, peak = planned(count)
    if peak <= room or room <= 0:
        return None
    smallest = None
    while peak * _COPIES > room and count < MOST_BANDS:
        count = min(math.ceil(count * max(peak * _COPIES / room, 1.5)), MOST_BANDS)
        plan, new_peak = planned(count)
        if new_peak >= peak:
            break
        smallest, peak = plan, new_peak
    # A band must fit one device, since not each of its steps divides evenly.
    return smallest if peak * _SPARE <= room else None


def _fixed_bytes(graph: Graph, limit: Limit) -> int:
    """What each device under the limit needs for bands of any size: all the weights, and its scratch buffers."""
    return Footprint(limit.kind, graph.weights, activation_bytes=0, streamable={}).total_bytes
