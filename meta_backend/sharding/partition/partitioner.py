"""Turns a graph and its annotations into one program for each device.

It propagates placements forwards and then backwards, and then writes each member's nodes with the reshards between
them. That divides the graph along one axis of the device grid. The next axis divides each of those programs again.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Node, Op, Value
from meta_backend.ir.primitives import Slice
from meta_backend.ir.runs import Run
from meta_backend.sharding.partition.annotations import Annotations
from meta_backend.sharding.partition.propagation import Decision, ForwardPropagation, propagate_backwards
from meta_backend.sharding.partition.resharding import Resharder
from meta_backend.sharding.partition.strategies import OpStrategy
from meta_backend.sharding.placement import (
    MIRRORED,
    NOWHERE,
    PARTIAL,
    Cut,
    Group,
    Held,
    Overlapping,
    Placement,
    Split,
    along,
    covering,
    holders,
)
from meta_backend.sharding.program import Collective, Compute, Plan, Program, Reason, in_lockstep


def make_plan(graph: Graph, annotations: Annotations, members: int) -> Plan:
    """Partition `graph` along the first axis of the device grid."""
    whole = Program(graph.inputs, graph.weights, [Compute(graph.nodes)], dict(enumerate(graph.outputs)))
    (plan,) = _divide([whole], [annotations], members)
    return plan


def add_axis(plan: Plan, annotate: Callable[[int], Annotations], members: int) -> Plan:
    """Turn each device of `plan` into a group of `members`. `annotate` is given that device's rank."""
    inner = _divide(plan.programs, list(map(annotate, range(len(plan.programs)))), members)
    programs = [program for each in inner for program in each.programs]
    return Plan(plan.group, plan.placements, programs, plan.outputs, [*plan.inner, inner])


def input_rows(graph: Graph, names: Iterable[str], wanted: tuple[int, int]) -> tuple[int, int]:
    """The rows of those inputs that the `wanted` rows of the results depend on."""
    decisions = [Decision(node, OpStrategy([MIRRORED] * len(node.inputs), MIRRORED)) for node in graph.nodes]
    _, needs = propagate_backwards(decisions, [(value, Overlapping(((wanted,),))) for value in graph.outputs], 1)
    inputs = [graph.inputs[name] for name in names]
    rows = [piece for value in inputs for piece in along(needs[value], 0, value.shape, 1).ranges(0)]
    return min(start for start, _ in rows), max(stop for _, stop in rows)


def _divide(programs: Sequence[Program], annotations: Sequence[Annotations], members: int) -> list[Plan]:
    forwards = [ForwardPropagation(program, each, members) for program, each in zip(programs, annotations, strict=True)]

    def agree(offers: list[Placement | None]) -> list[Placement]:
        distinct = {offer for offer in offers if offer}
        return [distinct.pop() if len(distinct) == 1 else MIRRORED] * len(offers)

    in_lockstep([forward.run() for forward in forwards], agree)
    plans = []
    for rank, (source, forward) in enumerate(zip(programs, forwards, strict=True)):
        results, group = forward.results(), tuple(range(rank * members, (rank + 1) * members))
        outputs = [(source.outputs[index], placement) for index, placement in results.items()]
        decisions, needs = propagate_backwards(forward.decisions, outputs, members)
        placements = _with_open_leaves(source, annotations[rank].placements, needs, members)
        stages = annotations[rank].stages
        by_role = _placed_by_role(source, needs, members) if stages else {}
        plans.append(_Writer(source, decisions, results, group).write(placements, stages, by_role))
    return plans


def _with_open_leaves(
    source: Program, given: Mapping[str, Placement], needs: Mapping[Value, Placement], members: int
) -> Mapping[str, Placement]:
    """A weight or an input that has no placement goes to the members that need it, with just the rows that they do."""
    leaves = [leaf for leaf in (*source.inputs.values(), *source.weights.values()) if leaf.name not in given]
    by_name: dict[str, Placement] = {}
    for leaf in leaves:
        need = needs.get(leaf, NOWHERE)
        by_name[leaf.name] = covering(by_name.get(leaf.name, need), need, leaf.shape, members)
    placements = dict(given)
    for leaf in leaves:
        need = by_name[leaf.name]
        if isinstance(need, Cut):
            placements[leaf.name] = need
        else:
            placements[leaf.name] = along(need, 0, leaf.shape, members) if leaf.shape else MIRRORED
    return placements


def _placed_by_role(source: Program, needs: Mapping[Value, Placement], members: int) -> dict[Value, Placement]:
    """A weight with several roles, such as tied embeddings, is stored in each only on the stages that use it so."""
    roles = Counter(name for name, _ in source.weights)
    tied = [value for value in source.weights.values() if roles[value.name] > 1 and value.shape]
    return {value: along(Held(holders(needs.get(value, NOWHERE), members)), 0, value.shape, members) for value in tied}


def _changes_nothing(op: Op, inputs: Sequence[Value], result: Value) -> bool:
    is_all = isinstance(op, Slice) and op.runs == (Run(0, inputs[0].shape[op.dim]),)
    return is_all and inputs[0].dtype is result.dtype


