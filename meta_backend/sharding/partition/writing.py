"""Writes the programs of one group from the partitioner's decisions. A repeated block is written once, and copied."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from meta_backend.ir.blocks import Block, Substitution
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.primitives import Slice
from meta_backend.ir.runs import Run
from meta_backend.sharding.partition.annotations import Handover
from meta_backend.sharding.partition.propagation import (
    BlockDecision,
    BlockStrategy,
    Decisions,
    needed_whole,
)
from meta_backend.sharding.partition.resharding import Resharder
from meta_backend.sharding.partition.strategies import OpStrategy
from meta_backend.sharding.placement import (
    MIRRORED,
    PARTIAL,
    Group,
    Held,
    Placement,
    Split,
)
from meta_backend.sharding.program import Collective, Compute, Program, Reason, Step


def _changes_nothing(op: Op, inputs: Sequence[Value], result: Value) -> bool:
    is_all = isinstance(op, Slice) and op.runs == (Run(0, inputs[0].shape[op.dim]),)
    return is_all and inputs[0].dtype is result.dtype


def write_plan(
    source: Program,
    decisions: Decisions,
    leaves: Mapping[Value, Placement],
    results: Mapping[int, Placement],
    handovers: Mapping[Node, Handover],
    group: Group,
) -> tuple[list[Program], dict[int, tuple[TensorType, Placement]]]:
    """Each member's program, and how each result lies. `leaves` has the placements of the weights and inputs."""
    mirrored = {source.outputs[index] for index, placement in results.items() if placement is MIRRORED}
    writer = _Writer(group, needed_whole(decisions) | mirrored)
    for name, value in source.inputs.items():
        for program, part in zip(writer.programs, writer.declare(value, leaves[value]), strict=True):
            program.inputs[name] = part
    for key, value in source.weights.items():
        for program, part in zip(writer.programs, writer.declare(value, leaves[value]), strict=True):
            program.weights[key] = part
    writer.write(decisions, handovers)
    return writer.programs, {at: writer.write_output(at, source.outputs[at], each) for at, each in results.items()}


class _WrittenBlock(NamedTuple):
    """The steps of one block, with stand-ins for its inputs' parts, labels and origins."""

    writer: "_Writer"
    given: list[Value]
    """The stand-ins for all the parts of each input in turn."""
    changed: list[int]
    """The positions of the edges that it makes or moves."""


class _Writer:
    def __init__(self, group: Group, whole: Collection[Value]) -> None:
        self._group, self._whole = group, whole
        self._resharder = Resharder(group, whole)
        self.programs, self._labels = self._resharder.programs, self._resharder.labels
        self._origins: dict[Value, str] = {}
        """The weight or input whose placement each value's follows from."""
        self._known_blocks: dict[Hashable, _WrittenBlock] = {}

    def write(self, decisions: Decisions, handovers: Mapping[Node, Handover]) -> None:
        for each in decisions:
            if isinstance(each, BlockDecision):
                self._write_block(*each)
            elif isinstance(each.step, Collective):
                self._write_collective(each.step, each.strategy)
            else:
                if each.step in handovers:
                    self._hand_over(handovers[each.step], each.step)
                self._write_node(each.step, each.strategy)

    def _hand_over(self, handover: Handover, node: Node) -> None:
        sender, receiver, values, label = handover
        for value in values:
            if Held(frozenset({receiver})) not in self._resharder.parts[value]:
                self._resharder.send(value, sender, receiver, label, Reason(node.label))

    def _write_block(self, block: Block, strategy: BlockStrategy) -> None:
        parts, edges, example = self._resharder.parts, block.edges, strategy.example
        is_whole = tuple([value in self._whole for value in edges])
        key = (strategy, tuple([tuple(parts[value]) for value in block.inputs]), is_whole)
        if key not in self._known_blocks:
            self._known_blocks[key] = self._written(block, strategy, is_whole)
        written, given, changed = self._known_blocks[key]

        names = {}
        for at, (value, counterpart) in enumerate(zip(block.inputs, example.inputs, strict=True)):
            label, origin = _stand_ins(at)
            names[label], names[origin], names[counterpart.name] = self._labels[value], self._origins[value], value.name
        own = [part for value in block.inputs for each in parts[value].values() for part in each]
        copies = Substitution(zip(given, own, strict=True), names)
        for program, original in zip(self.programs, written.programs, strict=True):
            for step in original.steps:
                program.append(_copied(step, copies, names))
        counterparts = example.edges
        for at in changed:
            value, counterpart = edges[at], counterparts[at]
            found = written._resharder.parts[counterpart].items()
            parts[value] = {placement: [copies[part] for part in each] for placement, each in found}
            label, origin = written._labels[counterpart], written._origins[counterpart]
            self._labels[value], self._origins[value] = names.get(label, label), names.get(origin, origin)

    def _written(self, block: Block, strategy: BlockStrategy, is_whole: Sequence[bool]) -> _WrittenBlock:
        """The example of a strategy, written from inputs that lie as those of `block` do."""
        example = strategy.example
        writer = _Writer(self._group, {*strategy.needed_whole, *itertools.compress(example.edges, is_whole)})
        parts, given = writer._resharder.parts, []
        for at, (value, counterpart) in enumerate(zip(block.inputs, example.inputs, strict=True)):
            writer._labels[counterpart], writer._origins[counterpart] = _stand_ins(at)
            for placement in self._resharder.parts[value]:
                given += writer._resharder.add_parts(counterpart, placement)
        before = {value: list(parts[value]) for value in example.inputs}
        writer.write(strategy.decisions, {})
        changed = [at for at, value in enumerate(example.edges) if list(parts[value]) != before.get(value)]
        return _WrittenBlock(writer, given, changed)

    def declare(self, leaf: Value, placement: Placement) -> list[Value]:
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
                self.programs[member].add(Node(op, inputs, (part,)))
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
                self.programs[member].steps.append(part)

    def write_output(self, index: int, value: Value, placement: Placement) -> tuple[TensorType, Placement]:
        """Of a mirrored result, the first member returns its copy."""
        parts = self._resharder.reshard(value, placement, Reason("the result", self._origins[value]))
        for program, part in zip(self.programs, parts[:1] if placement is MIRRORED else parts, strict=False):
            if part.nbytes:
                program.outputs[index] = part
        if isinstance(placement, Held):
            placement = Split(0, (tuple(part.shape[0] for part in parts),)) if value.shape else MIRRORED
        return TensorType(value.shape, value.dtype), placement


@functools.cache
def _stand_ins(position: int) -> tuple[str, str]:
    """For the label and the origin of a block's input. No weight has such a name."""
    return f"\0label {position}", f"\0origin {position}"


def _copied(step: Step, copies: Substitution, names: Mapping[str, str]) -> Step:
    if isinstance(step, Compute):
        return Compute(copies.nodes(step.nodes))
    old = step.reason
    label, origin, rival = (names.get(name, name) for name in (step.label, old.origin, old.rival))
    reason = Reason(old.op, origin, rival, old.dim)
    return Collective(
        step.kind, step.group, copies[step.source], copies[step.result], step.split, label, reason, step.counts
    )
