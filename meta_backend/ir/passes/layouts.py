"""Merges reshapes and transposes, cancels those that undo each other, and slices fused products before them."""

import math

from meta_backend.ir.dtypes import Shape, resized
from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.passes.rewriter import Rewriter, rewrite
from meta_backend.ir.primitives import Conv, Matmul, Norm, Reshape, Rope, Slice, Transpose
from meta_backend.ir.primitives.layout import pick
from meta_backend.ir.runs import Run
from meta_backend.ir.tensor import Tensor, apply

Order = tuple[int, ...]


def simplify_layouts(graph: Graph) -> Graph:
    return rewrite(graph, _simplified, (Reshape, Transpose, Slice, Matmul))


def _simplified(rewriter: Rewriter, node: Node) -> Tensor | None:
    x, op = rewriter.tensor(node.inputs[0]), node.op
    if isinstance(op, Reshape):
        return _reshaped(rewriter, x, op.shape) if rewriter.made_by(x, Reshape) else None
    if isinstance(op, Transpose):
        return _before_transposing(rewriter, x, op.dims)
    if isinstance(op, Slice):
        is_to_be_moved = op.is_range(node) and x.size and not _is_product(rewriter, x, op.dim)
        return _sliced_at_product(rewriter, x, op.dim, op.runs[0]) if is_to_be_moved else None
    assert isinstance(op, Matmul)
    return _with_swap_folded(rewriter, op, x, rewriter.tensor(node.inputs[1]))


def _reshaped(rewriter: Rewriter, x: Tensor, shape: Shape) -> Tensor:
    found = rewriter.made_by(x, Reshape)
    return (found[1][0] if found else x).reshape(shape)


def _in_order(rewriter: Rewriter, x: Tensor, order: Order) -> Tensor:
    """`x` transposed. A reshape does it, unless dimensions that are longer than 1 change places."""
    shape = (1,) * (len(order) - x.ndim) + x.shape
    long_dims = [dim for dim in order if shape[dim] > 1]
    if long_dims == sorted(long_dims):
        return _reshaped(rewriter, x, tuple(shape[dim] for dim in order))
    return x.reshape(shape).transpose(order)


def _is_product(rewriter: Rewriter, x: Tensor, dim: int) -> bool:
    """Whether `dim` has the outputs of a matmul or a convolution, with or without a bias."""
    reshaped = rewriter.made_by(x, Reshape)
    if reshaped and dim == x.ndim - 1 and (source := reshaped[1][0]).shape[-1:] == x.shape[-1:]:
        return _is_product(rewriter, source, source.ndim - 1)
    for term in (x, *rewriter.arguments(x, "add")):
        node = rewriter.maker(term)
        if node and isinstance(node.op, Matmul | Conv) and term.shape == x.shape:
            has_channels_first = isinstance(node.op, Conv) and not node.op.channels_last
            return dim == (1 if has_channels_first else x.ndim - 1)
    return False


def _sliced_at_product(rewriter: Rewriter, x: Tensor, dim: int, run: Run) -> Tensor | None:
    """A slice of `x`, if it is a range of a product's outputs that has only been rearranged since.

    However a model unpacks its fused Q, K and V, they become slices of the product, and their transposes cancel.
    """
    if _is_product(rewriter, x, dim):
        return pick([x], dim, (run,))
    node = rewriter.maker(x)
    if node is None or len(node.inputs) != 1:
        return None
    (source,), op = rewriter.operands(node), node.op
    if isinstance(op, Slice) and op.dim == dim and op.is_range(node):
        return _sliced_at_product(rewriter, source, dim, Run(op.runs[0].start + run.start, run.length))
    if isinstance(op, Transpose):
        sliced = _sliced_at_product(rewriter, source, op.dims[dim], run)
        return None if sliced is None else _in_order(rewriter, sliced, op.dims)
    if not isinstance(op, Reshape):
        return None
    for before, size in enumerate(source.shape):
        unit, rest = divmod(size, x.shape[dim])
        if not rest and math.prod(source.shape[:before]) == math.prod(x.shape[:dim]):
            sliced = _sliced_at_product(rewriter, source, before, Run(run.start * unit, run.length * unit))
            return None if sliced is None else _reshaped(rewriter, sliced, resized(x.shape, dim, run.length))
    return None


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
    if isinstance(node.op, Reshape):
        return _across_reshape(rewriter, source, x.shape, order)
    if not isinstance(node.op, Norm | Rope) or order[-1] != x.ndim - 1 or not rewriter.is_used_once(x):
        return None
    moved = _before_transposing(rewriter, source, order)
    if moved is None:
        return None
    if isinstance(node.op, Rope):
        others = [_in_order(rewriter, table, order) for table in others]
    return apply(node.op, moved, *others)


def _across_reshape(rewriter: Rewriter, x: Tensor, shape: Shape, order: Order) -> Tensor | None:
    """`x.reshape(shape).transpose(order)`, if `x` is a transpose whose dimensions that reshape only divides."""
    found = rewriter.made_by(x, Transpose)
    origins = _origins(x.shape, shape) if found and x.size else None
    if not found or origins is None:
        return None
    op, (source,) = found
    unmoved = sorted(range(len(shape)), key=lambda dim: op.dims[origins[dim]])
    divided = _reshaped(rewriter, source, tuple(shape[dim] for dim in unmoved))
    return _in_order(rewriter, divided, tuple(map(unmoved.index, order)))


def _origins(before: Shape, after: Shape) -> list[int] | None:
    """For each dimension after a reshape, the one that it is a part of. None if the reshape merges any."""
    origins, dim, rest = [], 0, before[0]
    for size in after:
        while rest == 1 and size > 1:
            dim += 1
            rest = before[dim]
        if rest % size:
            return None
        rest //= size
        origins.append(dim)
    return origins
