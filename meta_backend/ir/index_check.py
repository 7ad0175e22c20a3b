"""Checks that the ids in a call's inputs, and in weights of integers, lie within the tables that they look up."""

from collections.abc import Mapping

import numpy as np

from meta_backend.ir.dtypes import I32
from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.ops import check_ids


class IndexCheck:
    def __init__(self, graph: Graph) -> None:
        self._inputs = {name: value for name, value in graph.inputs.items() if value.dtype == I32}
        self._moves: list[Node] = []
        self._lookups: dict[tuple[Value, int], str] = {}
        names = {value: name for name, value in self._inputs.items()}
        for node in graph.nodes:
            if node.op == "constant" and node.output.name:  # a weight of integers
                names[node.output] = node.output.name
                self._moves.append(node)
            elif node.op in ("reshape", "transpose", "take") and all(value in names for value in node.inputs):
                names[node.output] = " or ".join(dict.fromkeys(names[value] for value in node.inputs))
                self._moves.append(node)
            elif node.op == "embedding" and node.inputs[0] in names:
                self._lookups[node.inputs[0], node.inputs[1].shape[0]] = names[node.inputs[0]]

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> None:
        values = {value: inputs[name] for name, value in self._inputs.items()}
        run_nodes(self._moves, values)
        for (ids, rows), name in self._lookups.items():
            check_ids(name, values[ids], rows)
