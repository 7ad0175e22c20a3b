"""Infers every tensor's placement from those of the weights and inputs, and inserts the collectives."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from meta_backend.errors import PolicyError
from meta_backend.graph.dtypes import TensorType
from meta_backend.graph.ir import Graph, Node, Value
from meta_backend.sharding.placement import MIRRORED, PARTIAL, Group, Placement, Split, even_sizes, local_shapes
from meta_backend.sharding.program import Collective, CollectiveKind, Compute, Plan, Program
from meta_backend.sharding.rules import Dims, Rule, rule_for

# From these sizes on, it pays to take two steps (reduce-scatter, then all-gather) instead of one:
# each device then sums, adds residuals to and normalises only its own rows.
SCATTER_MIN_DEVICES = 3
SCATTER_MIN_BYTES = 256 * 1024


class _Cut(NamedTuple):
    """One way to run an op: cut along one factor of its rule. `steps` counts in units of the factor."""

    factor: str
    steps: Split


def make_plan(graph: Graph, placements: Mapping[str, Placement], group: Group) -> Plan:
    """Partition `graph` along one axis of the device grid."""
    return _Planner(graph, placements, group).plan()


class _Planner:
    def __init__(self, graph: Graph, placements: Mapping[str, Placement], group: Group) -> None:
        self.graph = graph
        self.placements = placements
        self.group = group
        self.programs = [Program() for _ in group]
        # Every form in which a value exists so far, with each device's part. The first is its own.
        self.forms: dict[Value, dict[Placement, list[Value]]] = {}
        self.labels: dict[Value, str] = {}

    def plan(self) -> Plan:
        for name, value in self.graph.inputs.items():
            for program, part in zip(self.programs, self._declare(value), strict=True):
                program.inputs[name] = part
        for key, value in self.graph.weights.items():
            for program, part in zip(self.programs, self._declare(value), strict=True):
                program.weights[key] = part
        for node in self.graph.nodes:
            self._place(node)

        outputs = []
        for index, value in enumerate(self.graph.outputs):
            placement = self._own(value)
            if placement == PARTIAL:
                placement = MIRRORED
            parts = self._as(value, placement)
            for program, part in zip(self.programs, parts if placement != MIRRORED else parts[:1], strict=False):
                if math.prod(part.shape):
                    program.outputs[index] = part
            outputs.append((TensorType(value.shape, value.dtype), placement))
        return Plan(self.group, self.placements, self.programs, outputs)

    def _declare(self, value: Value) -> list[Value]:
        self.labels[value] = value.name
        return self._add_form(value, self.placements[value.name])

    def _add_form(self, value: Value, placement: Placement) -> list[Value]:
        shapes = local_shapes(value.shape, placement, len(self.group))
        parts = [Value(shape, value.dtype, value.name) for shape in shapes]
        self.forms.setdefault(value, {})[placement] = parts
        return parts

    def _own(self, value: Value) -> Placement:
        return next(iter(self.forms[value]))

    def _place(self, node: Node) -> None:
        rule, cut = rule_for(node), None
        wanted: list[Placement]
        result: Placement
        if rule.additive and all(self._own(value) == PARTIAL for value in node.inputs):
            wanted, result = [PARTIAL] * len(node.inputs), PARTIAL
        else:
            ways = list(self._ways(node, rule))
            cut = min(ways, key=lambda way: self._cost(node, rule, way)) if ways[1:] else ways[0]
            wanted = [_placement(dims, cut) for dims in rule.operands]
            result = _result_placement(rule, cut)

        operands = [self._as(value, placement) for value, placement in zip(node.inputs, wanted, strict=True)]
        for member, part in enumerate(self._add_form(node.output, result)):
            inputs = tuple(parts[member] for parts in operands)
            self._emit(member, Node(node.op, inputs, part, _local_attrs(node, cut, member)))
        named = [value.name for value in node.inputs if value.name]
        self.labels[node.output] = named[-1] if named else self.labels[node.inputs[-1]] if node.inputs else node.op

    def _ways(self, node: Node, rule: Rule) -> Iterator[_Cut | None]:
        """The ways worth comparing, best first among equals. None is to repeat the op on every device."""
        anchored: set[str] = set()
        if rule.anchor is not None:
            dims, placement = rule.operands[rule.anchor], self._own(node.inputs[rule.anchor])
            if isinstance(placement, Split):
                if dims[placement.dim] is None:
                    raise PolicyError(
                        f"{node.inputs[rule.anchor].name!r} cannot be split along its taps (dim {placement.dim}); "
                        "split its output channels (dim 0) or its input channels (dim 2)"
                    )
                yield _cut_along(rule, dims, placement)
                return
            anchored = {factor.name for factor in dims if factor}
        for value, dims in zip(node.inputs, rule.operands, strict=True):
            for placement in self.forms[value]:
                split = self._scatter(value) if placement == PARTIAL else placement
                cut = _cut_along(rule, dims, split) if isinstance(split, Split) else None
                if cut and cut.factor not in anchored:
                    yield cut
        yield None

    def _scatter(self, value: Value) -> Split | None:
        members = len(self.group)
        if members < SCATTER_MIN_DEVICES or value.nbytes < SCATTER_MIN_BYTES or value.shape[:1] < (members,):
            return None
        return Split(0, (even_sizes(value.shape[0], members),))

    def _cost(self, node: Node, rule: Rule, cut: _Cut | None) -> int:
        """Bytes that cross between devices, counting a sum left owing as if it were settled at once."""
        cost = 2 * node.output.nbytes if _result_placement(rule, cut) == PARTIAL else 0
        for value, dims in zip(node.inputs, rule.operands, strict=True):
            wanted, forms = _placement(dims, cut), self.forms[value]
            if wanted not in forms and MIRRORED not in forms:
                cost += value.nbytes * (2 if PARTIAL in forms and wanted == MIRRORED else 1)
        return cost

    def _as(self, value: Value, wanted: Placement) -> list[Value]:
        forms = self.forms[value]
        if wanted in forms:
            return forms[wanted]
        if PARTIAL in forms:
            # Dropping the partial form keeps later ops from settling the same sum again.
            if isinstance(wanted, Split):
                return self._exchange("reduce_scatter", value, forms.pop(PARTIAL), wanted, wanted)
            return self._exchange("all_reduce", value, forms.pop(PARTIAL), wanted, None)
        if isinstance(wanted, Split):
            wholes, parts = self._as(value, MIRRORED), self._add_form(value, wanted)
            for member, (whole, part) in enumerate(zip(wholes, parts, strict=True)):
                self._emit(member, Node("slice", (whole,), part, {"dim": wanted.dim, "ranges": wanted.ranges(member)}))
            return parts
        own = self._own(value)
        assert isinstance(own, Split)
        return self._exchange("all_gather", value, forms[own], MIRRORED, own)

    def _exchange(
        self, kind: CollectiveKind, value: Value, sources: list[Value], wanted: Placement, split: Split | None
    ) -> list[Value]:
        results = self._add_form(value, wanted)
        if value.nbytes:
            for program, source, result in zip(self.programs, sources, results, strict=True):
                program.steps.append(Collective(kind, self.group, source, result, split, self.labels[value]))
        return results

    def _emit(self, member: int, node: Node) -> None:
        """Append a node, dealing with empty shards here so that no executor meets an empty tensor."""
        if 0 in node.output.shape:
            return
        if any(0 in value.shape for value in node.inputs):
            node = Node("zeros", (), node.output, {"shape": node.output.shape})
        steps = self.programs[member].steps
        if not steps or not isinstance(last := steps[-1], Compute):
            steps.append(last := Compute())
        last.nodes.append(node)


def _cut_along(rule: Rule, dims: Dims, split: Split) -> _Cut | None:
    """The cut that uses an operand as it lies, if the rule allows it."""
    factor = dims[split.dim]
    if factor is None or (factor.unit > 1 and any(position % factor.unit for position in split.cuts())):
        return None
    steps = split.moved(0, divide=factor.unit)
    if factor.name in rule.cuts and not set(steps.cuts()) <= set(rule.cuts[factor.name]):
        return None
    return _Cut(factor.name, steps)


def _placement(dims: Dims, cut: _Cut | None) -> Placement:
    for dim, factor in enumerate(dims):
        if cut and factor and factor.name == cut.factor:
            return cut.steps.moved(dim, multiply=factor.unit)
    return MIRRORED


def _result_placement(rule: Rule, cut: _Cut | None) -> Placement:
    placement = _placement(rule.result, cut)
    return PARTIAL if cut and placement == MIRRORED else placement


def _local_attrs(node: Node, cut: _Cut | None, member: int) -> dict[str, Any]:
    """Tell an op which part it has, where that cannot be seen from its operands' shapes."""
    if cut and cut.factor == "table_rows":
        return {**node.attrs, "rows": cut.steps.ranges(member)}
    if cut and cut.factor == "sequences":
        lengths, held = node.attrs["lengths"], cut.steps.ranges(member)
        starts = itertools.accumulate(lengths, initial=0)
        mine = [size for size, at in zip(lengths, starts, strict=False) if any(a <= at < b for a, b in held)]
        return {**node.attrs, "lengths": tuple(mine)}
    return node.attrs
