"""Predicts a plan's time by walking every device's program with a clock."""

import itertools
from collections import Counter
from collections.abc import Generator, Hashable, Sequence
from typing import NamedTuple

from meta_backend.ir.graph import Node
from meta_backend.sharding.hardware import Hardware, Speed
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Plan, Program, in_lockstep

# Fused kernels and 16-bit activations spare a GPU half of the element-wise traffic, but no kernel is shorter than this.
_GPU_TRAFFIC, _GPU_KERNEL_SECONDS = 0.5, 3e-6
# Copies from pinned host memory are not timed. This is about what 16 lanes of PCIe 4.0 carry.
_STREAMED_BYTES_PER_SECOND = 24e9


class Prediction(NamedTuple):
    seconds: float
    """For one call."""
    period: float
    """Between results, when calls keep coming."""
    compute: float
    """On the busiest device."""
    transfer: float
    """In collectives and waits for streamed weights, where they take longest, and bringing the results back."""
    finishes: list[float]


def _node_seconds(node: Node, speed: Speed, is_gpu: bool) -> float:
    cost = node.op.cost(node)
    if cost.weight_bytes:
        seconds = max(cost.flops / speed.flops, cost.weight_bytes / speed.weight_bytes_per_second)
    elif cost.flops:
        seconds = cost.flops / speed.f32_flops / cost.efficiency
    elif cost.traffic:
        seconds = cost.traffic * (_GPU_TRAFFIC if is_gpu else 1) / speed.bytes_per_second
    else:
        return 0
    return max(seconds, _GPU_KERNEL_SECONDS * is_gpu)


def _collective_seconds(step: Collective, hardware: Hardware) -> float:
    members, nbytes = Counter(hardware.hosts[rank] for rank in step.group), step.whole.nbytes
    (fullest, most), hosts, seconds = members.most_common(1)[0], len(members), 0.0
    if most > 1:
        link = hardware.link(fullest, fullest)
        copies = most / 2 if step.kind == "all_reduce" else 0.6
        seconds += link.seconds + nbytes * (copies + 0.6 * (hosts > 1)) / link.bytes_per_second
    if hosts > 1:
        links = [hardware.link(*pair) for pair in itertools.combinations(members, 2)]
        crossing = 1 if step.kind == "send" else 2 * (hosts - 1) / hosts
        if step.counts:  # the pieces between hosts are padded to the largest
            between = Counter[tuple[int, int]]()
            for (origin, row), (to, destination) in itertools.product(
                zip(step.group, step.counts, strict=True), enumerate(step.group)
            ):
                if hardware.hosts[origin] != hardware.hosts[destination]:
                    between[hardware.hosts[origin], hardware.hosts[destination]] += row[to]
            crossing = (hosts - 1) * max(between.values()) / step.whole.shape[0]
        elif step.split:  # every host's part is padded to the largest
            held = Counter[int]()
            for rank, size in zip(step.group, step.split.sizes(), strict=True):
                held[hardware.hosts[rank]] += size
            crossing = (hosts - 1) * max(held.values()) / held.total()
        seconds += (hosts - 1) * max(link.seconds for link in links)
        seconds += nbytes * crossing / min(link.bytes_per_second for link in links)
    return seconds


def _stall(program: Program, speed: Speed, is_gpu: bool, streamed_bytes: int) -> float:
    """How long a device waits for streamed weights in each second of work. Copies that its work hides are free."""
    if not streamed_bytes:
        return 0
    working = sum(_node_seconds(node, speed, is_gpu) for node in program.nodes)
    return max(streamed_bytes / _STREAMED_BYTES_PER_SECOND / working - 1, 0)


def predict(plan: Plan, hardware: Hardware, streamed_bytes: Sequence[int] = ()) -> Prediction:
    """`streamed_bytes` has the size of the weights that each device copies in from host memory, if any does."""
    ranks, on_host = range(len(plan.programs)), Counter(hardware.hosts)
    clocks, compute, moving = ([0.0 for _ in ranks] for _ in range(3))

    known: dict[Hashable, float] = {}

    def collective_seconds(step: Collective) -> float:
        """Every member asks, in every block."""
        key = step.kind, step.group, step.split, step.counts, step.whole.nbytes
        if key not in known:
            known[key] = _collective_seconds(step, hardware)
        return known[key]

    def walk(rank: int) -> Generator[tuple[Group, float], float, None]:
        program, host = plan.programs[rank], hardware.hosts[rank]
        speed, is_gpu = hardware.speeds[rank], hardware.is_accelerator[rank]
        clocks[rank] = (
            sum(value.nbytes for value in program.inputs.values()) / hardware.to_driver[host].bytes_per_second
        )
        stall = _stall(program, speed, is_gpu, streamed_bytes[rank] if streamed_bytes else 0)
        for step in program.steps:
            if isinstance(step, Collective):
                seconds = collective_seconds(step)
                if plan.inner and (here := sum(hardware.hosts[r] == host for r in step.group)) < len(step.group):
                    # The groups beside it use the same link.
                    seconds *= on_host[host] / here
                clocks[rank] = (yield step.group, clocks[rank]) + seconds
                moving[rank] += seconds
            else:
                seconds = sum(_node_seconds(node, speed, is_gpu) for node in step.nodes)
                clocks[rank] += seconds * (1 + stall)
                compute[rank] += seconds
                moving[rank] += seconds * stall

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
    period = max(busiest, back) + call if plan.is_pipeline or len(on_host) > 1 else max(finishes) + call
    return Prediction(max(finishes) + call, period, max(compute), max(moving) + back, finishes)
