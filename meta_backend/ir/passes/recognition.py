"""Finds norms, RoPE and attention that are written out in simpler ops, and gives them their fused primitives."""

import itertools
import math

import numpy as np

from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Graph, Node
from meta_backend.ir.ops.attention import attend
from meta_backend.ir.ops.types import as_tensor, dtype_of
from meta_backend.ir.passes.cleanup import merge_duplicates, remove_dead_code
from meta_backend.ir.passes.rewriter import Rewriter, has, rewrite
from meta_backend.ir.primitives import (
    Attention,
    Elementwise,
    Matmul,
    Norm,
    Reduce,
    Reshape,
    Rope,
    Slice,
    Softmax,
    Transpose,
)
from meta_backend.ir.primitives.attention import Span
from meta_backend.ir.primitives.layout import join
from meta_backend.ir.runs import Run
from meta_backend.ir.tensor import Tensor, apply, value_of


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and value_of(a) is value_of(b)


def _scaled(rewriter: Rewriter, x: Tensor) -> tuple[Tensor, float] | None:
    """If `x` is another tensor times a number, those two."""
    candidates = [(other, rewriter.number(factor)) for other, factor in rewriter.either_way(x, "multiply")]
    if (quotient := rewriter.arguments(x, "divide")) and (divisor := rewriter.number(quotient[1])):
        candidates.append((quotient[0], 1 / divisor))
    return next(((other, factor) for other, factor in candidates if factor and other.shape == x.shape), None)


def recognise_norms(graph: Graph) -> Graph:
    """`x / sqrt(mean(x * x) + eps)` is RMS norm, and of a centred `x` it is layer norm. A gain and a bias join it."""
    norms = (node for node in graph.nodes if isinstance(node.op, Norm))
    if not has(graph, Reduce) and all(factor.role for node in norms for factor in node.inputs[1:]):
        return graph
    return rewrite(graph, _as_norm, Elementwise)


def _as_norm(rewriter: Rewriter, node: Node) -> Tensor | None:
    y = rewriter.tensor(node.output)
    if node.label in ("multiply", "add") and (absorbed := _with_factor_absorbed(rewriter, y, node.label)) is not None:
        return absorbed
    for x, variance in _divided_by_root(rewriter, y) if node.label in ("multiply", "divide") else ():
        for mean_square, eps in rewriter.either_way(variance, "add"):
            squares, epsilon = _averaged(rewriter, mean_square), rewriter.number(eps)
            factors = rewriter.arguments(squares, "multiply") if squares is not None else []
            if factors and all(_same(x, each) for each in factors) and (epsilon or 0) > 0 and x.shape == y.shape:
                return _norm_of(rewriter, x, epsilon or 0)
    return None


def _norm_of(rewriter: Rewriter, x: Tensor, eps: float) -> Tensor:
    ones = as_tensor(np.ones(x.shape[-1]), rewriter.graph)
    terms = rewriter.arguments(x, "subtract")
    if terms and _same(terms[0], _averaged(rewriter, terms[1])):
        return apply(Norm(eps, centred=True), terms[0], ones, as_tensor(np.zeros(x.shape[-1]), rewriter.graph))
    return apply(Norm(eps), x, ones)