class _Writer:
    """Writes the programs of one group."""

    def __init__(
        self, source: Program, decisions: list[Decision], results: Mapping[int, Placement], group: Group
    ) -> None:
        self._source, self._decisions, self._results, self._group = source, decisions, results, group
        uses = [(source.outputs[index], placement) for index, placement in results.items()]
        uses += [use for each in decisions for use in zip(each.operands, each.strategy.operands, strict=True)]
        self._resharder = Resharder(group, {value for value, placement in uses if placement is MIRRORED})
        self._programs, self._labels = self._resharder.programs, self._resharder.labels
        self._origins: dict[Value, str] = {}
        """The weight or input whose placement each value's follows from."""

    def write(
        self, placements: Mapping[str, Placement], stages: Mapping[Node, int], by_role: Mapping[Value, Placement]
    ) -> Plan:
        for name, value in self._source.inputs.items():
            for program, part in zip(self._programs, self._declare(value, placements[name]), strict=True):
                program.inputs[name] = part
        for key, value in self._source.weights.items():
            placement = by_role.get(value) or placements[value.name]
            for program, part in zip(self._programs, self._declare(value, placement), strict=True):
                program.weights[key] = part
        relay = _Relay(self._resharder, stages)
        for step, strategy in self._decisions:
            if isinstance(step, Collective):
                self._write_collective(step, strategy)
                continue
            if step in stages:
                relay.advance_to(step)
            self._write_node(step, strategy)
        outputs = {index: self._write_output(index, placement) for index, placement in self._results.items()}
        return Plan(self._group, placements, self._programs, outputs)

    def _declare(self, leaf: Value, placement: Placement) -> list[Value]:
        self._labels[leaf] = self._origins[leaf] = leaf.name
        parts = self._resharder.add_parts(leaf, placement)
        for part in parts:
            part.role = leaf.role
        return parts

    def _write_node(self, node: Node, strategy: OpStrategy) -> None:
        resharder, origins = self._resharder, self._origins
        rival = self._rival(node, strategy)
        operands, purpose = [], strategy.needed_by or node.label
        for value, placement in zip(node.inputs, strategy.operands, strict=True):
            existing = resharder.parts[value]
            # A mirrored operand serves the members of a Held as it is, and the others run nothing.
            ready = existing.get(placement) or (isinstance(placement, Held) and existing.get(MIRRORED))
            operands.append(ready or resharder.reshard(value, placement, Reason(purpose, origins[value], rival)))
        parts = resharder.add_parts(node.output, strategy.result)
        for member, part in enumerate(parts):
            if 0 in part.shape:
                continue
            op = strategy.ops[member] if strategy.ops else node.op.for_shape(part.shape)
            inputs = tuple([each[member] for each in operands])
            if strategy.needed_by or _changes_nothing(op, inputs, part):
                parts[member] = inputs[0]
            else:
                self._programs[member].add(Node(op, inputs, (part,)))
        named = [value.name for value in node.inputs if value.name]
        self._labels[node.output] = named[-1] if named else self._labels[node.inputs[-1]] if node.inputs else node.label
        origins[node.output] = rival

    def _rival(self, node: Node, strategy: OpStrategy) -> str:
        """The weight or input whose placement the node's strategy follows from."""
        leader = None if strategy.follows is None else node.inputs[strategy.follows]
        for value, placement in zip(node.inputs, strategy.operands, strict=True):
            if placement is not PARTIAL and PARTIAL in self._resharder.parts[value]:
                self._origins[value] = ""  # how a sum is reduced is the partitioner's choice, not the policy's
            if not leader and value.is_packed:
                leader = value
        return self._origins[leader] if leader else ""

    def _write_collective(self, step: Collective, strategy: OpStrategy) -> None:
        """Each member of this group takes part in a collective of its own, with those at its place in other groups."""
        origin, (placement,) = self._origins.get(step.source, ""), strategy.operands
        if step.source.nbytes:
            sources = self._resharder.reshard(step.source, placement, Reason(step.kind, origin))
        else:
            sources = self._resharder.add_parts(step.source, placement)
        self._labels[step.result], self._origins[step.result] = step.label, origin
        for member, result in enumerate(self._resharder.add_parts(step.result, strategy.result)):
            group = tuple(rank * len(self._group) + member for rank in step.group)
            part = dataclasses.replace(step, group=group, source=sources[member], result=result)
            if part.whole.nbytes:
                self._programs[member].steps.append(part)

    def _write_output(self, index: int, placement: Placement) -> tuple[TensorType, Placement]:
        """Of a mirrored result, the first member returns its copy."""
        value = self._source.outputs[index]
        parts = self._resharder.reshard(value, placement, Reason("the result", self._origins[value]))
        for program, part in zip(self._programs, parts[:1] if placement is MIRRORED else parts, strict=False):
            if part.nbytes:
                program.outputs[index] = part
        if isinstance(placement, Held):
            placement = Split(0, (tuple(part.shape[0] for part in parts),)) if value.shape else MIRRORED
        return TensorType(value.shape, value.dtype), placement


class _Relay:
    """In a pipeline, each stage hands the next all that later stages still need, so that it never waits for those."""

    def __init__(self, resharder: Resharder, stages: Mapping[Node, int]) -> None:
        self._resharder, self._stages = resharder, stages
        self._last_users = {value: node for node in stages for value in node.inputs}
        self._live: dict[Value, None] = {}
        self._previous: int | None = None
        self._label = ""

    def advance_to(self, node: Node) -> None:
        stage = self._stages[node]
        if self._previous is not None and stage != self._previous:
            for value in self._live:
                if Held(frozenset({stage})) not in self._resharder.parts[value]:
                    self._resharder.send(value, self._previous, stage, self._label, Reason(node.label))
        self._previous = stage
        for value in node.inputs:
            self._label = value.name or self._label
            if self._last_users[value] is node:
                self._live.pop(value, None)
        if node.output in self._last_users and node.output.nbytes:
            self._live[node.output] = None
