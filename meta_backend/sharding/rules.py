"""One rule per op, as data: which dimensions of its operands and result are the same thing.

Dimensions that share a *factor* are cut alike. A factor that the result lacks is summed over, so
cutting it leaves a partial sum. A dimension with no factor must be whole on every device.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_backend.graph.dtypes import Shape
from meta_backend.graph.ir import Node


class Factor(NamedTuple):
    name: str
    unit: int = 1
    """Elements of the dimension per step of the factor, such as the width of a head."""


Dims = tuple[Factor | None, ...]


@dataclass(frozen=True)
class Rule:
    operands: tuple[Dims, ...]
    result: Dims
    anchor: int | None = None
    """An operand that is used where it lies: a repacked or quantized weight cannot move."""
    additive: bool = False
    """Applied to partial sums, the op gives a partial sum."""
    cuts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Factors that may be cut only at these positions."""


@functools.cache
def _free(rank: int) -> Dims:
    return tuple(Factor(f"d{dim}") for dim in range(rank))


def _elementwise(node: Node) -> Rule:
    shape = node.output.shape
    result = _free(len(shape))

    def aligned(operand: Shape) -> Dims:
        skipped = len(shape) - len(operand)
        return tuple(result[skipped + i] if size == shape[skipped + i] else None for i, size in enumerate(operand))

    return Rule(tuple(aligned(value.shape) for value in node.inputs), result, additive=node.op == "add")


def _linear(node: Node) -> Rule:
    batch, inner, outer = _free(len(node.output.shape) - 1), Factor("in"), Factor("out")
    return Rule(((*batch, inner), (outer, inner)), (*batch, outer), anchor=1)


def _embedding(node: Node) -> Rule:
    batch, width = _free(len(node.output.shape) - 1), Factor("width")
    return Rule((batch, (Factor("table_rows"), width)), (*batch, width), anchor=1)


def _rms_norm(node: Node) -> Rule:
    dims = (*_free(len(node.output.shape) - 1), None)
    return Rule((dims, (None,)), dims)


def _sum(node: Node) -> Rule:
    dims, summed = _free(len(node.inputs[0].shape)), node.attrs["dim"]
    return Rule((dims,), dims[:summed] + dims[summed + 1 :], additive=True)


def _reshape(node: Node) -> Rule:
    """Two dimensions with equally many elements outside them can be cut at the same fractions."""
    before, after = node.inputs[0].shape, node.output.shape
    operand: list[Factor | None] = [None] * len(before)
    result: list[Factor | None] = [None] * len(after)
    for i, j in itertools.product(range(len(before)), range(len(after))):
        steps = math.gcd(before[i], after[j])
        if steps > 1 and 0 not in before and math.prod(before[:i]) == math.prod(after[:j]):
            operand[i], result[j] = Factor(f"d{i}", before[i] // steps), Factor(f"d{i}", after[j] // steps)
    return Rule((tuple(operand),), tuple(result), additive=True)


def _attention(node: Node) -> Rule:
    rows, heads = Factor("sequences"), node.inputs[3].shape[1]
    states = (rows, Factor("heads", node.output.shape[1] // heads))
    boundaries = tuple(itertools.accumulate(node.attrs["lengths"], initial=0))
    return Rule((states, states, states, (None, Factor("heads")), (rows,)), states, cuts={rows.name: boundaries})


def _constant(node: Node) -> Rule:
    return Rule((), (None,) * len(node.output.shape))


_RULES: dict[str, Callable[[Node], Rule]] = {
    "constant": _constant,
    "add": _elementwise,
    "multiply": _elementwise,
    "relu": _elementwise,
    "gelu_tanh": _elementwise,
    "linear": _linear,
    "embedding": _embedding,
    "rms_norm": _rms_norm,
    "sum": _sum,
    "reshape": _reshape,
    "attention": _attention,
}


def rule_for(node: Node) -> Rule:
    return _RULES[node.op](node)
