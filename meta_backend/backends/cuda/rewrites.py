"""Small passes that bring a graph into the forms that a CUDA device fuses well."""

from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.passes.cleanup import remove_dead_code
from meta_backend.ir.passes.loop_fusion import fits_a_block
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Elementwise, Norm, Reduce, Slice
from meta_backend.ir.tensor import Tensor, apply


def simplify_for_loops(graph: Graph) -> Graph:
    rules = {Slice: _rejoined, Reduce: _merged_reductions, Norm: _wide_norm}
    return remove_dead_code(rewrite(graph, lambda rewriter, node: rules[type(node.op)](rewriter, node), tuple(rules)))


def _rejoined(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A tensor that is cut in two and joined again, as text and image are between blocks."""
    op = node.op
    assert isinstance(op, Slice)
    if not op.is_join(node):
        return None
    whole, start = None, 0
    for part in rewriter.operands(node):
        cut = rewriter.maker(part)
        if not (cut and isinstance(cut.op, Slice) and cut.op.is_range(cut) and cut.op.dim == op.dim):
            return None
        if cut.op.runs[0].start != start or whole not in (None, cut.inputs[0]):
            return None
        whole, start = cut.inputs[0], start + cut.op.length
    return rewriter.tensor(whole) if whole and whole.shape == node.output.shape else None


def _merged_reductions(rewriter: Rewriter, node: Node) -> Tensor | None:
    """Two reductions over neighbouring dimensions are one over both."""
    op, (partial,) = node.op, rewriter.operands(node)
    assert isinstance(op, Reduce)
    found = rewriter.made_by(partial, Reduce)
    if not found or found[0] != Reduce(op.function, op.dim + 1) or not rewriter.is_used_once(partial):
        return None
    (x,) = found[1]
    return apply(op, x.flatten(op.dim, op.dim + 1)).reshape(node.output.shape)


def _wide_norm(rewriter: Rewriter, node: Node) -> Tensor | None:
    """A row that one block of threads cannot hold is summed by kernels of its own."""
    op, (x, gain, *bias) = node.op, rewriter.operands(node)
    assert isinstance(op, Norm)
    if fits_a_block(x.shape[-1]):
        return None

    def mean(terms: Tensor) -> Tensor:
        return apply(Reduce("sum", x.ndim - 1), terms) / x.shape[-1]

    if op.centred:
        x = x - mean(x)
    normed = x / apply(Elementwise("sqrt"), mean(x * x) + op.eps) * gain
    return normed + bias[0] if bias else normed
