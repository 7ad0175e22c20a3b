"""Checks that ids lie within the tables that they look up."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Graph, Value
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.ops.arguments import check_ids
from meta_backend.ir.passes.cleanup import remove_dead_code
from meta_backend.ir.primitives import Constant, GgmlOp, Lookup

_COMPUTED = "a tensor of computed ids"
Result = TypeVar("Result")


class IndexCheck:
    """Ids that follow from integers and booleans alone are worked out in the driver, before the call.

    Others, such as those from `argmax`, become extra outputs of `graph`, and are checked after it.
    """

    def __init__(self, graph: Graph) -> None:
        known = {value: name for name, value in graph.inputs.items() if value.dtype is not F32}
        self._early: dict[tuple[Value, int], str] = {}
        late: dict[tuple[Value, int], None] = {}
        for node in graph.nodes:
            if isinstance(node.op, Lookup):
                ids, table = node.inputs
                if ids not in known:
                    late[ids, table.shape[0]] = None
                elif known[ids]:  # ids without a name are literals, which tracing has checked
                    self._early[ids, table.shape[0]] = known[ids]
            elif isinstance(node.op, Constant):
                known[node.output] = node.output.name
            elif not isinstance(node.op, GgmlOp) and all(value in known for value in node.inputs):
                names = dict.fromkeys(known[value] for value in node.inputs if known[value])
                known[node.output] = " or ".join(names) or _COMPUTED

        self._nodes = remove_dead_code(Graph(nodes=graph.nodes, outputs=[ids for ids, _ in self._early])).nodes
        read = {value for node in self._nodes for value in node.inputs} | {ids for ids, _ in self._early}
        self.inputs = {name: value for name, value in graph.inputs.items() if value in read}
        """Those that `before` needs."""
        self._late_limits = [rows for _, rows in late]
        self.graph = dataclasses.replace(graph, outputs=[*graph.outputs, *(ids for ids, _ in late)])
        """The graph to run."""

    def before(self, inputs: Mapping[str, np.ndarray]) -> None:
        values = {value: inputs[name] for name, value in self.inputs.items()}
        run_nodes(self._nodes, values)
        for (ids, rows), name in self._early.items():
            check_ids(name, values[ids], rows)

    def after(self, results: list[Result]) -> list[Result]:
        """The results without the extra ones."""
        count = len(results) - len(self._late_limits)
        for ids, rows in zip(results[count:], self._late_limits, strict=True):
            check_ids(_COMPUTED, np.asarray(ids), rows)
        return results[:count]
