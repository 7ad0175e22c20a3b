"""The `layers` preset: consecutive layers on one device each. The cuts are where little is alive."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from meta_backend.errors import PolicyError
from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.sharding.partition.annotations import Annotations, Handover
from meta_backend.sharding.placement import Held, Placement, holders
from meta_backend.sharding.program import Plan, WeightKey

# The part of a stage by which a cut may miss its balanced place, if nearly nothing then crosses it.
_SLACK = 0.4


def _staged_nodes(graph: Graph) -> set[Node]:
    """What is cheap and follows from inputs and constants alone, such as a mask, each stage works out for itself."""
    local, staged = set(graph.inputs.values()), set[Node]()
    for node in graph.nodes:
        if local.issuperset(node.inputs) and not node.flops:
            local.add(node.output)
        else:
            staged.add(node)
    return staged


def _crossing_bytes(graph: Graph, staged: set[Node]) -> np.ndarray:
    """What a cut before each node would hand on, such as the residual stream and a UNet's skip connections."""
    last_uses = {value: at for at, node in enumerate(graph.nodes) for value in node.inputs}
    changes = [0] * (len(graph.nodes) + 1)
    for at, node in enumerate(graph.nodes):
        if node in staged and node.output in last_uses:
            changes[at + 1] += node.output.nbytes
            changes[last_uses[node.output] + 1] -= node.output.nbytes
    return np.cumsum(changes)


def _progress(graph: Graph) -> np.ndarray:
    """The part of the model that lies before each node. Its arithmetic and its weights count alike."""
    seen: set[Value] = set()
    flops, memory = [0.0], [0.0]
    for node in graph.nodes:
        # A table is large, but no work, and no cut can divide it.
        new = {value for value in node.inputs if value.role and value.role is not Role.TABLE} - seen
        seen |= new
        flops.append(node.flops)
        memory.append(sum(value.nbytes for value in new))
    parts = [np.cumsum(amounts) / sum(amounts) for amounts in (flops, memory) if any(amounts)]
    return np.mean(parts, axis=0) if parts else np.zeros(len(flops))


def _best_cut(progress: np.ndarray, crossing: np.ndarray, target: float, stage_size: float) -> int:
    """The place that best combines being narrow with being near the `target` of progress."""
    misses = abs(progress - target) / stage_size
    is_inside = (progress > 0) & (progress < 1 - 1e-9)
    nearby = crossing[is_inside & (misses <= misses.min() + _SLACK)]
    narrowest = nearby.min() if nearby.size else crossing.min()
    excess = 1 - np.minimum((narrowest + 1) / (crossing + 1), 1)
    return int(np.argmin(misses + _SLACK * excess))


def _planned_stages(
    graph: Graph, staged: set[Node], ratios: Sequence[float], able: Mapping[int, set[int]]
) -> list[int]:
    """The stage of each node, in runs. The cuts leave the nodes of `able` with their weights, if any cuts can."""
    progress, crossing = _progress(graph), _crossing_bytes(graph, staged)
    shares = {stage: ratio / sum(ratios) for stage, ratio in enumerate(ratios) if ratio}
    stages: list[int] = []
    for (stage, following), target in zip(
        itertools.pairwise(shares), itertools.accumulate(shares.values()), strict=False
    ):
        first = max([len(stages), *(at + 1 for at, some in able.items() if max(some) <= stage)])
        last = max(first, min([len(graph.nodes), *(at for at, some in able.items() if min(some) > stage)]))
        size = min(shares[stage], shares[following])
        cut = first + _best_cut(progress[first : last + 1], crossing[first : last + 1], target, size)
        stages += [stage] * (cut - len(stages))
    return stages + [max(shares)] * (len(graph.nodes) - len(stages))


def _able_stages(graph: Graph, held: Mapping[Value, frozenset[int]]) -> dict[int, set[int]]:
    """By position, for the nodes whose weights are placed already: the stages that have them all."""
    able = {}
    for at, node in enumerate(graph.nodes):
        if weights := [value for value in node.inputs if value in held]:
            able[at] = set.intersection(*(set(held[weight]) for weight in weights))
            if not able[at]:
                names = " and ".join(repr(weight.name) for weight in weights)
                raise PolicyError(f"`layers` has put {names} on different devices; use `tensor`")
    return able


def _handovers(stages: Mapping[Node, int]) -> dict[Node, Handover]:
    nodes, handovers = list(stages), {}
    for at, (sender, receiver) in enumerate(itertools.pairwise(stages.values()), 1):
        if sender != receiver:
            read_later = {value for node in nodes[at:] for value in node.inputs}
            live = [node.output for node in nodes[:at] if node.output in read_later and node.output.nbytes]
            names = (value.name for node in reversed(nodes[:at]) for value in reversed(node.inputs))
            handovers[nodes[at]] = Handover(sender, receiver, live, next(filter(None, names), ""))
    return handovers


def stages_of_weights(plan: Plan) -> dict[WeightKey, frozenset[int]]:
    """The stages that hold each weight. Tied embeddings are a table on the first and a matrix on the last."""
    width = len(plan.programs) // len(plan.group)
    return {
        key: frozenset(rank // width for rank, program in enumerate(plan.programs) if program.weights[key].nbytes)
        for key in plan.programs[0].weights
    }


def assign_stages(
    graph: Graph,
    ratios: Sequence[float],
    fixed: Mapping[str, Placement],
    stored: Mapping[WeightKey, frozenset[int]],
) -> Annotations:
    """`fixed` and `stored` have the weights that earlier graphs have placed. The others go where they are used."""
    held = {
        value: stored.get(key) or holders(fixed[value.name], len(ratios))
        for key, value in graph.weights.items()
        if value.name in fixed and value.shape and value.nbytes
    }
    staged, able = _staged_nodes(graph), _able_stages(graph, held)
    stages = {}
    for at, (node, planned) in enumerate(zip(graph.nodes, _planned_stages(graph, staged, ratios, able), strict=True)):
        if at in able and planned not in able[at]:
            planned = min(able[at], key=lambda stage: (stage < planned, abs(stage - planned)))
        if node in staged:
            stages[node] = planned
    made_at = {node.output: stage for node, stage in stages.items()}
    results: dict[int, Placement] = {}
    for index, value in enumerate(graph.outputs):
        first_holder = min(held.get(value, ()), default=0)
        results[index] = Held(frozenset({made_at.get(value, first_holder)}))
    return Annotations(fixed, results, stages, _handovers(stages))
