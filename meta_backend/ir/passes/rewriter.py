"""The one loop that replaces nodes, and the questions that a rule can ask of the graph before a node."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from meta_backend.ir.graph import Graph, Node, Op, Value
from meta_backend.ir.primitives import Constant, Elementwise, Reshape
from meta_backend.ir.tensor import Tensor, value_of

Pass = Callable[[Graph], Graph]
SomeOp = TypeVar("SomeOp", bound=Op)


class Rewriter:
    """Holds the new graph while it is built. A rule adds to it by computing with the tensors that it is given."""

    def __init__(self, source: Graph) -> None:
        self._source = source
        self.graph = dataclasses.replace(source, weights=dict(source.weights), nodes=[], outputs=[])
        self._makers: dict[Value, Node] = {}
        self._indexed = 0

    def tensor(self, value: Value) -> Tensor:
        return Tensor(self.graph, value)

    def operands(self, node: Node) -> list[Tensor]:
        return [Tensor(self.graph, value) for value in node.inputs]

    def maker(self, x: Tensor) -> Node | None:
        nodes = self.graph.nodes
        if self._indexed < len(nodes):
            for node in nodes[self._indexed :]:
                for value in node.outputs:
                    self._makers[value] = node
            self._indexed = len(nodes)
        return self._makers.get(value_of(x))

    def made_by(self, x: Tensor, kind: type[SomeOp]) -> tuple[SomeOp, list[Tensor]] | None:
        """The op that gives `x` and its operands, if it is of that kind."""
        node = self.maker(x)
        return (node.op, self.operands(node)) if node and isinstance(node.op, kind) else None

    def arguments(self, x: Tensor, function: str) -> list[Tensor]:
        """The operands of the element-wise `function` that gives `x`. There are none if another op does."""
        node = self.maker(x)
        return self.operands(node) if node and isinstance(node.op, Elementwise) and node.op.function == function else []

    def either_way(self, x: Tensor, function: str) -> list[tuple[Tensor, Tensor]]:
        """The same for a function of two operands that commute: both of their orders."""
        operands = self.arguments(x, function)
        return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []

    def number(self, x: Tensor) -> float | None:
        """The value of a constant whose elements are all equal."""
        found = self.made_by(x, Constant)
        data = found[0].data if found else None
        return float(data.flat[0]) if data is not None and data.size and (data == data.flat[0]).all() else None

    def is_used_once(self, x: Tensor) -> bool:
        return self._uses[value_of(x)] <= 1

    @functools.cached_property
    def _uses(self) -> Counter[Value]:
        return self._source.count_uses()

    def undo(self, length: int) -> None:
        """Drop the nodes from that position on."""
        del self.graph.nodes[length:]
        self._indexed = min(self._indexed, length)


Rule = Callable[[Rewriter, Node], Tensor | None]
"""Gives what replaces a node's result, or None to keep the node. The node is already the last of the new graph."""


def rewrite(graph: Graph, rule: Rule, kinds: type[Op] | tuple[type[Op], ...] = Op) -> Graph:
    """Apply `rule` to each node of those kinds, in order. The graph's outputs stay the same values."""
    rewriter = Rewriter(graph)
    nodes, outputs, replaced = rewriter.graph.nodes, set(graph.outputs), dict[Value, Value]()
    for node in graph.nodes:
        if replaced and not replaced.keys().isdisjoint(node.inputs):
            node = Node(node.op, tuple([replaced.get(value, value) for value in node.inputs]), node.outputs)
        nodes.append(node)
        if not isinstance(node.op, kinds):
            continue
        position = len(nodes) - 1
        result = rule(rewriter, node)
        if result is None:
            continue
        added, new = nodes[position + 1 :], value_of(result)
        rewriter.undo(position)
        if added and added[-1].outputs == (new,):
            added[-1] = Node(added[-1].op, added[-1].inputs, node.outputs)
        elif node.output in outputs:
            added.append(Node(Reshape(new.shape), (new,), node.outputs))
        else:
            replaced[node.output] = new
        nodes += added
    rewriter.graph.outputs = graph.outputs
    return rewriter.graph


def has(graph: Graph, kind: type[Op]) -> bool:
    return any(isinstance(node.op, kind) for node in graph.nodes)
