"""Checks what must hold for every graph. A failure is a fault in a pass or in the partitioner, never in the input."""

from collections.abc import Iterable

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Node, Value


class InvalidGraph(AssertionError):
    pass


def verify(graph: Graph) -> None:
    """Raise InvalidGraph unless each value is defined once, before its uses, and with the type that its op infers."""
    defined = {*graph.inputs.values(), *graph.weights.values()}
    verify_nodes(graph.nodes, defined)
    if not defined.issuperset(graph.outputs):
        raise InvalidGraph("an output is never computed")


def verify_nodes(nodes: Iterable[Node], defined: set[Value]) -> None:
    """The same for some nodes, whose results are added to `defined`."""
    for index, node in enumerate(nodes):
        where = f"node {index} ({node.label})"
        if not defined.issuperset(node.inputs):
            raise InvalidGraph(f"{where} reads a value that is not defined before it")
        if not defined.isdisjoint(node.outputs):
            raise InvalidGraph(f"{where} defines a value again")
        try:
            inferred = list(node.op.infer(node.inputs))
        except (TypeError, ValueError) as error:
            raise InvalidGraph(f"{where} does not take its operands: {error}") from None
        if inferred != (declared := [TensorType(value.shape, value.dtype) for value in node.outputs]):
            raise InvalidGraph(f"{where} gives {inferred}, not {declared}")
        defined.update(node.outputs)
