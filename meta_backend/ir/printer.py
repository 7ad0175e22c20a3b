"""A graph as text, with one line for each node."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np

from meta_backend.ir.graph import Graph, Node, Value

_LONGEST_ATTRIBUTE = 60


def format_graph(graph: Graph) -> str:
    """For example:

    input x: F32[8, 16]
    weight up: F32[64, 16] for matmul
    %0: F32[8, 64] = linear(x, up, transposed=True)
    return %0
    """
    numbers = itertools.count()
    names: dict[Value, str] = defaultdict(lambda: f"%{next(numbers)}")
    names.update({leaf: leaf.name for leaf in (*graph.inputs.values(), *graph.weights.values())})

    def declared(value: Value) -> str:
        return f"{names[value]}: {value.dtype}{list(value.shape)}"

    lines = [f"input {declared(value)}" for value in graph.inputs.values()]
    lines += [f"weight {declared(value)} for {role.value}" for (_, role), value in graph.weights.items()]
    for node in graph.nodes:
        arguments = [names[value] for value in node.inputs] + _attributes(node)
        lines.append(f"{', '.join(map(declared, node.outputs))} = {node.label}({', '.join(arguments)})")
    return "\n".join([*lines, f"return {', '.join(names[value] for value in graph.outputs)}"])


def _attributes(node: Node) -> list[str]:
    """Those that differ from their defaults, and that the label does not give already."""
    shown = []
    for attribute in dataclasses.fields(node.op):
        value = getattr(node.op, attribute.name)
        text = " ".join(str(value).split())
        if isinstance(value, np.ndarray) or value not in (attribute.default, node.label):
            shown.append(f"{attribute.name}={text[:_LONGEST_ATTRIBUTE]}{'...' * (len(text) > _LONGEST_ATTRIBUTE)}")
    return shown
