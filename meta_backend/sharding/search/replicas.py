"""Finds out whether calls that come together are faster on replicas: copies of a model on devices of their own."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from meta_backend.errors import DeviceError
from meta_backend.ir.graph import Graph
from meta_backend.sharding.hardware import Hardware
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.placement import Group
from meta_backend.sharding.search.auto import COPIES_MARGIN, LayoutChoice, fastest_layout
from meta_backend.sharding.search.capacity import Limit
from meta_backend.sharding.speeds import ranks_by_place


def with_replicas_if_faster(
    single: LayoutChoice, base: Layout, graph: Graph, hardware: Hardware, limits: Sequence[Limit]
) -> LayoutChoice:
    """`single` is the best choice with one copy. Of the numbers of replicas that fit, only the highest is compared."""
    demand = base.demand
    # While one replica works, so do the others.
    hardware = dataclasses.replace(hardware, speeds=hardware.concurrent_speeds)
    for groups in _groupings(min(demand.calls, len(hardware.hosts)), hardware):
        each = dataclasses.replace(base, demand=demand.on_one_of(len(groups)))
        try:
            choices = [fastest_layout(each, graph, hardware, _divided(limits, groups), None, group) for group in groups]
        except DeviceError:
            continue
        return _faster(single, choices, base)
    return single


def _faster(single: LayoutChoice, choices: Sequence[LayoutChoice], base: Layout) -> LayoutChoice:
    demand = base.demand
    with_one, with_several = (demand.seconds([each.prediction for each in side]) for side in ([single], choices))
    names = ", and ".join(each.winner.name for each in choices if each.winner)
    replicas = f"{len(choices)} replicas ({names}) take {with_several * 1e3:,.1f} ms"
    if with_one <= COPIES_MARGIN * with_several:
        return single._replace(layout=dataclasses.replace(single.layout, reason=f"{single.layout.reason}; {replicas}"))
    assert single.winner
    reason = f"for {demand.calls} calls at a time, {replicas}; {single.winner.name} takes {with_one * 1e3:,.1f} ms"
    first, *others = (dataclasses.replace(each.layout, reason=reason, demand=demand) for each in choices)
    return LayoutChoice(first, [*single.candidates, *choices[0].candidates], choices[0].winner, (), others)


def _groupings(most: int, hardware: Hardware) -> Iterator[list[Group]]:
    """The devices in `most` groups, and then in half as many, down to two. A group keeps to whole hosts if it can."""
    hosts, count = ranks_by_place(hardware.hosts), most
    while count > 1:
        if count > len(hosts):
            yield [tuple(part.tolist()) for part in np.array_split(np.concatenate(hosts), count)]
        else:
            yield _evenly_fast(hosts, count, hardware)
        count = -(-count // 2)


def _evenly_fast(hosts: Sequence[Sequence[int]], count: int, hardware: Hardware) -> list[Group]:
    def flops(ranks: Sequence[int]) -> float:
        return sum(hardware.speeds[rank].flops for rank in ranks)

    groups: list[list[int]] = [[] for _ in range(count)]
    for ranks in sorted(hosts, key=flops, reverse=True):
        min(groups, key=flops).extend(ranks)
    return [tuple(sorted(group)) for group in groups]


def _divided(limits: Sequence[Limit], groups: Sequence[Group]) -> list[Limit]:
    """Groups that draw on the same memory each get their devices' part of it."""
    parts = ((limit, [rank for rank in limit.ranks if rank in group]) for limit in limits for group in groups)
    return [
        limit._replace(ranks=ranks, nbytes=limit.nbytes * len(ranks) / len(limit.ranks))
        for limit, ranks in parts
        if ranks
    ]
