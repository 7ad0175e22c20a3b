"""The named policies. They are functions of the graph, so no model needs a policy of its own."""

from collections.abc import Callable, Mapping

from meta_backend.ir.graph import Graph, Role
from meta_backend.ir.primitives import Attention, Conv, Matmul, Slice, Softmax
from meta_backend.sharding.alignment import Dimension, Family
from meta_backend.sharding.policy.split_state import SplitRequest

GOALS = {"auto": "latency", "auto:latency": "latency", "auto:throughput": "throughput"}
PRESETS = (*GOALS, "tensor", "heads", "batch", "time", "rows", "layers", "mirrored")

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
    if any(isinstance(node.op, Conv) and not node.op.channels_last for node in graph.nodes):
        return "rows", "convolutions need only a halo, so the devices exchange little"
    if sum(weight.nbytes for weight, _ in _first_cuts(graph)) < _TENSOR_MIN_BYTES:
        return "batch", "the weights are under 1 MiB, too small to be worth exchanging tensors for"
    return "tensor", "it divides both the weights and the time of a single input"


def input_splits(
    preset: str | None, graph: Graph, families: Callable[[], Mapping[Dimension, Family]]
) -> dict[str, SplitRequest]:
    if preset == "rows":
        convolutions = [node.op for node in graph.nodes if isinstance(node.op, Conv) and not node.op.channels_last]
        ranks = {2 + len(op.stride) for op in convolutions} or {4}
        return {name: SplitRequest(2) for name, value in graph.inputs.items() if len(value.shape) in ranks}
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


def _first_cuts(graph: Graph) -> list[Dimension]:
    """The weights that are multiplied by, with the dimension of their outputs, and then the tables."""
    weights = set(graph.weights.values())
    products = [
        (weight, len(weight.shape) - (2 if node.op.transposed else 1) if isinstance(node.op, Matmul) else 0)
        for node in graph.nodes
        if isinstance(node.op, Matmul | Conv) and (weight := node.inputs[1]) in weights
    ]
    tables = [(weight, 0) for (_, role), weight in graph.weights.items() if role is Role.TABLE]
    return list(dict.fromkeys(products + tables))


def tensor_splits(graph: Graph, families: Mapping[Dimension, Family], only_heads: bool) -> dict[str, SplitRequest]:
    """Cut each matmul's outputs and follow that cut as far as the graph carries it.

    A later matmul that meets the cut on its inner dimension ends it with one reduction. So does one that
    meets a join of several cuts. Tables that no such cut reaches are cut by rows.
    """
    weights = set(graph.weights.values())
    heads = _head_families(graph, families) if only_heads else set()
    chosen: dict[str, SplitRequest] = {}
    followed: set[Family] = set()

    def follow(family: Family) -> bool:
        """Cut every weight of the family, if nothing stands in the way."""
        members = [(value.name, dim) for value, dim in family.members if value in weights]
        names = [name for name, _ in members]
        if family.whole_somewhere or len(set(names)) < len(names) or chosen.keys() & names:
            return False
        chosen.update({name: SplitRequest(dim) for name, dim in members})
        followed.add(family)
        return True

    for weight, outputs in _first_cuts(graph):
        for joined in (families[weight, dim] for dim in range(len(weight.shape)) if dim != outputs):
            if joined.joined_from and all(families[source] in followed for source in joined.joined_from):
                follow(joined)
        family = families[weight, outputs]
        if weight.name in chosen or family.shared or (only_heads and family not in heads):
            continue
        if family.joined_from or not follow(family):
            chosen[weight.name] = SplitRequest(outputs)
    return chosen
