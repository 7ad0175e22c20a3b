"""Predicts a plan's time by walking every device's program with a clock."""

import itertools
import math
from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from typing import NamedTuple

from meta_backend.ir.graph import Value
from meta_backend.sharding.compute_cost import compute_seconds
from meta_backend.sharding.hardware import PCIE_BYTES_PER_SECOND, Hardware
from meta_backend.sharding.overlap import Scheduled, Wait, overlapped
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Compute, Plan, Program, in_lockstep
from meta_backend.sharding.speeds import Pool, Speed, total_speed


class Prediction(NamedTuple):
    seconds: float
    """For one call."""
    period: float
    """Between results, when calls keep coming."""
    compute: float
    """On the busiest device."""
    transfer: float
    """Spent waiting for collectives and streamed weights, where that is longest, and bringing the results back."""
    finishes: list[float]


def _busiest_link_bytes(step: Collective, hosts: Sequence[int]) -> float:
    """The most that any host sends or receives."""
    nbytes = step.whole.nbytes / (2 if step.may_round else 1)
    places = [hosts[rank] for rank in step.group]
    others = len(set(places)) - 1
    if step.counts:
        sent, received = Counter[int](), Counter[int]()
        for origin, row in zip(places, step.counts, strict=True):
            for destination, count in zip(places, row, strict=True):
                if origin != destination:
                    sent[origin] += count
                    received[destination] += count
        return nbytes * max([*sent.values(), *received.values()]) / max(step.whole.shape[0], 1)
    if step.split:
        held = Counter[int]()
        for host, size in zip(places, step.split.sizes(), strict=True):
            held[host] += size
        return nbytes * others * max(held.values()) / held.total()
    return nbytes if step.kind == "send" else nbytes * 2 * others / (others + 1)


def _collective_seconds(step: Collective, hardware: Hardware) -> float:
    members, nbytes = Counter(hardware.hosts[rank] for rank in step.group), step.whole.nbytes
    (fullest, most), hosts, seconds = members.most_common(1)[0], len(members), 0.0
    if most > 1:
        link = hardware.link(fullest, fullest)
        copies = most / 2 if step.kind == "all_reduce" else 0.6
        seconds += link.seconds + nbytes * (copies + 0.6 * (hosts > 1)) / link.bytes_per_second
    if hosts > 1:
        links = [hardware.link(*pair) for pair in itertools.combinations(members, 2)]
        seconds += max(link.seconds for link in links) * (2 if step.kind == "all_reduce" and hosts > 2 else 1)
        seconds += _busiest_link_bytes(step, hardware.hosts) / min(link.bytes_per_second for link in links)
    return seconds


def _step_seconds(steps: Sequence[Scheduled], speed: Speed, is_gpu: bool) -> list[float]:
    """The time of each compute step."""
    computes = (step for step in steps if isinstance(step, Compute))
    return [compute_seconds(step.nodes, speed, is_gpu) for step in computes]


def _schedule(program: Program, hardware: Hardware) -> list[Scheduled]:
    """A GPU that meets CPUs goes through host memory, and waits for that."""

    def can_overlap(step: Collective) -> bool:
        return step.may_overlap and len({hardware.is_accelerator[rank] for rank in step.group}) == 1

    return overlapped(program, can_overlap)


def _holds_back(pool: Pool, hardware: Hardware) -> bool:
    wanted = total_speed(hardware.speeds[rank] for rank in pool.ranks)
    return any(rate < total and not math.isclose(rate, total) for rate, total in zip(pool.speed, wanted, strict=True))


