"""The `layers` preset: consecutive layers on one device each."""

import itertools
import re
from collections.abc import Mapping, Sequence

from meta_backend.errors import PolicyError
from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.sharding.partition.annotations import Annotations
from meta_backend.sharding.placement import MIRRORED, Held, Overlapping, Placement, holders

_LAYER = re.compile(r"\D*\d+")
# A cut is not made where this much more would cross it than at the next place.
_NARROW = 1.5


def _staged_nodes(graph: Graph) -> set[Node]:
    """What is cheap and follows from inputs and constants alone, such as a mask, each stage works out for itself."""
    local, staged = set(graph.inputs.values()), set[Node]()
    for node in graph.nodes:
        if local.issuperset(node.inputs) and not node.flops:
            local.add(node.output)
        else:
            staged.add(node)
    return staged


def _last_uses(graph: Graph) -> dict[Value, int]:
    """Of the values that have to be handed on."""
    made = {node.output for node in _staged_nodes(graph)}
    return {value: at for at, node in enumerate(graph.nodes) for value in node.inputs if value in made and value.nbytes}


def _cuts(graph: Graph, ratios: Sequence[float]) -> list[int]:
    """For each stage but the first, the node at which it starts."""
    roles, last_uses = {value: role for (_, role), value in graph.weights.items()}, _last_uses(graph)
    places, layer, held, live = list[tuple[int, int, int]](), None, 0, 0
    for at, node in enumerate(graph.nodes):
        for weight in (value for value in node.inputs if value in roles and value.shape):
            if layer != (layer := (match[0] if (match := _LAYER.match(weight.name)) else weight.name)):
                places.append((at if places else 0, held, live))
            held += weight.nbytes * (roles[weight] is not Role.TABLE)  # a table is large, but no work
        live += node.output.nbytes * (node.output in last_uses)
        live -= sum(value.nbytes for value in set(node.inputs) if last_uses.get(value) == at)
    narrow = [
        (at, before)
        for index, (at, before, crossing) in enumerate(places)
        if not index or (before and all(crossing <= _NARROW * p[2] for p in places[max(index - 1, 1) : index + 2]))
    ]
    narrow = [*(narrow or [(0, 0)]), (len(graph.nodes), held)]
    shares = [share / sum(ratios) for share in itertools.accumulate(ratios[:-1])]
    return [
        len(graph.nodes) if share >= 1 else min(narrow, key=lambda place: abs(place[1] - share * held))[0]
        for share in shares
    ]


def _stages(graph: Graph, ratios: Sequence[float], fixed: Mapping[str, Placement]) -> list[int]:
    """The stage of each node. One stays where the last was, unless its weights are elsewhere."""
    cuts, weights, stages = _cuts(graph, ratios), set(graph.weights.values()), list[int]()
    for at, node in enumerate(graph.nodes):
        planned, able = sum(at >= cut for cut in cuts), set(range(len(ratios)))
        names = [value.name for value in node.inputs if value in weights and value.shape and value.nbytes]
        for placement in (fixed[name] for name in names if name in fixed):
            assert isinstance(placement, Overlapping)
            able &= {stage for stage, size in enumerate(placement.sizes()) if size}
        if not able:
            raise PolicyError(f"`layers` has put {' and '.join(map(repr, names))} on different devices; use `tensor`")
        wanted = stages[-1] if stages and all(name in fixed for name in names) else planned
        stages.append(min(able, key=lambda stage: (stage < wanted, abs(stage - wanted))))
    # What comes before the first weight belongs with it.
    first = next((at for at, node in enumerate(graph.nodes) if weights.intersection(node.inputs)), 0)
    return stages[first : first + 1] * first + stages[first:]


def assign_stages(graph: Graph, ratios: Sequence[float], fixed: Mapping[str, Placement]) -> Annotations:
    """`fixed` has the weights that an earlier graph has placed. The others go to the stages that use them."""
    staged, planned = _staged_nodes(graph), zip(graph.nodes, _stages(graph, ratios, fixed), strict=True)
    stages = {node: stage for node, stage in planned if node in staged}
    made_at = {node.output: stage for node, stage in stages.items()}
    results: dict[int, Placement] = {}
    for index, value in enumerate(graph.outputs):
        first_holder = min(holders(fixed.get(value.name, MIRRORED), len(ratios)), default=0)
        results[index] = Held(frozenset({made_at.get(value, first_holder)}))
    return Annotations(fixed, results, stages)
