"""The named policies. They are functions of the graph, so no model needs a policy of its own."""

from collections.abc import Mapping

from meta_backend.graph.ir import Graph, Role
from meta_backend.sharding.grain import Dimension, Family
from meta_backend.sharding.split_state import SplitRequest

PRESETS = ("auto", "tensor", "batch", "time", "mirrored")

# With less matmul work than this, an exchange costs more than the arithmetic that it shares.
_TENSOR_MIN_BYTES = 1 << 20


def choose_preset(graph: Graph, devices: int) -> tuple[str, str]:
    """What `auto` stands for, and why."""
    if any(role is Role.FILTER for _, role in graph.weights):
        return "time", "convolutions need only a halo, so the devices exchange nothing"
    if devices == 1:
        return "mirrored", "there is one device"
    if sum(value.nbytes for (_, role), value in graph.weights.items() if role is not Role.DENSE) < _TENSOR_MIN_BYTES:
        return "batch", "the weights are under 1 MiB, too small to be worth exchanging tensors for"
    return "tensor", "it divides both the weights and the time of a single input"


def tensor_splits(graph: Graph, families: Mapping[Dimension, Family]) -> dict[str, SplitRequest]:
    """Cut each matmul's outputs and follow that cut as far as the graph carries it.

    A later matmul that meets the cut on its inner dimension ends it with one reduction. Tables that
    no such cut reaches are cut by rows.
    """
    weights = set(graph.weights.values())
    chosen: dict[str, SplitRequest] = {}
    for role in (Role.MATMUL, Role.FILTER, Role.TABLE):
        for (name, used_as), weight in graph.weights.items():
            if used_as is not role or name in chosen or families[weight, 0].shared:
                continue
            family = families[weight, 0]
            members = [(value.name, dim) for value, dim in family.members if value in weights]
            names = [member for member, _ in members]
            follows = not family.whole_somewhere and len(set(names)) == len(names) and not chosen.keys() & names
            chosen.update({member: SplitRequest(dim) for member, dim in (members if follows else [(name, 0)])})
    return chosen
