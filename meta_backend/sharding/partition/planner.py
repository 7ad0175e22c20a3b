"""Infers every tensor's placement from those of the weights and inputs, and inserts the collectives.

It plans one axis of the device grid. The next axis divides each of the resulting programs again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

from meta_backend.errors import PolicyError
from meta_backend.ir.arguments import resized
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.sharding.alignment import share_out
from meta_backend.sharding.partition.resharding import Resharder
from meta_backend.sharding.partition.strategies import OpStrategy, following, repeated, taken_in_place
from meta_backend.sharding.placement import MIRRORED, PARTIAL, Group, Placement, Split
from meta_backend.sharding.program import Collective, Compute, Plan, Program, Reason, in_lockstep
from meta_backend.sharding.rules import Rule, rule_for

# From these sizes on, it pays to take two steps (reduce-scatter, then all-gather) instead of one:
# each device then sums, adds residuals to and normalises only its own rows.
SCATTER_MIN_DEVICES = 3
SCATTER_MIN_BYTES = 256 * 1024


class Scatter(NamedTuple):
    """A sum of at least `least_bytes` is reduced by rows, in these shares."""

    shares: tuple[float, ...]
    least_bytes: float

    @classmethod
    def where_it_pays(cls, members: int, is_one_host: bool) -> "Scatter":
        return cls((1,) * members, SCATTER_MIN_BYTES if is_one_host and members >= SCATTER_MIN_DEVICES else math.inf)


def make_plan(graph: Graph, placements: Mapping[str, Placement], members: int, scatter: Scatter) -> Plan:
    """Partition `graph` along the first axis of the device grid."""
    whole = Program(graph.inputs, graph.weights, [Compute(graph.nodes)], dict(enumerate(graph.outputs)))
    (plan,) = _divide([whole], [placements], members, scatter)
    return plan


def add_axis(
    plan: Plan, placements: Callable[[Program], Mapping[str, Placement]], members: int, scatter: Scatter
) -> Plan:
    """Turn each device of `plan` into a group of `members`."""
    inner = _divide(plan.programs, list(map(placements, plan.programs)), members, scatter)
    programs = [program for each in inner for program in each.programs]
    return Plan(plan.group, plan.placements, programs, plan.outputs, [*plan.inner, inner])


def _divide(
    programs: Sequence[Program], placements: Sequence[Mapping[str, Placement]], members: int, scatter: Scatter
) -> list[Plan]:
    planners = [
        _Planner(program, placed, tuple(range(rank * members, (rank + 1) * members)), scatter)
        for rank, (program, placed) in enumerate(zip(programs, placements, strict=True))
    ]

    def agree(offers: list[Placement | None]) -> list[Placement]:
        distinct = {offer for offer in offers if offer}
        return [distinct.pop() if len(distinct) == 1 else MIRRORED] * len(offers)

    in_lockstep([planner.place_steps() for planner in planners], agree)
    return [planner.finish() for planner in planners]


@functools.lru_cache(64)
def _by_rows(dim: int, rows: int, shares: tuple[float, ...]) -> Split:
    return Split(dim, (tuple(share_out(rows, shares, [0] * len(shares))),))


class _Planner(Resharder):
    def __init__(self, source: Program, placements: Mapping[str, Placement], group: Group, scatter: Scatter) -> None:
        super().__init__(group)
        self.source, self.placements, self.scatter = source, placements, scatter
        self.origins: dict[Value, str] = {}
        """The weight or input whose placement each value's follows from."""
        for name, value in source.inputs.items():
            for program, part in zip(self.programs, self._declare(value), strict=True):
                program.inputs[name] = part
        for key, value in source.weights.items():
            for program, part in zip(self.programs, self._declare(value), strict=True):
                program.weights[key] = part

    def place_steps(self) -> Generator[tuple[Group, Placement | None], Placement, None]:
        """At a collective of an earlier axis, its members must agree on how this axis divides its tensor."""
        for step in self.source.steps:
            if isinstance(step, Compute):
                for node in step.nodes:
                    self._place(node)
                continue
            own = self.own(step.source) if step.source.nbytes else None
            crosses = isinstance(own, Split) and step.split and step.split.dim == own.dim
            self._divide_collective(step, (yield step.group, MIRRORED if own == PARTIAL or crosses else own))

    def finish(self) -> Plan:
        outputs = {}
        for index, value in self.source.outputs.items():
            placement = MIRRORED if self.own(value) == PARTIAL else self.own(value)
            parts = self.parts(value, placement, Reason("the result", self.origins[value]))
            for program, part in zip(self.programs, parts if placement != MIRRORED else parts[:1], strict=False):
                if part.nbytes:
                    program.outputs[index] = part
            outputs[index] = (TensorType(value.shape, value.dtype), placement)
        return Plan(self.group, self.placements, self.programs, outputs)

    def _declare(self, value: Value) -> list[Value]:
        self.labels[value] = self.origins[value] = value.name
        return self.add_form(value, self.placements[value.name])

    def _divide_collective(self, step: Collective, placement: Placement) -> None:
        origin = self.origins.get(step.source, "")
        if step.source.nbytes:
            sources = self.parts(step.source, placement, Reason(step.kind, origin))
        else:
            sources = self.add_form(step.source, MIRRORED if step.kind == "send" else placement)
        self.labels[step.result], self.origins[step.result] = step.label, origin
        is_sender = step.kind == "send" and step.source.nbytes
        for member, result in enumerate(self.add_form(step.result, MIRRORED if is_sender else placement)):
            group = tuple(rank * len(self.group) + member for rank in step.group)
            part = dataclasses.replace(step, group=group, source=sources[member], result=result)
            if part.whole.nbytes:
                self.programs[member].steps.append(part)

    def _place(self, node: Node) -> None:
        rule = rule_for(node)
        if node.op == "max":
            node = self._reduced_locally(node)
        if rule.additive and all(self.own(value) == PARTIAL for value in node.inputs):
            return self._apply(node, OpStrategy([PARTIAL] * len(node.inputs), PARTIAL, 0), rule)
        strategies = list(self._strategies(node, rule))
        best = min(strategies, key=lambda each: self._cost(node, each)) if len(strategies) > 1 else strategies[0]
        self._apply(node, best, rule)

    def _reduced_locally(self, node: Node) -> Node:
        """Of a split dimension, only each device's largest has to be gathered."""
        (x,), dim = node.inputs, node.attrs["dim"]
        own = self.own(x)
        if not isinstance(own, Split) or own.dim != dim or MIRRORED in self.forms[x]:
            return node
        counts = tuple(min(size, 1) for size in own.sizes())
        tops = Value(resized(x.shape, dim, sum(counts)), x.dtype)
        self._apply(Node("max", (x,), tops, node.attrs), OpStrategy([own], Split(dim, (counts,)), 0), rule_for(node))
        return Node("max", (tops,), node.output, node.attrs)

    def _apply(self, node: Node, strategy: OpStrategy, rule: Rule) -> None:
        for value, placement in zip(node.inputs, strategy.operands, strict=True):
            if placement != PARTIAL and PARTIAL in self.forms[value]:
                self.origins[value] = ""  # how a sum is reduced is the planner's choice, not the policy's
        leader = strategy.follows if strategy.follows is not None else rule.anchor
        rival = "" if leader is None else self.origins[node.inputs[leader]]
        operands = []
        for value, placement in zip(node.inputs, strategy.operands, strict=True):
            ready = self.forms[value].get(placement)
            operands.append(ready or self.parts(value, placement, Reason(node.op, self.origins[value], rival)))
        for member, part in enumerate(self.add_form(node.output, strategy.result)):
            attrs = node.attrs | strategy.attrs(member) if strategy.attrs else node.attrs
            self.programs[member].add(Node(node.op, tuple(parts[member] for parts in operands), part, attrs))
        named = [value.name for value in node.inputs if value.name]
        self.labels[node.output] = named[-1] if named else self.labels[node.inputs[-1]] if node.inputs else node.op
        self.origins[node.output] = rival

    def _strategies(self, node: Node, rule: Rule) -> Iterator[OpStrategy]:
        """The strategies worth comparing, best first among equals."""
        if rule.anchor is not None and isinstance(fixed := self.own(node.inputs[rule.anchor]), Split):
            if not (strategy := following(node, rule, rule.anchor, fixed)):
                raise PolicyError(
                    f"{node.inputs[rule.anchor].name!r} cannot be split along its taps (dim {fixed.dim}); "
                    "split its output channels (dim 0) or its input channels (dim 2)"
                )
            yield strategy
            return
        if node.op == "take" and len(node.inputs) > 1 and (strategy := self._joined_in_place(node)):
            yield strategy
        for operand, value in enumerate(node.inputs):
            for placement in self.forms[value]:
                split = self._scatter(value) if placement == PARTIAL else placement
                strategy = following(node, rule, operand, split) if isinstance(split, Split) else None
                if strategy and (rule.anchor is None or strategy.operands[rule.anchor] == MIRRORED):
                    yield strategy
        yield repeated(node)

    def _joined_in_place(self, node: Node) -> OpStrategy | None:
        placements = [self.own(value) for value in node.inputs]
        splits = [each for each in placements if isinstance(each, Split) and each.dim == node.attrs["dim"]]
        return taken_in_place(node, splits) if len(splits) == len(placements) else None

    def _scatter(self, value: Value) -> Split | None:
        shares, least_bytes = self.scatter
        dim = 0
        if not least_bytes:  # every sum is to be scattered, so a batch of one is divided by its tokens
            dim = next((d for d, size in enumerate(value.shape[:-1]) if size > 1), 0)
        if value.nbytes < least_bytes or value.shape[dim : dim + 1] < (len(shares),):
            return None
        return _by_rows(dim, value.shape[dim], shares)

    def _cost(self, node: Node, strategy: OpStrategy) -> int:
        """Bytes that cross between devices, counting a partial sum as if it were reduced at once."""
        reduction = 2 * node.output.nbytes if strategy.result == PARTIAL else 0
        return reduction + sum(map(self.cost, node.inputs, strategy.operands))
