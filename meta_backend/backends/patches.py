"""A 2-D convolution as simpler ops, for GPUs: its patches are picked out and multiplied by the filters."""

from collections.abc import Iterable, Iterator

import numpy as np

from meta_backend.ir import layout_ops
from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.tracing import Tensor

MOST_NODES = 9


def without_conv2d(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _as_matmul(node) if node.op == "conv2d" else (node,)


def _as_matmul(node: Node) -> list[Node]:
    graph, attrs, (batch, out, height, width) = Graph(), node.attrs, node.output.shape
    x, filters = (Tensor(graph, value) for value in node.inputs)
    channels, (_, depth, rows, columns) = x.shape[1], filters.shape
    for side, taps in enumerate((rows, columns)):
        starts = np.arange(node.output.shape[2 + side]) * attrs["stride"][side] - attrs["padding"][side][0]
        indices = (np.arange(taps)[:, None] * attrs["dilation"][side] + starts).ravel()
        indices[(indices < 0) | (indices >= x.shape[2 + side])] = layout_ops.FILL
        x = layout_ops.pick([x], 2 + side, indices)
    if columns > 1:
        x = x.reshape(batch * channels * rows, height, columns, width).swapaxes(1, 2)
    groups = channels // depth
    product = filters.reshape(groups, out // groups, -1) @ x.reshape(batch, groups, -1, height * width)
    return [*graph.nodes, Node("reshape", (product._source,), node.output)]