def _contention(plan: Plan, hardware: Hardware, alone: Sequence[float]) -> tuple[list[float], float]:
    """How many times longer each device computes than `alone`, and for how long a call keeps the busiest pool busy.

    The devices of a pool that work at the same time cannot finish before the whole pool could have done all their work.
    """
    slowdowns, busiest = [1.0] * len(alone), 0.0
    # In one call, the stages of a pipeline take turns.
    at_once = len(plan.programs) // len(plan.group) if plan.is_pipeline else len(plan.programs)
    for pool in hardware.pools:
        if not _holds_back(pool, hardware):
            continue
        on_pool = {
            rank: sum(_step_seconds(plan.programs[rank].steps, pool.speed, hardware.is_accelerator[rank]))
            for rank in pool.ranks
            if alone[rank]
        }
        busiest = max(busiest, sum(on_pool.values()))
        for _, stage in itertools.groupby(on_pool, lambda rank: rank // at_once):
            ranks = list(stage)
            slowdown = max(sum(on_pool[rank] for rank in ranks) / max(alone[rank] for rank in ranks), 1)
            for rank in ranks:
                slowdowns[rank] = slowdown
    return slowdowns, busiest


def _stall(working: float, streamed_bytes: int) -> float:
    """How long a device waits for streamed weights in each second of work. Copies that its work hides are free."""
    if not streamed_bytes:
        return 0
    return max(streamed_bytes / PCIE_BYTES_PER_SECOND / working - 1, 0)


def predict(plan: Plan, hardware: Hardware, streamed_bytes: Sequence[int] = ()) -> Prediction:
    """`streamed_bytes` has the size of the weights that each device copies in from host memory, if any does."""
    ranks, on_host = range(len(plan.programs)), Counter(hardware.hosts)
    clocks, compute, moving = ([0.0 for _ in ranks] for _ in range(3))
    schedules = [_schedule(program, hardware) for program in plan.programs]
    alone = list(map(_step_seconds, schedules, hardware.speeds, hardware.is_accelerator))
    slowdowns, pool_seconds = _contention(plan, hardware, [sum(steps) for steps in alone])

    known: dict[Hashable, float] = {}

    def collective_seconds(step: Collective) -> float:
        """Every member asks, in every block."""
        key = step.kind, step.group, step.split, step.counts, step.whole.nbytes, step.may_round
        if key not in known:
            known[key] = _collective_seconds(step, hardware)
        return known[key]

    def walk(rank: int) -> Generator[tuple[Group, float], float, None]:
        program, host = plan.programs[rank], hardware.hosts[rank]
        step_seconds = iter(alone[rank])
        clocks[rank] = (
            sum(value.nbytes for value in program.inputs.values()) / hardware.to_driver[host].bytes_per_second
        )
        stall = _stall(sum(alone[rank]) * slowdowns[rank], streamed_bytes[rank] if streamed_bytes else 0)
        link_free_at = 0.0
        under_way: dict[Value, tuple[float, float]] = {}
        """By its result: when a collective ends, and how long it takes."""
        for step in schedules[rank]:
            if isinstance(step, Compute):
                seconds = next(step_seconds) * slowdowns[rank]
                clocks[rank] += seconds * (1 + stall)
                compute[rank] += seconds
                moving[rank] += seconds * stall
                continue
            collective = step if isinstance(step, Collective) else step.collective
            if not isinstance(step, Wait):
                group, seconds = collective.group, collective_seconds(collective)
                if plan.inner and (here := sum(hardware.hosts[r] == host for r in group)) < len(group):
                    # The groups beside it use the same link.
                    seconds *= on_host[host] / here
                link_free_at = (yield group, max(clocks[rank], link_free_at)) + seconds
                under_way[collective.result] = link_free_at, seconds
            if isinstance(step, Collective | Wait):
                end, seconds = under_way.pop(collective.result)
                moving[rank] += min(max(end - clocks[rank], 0), seconds)
                clocks[rank] = max(clocks[rank], end)

    in_lockstep(list(map(walk, ranks)), lambda arrivals: [max(arrivals)] * len(arrivals))

    # Results share the driver's link, or its memory bus, in the order that they are ready.
    slowest = min(link.bytes_per_second for link in hardware.to_driver.values())
    finishes, free_at, returning = list(clocks), [0.0, 0.0], [0.0, 0.0]
    for rank in sorted(ranks, key=clocks.__getitem__):
        link = hardware.to_driver[hardware.hosts[rank]]
        if nbytes := plan.programs[rank].output_bytes:
            is_far, seconds = link.bytes_per_second < 2 * slowest, nbytes / link.bytes_per_second
            finishes[rank] = free_at[is_far] = max(clocks[rank], free_at[is_far]) + seconds
            returning[is_far] += seconds
    call = max(hardware.to_driver[hardware.hosts[r]].seconds for r in ranks if plan.programs[r].steps or not r)
    back = max(returning)
    busiest = max(map(sum, zip(compute, moving, strict=True))) if plan.is_pipeline else max(clocks)
    calls_overlap = plan.is_pipeline or len(on_host) > 1
    period = max(busiest, back, pool_seconds) if calls_overlap else max(finishes)
    return Prediction(max(finishes) + call, period + call, max(compute), max(moving) + back, finishes)
