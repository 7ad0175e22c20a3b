"""Splitting along time, the first dimension, with no exchange.

From the rows of the results that a device owes, the rows of every other tensor follow backwards through
the ops' rules. So each layer computes just the halo that later ones read, however wide the shards are.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.sharding.alignment import share_out
from meta_backend.sharding.placement import MIRRORED, Overlapping, Placement, Split
from meta_backend.sharding.program import Compute, Plan, Program
from meta_backend.sharding.rules import reach_of, rule_for

Span = tuple[int, int]


class _Work(NamedTuple):
    """The rows that a node computes, those that it reads of each operand, and how it is told."""

    result: Span
    operands: list[Span]
    attrs: dict[str, Any]


def _whole(value: Value) -> Span:
    return 0, value.shape[0] if value.shape else 1


def _work(node: Node, wanted: Span) -> _Work:
    (start, stop), whole = wanted, [_whole(value) for value in node.inputs]
    if reach := reach_of(node):
        first, last, length = start - reach[0], stop + reach[1], whole[0][1]
        # At least the nearest row, even if all that is wanted is padding.
        held = min(max(first, 0), length - 1), max(min(last, length), 1)
        if node.op == "rows":
            return _Work(wanted, [held], node.attrs | {"start": first - held[0], "stop": last - held[0]})
        if node.op == "conv1d":
            return _Work(wanted, [held, whole[1]], node.attrs | {"padding": (held[0] - first, last - held[1])})
        # Attention gives a row for each that it reads. Those of the halo are wrong, and go unused.
        size = held[1] - held[0]
        return _Work(
            held, [held, held, held, (length - size, length + size - 1), held], node.attrs | {"lengths": (size,)}
        )

    rule = rule_for(node)
    time = rule.result[0] if rule.result else None
    uses = [
        [dim for dim, factor in enumerate(dims) if factor and time and factor.name == time.name]
        for dims in rule.operands
    ]
    if not time or time.name in rule.cuts or any(map(any, uses)) or (rule.anchor is not None and uses[rule.anchor]):
        return _Work(_whole(node.output), whole, node.attrs)
    start, stop = start // time.unit, -(-stop // time.unit)
    units = [dims[0].unit if used and dims[0] else 0 for dims, used in zip(rule.operands, uses, strict=True)]
    spans = [(start * unit, stop * unit) if unit else all_of for unit, all_of in zip(units, whole, strict=True)]
    return _Work((start * time.unit, stop * time.unit), spans, node.attrs)


def _trace_back(graph: Graph, wanted: Mapping[int, Span]) -> tuple[dict[Value, Span], dict[Node, _Work]]:
    needed: dict[Value, Span] = {}
    works: dict[Node, _Work] = {}

    def need(value: Value, span: Span) -> None:
        before = needed.get(value, span)
        needed[value] = min(before[0], span[0]), max(before[1], span[1])

    for index, span in wanted.items():
        need(graph.outputs[index], span)
    for node in reversed(graph.nodes):
        if node.output in needed:
            works[node] = work = _work(node, needed[node.output])
            for value, span in zip(node.inputs, work.operands, strict=True):
                need(value, span)
    return needed, works


def input_rows(graph: Graph, names: Iterable[str], wanted: Span) -> Span:
    """The rows of those inputs that the `wanted` rows of the results depend on."""
    needed, _ = _trace_back(graph, dict.fromkeys(range(len(graph.outputs)), wanted))
    starts, stops = zip(*(needed[graph.inputs[name]] for name in names), strict=True)
    return min(starts), max(stops)


def _program(graph: Graph, wanted: Mapping[int, Span]) -> tuple[Program, dict[str, Span]]:
    needed, works = _trace_back(graph, wanted)
    program, nodes = Program(weights=dict(graph.weights)), list[Node]()
    held = {value: (value, _whole(value)) for value in graph.weights.values()}
    crops: dict[tuple[Value, Span], Value] = {}

    def part(value: Value, span: Span) -> Value:
        return Value((span[1] - span[0], *value.shape[1:]) if value.shape else (), value.dtype, value.name)

    def exactly(value: Value, span: Span) -> Value:
        local, has = held[value]
        if span != has and (value, span) not in crops:
            crops[value, span] = part(value, span)
            attrs = {"start": span[0] - has[0], "stop": span[1] - has[0], "repeat_edges": False}
            nodes.append(Node("rows", (local,), crops[value, span], attrs))
        return local if span == has else crops[value, span]

    spans = {name: needed.get(value, (0, 0)) for name, value in graph.inputs.items()}
    for name, value in graph.inputs.items():
        program.inputs[name] = part(value, spans[name])
        held[value] = program.inputs[name], spans[name]
    for node, work in reversed(works.items()):
        operands = tuple(itertools.starmap(exactly, zip(node.inputs, work.operands, strict=True)))
        if node.op == "rows" and (work.attrs["start"], work.attrs["stop"]) == _whole(operands[0]):
            held[node.output] = operands[0], work.result
            continue
        held[node.output] = part(node.output, work.result), work.result
        nodes.append(Node(node.op, operands, held[node.output][0], work.attrs))
    program.outputs = {index: exactly(graph.outputs[index], span) for index, span in wanted.items()}
    program.steps = [Compute(nodes)] if nodes else []
    return program, spans


def can_split_time(graph: Graph) -> bool:
    """Devices cannot be given empty tensors, which only the general planner resolves."""
    return all(
        value.nbytes for value in (*graph.inputs.values(), *graph.weights.values(), *(n.output for n in graph.nodes))
    )


def make_time_plan(graph: Graph, ratios: Sequence[float]) -> Plan:
    """Every device holds all the weights, and computes its share of the rows of each result."""
    members = range(len(ratios))
    splits = [Split(0, (tuple(share_out(_whole(value)[1], ratios, list(members))),)) for value in graph.outputs]
    programs, spans = zip(
        *(_program(graph, {i: s.ranges(m)[0] for i, s in enumerate(splits) if s.ranges(m)}) for m in members),
        strict=True,
    )
    placements: dict[str, Placement] = {name: MIRRORED for name, _ in graph.weights}
    for name, value in graph.inputs.items():
        placements[name] = Overlapping(tuple(each[name] for each in spans)) if value.shape else MIRRORED
    outputs = [
        (TensorType(v.shape, v.dtype), s if v.shape else MIRRORED) for v, s in zip(graph.outputs, splits, strict=True)
    ]
    return Plan(tuple(members), placements, list(programs), dict(enumerate(outputs)))
