"""Adds low-rank adapters (LoRAs) to a finished plan.

A device that multiplies by some rows or columns of a weight also multiplies by the same part of its adapter. So the
plan keeps its collectives under any policy, and the weight itself stays as it is stored.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Node, Role, Value, make_node
from meta_backend.ir.primitives import Conv, Elementwise, Matmul
from meta_backend.sharding.placement import MIRRORED, Cut, Placement
from meta_backend.sharding.program import Compute, Plan, Program


class AdapterTypes(NamedTuple):
    """The adapter of a weight [outputs, inputs, ...] adds `up @ down` to it."""

    down: TensorType
    """[rank, inputs, ...]"""
    up: TensorType
    """[outputs, rank], and for a convolution a 1 for each of its sides."""


def factor_names(weight: str) -> tuple[str, str]:
    """The names under which the two factors of a weight's adapter are loaded."""
    return f"{weight} (adapter down)", f"{weight} (adapter up)"


def with_adapters(plan: Plan, adapters: Mapping[str, AdapterTypes]) -> Plan:
    """`adapters` are by their weights' names. One whose weight the plan does not use has no effect."""
    used = {name: adapters[name] for name, _ in plan.programs[0].weights if name in adapters}
    if not used:
        return plan
    programs = [_adapted(program, used) for program in plan.programs]
    applied = {value.name for program in programs for node in program.nodes for value in node.inputs if value.role}
    if stray := [name for name in used if factor_names(name)[0] not in applied]:
        raise InputError(f"{stray[0]!r} has a LoRA, but is not used as a linear layer or a convolution; fuse it")
    return dataclasses.replace(_with_placements(plan, used), programs=programs)


def _with_placements(plan: Plan, adapters: Mapping[str, AdapterTypes]) -> Plan:
    placements = dict(plan.placements)
    for name in adapters:
        placements.update(zip(factor_names(name), _factor_placements(plan.placements[name]), strict=True))
    inner = [[_with_placements(each, adapters) for each in axis] for axis in plan.inner]
    return dataclasses.replace(plan, placements=placements, inner=inner)


def _factor_placements(weight: Placement) -> tuple[Placement, Placement]:
    if not isinstance(weight, Cut):
        return MIRRORED, MIRRORED
    return (MIRRORED, weight) if weight.dim == 0 else (weight, MIRRORED)


def _adapted(program: Program, adapters: Mapping[str, AdapterTypes]) -> Program:
    factors = {
        weight: _local_factors(weight, adapters[name])
        for (name, role), weight in program.weights.items()
        if name in adapters and role is not Role.TABLE
    }
    added = {(each.name, weight.role or Role.DENSE): each for weight, pair in factors.items() for each in pair}
    steps = [_adapted_step(step, factors) if isinstance(step, Compute) else step for step in program.steps]
    return Program(program.inputs, program.weights | added, steps, program.outputs)


def _local_factors(weight: Value, types: AdapterTypes) -> tuple[Value, Value]:
    """The parts of them that go with one device's part of a weight."""
    rank = types.down.shape[0] if weight.nbytes else 0
    down, up = factor_names(weight.name)
    return (
        Value((rank, *weight.shape[1:]), types.down.dtype, down, weight.role),
        Value((weight.shape[0], rank, *types.up.shape[2:]), types.up.dtype, up, weight.role),
    )


def _adapted_step(step: Compute, factors: Mapping[Value, tuple[Value, Value]]) -> Compute:
    nodes = []
    for node in step.nodes:
        is_layer = isinstance(node.op, Conv) or (isinstance(node.op, Matmul) and node.op.is_linear(node))
        nodes += _with_side_term(node, *factors[node.inputs[1]]) if is_layer and node.inputs[1] in factors else [node]
    return Compute(nodes)


def _with_side_term(layer: Node, down: Value, up: Value) -> list[Node]:
    sides = len(up.shape) - 2
    widening = Conv((1,) * sides, ((0, 0),) * sides, (1,) * sides) if sides else layer.op
    base = make_node(layer.op, *layer.inputs)
    narrowed = make_node(layer.op, layer.inputs[0], down)
    widened = make_node(widening, narrowed.output, up)
    return [base, narrowed, widened, Node(Elementwise("add"), (base.output, widened.output), layer.outputs)]
