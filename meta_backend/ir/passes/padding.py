"""Lets a convolution do the padding with zeros that comes before it."""

import dataclasses

from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Conv, Slice
from meta_backend.ir.runs import FILL, Run
from meta_backend.ir.tensor import Tensor, apply, value_of


def fold_padding(graph: Graph) -> Graph:
    """That spares a copy. It also keeps a split by rows even, which each padded row would tilt towards its edge."""
    return rewrite(graph, _with_own_padding, Conv)


def _with_own_padding(rewriter: Rewriter, node: Node) -> Tensor | None:
    op, (x, filters) = node.op, rewriter.operands(node)
    assert isinstance(op, Conv)
    paddings = list(op.padding)
    while not op.channels_last and (found := rewriter.made_by(x, Slice)):
        pad, (source, *others) = found
        side = pad.dim - 2
        added = None if others or side < 0 or source.dtype != x.dtype else _zeros_added(pad, source.shape[pad.dim])
        if added is None:
            break
        total = paddings[side][0] + added[0], paddings[side][1] + added[1]
        if max(total) > (filters.shape[pad.dim] - 1) * op.dilation[side]:  # a window would miss `source`
            break
        x, paddings[side] = source, total
    if value_of(x) is node.inputs[0]:
        return None
    return apply(dataclasses.replace(op, padding=tuple(paddings)), x, filters)


def _zeros_added(op: Slice, length: int) -> tuple[int, int] | None:
    """How many it puts before and after all of its operand. None if it does anything else."""
    if op.fill != 0 or not length or [run for run in op.runs if run.start != FILL] != [Run(0, length)]:
        return None
    before = sum(run.length for run in op.runs[: op.runs.index(Run(0, length))])
    return before, op.length - length - before
