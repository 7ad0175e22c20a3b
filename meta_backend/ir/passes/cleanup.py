"""The passes that spare devices work which is constant, repeated or unused."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from meta_backend.ir.dtypes import HALVES, numpy_type
from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Constant, Elementwise, GgmlOp
from meta_backend.ir.tensor import Tensor, apply

# A result that is larger than its operands is folded only up to this size, since constants travel with each plan.
_MOST_GROWN_BYTES = 64 << 10
# The driver is no place for more arithmetic than this.
_MOST_FOLDED_FLOPS = 1e7


def fold_constants(graph: Graph) -> Graph:
    """Compute now what depends on no input and no weight."""
    known: dict[Value, np.ndarray] = {}

    def fold(rewriter: Rewriter, node: Node) -> Tensor | None:
        if isinstance(node.op, Constant):
            known[node.output] = node.op.data
        elif node.inputs and node.inputs[0] in known and _is_worth_folding(node, known):
            run_nodes([node], known)
            dtype = node.output.dtype
            known[node.output] = np.array(known[node.output], numpy_type(dtype), order="C")
            return apply(Constant(known[node.output], dtype), graph=rewriter.graph)
        return None

    return rewrite(graph, fold)


def _is_worth_folding(node: Node, known: dict[Value, np.ndarray]) -> bool:
    """A weight of integers is left as it is, so that an error about its ids can name it."""
    return (
        all(value in known and not value.name for value in node.inputs)
        and not isinstance(node.op, GgmlOp)
        and node.output.dtype not in HALVES
        and 0 < node.output.nbytes <= max(_MOST_GROWN_BYTES, sum(value.nbytes for value in node.inputs))
        and all(value.nbytes for value in node.inputs)
        and node.flops <= _MOST_FOLDED_FLOPS
    )


def merge_duplicates(graph: Graph) -> Graph:
    """Compute each common subexpression once."""
    seen: dict[Hashable, Value] = {}

    def merge(rewriter: Rewriter, node: Node) -> Tensor | None:
        (output,) = node.outputs
        first = seen.setdefault((node.op, node.inputs, output.name), output)
        return None if first is output else rewriter.tensor(first)

    return rewrite(graph, merge)


def drop_unit_factors(graph: Graph) -> Graph:
    """Drop each multiplication or division by 1, such as that at the end of diffusers' residual blocks."""

    def drop(rewriter: Rewriter, node: Node) -> Tensor | None:
        if node.label not in ("multiply", "divide"):
            return None
        x, factor = rewriter.operands(node)
        keeps_type = x.shape == node.output.shape and node.inputs[0].dtype is node.output.dtype
        # A weight keeps its factor, or its reader would give it another role.
        return x if keeps_type and rewriter.number(factor) == 1 and rewriter.maker(x) else None

    return rewrite(graph, drop, Elementwise)


def remove_dead_code(graph: Graph) -> Graph:
    """Drop the nodes and weights that no output depends on."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            nodes.append(node)
    weights = {key: value for key, value in graph.weights.items() if value in needed}
    return dataclasses.replace(graph, nodes=nodes[::-1], weights=weights)
