"""Keeps a model within the devices' memory: first by moving shares between them, and then by streaming weights."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meta_backend.errors import DeviceError
from meta_backend.sharding.footprint import Footprint, MemoryKind, footprints_of
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.streaming import least_bytes, streamed_down_to

_ATTEMPTS = 24


class Limit(NamedTuple):
    """Memory that some devices of one kind have between them."""

    label: str
    ranks: Sequence[int]
    nbytes: float
    kind: MemoryKind | None = None

    @property
    def can_stream(self) -> bool:
        return self.kind is not None and self.kind.can_stream


def can_stream(limits: Sequence[Limit]) -> bool:
    """Whether streaming could help with any of these limits."""
    return any(limit.can_stream for limit in limits)


def footprints_under(plan: Plan, limits: Sequence[Limit]) -> list[Footprint]:
    """The footprint of each device, whose kind the limits tell."""
    kinds = {rank: limit.kind for limit in limits for rank in limit.ranks}
    return footprints_of(plan, [kinds.get(rank) for rank in range(len(plan.programs))])


def _totals(needs: Sequence[int], limits: Sequence[Limit]) -> list[int]:
    """The bytes that count against each limit, from those of each device."""
    return [sum(needs[rank] for rank in limit.ranks) for limit in limits]


def fits(footprints: Sequence[Footprint], limits: Sequence[Limit]) -> bool:
    """Whether the devices are within every limit, with no more weights streamed than they have already."""
    totals = _totals([each.total_bytes for each in footprints], limits)
    return all(total <= limit.nbytes for limit, total in zip(limits, totals, strict=True))


def fitted(footprints: Sequence[Footprint], limits: Sequence[Limit]) -> list[Footprint]:
    """The footprints with just enough weights streamed to be within every limit, which may be none.

    Raises:
        DeviceError: They exceed a limit whatever is streamed.
    """
    result = list(footprints)
    for limit in limits:
        excess = sum(result[rank].total_bytes for rank in limit.ranks) - limit.nbytes
        if excess <= 0:
            continue
        # Devices that share a card shed bytes in proportion to what each can.
        spare = {rank: result[rank].total_bytes - least_bytes(result[rank]) for rank in limit.ranks}
        for rank in filter(spare.__getitem__, limit.ranks):
            before = result[rank].total_bytes
            result[rank] = streamed_down_to(result[rank], before - excess * (spare[rank] / sum(spare.values())))
            excess -= before - result[rank].total_bytes
            spare[rank] = 0
    if not fits(result, limits):
        raise _does_not_fit(limits, footprints, adjustable=False, may_stream=True)
    return result


def device_count(limits: Sequence[Limit]) -> int:
    """Each device of a mesh is under at least one limit, that of its free memory."""
    return len({rank for limit in limits for rank in limit.ranks})


def capacity(limits: Sequence[Limit], devices: int) -> float:
    """The most bytes that the devices can hold between them."""
    left = [max(limit.nbytes, 0) for limit in limits]
    total = 0.0
    for rank in range(devices):
        own = [at for at, limit in enumerate(limits) if rank in limit.ranks]
        share = min((left[at] for at in own), default=math.inf)
        total += share
        for at in own:
            left[at] -= share
    return total


def shares_by_memory(limits: Sequence[Limit], devices: int) -> tuple[float, ...]:
    """Each device's tightest limit. Equal, if one has none."""
    least = [
        min((max(x.nbytes, 1) / len(x.ranks) for x in limits if rank in x.ranks), default=0) for rank in range(devices)
    ]
    return tuple(least) if all(least) else (1.0,) * devices


class _Attempt(NamedTuple):
    excess: float
    shares: tuple[float, ...]
    footprints: list[Footprint]


