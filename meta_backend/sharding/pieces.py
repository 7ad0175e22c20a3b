"""Cuts a linear layer and the all-reduce after it by tokens, so that one piece travels while the next is computed."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from meta_backend.ir.graph import Node, Value, make_node
from meta_backend.ir.primitives import Matmul, Slice
from meta_backend.ir.runs import Run
from meta_backend.sharding.program import Collective, Compute, Program, accesses_of

_PIECES = 4
# Each piece decodes the weight again, which costs little only beside this many tokens.
_FEWEST_TOKENS = 128
_LEAST_BYTES = 1 << 20


def is_worth_cutting(step: Collective) -> bool:
    return step.kind == "all_reduce" and step.source.nbytes >= _LEAST_BYTES and len(_cuts(step.source)) > 1


def sums_of_linears(programs: Sequence[Program]) -> dict[Value, Node]:
    """The partial sums that a linear layer makes for a collective alone, each with that layer."""
    found: dict[Value, Node] = {}
    for program in programs:
        reads = Counter(value for step in program.steps for access in accesses_of(step) for value in access.reads)
        reads.update(program.outputs.values())
        sources = {step.source for step in program.steps if isinstance(step, Collective) and reads[step.source] == 1}
        linears = (node for node in program.nodes if isinstance(node.op, Matmul) and node.op.is_linear(node))
        found |= {node.output: node for node in linears if node.output in sources}
    return found


def cut_into_pieces(program: Program, chosen: Collection[Collective], linears: Mapping[Value, Node]) -> Program:
    """Cut the `chosen` all-reduces, and those of the `linears` that make their sources.

    A member whose term comes from no linear layer, as with an empty shard, cuts the finished term.
    """
    makers = {step.source: linears[step.source] for step in chosen if step.source in linears}
    result = dataclasses.replace(program, steps=[])
    for step in program.steps:
        if isinstance(step, Compute):
            for node in step.nodes:
                if node.outputs[0] not in makers:
                    result.append(Compute([node]))
        elif step in chosen:
            _add_pieces(result, step, makers.get(step.source))
        else:
            result.append(step)
    return result


def _cuts(value: Value) -> list[Slice]:
    """The slices that cut a tensor along its tokens, which are taken to be its longest dimension but the last."""
    leading = value.shape[:-1]
    if not leading:
        return []
    length = max(leading)
    count = min(_PIECES, math.prod(leading) // _FEWEST_TOKENS, length)
    ends = [length * at // count for at in range(1, count + 1)]
    return [Slice(leading.index(length), (Run(a, b - a),)) for a, b in itertools.pairwise([0, *ends])]


def _add_pieces(program: Program, step: Collective, linear: Node | None) -> None:
    def emit(node: Node) -> Value:
        program.append(Compute([node]))
        return node.output

    def joined(pieces: Sequence[Value], dim: int) -> Node:
        halves = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        first, second = (emit(joined(half, dim)) if len(half) > 1 else half[0] for half in halves)
        return make_node(Slice(dim, (Run(0, first.shape[dim] + second.shape[dim]),)), first, second)

    cuts, sums = _cuts(step.source), []
    for cut in cuts:
        term = emit(make_node(cut, linear.inputs[0] if linear else step.source))
        if linear:
            term = emit(make_node(linear.op, term, linear.inputs[1]))
        sums.append(Value(term.shape, term.dtype))
        program.append(dataclasses.replace(step, source=term, result=sums[-1]))
    last = joined(sums, cuts[0].dim)
    emit(Node(last.op, last.inputs, (step.result,)))
