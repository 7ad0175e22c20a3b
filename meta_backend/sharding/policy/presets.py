"""The named policies. They are functions of the graph, so no model needs a policy of its own."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from meta_backend.ir.graph import Graph, Node, Op, Role, Value
from meta_backend.ir.primitives import Attention, Conv, Matmul, Norm, Slice, Softmax, Transpose
from meta_backend.sharding.alignment import Dimension, Family
from meta_backend.sharding.policy.split_state import SplitRequest

GOALS = {"auto": "latency", "auto:latency": "latency", "auto:throughput": "throughput"}
PRESETS = (*GOALS, "tensor", "heads", "sequence", "batch", "time", "rows", "layers", "mirrored")

# With less matmul work than this, an exchange costs more than the arithmetic that it shares.
_TENSOR_MIN_BYTES = 1 << 20


class BatchSplit(SplitRequest):
    """A split that keeps each packed sequence on one device, even if that leaves others idle."""


def choose_preset(graph: Graph, devices: int, can_use_time: bool = True) -> tuple[str, str]:
    """The usual choice for such a graph, and why. `auto` takes it for work too small to be worth measuring."""
    if can_use_time and any(role is Role.FILTER for _, role in graph.weights):
        return "time", "convolutions need only a halo, so the devices exchange nothing"
    if devices == 1:
        return "mirrored", "there is one device"
    if _is_convolutional(graph):
        return "rows", "convolutions need only a halo, so the devices exchange little"
    if sum(weight.nbytes for weight, _ in _first_cuts(graph)) < _TENSOR_MIN_BYTES:
        return "batch", "the weights are under 1 MiB, too small to be worth exchanging tensors for"
    return "tensor", "it divides both the weights and the time of a single input"


def _is_convolutional(graph: Graph) -> bool:
    """A transformer may begin with a convolution, which makes its tokens. That does not count."""
    convolutions = (node for node in graph.nodes if isinstance(node.op, Conv) and not node.op.channels_last)
    return any(convolutions) and first_cut_op(graph) is Conv


def first_cut_op(graph: Graph) -> type[Op]:
    """The kind of op at which `sequence` begins to cut rows. What comes before it is narrowed to what it reads.

    That is attention, unless convolutions go on after it, as in a UNet, or there is none.
    """
    kinds = [type(node.op) for node in graph.nodes]
    if Attention in kinds:
        return Conv if Conv in kinds[kinds.index(Attention) :] else Attention
    return Conv if Conv in kinds else Matmul


def input_splits(
    preset: str | None, graph: Graph, families: Callable[[], Mapping[Dimension, Family]]
) -> dict[str, SplitRequest]:
    if preset == "rows":
        convolutions = [node.op for node in graph.nodes if isinstance(node.op, Conv) and not node.op.channels_last]
        ranks = {2 + len(op.stride) for op in convolutions} or {4}
        shapes = {name: value.shape for name, value in graph.inputs.items() if len(value.shape) in ranks}
        # A video is cut along its height too, since its VAE takes one frame at a time.
        return {name: SplitRequest(max(len(shape) - 2, 2)) for name, shape in shapes.items()}
    if preset == "heads":
        heads = _head_families(graph, families())
        return {
            name: SplitRequest(dim)
            for name, value in graph.inputs.items()
            for dim in range(len(value.shape))
            if families()[value, dim] in heads
        }
    return {name: BatchSplit(0) for name, value in graph.inputs.items() if value.shape and preset == "batch"}


def head_dimensions(graph: Graph) -> list[Dimension]:
    """Where each attention has its heads.

    It is either the fused op, or a softmax over [..., heads, queries, keys] that a matmul then uses.
    """
    fused = [(node.inputs[0], 2) for node in graph.nodes if isinstance(node.op, Attention)]
    multiplied = {value for node in graph.nodes if isinstance(node.op, Matmul) for value in node.inputs}
    weights = [node.output for node in graph.nodes if isinstance(node.op, Softmax) and node.output in multiplied]
    return fused + [(value, len(value.shape) - 3) for value in weights if len(value.shape) >= 3]


def _head_families(graph: Graph, families: Mapping[Dimension, Family]) -> set[Family]:
    """Those of the heads, and of what they are taken from, such as one projection for queries, keys and values."""
    heads = {families[dimension] for dimension in head_dimensions(graph)}
    for node in reversed(graph.nodes):
        if isinstance(node.op, Slice) and len(node.inputs) == 1 and families[node.output, node.op.dim] in heads:
            heads.add(families[node.inputs[0], node.op.dim])
    return heads


def _products(graph: Graph) -> Iterator[tuple[Node, Dimension]]:
    """Each product by a weight or by a slice of one, with that weight's dimension of the outputs."""
    views = {
        node.output: node for node in graph.nodes if isinstance(node.op, Slice | Transpose) and not node.inputs[1:]
    }
    for node in graph.nodes:
        if not isinstance(node.op, Matmul | Conv):
            continue
        weight = node.inputs[1]
        dim = len(weight.shape) - (2 if node.op.transposed else 1) if isinstance(node.op, Matmul) else 0
        while view := views.get(weight):
            weight = view.inputs[0]
            dim = view.op.dims[dim] if isinstance(view.op, Transpose) else dim
        if weight.role:
            yield node, (weight, dim)


