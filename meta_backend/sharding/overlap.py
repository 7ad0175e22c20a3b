"""Starts a collective as soon as its source exists, and waits for it only where its result is first read.

Nodes keep their order and so do the collectives' starts, so the members of a group cannot come to wait for each other.
"""

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from meta_backend.ir.graph import Value
from meta_backend.sharding.program import Access, Collective, Compute, Program, accesses_of

MOST_IN_FLIGHT = 2
"""Each keeps its source and its result in memory until it is awaited, which `overlapped_peak_bytes` counts."""


class Start(NamedTuple):
    collective: Collective


class Wait(NamedTuple):
    collective: Collective


Scheduled = Compute | Collective | Start | Wait


def overlapped(program: Program, can_overlap: Callable[[Collective], bool]) -> list[Scheduled]:
    """The program's steps. A collective that cannot overlap, or that has nothing to overlap with, stays one step."""
    collectives = [step for step in program.steps if isinstance(step, Collective)]
    if not any(map(can_overlap, collectives)):
        return list(program.steps)

    steps: list[Scheduled] = []
    unstarted = deque(collectives)
    in_flight: list[Collective] = []
    missing = {value for node in program.nodes for value in node.outputs} | {each.result for each in collectives}

    def wait_for(values: Collection[Value]) -> None:
        for collective in [each for each in in_flight if each.result in values]:
            in_flight.remove(collective)
            missing.discard(collective.result)
            last = steps[-1]
            if isinstance(last, Start) and last.collective is collective:
                steps[-1] = collective
            else:
                steps.append(Wait(collective))

    def start_next() -> None:
        in_flight.append(unstarted.popleft())
        steps.append(Start(in_flight[-1]))

    def can_start_early(collective: Collective) -> bool:
        return len(in_flight) < MOST_IN_FLIGHT and collective.source not in missing and can_overlap(collective)

    def start_early() -> None:
        while unstarted and can_start_early(unstarted[0]):
            start_next()

    for step in program.steps:
        if isinstance(step, Compute):
            for node in step.nodes:
                # Starts come before the waits, which would hold them up, and again after, when there is more room.
                start_early()
                wait_for(node.inputs)
                start_early()
                if not steps or not isinstance(compute := steps[-1], Compute):
                    steps.append(compute := Compute())
                compute.nodes.append(node)
                missing.difference_update(node.outputs)
        elif unstarted and unstarted[0] is step:
            wait_for([step.source])
            if len(in_flight) == MOST_IN_FLIGHT:
                wait_for([in_flight[0].result])
            start_next()
            if not can_overlap(step):
                wait_for([step.result])
    wait_for([each.result for each in in_flight])
    return steps


def overlapped_peak_bytes(program: Program, can_overlap: Callable[[Collective], bool]) -> int:
    """The program's peak of activations when its steps run as `overlapped` orders them."""
    accesses = []
    for step in overlapped(program, can_overlap):
        if isinstance(step, Wait):
            accesses.append(Access((step.collective.source, step.collective.result), ()))
        else:
            accesses += accesses_of(step.collective if isinstance(step, Start) else step)
    return program.peak_bytes(accesses)
