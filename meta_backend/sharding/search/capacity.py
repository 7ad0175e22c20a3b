"""Shares for unequal devices: by speed, as far as memory allows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meta_backend.errors import DeviceError
from meta_backend.sharding.program import Plan

_ATTEMPTS = 24


class Limit(NamedTuple):
    """Memory that some devices have between them."""

    label: str
    ranks: Sequence[int]
    nbytes: float


def _totals(weights: Sequence[int], activations: Sequence[int], limits: Sequence[Limit]) -> list[int]:
    """The bytes that count against each limit, from those of each device."""
    return [sum(weights[rank] + activations[rank] for rank in limit.ranks) for limit in limits]


def fits(weights: Sequence[int], activations: Sequence[int], limits: Sequence[Limit]) -> bool:
    """Whether these bytes on each device are within every limit."""
    return all(
        total <= limit.nbytes for limit, total in zip(limits, _totals(weights, activations, limits), strict=True)
    )


def require_fit(weights: Sequence[int], activations: Sequence[int], limits: Sequence[Limit]) -> None:
    """Raise DeviceError unless they are."""
    if not fits(weights, activations, limits):
        totals = _totals(weights, activations, limits)
        raise _does_not_fit(limits, totals, adjustable=False, mostly_activations=sum(activations) > sum(weights))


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


def fit(
    plan_for: Callable[[Sequence[float]], Plan],
    ratios: Sequence[float],
    limits: Sequence[Limit],
    adjustable: bool,
) -> tuple[float, ...]:
    """Ratios under which the plan is within every limit. Devices that overflow hand shares to the rest."""
    shares, full, closest = [ratio / sum(ratios) for ratio in ratios], set[int](), None
    for attempt in range(_ATTEMPTS if adjustable else 1):
        plan = plan_for(shares)
        weights, activations = plan.weight_bytes(), [program.peak_activation_bytes() for program in plan.programs]
        totals = _totals(weights, activations, limits)
        over = [(limit, total) for limit, total in zip(limits, totals, strict=True) if total > limit.nbytes]
        if not over:
            return tuple(shares)
        excess = sum(total - limit.nbytes for limit, total in over)
        closest = min(closest or (excess, totals), (excess, totals))
        for limit, total in over:
            full.update(limit.ranks)
            for rank in limit.ranks:
                # A little more each time, because shares move in whole heads and blocks.
                shares[rank] *= max(limit.nbytes, 0) / total * (1 - attempt / 200)
        working = [rank for rank, ratio in enumerate(ratios) if ratio]
        takers = [rank for rank in working if rank not in full]
        takers = takers or [rank for rank in working if all(rank not in limit.ranks for limit, _ in over)]
        if not takers:
            break
        spare, weight = 1 - sum(shares), sum(ratios[rank] for rank in takers)
        for rank in takers:
            shares[rank] += spare * ratios[rank] / weight

    assert closest
    raise _does_not_fit(limits, closest[1], adjustable, mostly_activations=sum(activations) > sum(weights))


def require_capacity(name: str, weight_bytes: int, limits: Sequence[Limit]) -> None:
    """Raise DeviceError if the weights of the model `name` are too large however they are split."""
    if weight_bytes > (room := capacity(limits, device_count(limits))):
        raise DeviceError(
            f"{name} does not fit: its weights are {weight_bytes / 1e6:,.1f} MB, and the devices have "
            f"{room / 1e6:,.1f} MB between them. Free some memory, add a device, or use a quantized file"
        )


def _does_not_fit(
    limits: Sequence[Limit], totals: Sequence[int], adjustable: bool, mostly_activations: bool
) -> DeviceError:
    lines = [
        f"{limit.label} needs {total / 1e6:,.1f} MB of {max(limit.nbytes, 0) / 1e6:,.1f} MB"
        for limit, total in zip(limits, totals, strict=True)
    ]
    spread = "add a device" if adjustable else "load it with other ratios"
    shrink = "a smaller batch or shorter inputs" if mostly_activations else "a quantized file"
    return DeviceError(f"the model does not fit: {'; '.join(lines)}. Free some memory, {spread}, or use {shrink}")
