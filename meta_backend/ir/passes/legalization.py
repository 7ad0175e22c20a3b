"""Rewrites a device's nodes into those that its backend has kernels for."""

import math
from collections.abc import Callable, Sequence

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.ops.layout import tile_to
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Elementwise, Matmul, Rope, Transpose
from meta_backend.ir.tensor import Tensor, apply

KERNEL_RANK = 4
"""The most dimensions that a kernel walks, which is also the most that ggml has."""


def legalize(graph: Graph, supports: Callable[[Node], bool]) -> Graph:
    """Decompose the nodes that the backend lacks, and bring the rank of the others within `KERNEL_RANK`.

    A node that it lacks and that has no decomposition stays, for the host to run.
    """
    is_changed = True

    def legal(rewriter: Rewriter, node: Node) -> Tensor | None:
        nonlocal is_changed
        result = None if supports(node) else node.op.decompose(rewriter.operands(node))
        if result is None and len(node.output.shape) > KERNEL_RANK:
            result = _with_fewer_dims(node, rewriter.operands(node))
        is_changed |= result is not None
        return result

    while is_changed:
        is_changed = False
        graph = rewrite(graph, legal)
    return graph


def collapsed(result: Shape, operands: Sequence[Shape]) -> list[Shape]:
    """The shapes of the result and of its broadcast operands, with the neighbours merged that each can walk as one."""
    padded = [(1,) * (len(result) - len(shape)) + shape for shape in operands]
    dims: list[list[int]] = []
    for sizes in zip(result, *padded, strict=True):
        if sizes[0] == 1:
            continue
        if dims and [size == 1 for size in dims[-1]] == [size == 1 for size in sizes]:
            dims[-1] = [before * size for before, size in zip(dims[-1], sizes, strict=True)]
        else:
            dims.append(list(sizes))
    return list(zip(*dims, strict=True)) if dims else [()] * (1 + len(operands))


def _with_fewer_dims(node: Node, operands: list[Tensor]) -> Tensor | None:
    """The kernels of all other ops see only what lies before one dimension and what lies after it."""
    op = node.op
    if isinstance(op, Transpose):
        return _transposed_in_steps(operands[0], op.dims)
    if isinstance(op, Elementwise):
        return _with_leading_dims_merged(node, operands, 0)
    if isinstance(op, Rope):
        return _with_leading_dims_merged(node, operands, 1)
    if isinstance(op, Matmul) and operands[1].ndim > 2:
        return _with_leading_dims_merged(node, operands, 2)
    if isinstance(op, Matmul):
        return apply(op, operands[0].flatten(0, -2), operands[1]).reshape(node.output.shape)
    return None


def _with_leading_dims_merged(node: Node, operands: list[Tensor], kept: int) -> Tensor:
    """For an op that broadcasts all but its last `kept` dimensions."""
    shape = node.output.shape
    leading, tails = shape[: len(shape) - kept], [x.shape[x.ndim - kept :] for x in operands]
    merged, *heads = collapsed(leading, [x.shape[: x.ndim - kept] for x in operands])
    if len(merged) + kept > KERNEL_RANK:
        operands = [tile_to(x, leading + tail) for x, tail in zip(operands, tails, strict=True)]
        heads = [(math.prod(leading),)] * len(operands)
    reshaped = [x.reshape(head + tail) for x, head, tail in zip(operands, heads, tails, strict=True)]
    return apply(node.op, *reshaped).reshape(shape)


def _transposed_in_steps(x: Tensor, order: Sequence[int]) -> Tensor:
    """Each step moves a run of dimensions to its final place, as a swap of the middle two of four."""
    shape, current = x.shape, [dim for dim in range(x.ndim) if x.shape[dim] > 1]
    wanted = [dim for dim in order if shape[dim] > 1]
    while current != wanted:
        place = next(at for at, dim in enumerate(current) if dim != wanted[at])
        start = stop = current.index(wanted[place])
        while stop < len(current) and current[stop] == wanted[place + stop - start]:
            stop += 1
        groups = current[:place], current[place:start], current[start:stop], current[stop:]
        x = x.reshape([math.prod(shape[dim] for dim in group) for group in groups]).swapaxes(1, 2)
        current = groups[0] + groups[2] + groups[1] + groups[3]
    return x.reshape([shape[dim] for dim in order])
