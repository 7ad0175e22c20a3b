"""The `layers` preset: consecutive layers on one device each, with what is still needed handed from one to the next."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from meta_backend.errors import PolicyError
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.sharding.placement import MIRRORED, Overlapping, Placement, Split
from meta_backend.sharding.program import Collective, Plan, Program, Reason

_LAYER = re.compile(r"\D*\d+")
# A cut is not made where this much more would cross it than at the next place.
_NARROW = 1.5


def _held_by(stages: set[int], value: Value, members: int) -> Placement:
    if not value.shape:
        return MIRRORED
    return Overlapping(tuple((0, value.shape[0] * (stage in stages)) for stage in range(members)))


def _last_uses(graph: Graph) -> dict[Value, int]:
    """Of the values that have to be handed on. Every stage makes its own constants."""
    made = {node.output for node in graph.nodes if node.inputs}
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


def make_layers_plan(graph: Graph, ratios: Sequence[float], fixed: Mapping[str, Placement]) -> Plan:
    """`fixed` has the weights that an earlier graph has placed."""
    members, last_uses, stages = len(ratios), _last_uses(graph), _stages(graph, ratios, fixed)
    programs, constants = [Program() for _ in ratios], {node.output: node for node in graph.nodes if not node.inputs}
    users: dict[Value, set[int]] = defaultdict(set)
    maker: dict[Value, int] = {}
    live: dict[Value, None] = {}
    label = ""

    def emit(stage: int, node: Node) -> None:
        programs[stage].add(node)
        users[node.output].add(stage)

    for at, (node, stage) in enumerate(zip(graph.nodes, stages, strict=True)):
        if at and stage != (before := stages[at - 1]):
            for value in [value for value in live if last_uses[value] >= at and stage not in users[value]]:
                for rank, ends in ((before, (value, Value((0,), F32))), (stage, (Value((0,), F32), value))):
                    programs[rank].steps.append(
                        Collective("send", (before, stage), *ends, None, label, Reason(node.op))
                    )
                users[value].add(stage)
        for value in node.inputs:
            if value in constants and stage not in users[value]:
                emit(stage, constants[value])
            users[value].add(stage)
            label = value.name or label
        if node.inputs or node.output in graph.outputs:
            emit(stage, node)
            maker[node.output] = stage
        if node.output in last_uses:
            live[node.output] = None

    outputs: dict[int, tuple[TensorType, Placement]] = {}
    for index, value in enumerate(graph.outputs):
        placed = fixed.get(value.name) if value not in maker else None
        stage = maker.get(value, placed.sizes().index(value.shape[0]) if isinstance(placed, Overlapping) else 0)
        programs[stage].outputs |= {index: value} if value.nbytes else {}
        users[value].add(stage)
        sizes = tuple(value.shape[0] * (each == stage) for each in range(members)) if value.shape else ()
        outputs[index] = TensorType(value.shape, value.dtype), Split(0, (sizes,)) if sizes else MIRRORED

    leaves = (*graph.inputs.values(), *graph.weights.values())
    by_name: dict[str, set[int]] = defaultdict(set)
    for value in leaves:
        by_name[value.name] |= users[value]
    placements = {v.name: fixed.get(v.name) or _held_by(by_name[v.name], v, members) for v in leaves}

    def part(value: Value, stage: int) -> Value:
        placement = placements[value.name]
        is_absent = isinstance(placement, Overlapping) and not placement.sizes()[stage]
        return Value((0, *value.shape[1:]), value.dtype, value.name) if is_absent else value

    for stage, program in enumerate(programs):
        program.inputs = {name: part(value, stage) for name, value in graph.inputs.items()}
        program.weights = {key: part(value, stage) for key, value in graph.weights.items()}
    return Plan(tuple(range(members)), placements, programs, outputs)
