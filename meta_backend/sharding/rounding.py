"""Finds the tensors that lose nothing to speak of in BF16, because a matmul rounds them at least as much."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from meta_backend.ir.dtypes import DType
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Elementwise, Matmul, Norm, Reshape, Rope, Slice, Transpose, Zeros
from meta_backend.sharding.program import Collective, Program

_LAYOUT_OPS = Reshape, Slice, Transpose


class RoundedValues(NamedTuple):
    made: set[Value]
    """Those that have the error of a matmul that rounds. A residual stream has less, so it is not among them."""
    read: set[Value]
    """Those that only such matmuls read."""


def rounded_values(programs: Sequence[Program], rounded_types: Collection[DType]) -> RoundedValues:
    """The matmuls that round are those by weights of the `rounded_types`."""
    found = RoundedValues(set(), set())
    for program in programs if rounded_types else ():
        for node in program.nodes:
            if _rounds(node, rounded_types) or _keeps_the_error(node, found.made):
                found.made.update(node.outputs)
        found.read.update(_read_only_to_be_rounded(program, rounded_types))
    return found


def _rounds(node: Node, rounded_types: Collection[DType]) -> bool:
    return isinstance(node.op, Matmul) and node.op.is_linear(node) and node.inputs[1].dtype in rounded_types


def _keeps_the_error(node: Node, inexact: Collection[Value]) -> bool:
    """Whether its result is as inexact as those. Zeros count too: they stand for the product of an empty shard."""
    if isinstance(node.op, (Zeros, *_LAYOUT_OPS)):
        return all(value in inexact for value in node.inputs)
    if isinstance(node.op, Norm | Rope):
        return node.inputs[0] in inexact
    if node.op == Elementwise("multiply"):
        return any(value in inexact for value in node.inputs)
    if node.op == Elementwise("add"):
        terms = [value for value in node.inputs if not (value.role and len(value.shape) == 1)]  # all but a bias
        return bool(terms) and all(value in inexact for value in terms)
    return False


def _read_only_to_be_rounded(program: Program, rounded_types: Collection[DType]) -> set[Value]:
    collectives = [step for step in program.steps if isinstance(step, Collective)]
    needed_exactly = {*program.outputs.values(), *(step.source for step in collectives)}
    for node in reversed(list(program.nodes)):
        if _rounds(node, rounded_types):
            continue
        if not isinstance(node.op, _LAYOUT_OPS) or node.output in needed_exactly:
            needed_exactly.update(node.inputs)
    return {step.result for step in collectives} - needed_exactly
