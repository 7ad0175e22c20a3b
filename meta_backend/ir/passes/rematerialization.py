"""Computes a value again where it is read, if storing it would cost more."""

import dataclasses

from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.primitives import Elementwise

_SUBTRACT, _MULTIPLY = Elementwise("subtract"), Elementwise("multiply")
_USES_IN_A_NORM = 3
"""The square uses the deviations twice, and the scaling once."""


def rematerialize_deviations(graph: Graph) -> Graph:
    """A norm reads `x - mean` twice: to square it, and to scale it. Give each reader a subtraction of its own.

    Each then fuses with its reader, and the deviations are never stored, even if a collective lies between the two.
    """
    shared = _shared_deviations(graph)
    if not shared:
        return graph
    nodes = []
    for node in graph.nodes:
        if not shared.keys().isdisjoint(node.outputs):
            continue
        copies = {value: Value(value.shape, value.dtype) for value in node.inputs if value in shared}
        nodes += [Node(_SUBTRACT, shared[value].inputs, (copy,)) for value, copy in copies.items()]
        inputs = tuple(copies.get(value, value) for value in node.inputs)
        nodes.append(Node(node.op, inputs, node.outputs) if copies else node)
    return dataclasses.replace(graph, nodes=nodes)


def _shared_deviations(graph: Graph) -> dict[Value, Node]:
    """Find each subtraction of a broadcast centre that a square and one more node read. The keys are the results."""
    squared = {node.inputs[0] for node in graph.nodes if node.op == _MULTIPLY and len(set(node.inputs)) == 1}
    found = [node for node in graph.nodes if node.op == _SUBTRACT and node.output in squared]
    if not found:
        return {}
    uses = graph.count_uses()
    shared = {}
    for node in found:
        centre, deviations = node.inputs[1], node.output
        is_broadcast = centre.nbytes < deviations.nbytes
        if is_broadcast and uses[deviations] == _USES_IN_A_NORM and deviations not in graph.outputs:
            shared[deviations] = node
    return shared