def fit(
    plan_for: Callable[[Sequence[float]], Plan],
    ratios: Sequence[float],
    limits: Sequence[Limit],
    adjustable: bool,
    may_stream: bool = True,
) -> tuple[float, ...]:
    """Ratios under which the plan is within every limit. Devices that overflow hand shares to the rest.

    If there are none and it `may_stream`, these are ratios under which `fitted` will succeed.
    """
    attempts = _ATTEMPTS if adjustable else 1
    closest = _closest(plan_for, ratios, limits, attempts, lambda footprint: footprint.total_bytes)
    may_stream = may_stream and can_stream(limits)
    if closest.excess and may_stream:
        # The shares that overflow least leave least to stream. But they would overload a slow device that cannot.
        all_stream = all(each.kind and each.kind.can_stream for each in closest.footprints)
        closest = _closest(plan_for, closest.shares if all_stream else ratios, limits, attempts, least_bytes)
    if closest.excess:
        raise _does_not_fit(limits, closest.footprints, adjustable, may_stream)
    return closest.shares


def _closest(
    plan_for: Callable[[Sequence[float]], Plan],
    ratios: Sequence[float],
    limits: Sequence[Limit],
    attempts: int,
    need: Callable[[Footprint], int],
) -> _Attempt:
    """The first shares that fit, or else those that exceed the limits by least."""
    shares = [ratio / sum(ratios) for ratio in ratios]
    full: set[int] = set()
    tried = []
    for attempt in range(attempts):
        footprints = footprints_under(plan_for(shares), limits)
        totals = _totals(list(map(need, footprints)), limits)
        over = [(limit, total) for limit, total in zip(limits, totals, strict=True) if total > limit.nbytes]
        tried.append(_Attempt(sum(total - limit.nbytes for limit, total in over), tuple(shares), footprints))
        if not over:
            break
        for limit, total in over:
            full.update(limit.ranks)
            for rank in limit.ranks:
                # A little more each time, because shares move in whole heads and blocks.
                shares[rank] *= max(limit.nbytes, 0) / max(total, 1) * (1 - attempt / 200)
        working = [rank for rank, ratio in enumerate(ratios) if ratio]
        takers = [rank for rank in working if rank not in full]
        takers = takers or [rank for rank in working if all(rank not in limit.ranks for limit, _ in over)]
        if not takers:
            break
        spare, weight = 1 - sum(shares), sum(ratios[rank] for rank in takers)
        for rank in takers:
            shares[rank] += spare * ratios[rank] / weight
    return min(tried, key=lambda each: each.excess)


def require_capacity(name: str, weight_bytes: int, limits: Sequence[Limit]) -> None:
    """Raise DeviceError if the weights of the model `name` are too large however they are split.

    Only a plan tells which weights can be streamed, so devices that can stream are not refused here.
    """
    if not can_stream(limits) and weight_bytes > (room := capacity(limits, device_count(limits))):
        raise DeviceError(
            f"{name} does not fit: its weights are {weight_bytes / 1e6:,.1f} MB, and the devices have "
            f"{room / 1e6:,.1f} MB between them. Free some memory, add a device, or use a quantized file"
        )


def _does_not_fit(
    limits: Sequence[Limit], footprints: Sequence[Footprint], adjustable: bool, may_stream: bool
) -> DeviceError:
    if may_stream:
        footprints = [streamed_down_to(each, 0) for each in footprints]
    lines = [_need_under(limit, [footprints[rank] for rank in limit.ranks]) for limit in limits]
    mostly_activations = sum(each.activation_bytes - each.resident_bytes for each in footprints) > 0
    spread = "add a device" if adjustable or len(footprints) == 1 else "load it with other ratios"
    shrink = "a smaller batch or shorter inputs" if mostly_activations else "a quantized file"
    return DeviceError(f"the model does not fit: {'; '.join(lines)}. Free some memory, {spread}, or use {shrink}")


def _need_under(limit: Limit, footprints: Sequence[Footprint]) -> str:
    weights = sum(each.resident_bytes for each in footprints) / 1e6
    activations = sum(each.activation_bytes for each in footprints) / 1e6
    scratch = sum(each.scratch_bytes for each in footprints) / 1e6
    streamed = sum(each.streamed_bytes for each in footprints) / 1e6
    line = f"{limit.label} needs {weights + activations + scratch:,.1f} MB of {max(limit.nbytes, 0) / 1e6:,.1f} MB"
    if streamed:
        line += f" even with {streamed:,.1f} MB of weights streamed from host memory"
    if scratch:
        line += f" ({activations:,.1f} for activations, {scratch:,.1f} for buffers and {weights:,.1f} for weights)"
    return line
