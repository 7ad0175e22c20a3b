"""Finds the matmuls that one kernel call can do together."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from meta_backend.backends.cpu.kernels import ACTIVATIONS, GATES, MAX_PARTS
from meta_backend.ir.graph import Node, Value
from meta_backend.sharding.program import Compute, Program


@dataclass(frozen=True)
class Projections:
    """Matmuls of one input, such as Q, K and V."""

    linears: tuple[Node, ...]
    gated: Value | None = None
    """If set, only this is wanted: activation(first) * second."""
    activation: int = 0


def count_uses(program: Program) -> Counter[Value]:
    uses = Counter(program.outputs.values())
    for step in program.steps:
        uses.update([v for node in step.nodes for v in node.inputs] if isinstance(step, Compute) else [step.source])
    return uses


def fuse(nodes: list[Node], kinds: Mapping[Value, Hashable], uses: Counter[Value]) -> Iterator[Node | Projections]:
    """Group the matmuls whose weights are in `kinds`, where they have the same input and the same kind."""
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in nodes:
        if node.op == "linear" and node.inputs[1] in kinds:
            siblings[node.inputs[0], kinds[node.inputs[1]]].append(node)
    only_user = {value: node for node in nodes for value in node.inputs if uses[value] == 1}

    replaced: dict[Node, Projections | None] = {}
    for linears in siblings.values():
        for start in range(0, len(linears), MAX_PARTS):
            group = linears[start : start + MAX_PARTS]
            fused, absorbed = _gated(group, only_user) or (Projections(tuple(group)), [])
            replaced.update(dict.fromkeys(group + absorbed))
            replaced[group[0]] = fused
    for node in nodes:
        if item := replaced.get(node, node):
            yield item


def _gated(linears: list[Node], only_user: Mapping[Value, Node]) -> tuple[Projections, list[Node]] | None:
    for gate, up in (linears, linears[::-1]) if len(linears) == 2 else ():
        activation, product = only_user.get(gate.output), only_user.get(up.output)
        if (
            activation
            and product
            and activation.op in GATES
            and product.op == "multiply"
            and only_user.get(activation.output) is product
            and gate.output.shape == up.output.shape
        ):
            return Projections((gate, up), product.output, ACTIVATIONS[activation.op]), [activation, product]
    return None
