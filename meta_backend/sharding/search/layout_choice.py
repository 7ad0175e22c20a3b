"""Chooses a model's presets and shares for its devices. Loading and `meta-backend plan` both call this."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meta_backend.ir.graph import Graph
from meta_backend.sharding.hardware import Hardware, Speed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import Planner
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.auto import LayoutChoice, fastest_layout, is_worth_choosing
from meta_backend.sharding.search.capacity import Limit, fit, shares_by_memory
from meta_backend.sharding.search.replicas import with_replicas_if_faster


class Resources(NamedTuple):
    """The devices that a layout is chosen for. Measuring takes time, so the functions are called only if need be."""

    hosts: Sequence[int]
    limits: Sequence[Limit]
    ratios: Sequence[float] | None
    """The shares that the user gave, which are never adjusted."""
    hardware: Callable[[], Hardware]
    speeds: Callable[[], Sequence[Speed]]
    """The speed of each device. It may give none if they are known to be equal."""


def choose_layout(
    layout: Layout, typical: Graph, resources: Resources, must_fit: Callable[[Layout], Plan] | None = None
) -> LayoutChoice:
    """Fit a layout from `Layout.of` to the devices, for calls like `typical`. It changes none of its arguments.

    `auto` compares candidates by their predicted time. Any other policy only gets its shares, which follow the
    devices' speed as far as their memory allows. The plan that has to fit is then that of `typical`, unless `must_fit`
    makes another.

    Raises:
        DeviceError: No shares keep the model within the limits, even with weights streamed from host memory.
        PolicyError: The policy does not fit the graph.
    """
    layout = dataclasses.replace(layout, hosts=tuple(resources.hosts))
    if layout.goal and is_worth_choosing(typical, resources.hosts):
        hardware = resources.hardware()
        choice = fastest_layout(layout, typical, hardware, resources.limits, resources.ratios)
        return (
            choice if resources.ratios else with_replicas_if_faster(choice, layout, typical, hardware, resources.limits)
        )

    layout = layout.with_usual_presets(typical)
    plan_for = must_fit or Planner(typical).partition
    ratios = fit(
        lambda shares: plan_for(layout.with_ratios(shares)),
        _first_shares(layout, resources),
        resources.limits,
        adjustable=not resources.ratios,
    )
    return LayoutChoice(layout.with_ratios(ratios))


def _first_shares(layout: Layout, resources: Resources) -> Sequence[float]:
    devices = len(resources.hosts)
    if resources.ratios:
        return resources.ratios
    if (layout.preset or "").startswith("layers"):
        return shares_by_memory(resources.limits, devices)
    return [speed.flops for speed in resources.speeds()] or [1.0] * devices
