"""The annotations of the `time` preset, under which every member holds all the weights."""

from collections.abc import Sequence

from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.primitives import Attention, Conv
from meta_backend.sharding.alignment import share_out
from meta_backend.sharding.partition.annotations import Annotations, TokenSplit
from meta_backend.sharding.placement import MIRRORED, Held, Placement, Split

# The CPU's kernels round a row by its place among a few neighbours. This is a multiple of all those groups.
_TILE_ROWS = 16
# With less work, sharing saves less time than its exchanges take.
_LEAST_SHARED_FLOPS = 1e9


def split_time(graph: Graph, ratios: Sequence[float]) -> Annotations:
    """The `time` preset: every member holds all the weights, and gives its share of the rows of each result.

    From there the partitioner finds the rows that each layer needs, so halos are recomputed and nothing is exchanged.
    """
    members, results = list(range(len(ratios))), dict[int, Placement]()
    for index, value in enumerate(graph.outputs):
        if value.shape:
            results[index] = Split(0, (tuple(share_out(value.shape[0], ratios, members)),))
        else:
            results[index] = Held(frozenset({max(members, key=ratios.__getitem__)}))
    return Annotations(_mirrored_weights(graph), results)


def split_repeatably(graph: Graph, ratios: Sequence[float]) -> Annotations:
    """Batch-invariant members share the rows out, and give the very bits that one of them would give alone.

    No sum is split. Where a kernel works on several rows at once, every share is of whole tiles, so halos must be
    exchanged. A graph that is too small for that, or whose tiles would not stay whole, runs on the first member.
    """
    if not any(map(_works_on_tiles, graph.nodes)):
        return split_time(graph, ratios)
    rows = graph.outputs[0].shape[0]
    keeps_tiles = rows % _TILE_ROWS == 0 and all(_keeps_tiles(node, rows) for node in graph.nodes)
    if not keeps_tiles or sum(node.flops for node in graph.nodes) < _LEAST_SHARED_FLOPS:
        return on_first_member(graph)
    shares = tuple(share_out(rows // _TILE_ROWS, ratios, range(len(ratios))))
    return Annotations(_mirrored_weights(graph), tokens=TokenSplit(shares, Conv, may_cut_heads=True))


def _works_on_tiles(node: Node) -> bool:
    """Whether the node's kernel takes several rows at once, so that a row's rounding depends on its place."""
    if isinstance(node.op, Conv):
        _, taps, *_ = node.inputs[1].shape
        return taps > 1 or not node.op.channels_last
    return isinstance(node.op, Attention)


def _keeps_tiles(node: Node, rows: int) -> bool:
    """A convolution must keep the signal's length. With a dilation, it would interleave the rows of several tiles."""
    if not isinstance(node.op, Conv):
        return True
    return node.op.dilation == (1,) and node.output.shape[-2] == rows


def on_first_member(graph: Graph) -> Annotations:
    """The first member does all the work, and the weights lie as under `time`."""
    return Annotations(_mirrored_weights(graph), dict.fromkeys(range(len(graph.outputs)), Held(frozenset({0}))))


def _mirrored_weights(graph: Graph) -> dict[str, Placement]:
    return {name: MIRRORED for name, _ in graph.weights}
