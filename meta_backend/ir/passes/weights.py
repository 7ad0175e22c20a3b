"""Decides how each weight is stored, from what uses it."""

import dataclasses

from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Graph, Node, Role, Value


def assign_roles(graph: Graph) -> Graph:
    """Give matmuls, lookups and convolutions their weights in the form that their kernels take.

    The weights end up in the order of their first use, which is the order in which they are loaded and listed.
    """
    weights: dict[tuple[str, Role], Value] = {}

    def in_role(dense: Value, role: Role) -> Value:
        if (dense.name, role) not in weights:
            dtype = F32 if role is Role.FILTER else graph.stored_types[dense.name]
            weights[dense.name, role] = dense if role is Role.DENSE else Value(dense.shape, dtype, dense.name, role)
        return weights[dense.name, role]

    def with_roles(node: Node) -> Node:
        if not any(value.role for value in node.inputs):
            return node
        inputs = list(node.inputs)
        for index, value in enumerate(inputs):
            if value.role is Role.DENSE:
                is_packable = index == 1 and value.dtype is F32
                inputs[index] = in_role(value, node.op.weight_role(node) if is_packable else Role.DENSE)
        return Node(node.op, tuple(inputs), node.outputs)

    nodes = [with_roles(node) for node in graph.nodes]
    for value in graph.outputs:
        if value.role:
            in_role(value, Role.DENSE)
    return dataclasses.replace(graph, nodes=nodes, weights=weights)
