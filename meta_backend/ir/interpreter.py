"""Runs nodes in NumPy, so that a graph or a plan can be checked with no device."""

from collections.abc import Iterable, Mapping

import numpy as np

from meta_backend.ir.graph import Graph, Node, Value


def run_nodes(nodes: Iterable[Node], values: dict[Value, np.ndarray]) -> None:
    """Evaluate `nodes` in order, reading operands from `values` and adding results to it."""
    with np.errstate(all="ignore"):
        for node in nodes:
            results = node.op.evaluate([values[operand] for operand in node.inputs])
            for value, result in zip(node.outputs, results, strict=True):
                values[value] = np.reshape(result, value.shape)


def run_graph(graph: Graph, tensors: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """The outputs of `graph` for the weights and inputs in `tensors`."""
    values = {leaf: tensors[leaf.name] for leaf in (*graph.inputs.values(), *graph.weights.values())}
    run_nodes(graph.nodes, values)
    return [values[output] for output in graph.outputs]
