"""Finds the runs of nodes that a deep model repeats, so that what is worked out for one can be copied for the rest."""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Attention, Conv, Matmul

# Shorter runs would have nearly as many values at their edges as inside.
_USUAL_NODES = 40


class Block(NamedTuple):
    """Consecutive nodes. Blocks of one kind are the same function, of inputs with the same types, roles and order."""

    kind: int
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    """The values that it reads and does not make, such as its weights."""
    outputs: Sequence[Value]
    """The values that it makes for others to read."""

    @property
    def edges(self) -> list[Value]:
        return [*self.inputs, *self.outputs]


def runs_of_nodes(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """Runs that end with attention, or else with a product once they are long.

    Like layers are so cut at like places, with no need to know where a layer begins.
    """
    start = 0
    for end, node in enumerate(nodes, 1):
        if isinstance(node.op, Attention) or (end - start >= _USUAL_NODES and isinstance(node.op, Matmul | Conv)):
            yield nodes[start:end]
            start = end
    if start < len(nodes):
        yield nodes[start:]


def as_blocks(runs: Sequence[Sequence[Node]], read_elsewhere: Collection[Value]) -> list[Block]:
    """A block for each run. `read_elsewhere` has the values that something other than these runs reads."""
    edges = list(map(_edges, runs))
    read = {*read_elsewhere, *(value for inputs, _ in edges for value in inputs)}
    lengths = Counter(map(len, runs))
    kinds: dict[Hashable, int] = {}
    blocks = []
    for at, (nodes, (inputs, made)) in enumerate(zip(runs, edges, strict=True)):
        outputs = [value for value in made if value in read]
        structure = _structure(nodes, inputs, made, outputs) if lengths[len(nodes)] > 1 else at
        blocks.append(Block(kinds.setdefault(structure, len(kinds)), nodes, inputs, outputs))
    return blocks


def _edges(nodes: Sequence[Node]) -> tuple[list[Value], list[Value]]:
    """The values that the nodes read from outside, and those that they make."""
    made = dict.fromkeys([value for node in nodes for value in node.outputs])
    return list(dict.fromkeys([value for node in nodes for value in node.inputs if value not in made])), list(made)


def _structure(nodes: Sequence[Node], inputs: list[Value], made: list[Value], outputs: list[Value]) -> Hashable:
    """All that there is to say of a block, with numbers for its values and without their names."""
    numbers = dict(zip(inputs + made, itertools.count(), strict=False))
    return (
        tuple([node.op for node in nodes]),
        tuple([len(node.inputs) for node in nodes]),
        tuple([numbers[value] for node in nodes for value in node.inputs]),
        tuple([numbers[value] for value in outputs]),
        tuple([(value.shape, value.dtype, value.role, not value.name) for value in numbers]),
    )


class Substitution(dict[Value, Value]):
    """From the values of one block to those of another of its kind. One that has no counterpart yet gets a new one."""

    def __init__(self, pairs: Iterable[tuple[Value, Value]], names: Mapping[str, str] | None = None) -> None:
        super().__init__(pairs)
        self._names = names or {}

    def __missing__(self, value: Value) -> Value:
        self[value] = copy = Value(value.shape, value.dtype, self._names.get(value.name, value.name), value.role)
        return copy

    def nodes(self, nodes: Iterable[Node]) -> list[Node]:
        counterpart = self.__getitem__
        return [Node(n.op, tuple(map(counterpart, n.inputs)), tuple(map(counterpart, n.outputs))) for n in nodes]