def _first_cuts(graph: Graph) -> list[Dimension]:
    """The weights that are multiplied by, with the dimension of their outputs, and then the tables."""
    tables = [(weight, 0) for (_, role), weight in graph.weights.items() if role is Role.TABLE]
    return list(dict.fromkeys([dimension for _, dimension in _products(graph)] + tables))


def tensor_splits(graph: Graph, families: Mapping[Dimension, Family], only_heads: bool) -> dict[str, SplitRequest]:
    """Cut each matmul's outputs and follow that cut as far as the graph carries it.

    A later matmul that meets the cut on its inner dimension ends it with one reduction. So does one that
    meets a join of several cuts. Each segment of a fused weight is followed by itself. Tables that no such cut
    reaches are cut by rows.
    """
    heads = _head_families(graph, families) if only_heads else set()
    chosen: dict[str, SplitRequest] = {}
    followed: set[Family] = set()

    def follow(family: Family) -> bool:
        """Cut every weight of the family, if nothing stands in the way."""
        if family.whole_somewhere:
            return False
        members = [(value.name, dim) for value, dim in family.members if value.role]
        names = [name for name, _ in members]
        if len(set(names)) < len(names) or any(name in chosen for name in names):
            return False
        chosen.update({name: SplitRequest(dim) for name, dim in members})
        followed.add(family)
        return True

    def follow_segments(weight: Value, dims: Iterable[int]) -> None:
        """Cut a weight whose segments are all cut already."""
        for family in (families[weight, dim] for dim in dims):
            if family.segments and all(part in followed for part, _ in family.segments):
                follow(family)

    for weight, outputs in _first_cuts(graph):
        follow_segments(weight, (dim for dim in range(len(weight.shape)) if dim != outputs))
        family = families[weight, outputs]
        if weight.name in chosen or family.shared or (only_heads and family not in heads):
            continue
        if family.is_join or not _is_worth_following(family) or not follow(family):
            chosen[weight.name] = SplitRequest(outputs)
            continue
        for part, _ in family.segments:
            follow(part)
    # What is left is the bias of a weight that is sliced before it is used.
    for weight in graph.weights.values():
        follow_segments(weight, range(len(weight.shape)))
    return chosen


def _is_worth_following(family: Family) -> bool:
    return not all(part.whole_somewhere for part, _ in family.segments) if family.segments else True


def gathered_at_once(graph: Graph, families: Mapping[Dimension, Family]) -> frozenset[str]:
    """The weights whose product, if it stayed split, would split more than itself, all of which is needed whole.

    One kind begins the residual stream, which every later norm would gather. The other is small, and is broadcast
    over a large tensor, as the scale of a modulated norm is.
    """
    normalised = {families[n.inputs[0], len(n.output.shape) - 1] for n in graph.nodes if isinstance(n.op, Norm)}

    @functools.cache
    def most_bytes(family: Family) -> int:
        return max((value.nbytes for value, _ in family.members if not value.role), default=0)

    def would_spread(node: Node, family: Family) -> bool:
        parts = [part for part, _ in family.segments if not family.is_join] or [family]
        if not all(part.whole_somewhere for part in parts):
            return False
        is_small = isinstance(node.op, Matmul) and max(map(most_bytes, parts)) > node.output.nbytes
        return is_small or family in normalised

    return frozenset(cut[0].name for node, cut in _products(graph) if would_spread(node, families[cut]))
