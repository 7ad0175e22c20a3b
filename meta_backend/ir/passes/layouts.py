"""Merges reshapes and transposes, and cancels those that undo each other."""

from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Matmul, Norm, Reshape, Rope, Transpose
from meta_backend.ir.tensor import Tensor, apply

Order = tuple[int, ...]


def simplify_layouts(graph: Graph) -> Graph:
    return rewrite(graph, _simplified, (Reshape, Transpose, Matmul))


def _simplified(rewriter: Rewriter, node: Node) -> Tensor | None:
    x, op = rewriter.tensor(node.inputs[0]), node.op
    if isinstance(op, Reshape):
        found = rewriter.made_by(x, Reshape)
        return found[1][0].reshape(op.shape) if found else None
    if isinstance(op, Transpose):
        return _before_transposing(rewriter, x, op.dims)
    assert isinstance(op, Matmul)
    return _with_swap_folded(rewriter, op, x, rewriter.tensor(node.inputs[1]))


def _with_swap_folded(rewriter: Rewriter, op: Matmul, a: Tensor, b: Tensor) -> Tensor | None:
    """A matmul can read its second operand either way round."""
    found = rewriter.made_by(b, Transpose)
    if not found or found[0].dims != (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2):
        return None
    return apply(Matmul(not op.transposed), a, found[1][0])


def _before_transposing(rewriter: Rewriter, x: Tensor, order: Order) -> Tensor | None:
    """`x` transposed, if that can be merged with a transpose that `x` came from. Norms and RoPE may lie between."""
    node = rewriter.maker(x)
    if node is None:
        return None
    source, *others = rewriter.operands(node) or [x]
    if isinstance(node.op, Transpose):
        return source.transpose([node.op.dims[dim] for dim in order])
    if not isinstance(node.op, Norm | Rope) or order[-1] != x.ndim - 1 or not rewriter.is_used_once(x):
        return None
    moved = _before_transposing(rewriter, source, order)
    if moved is None:
        return None
    if isinstance(node.op, Rope):
        others = [_table_in_order(table, order) for table in others]
    return apply(node.op, moved, *others)


def _table_in_order(table: Tensor, order: Order) -> Tensor:
    """A reshape does it, unless dimensions that are longer than 1 change places."""
    shape = (1,) * (len(order) - table.ndim) + table.shape
    long_dims = [dim for dim in order if shape[dim] > 1]
    if long_dims == sorted(long_dims):
        return table.reshape([shape[dim] for dim in order])
    return table.reshape(shape).transpose(order)
