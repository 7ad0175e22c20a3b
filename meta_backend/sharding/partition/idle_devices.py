"""Turns a plan for some of a mesh's devices into one for all of them, in which the others hold and do nothing."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypeVar

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import Graph, Value
from meta_backend.sharding.placement import (
    MIRRORED,
    Cut,
    Group,
    Held,
    Overlapping,
    Placement,
    Split,
    along,
    local_shapes,
)
from meta_backend.sharding.program import Collective, Plan, Program, Step

T = TypeVar("T")


def with_idle_devices(plan: Plan, graph: Graph, members: Group, devices: int) -> Plan:
    """`plan` has one axis, and a program for each of the `members`, which are ranks among so many `devices`."""
    shapes = {value.name: value.shape for value in (*graph.inputs.values(), *graph.weights.values())}
    placements = {name: _of_leaf(plan.placements[name], shape, members, devices) for name, shape in shapes.items()}
    outputs = {
        index: (found, _widened(placement, members, devices)) for index, (found, placement) in plan.outputs.items()
    }
    working = {rank: _renumbered(program, members) for rank, program in zip(members, plan.programs, strict=True)}

    def empty(wholes: Mapping[T, Value], rank: int) -> dict[T, Value]:
        parts = {}
        for key, whole in wholes.items():
            shape = local_shapes(whole.shape, placements[whole.name], devices)[rank]
            parts[key] = Value(shape, whole.dtype, whole.name, whole.role)
        return parts

    programs = [
        working[rank] if rank in working else Program(empty(graph.inputs, rank), empty(graph.weights, rank))
        for rank in range(devices)
    ]
    return Plan(tuple(range(devices)), placements, programs, outputs)


def _renumbered(program: Program, members: Group) -> Program:
    def in_mesh(step: Step) -> Step:
        if isinstance(step, Collective):
            return dataclasses.replace(step, group=tuple(members[member] for member in step.group))
        return step

    return dataclasses.replace(program, steps=list(map(in_mesh, program.steps)))


def _of_leaf(placement: Placement, shape: Shape, members: Group, devices: int) -> Placement:
    """As in a pipeline, what only some devices hold whole is cut along its first dimension. A scalar cannot be."""
    if not shape:
        return MIRRORED
    cut = placement if isinstance(placement, Cut) else along(placement, 0, shape, len(members))
    return _widened(cut, members, devices)


def _widened(placement: Placement, members: Group, devices: int) -> Placement:
    def spread(own: Sequence[T], nothing: T) -> tuple[T, ...]:
        by_rank = dict(zip(members, own, strict=True))
        return tuple(by_rank.get(rank, nothing) for rank in range(devices))

    if isinstance(placement, Split):
        return Split(placement.dim, tuple(spread(sizes, 0) for sizes in placement.segments))
    if isinstance(placement, Overlapping):
        return Overlapping(spread(placement.pieces, ()), placement.dim)
    if isinstance(placement, Held):
        return Held(frozenset(members[member] for member in placement.members))
    return Held(frozenset(members))
