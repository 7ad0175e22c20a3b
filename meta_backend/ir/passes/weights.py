"""Decides how each weight is stored, from what uses it."""

import dataclasses
from collections import defaultdict

from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Matmul, Slice
from meta_backend.ir.ranges import union
from meta_backend.ir.tensor import Tensor, apply


def multiply_before_slicing(graph: Graph) -> Graph:
    """Where one tensor is multiplied by every slice of a weight's rows, multiply it by the weight and slice that.

    The weight can then stay as it is stored, which a slice of it cannot.
    """
    slices = {
        node.output: (node.inputs[0], node.op.runs[0])
        for node in graph.nodes
        if isinstance(node.op, Slice) and node.inputs[0].role and node.op.dim == 0 and node.op.is_range(node)
    }
    if not slices:
        return graph
    rows: dict[tuple[Value, Value], list[tuple[int, int]]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, Matmul) and node.op.is_linear(node) and node.inputs[1] in slices:
            weight, run = slices[node.inputs[1]]
            rows[node.inputs[0], weight].append((run.start, run.start + run.length))
    products: dict[tuple[Value, Value], Tensor] = {}

    def from_whole_product(rewriter: Rewriter, node: Node) -> Tensor | None:
        x, matrix = node.inputs
        if matrix not in slices or node.op != Matmul(transposed=True):
            return None
        weight, run = slices[matrix]
        if union(rows[x, weight]) != ((0, weight.shape[0]),):
            return None
        if (x, weight) not in products:
            products[x, weight] = apply(node.op, rewriter.tensor(x), rewriter.tensor(weight))
        return apply(Slice(len(x.shape) - 1, (run,)), products[x, weight])

    return rewrite(graph, from_whole_product, Matmul)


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
