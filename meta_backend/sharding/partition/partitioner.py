"""Turns a graph and its annotations into one program for each device.

It propagates placements forwards and then backwards, and then writes each member's nodes with the reshards between
them. That divides the graph along one axis of the device grid. The next axis divides each of those programs again.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from meta_backend.ir.graph import Graph, Value
from meta_backend.sharding.partition.annotations import Annotations
from meta_backend.sharding.partition.outline import Outline
from meta_backend.sharding.partition.propagation import Decision, ForwardPropagation, propagate_backwards
from meta_backend.sharding.partition.strategies import OpStrategy
from meta_backend.sharding.partition.writing import write_plan
from meta_backend.sharding.placement import (
    MIRRORED,
    NOWHERE,
    Cut,
    Held,
    Overlapping,
    Placement,
    along,
    covering,
    holders,
)
from meta_backend.sharding.program import Plan, Program, in_lockstep


def make_plan(outline: Outline, annotations: Annotations, members: int) -> Plan:
    """Partition a graph along the first axis of the device grid."""
    (plan,) = _divide([outline], [annotations], members)
    return plan


def add_axis(plan: Plan, annotate: Callable[[int], Annotations], members: int) -> Plan:
    """Turn each device of `plan` into a group of `members`. `annotate` is given that device's rank."""
    inner = _divide(list(map(Outline, plan.programs)), list(map(annotate, range(len(plan.programs)))), members)
    programs = [program for each in inner for program in each.programs]
    return Plan(plan.group, plan.placements, programs, plan.outputs, [*plan.inner, inner])


def input_rows(graph: Graph, names: Iterable[str], wanted: tuple[int, int]) -> tuple[int, int]:
    """The rows of those inputs that the `wanted` rows of the results depend on."""
    decisions = [Decision(node, OpStrategy([MIRRORED] * len(node.inputs), MIRRORED)) for node in graph.nodes]
    _, needs = propagate_backwards(decisions, [(value, Overlapping(((wanted,),))) for value in graph.outputs], 1)
    inputs = [graph.inputs[name] for name in names]
    rows = [piece for value in inputs for piece in along(needs[value], 0, value.shape, 1).ranges(0)]
    return min(start for start, _ in rows), max(stop for _, stop in rows)


def _divide(outlines: Sequence[Outline], annotations: Sequence[Annotations], members: int) -> list[Plan]:
    def agree(offers: list[Placement | None]) -> list[Placement]:
        distinct = {offer for offer in offers if offer}
        return [distinct.pop() if len(distinct) == 1 else MIRRORED] * len(offers)

    forwards = [ForwardPropagation(each, members) for each in annotations]
    in_lockstep([forward.run(outline) for forward, outline in zip(forwards, outlines, strict=True)], agree)
    plans = []
    for rank, (outline, forward, given) in enumerate(zip(outlines, forwards, annotations, strict=True)):
        source, group = outline.program, tuple(range(rank * members, (rank + 1) * members))
        results = forward.results(source.outputs)
        wanted = [(source.outputs[index], placement) for index, placement in results.items()]
        decisions, needs = propagate_backwards(forward.decisions, wanted, members)
        placements = _with_open_leaves(source, given.placements, needs, members)
        leaves = {leaf: placements[leaf.name] for leaf in (*source.inputs.values(), *source.weights.values())}
        if given.stages:
            leaves |= _placed_by_role(source, needs, members)
        programs, outputs = write_plan(source, decisions, leaves, results, given.handovers, group)
        plans.append(Plan(group, placements, programs, outputs))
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