def _divided_by_root(rewriter: Rewriter, y: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each (x, v) for which `y` is `x / sqrt(v)`."""
    quotient = rewriter.arguments(y, "divide")
    found = [(quotient[0], v) for v in rewriter.arguments(quotient[1], "sqrt")] if quotient else []
    for x, factor in rewriter.either_way(y, "multiply"):
        if (reciprocal := rewriter.arguments(factor, "divide")) and rewriter.number(reciprocal[0]) == 1:
            found += [(x, v) for v in rewriter.arguments(reciprocal[1], "sqrt")]
        if (power := rewriter.arguments(factor, "power")) and rewriter.number(power[1]) == -0.5:
            found.append((x, power[0]))
    return found


def _averaged(rewriter: Rewriter, mean: Tensor) -> Tensor | None:
    """The tensor of which this is the mean along the last dimension."""
    scaled = _scaled(rewriter, mean)
    total = scaled and rewriter.made_by(scaled[0], Reduce)
    if not scaled or not total or total[0] != Reduce("sum", mean.ndim - 1):
        return None
    (x,) = total[1]
    return x if math.isclose(scaled[1] * x.shape[-1], 1, rel_tol=1e-6) else None


def _with_factor_absorbed(rewriter: Rewriter, y: Tensor, function: str) -> Tensor | None:
    for normed, factor in rewriter.either_way(y, function):
        found = rewriter.made_by(normed, Norm)
        if not found or factor.shape != normed.shape[-1:] or not rewriter.is_used_once(normed):
            continue
        op, (x, gain, *bias) = found
        has_no_bias = all(rewriter.number(each) == 0 for each in bias)
        if function == "multiply" and rewriter.number(gain) == 1 and has_no_bias:
            return apply(op, x, factor, *bias)
        if function == "add" and bias and has_no_bias:
            return apply(op, x, gain, factor)
    return None


def recognise_rope(graph: Graph) -> Graph:
    """It has three usual forms, where `a` and `b` are the sides of x's pairs.

    - `x * cos + rotate_half(x) * sin`
    - The join of `a * cos - b * sin` with `b * cos + a * sin`
    - `matrices[..., 0] * a + matrices[..., 1] * b`, with a 2 x 2 matrix for each pair
    """
    slices = (node for node in graph.nodes if isinstance(node.op, Slice))
    if not any(len(node.inputs) == 2 or node.inputs[0].shape[-1] == 2 for node in slices):
        return graph
    return merge_duplicates(rewrite(graph, _as_rope, (Elementwise, Slice)))  # all blocks make the same tables


def _as_rope(rewriter: Rewriter, node: Node) -> Tensor | None:
    if node.output.dtype is not F32 or len(node.inputs) != 2 or node.label not in ("add", "slice"):
        return None
    y = rewriter.tensor(node.output)
    if not isinstance(node.op, Elementwise):
        return _from_sides(rewriter, y)
    rotated = _from_rotated_copy(rewriter, y)
    return _from_matrices(rewriter, y) if rotated is None else rotated


def _from_rotated_copy(rewriter: Rewriter, y: Tensor) -> Tensor | None:
    for straight, crossed in rewriter.either_way(y, "add"):
        for rotated, sin in rewriter.either_way(crossed, "multiply"):
            sides = _joined_sides(rewriter, _before_reshapes(rewriter, rotated))
            negated = sides and _scaled(rewriter, sides[0])
            if not sides or not negated or negated[1] != -1:
                continue
            source = _source_of_sides(rewriter, sides[1], _before_reshapes(rewriter, negated[0]), sides[2])
            for x, cos in rewriter.either_way(straight, "multiply"):
                is_source = source is not None and _same(*(_before_reshapes(rewriter, each) for each in (x, source)))
                if is_source and source is not None and source.shape == x.shape == rotated.shape == y.shape:
                    return _rope(x, cos, sin, sides[2], y.shape[-1])
    return None


def _from_matrices(rewriter: Rewriter, y: Tensor) -> Tensor | None:
    """They need not be rotations, since Rope's tables may have an entry for each element."""
    if y.ndim < 2 or y.shape[-1] != 2:
        return None
    for first, second in rewriter.either_way(y, "add"):
        products = (rewriter.either_way(each, "multiply") for each in (first, second))
        for (left, a), (right, b) in itertools.product(*products):
            are_columns = left.shape == right.shape and left.shape[-2:] == y.shape[-2:]
            are_sides = a.shape == b.shape == (*y.shape[:-1], 1)
            if are_columns and are_sides and (x := _source_of_sides(rewriter, a, b, interleaved=True)) is not None:
                cos = join([left[..., :1], right[..., 1:]], left.ndim - 1).flatten(-2)
                sin = join([-right[..., :1], left[..., 1:]], left.ndim - 1).flatten(-2)
                rotated = _rope(x.flatten(-2), cos, sin, interleaved=True, entries=cos.shape[-1])
                return None if rotated is None else rotated.reshape(y.shape)
    return None


def _from_sides(rewriter: Rewriter, y: Tensor) -> Tensor | None:
    sides = _joined_sides(rewriter, y)
    difference = rewriter.arguments(sides[0], "subtract") if sides else []
    if not sides or not difference:
        return None
    _, second, interleaved = sides

    def is_product(product: Tensor, *factors: Tensor) -> bool:
        return any(all(map(_same, pair, factors)) for pair in rewriter.either_way(product, "multiply"))

    for a, cos in rewriter.either_way(difference[0], "multiply"):
        for b, sin in rewriter.either_way(difference[1], "multiply"):
            terms = rewriter.either_way(second, "add")
            if a.shape == b.shape == second.shape and any(
                is_product(p, b, cos) and is_product(q, a, sin) for p, q in terms
            ):
                x = _source_of_sides(rewriter, a, b, interleaved)
                fits = x is not None and x.shape == (*a.shape[:-1], 2 * a.shape[-1])
                rotated = _rope(x, cos, sin, interleaved, a.shape[-1]) if fits and x is not None else None
                return None if rotated is None else rotated.reshape(y.shape)
    return None


def _rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, entries: int) -> Tensor | None:
    """None unless both tables have that many entries in each row."""
    if cos.shape != sin.shape or cos.shape[-1:] != (entries,) or dtype_of(x) is not F32:
        return None
    return apply(Rope(interleaved), x, cos, sin)


def _before_reshapes(rewriter: Rewriter, x: Tensor) -> Tensor:
    while found := rewriter.made_by(x, Reshape):
        (x,) = found[1]
    return x


