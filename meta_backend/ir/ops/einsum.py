"""Einstein summation, as transposes and matmuls."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.errors import InputError
from meta_backend.ir.ops.types import Operand, computes_in_float32, floats
from meta_backend.ir.primitives import Matmul
from meta_backend.ir.tensor import Tensor, apply, graph_of

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


class _Term(NamedTuple):
    """A tensor with a label for each dimension."""

    x: Tensor
    labels: list[str]

    def in_order(self, labels: Sequence[str]) -> Tensor:
        return self.x.transpose([self.labels.index(label) for label in labels])

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def summed_but(self, kept: Sequence[str]) -> "_Term":
        dims = [dim for dim, label in enumerate(self.labels) if label not in kept]
        return _Term(self.x.sum(dims), [label for label in self.labels if label in kept])


@computes_in_float32
def einsum(equation: str, *operands: Operand) -> Tensor:
    """As NumPy's, for floats. The operands are multiplied from left to right.

    Example:
        >>> scores = mb.ops.einsum("bqhd,bkhd->bhqk", query, key)
    """
    graph = graph_of(*operands)
    tensors = [floats("einsum", graph, operand) for operand in operands]
    inputs, result = _parsed(equation, [tensor.ndim for tensor in tensors])
    sizes: dict[str, int] = {}
    for labels, tensor in zip(inputs, tensors, strict=True):
        for label, size in zip(labels, tensor.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                name = repr(label) if label.isalpha() else "a dimension of the ellipsis"
                raise InputError(f"einsum: {name} has the sizes {sizes[label]} and {size} in {equation!r}")

    first, *others = (_plain(_Term(tensor, labels), sizes) for tensor, labels in zip(tensors, inputs, strict=True))
    for index, other in enumerate(others):
        first = _product(first, other, [*result, *(label for later in others[index + 1 :] for label in later.labels)])
    return first.summed_but(result).in_order(result)


def _parsed(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Those of an ellipsis are numbers, counted from its end."""
    match = _EQUATION.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if not match or len(terms := match[1].split(",")) != len(ranks):
        raise InputError(f'einsum: {equation!r} is not an equation for {len(ranks)} operands, such as "ij,jk->ik"')

    def expanded(term: str, unnamed: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(map(str, range(unnamed, 0, -1)) if ellipsis else ()), *after]

    inputs = [expanded(term, rank - len(term.replace(".", ""))) for term, rank in zip(terms, ranks, strict=True)]
    for term, labels, rank in zip(terms, inputs, ranks, strict=True):
        if len(labels) != rank:
            raise InputError(f"einsum: {term!r} does not fit an operand of {rank} dimensions")
    counts = Counter(label for labels in inputs for label in labels)
    implied = "..." + "".join(sorted(label for label, count in counts.items() if label.isalpha() and count == 1))
    result = expanded(implied if match[2] is None else match[2], sum(label.isdigit() for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise InputError(f"einsum: the result of {equation!r} must name dimensions of the operands, each once")
    return inputs, result


def _plain(term: _Term, sizes: dict[str, int]) -> _Term:
    """Without the dimensions that are broadcast, and with a diagonal for each label that it has twice."""
    kept = [dim for dim, label in enumerate(term.labels) if term.x.shape[dim] == sizes.get(label, 1)]
    x, labels = term.x.reshape([term.x.shape[dim] for dim in kept]), [term.labels[dim] for dim in kept]
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [dim for dim, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [dim for dim in range(x.ndim) if dim not in pair]
        x = x.transpose([*rest, *pair]).flatten(-2)[..., :: x.shape[pair[0]] + 1]
        labels = [*(labels[dim] for dim in rest), repeated[0]]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, needed: Sequence[str]) -> _Term:
    """One matmul. The labels that are not `needed` later are summed over."""
    a, b = a.summed_but([*needed, *b.labels]), b.summed_but([*needed, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in b.labels if label in a.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    leading, depth = a.sizes(batch), math.prod(a.sizes(inner))
    # A plain matrix takes any leading dimensions, and leaving them apart keeps their splits.
    row_sizes = [math.prod(a.sizes(rows))] if batch else a.sizes(rows)
    left = a.in_order([*batch, *rows, *inner]).reshape([*leading, *row_sizes, depth])
    right = b.in_order([*batch, *columns, *inner]).reshape([*leading, math.prod(b.sizes(columns)), depth])
    product = apply(Matmul(transposed=True), left, right)
    return _Term(product.reshape([*leading, *a.sizes(rows), *b.sizes(columns)]), [*batch, *rows, *columns])
