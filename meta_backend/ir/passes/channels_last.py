"""Keeps images with their channels last from one convolution to the next, for a backend whose kernel wants that.

Each convolution gets a transpose before it and one after it. The one after it then sinks below every op that works in
either layout, until it cancels against the next convolution's.
"""

import dataclasses
import functools
import operator

from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.passes.cleanup import remove_dead_code
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Cast, Conv, Elementwise, Pool, Reduce, Slice, Transpose
from meta_backend.ir.primitives.fused import Epilogue, ImageConv
from meta_backend.ir.tensor import Tensor, apply, value_of

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def move_channels_last(graph: Graph) -> Graph:
    """Turn each 2-D or 3-D convolution of one group by stored filters into an ImageConv."""
    if not any(map(_is_image_conv, graph.nodes)):
        return graph
    rule = functools.partial(_with_channels_last, {})
    graph = rewrite(graph, rule, (Conv, Elementwise, Cast, Pool, Reduce, Slice, Transpose))
    return remove_dead_code(rewrite(graph, _as_reshape, Transpose))


def _is_image_conv(node: Node) -> bool:
    op = node.op
    if not isinstance(op, Conv) or len(op.stride) < 2 or op.channels_last:
        return False
    return op.groups(node) == 1 and node.inputs[1].role is not None


def _with_channels_last(copies: dict[Value, Tensor], rewriter: Rewriter, node: Node) -> Tensor | None:
    """`copies` remembers the operands that have been transposed, so that each is only once."""

    def moved(x: Tensor) -> Tensor:
        if (source := _source(rewriter, x)) is not None:
            return source
        if value_of(x) not in copies:
            copies[value_of(x)] = x.reshape((1,) * (len(_TO_LAST) - x.ndim) + x.shape).transpose(_TO_LAST)
        return copies[value_of(x)]

    op, operands = node.op, rewriter.operands(node)
    if isinstance(op, Conv):
        if not _is_image_conv(node):
            return None
        if len(op.stride) == 3:
            return _by_planes(op, *operands)
        return apply(ImageConv(op, Epilogue()), moved(operands[0]), operands[1]).transpose(_TO_FIRST)

    images = [x for x in operands if _source(rewriter, x) is not None]
    if not images or len(node.output.shape) != len(_TO_LAST):
        return None
    if isinstance(op, Transpose):
        return moved(images[0]).transpose([_TO_FIRST[dim] for dim in op.dims])
    if isinstance(op, Pool | Reduce | Slice):
        op = dataclasses.replace(op, dim=_TO_FIRST[op.dim])
    elif all(x.shape != node.output.shape for x in images):
        return None  # a small operand does not decide the layout of a large one
    return apply(op, *map(moved, operands)).transpose(_TO_FIRST)


def _by_planes(op: Conv, video: Tensor, filters: Tensor) -> Tensor:
    met = op.planes_met(video.transpose(0, 2, 3, 4, 1), filters)
    terms = (apply(ImageConv(op.of_a_plane, Epilogue(), tap), planes, filters) for tap, planes in met.items())
    total = functools.reduce(operator.add, terms)
    return total.reshape(len(video), -1, *total.shape[1:]).transpose(0, 4, 1, 2, 3)


def _source(rewriter: Rewriter, x: Tensor) -> Tensor | None:
    """The tensor with its channels last that `x` is the transpose of."""
    found = rewriter.made_by(x, Transpose)
    return found[1][0] if found and found[0].dims == _TO_FIRST else None


def _as_reshape(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A transpose moves nothing if the dimensions that are longer than 1 keep their order."""
    assert isinstance(node.op, Transpose)
    (x,) = rewriter.operands(node)
    long_dims = [dim for dim in node.op.dims if x.shape[dim] > 1]
    return x.reshape(node.output.shape) if long_dims == sorted(long_dims) else None