def _joined_sides(rewriter: Rewriter, y: Tensor) -> tuple[Tensor, Tensor, bool] | None:
    """The two tensors that `y` joins along its last dimension, and whether it interleaves their elements."""
    node = rewriter.maker(y)
    if not (node and isinstance(node.op, Slice) and node.op.is_join(node) and node.op.dim == y.ndim - 1):
        return None
    first, second = rewriter.operands(node)
    if first.shape != second.shape:
        return None
    stacked = [found[1][0] for side in (first, second) if (found := rewriter.made_by(side, Reshape))]
    if len(stacked) == 2 and all((*each.shape, 1) == first.shape for each in stacked):
        return stacked[0], stacked[1], True
    return first, second, False


def _source_of_sides(rewriter: Rewriter, a: Tensor, b: Tensor, interleaved: bool) -> Tensor | None:
    """The tensor whose pairs have the sides `a` and `b`."""
    first, second = (rewriter.made_by(_before_reshapes(rewriter, side), Slice) for side in (a, b))
    if not (first and second and len(first[1]) == len(second[1]) == 1 and _same(first[1][0], second[1][0]) and a.ndim):
        return None
    (x,), half = first[1], a.shape[-1]
    if first[0].dim != x.ndim - 1 or second[0].dim != x.ndim - 1:
        return None
    runs = first[0].runs + second[0].runs
    if interleaved and x.shape == (*a.shape, 2) and runs == (Run(0, 1), Run(1, 1)):
        return x.flatten(-2)
    expected = (Run(0, half, 2), Run(1, half, 2)) if interleaved else (Run(0, half), Run(half, half))
    return x if x.shape == (*a.shape[:-1], 2 * half) and runs == expected else None


def recognise_attention(graph: Graph) -> Graph:
    """`softmax(query @ key * scale + mask) @ value`, where nothing else reads the scores."""
    return rewrite(remove_dead_code(graph), _as_attention, Matmul) if has(graph, Softmax) else graph


def _as_attention(rewriter: Rewriter, node: Node) -> Tensor | None:
    weights, value = rewriter.operands(node)
    found = rewriter.made_by(weights, Softmax)
    if not found or not rewriter.is_used_once(weights) or not weights.size or weights.ndim < 2:
        return None
    (scores,) = found[1]
    masked = [pair for pair in rewriter.either_way(scores, "add") if rewriter.is_used_once(scores)]
    for product, mask in [(scores, None), *masked]:
        scale = 1.0
        while rewriter.is_used_once(product) and (scaled := _scaled(rewriter, product)):
            product, scale = scaled[0], scale * scaled[1]
        matmul = rewriter.made_by(product, Matmul)
        if not matmul or not rewriter.is_used_once(product) or product.shape != scores.shape:
            continue
        query, key = matmul[1]
        if key.shape[:-2] != value.shape[:-2] or _is_weight(rewriter, key) or _is_weight(rewriter, value):
            continue
        key = key if matmul[0].transposed else key.swapaxes(-1, -2)
        value = value.swapaxes(-1, -2) if node.op == Matmul(transposed=True) else value
        extras = {} if mask is None else {"mask": mask}
        op = Attention((Span(scores.shape[-2], 0, scores.shape[-1]),), scale, tuple(extras), blind_is_nan=True)
        return attend(op, query, key, value, extras)
    return None


def recognise_grouped_heads(graph: Graph) -> Graph:
    """Attention reads a key head for each group of queries, so keys and values need not be repeated for it."""
    repeats = (node for node in graph.nodes if isinstance(node.op, Slice) and any(not run.step for run in node.op.runs))
    return rewrite(graph, _with_heads_grouped, Attention) if any(repeats) else graph


def _with_heads_grouped(rewriter: Rewriter, node: Node) -> Tensor | None:
    query, key, value, *extras = rewriter.operands(node)
    keys, values = (_before_repeating_heads(rewriter, each) for each in (key, value))
    if keys is None or values is None or keys.shape[1] != values.shape[1]:
        return None
    return apply(node.op, query, keys.swapaxes(1, 2), values.swapaxes(1, 2), *extras)


def _before_repeating_heads(rewriter: Rewriter, x: Tensor) -> Tensor | None:
    """The [batch, key heads, keys, width] whose heads an operand of attention repeats, each several times in a row."""
    swapped = rewriter.made_by(_before_reshapes(rewriter, x), Transpose)
    batch, keys, heads, width = x.shape
    if not swapped or swapped[0].dims != (0, 2, 1, 3) or swapped[1][0].shape != (batch, heads, keys, width):
        return None
    repeated = rewriter.made_by(_before_reshapes(rewriter, swapped[1][0]), Slice)
    if not repeated or len(repeated[1]) > 1 or not x.size:
        return None
    op, (source,) = repeated
    group = op.runs[0].length
    is_repeat = op.runs == tuple(Run(index, group, 0) for index in range(source.shape[op.dim]))
    if not is_repeat or heads % group or math.prod(source.shape[op.dim + 1 :]) != keys * width:
        return None
    return source.reshape(batch, heads // group, keys, width)


def _is_weight(rewriter: Rewriter, x: Tensor) -> bool:
    """A matmul by a weight is better left as one, since it can keep the weight quantized."""
    found = rewriter.made_by(x, Transpose)
    return value_of(found[1][0] if found else x).role is not None
