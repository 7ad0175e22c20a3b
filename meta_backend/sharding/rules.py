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
from meta_backend.graph.head_ops import head_sizes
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
    shared: tuple[int, ...] = ()
    """Operands that every part of the op needs, and that cost less to compute everywhere than to gather."""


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


def _norm(node: Node) -> Rule:
    dims = (*_free(len(node.output.shape) - 1), None)
    return Rule((dims, *[(None,)] * len(node.inputs[1:])), dims)


def _each_head(node: Node) -> Rule:
    """The second operand is as wide as a head: a norm's gain, or for each row a rotation."""
    rows, other = Factor("rows"), node.inputs[1].shape
    dims = (rows, Factor("heads", other[-1]))
    return Rule((dims, (rows, None)[-len(other) :]), dims)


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
    """A step is one key head with its queries. If there is only one, every device has it and some queries."""
    rows, (heads, head_dim, group) = Factor("sequences"), head_sizes(node)
    lone = group == heads > 1
    step = 1 if lone else group
    queries, keys = (rows, Factor("heads", step * head_dim)), (rows, None if lone else Factor("heads", head_dim))
    return Rule(
        (queries, keys, keys, (None, Factor("heads", step)), (rows,), *[(None, None)] * len(node.inputs[5:])),
        queries,
        cuts={rows.name: tuple(itertools.accumulate(node.attrs["lengths"], initial=0))},
        shared=(1, 2) if lone else (),
    )


def _rows(node: Node) -> Rule:
    dims = (None, *_free(len(node.output.shape))[1:])
    return Rule((dims,), dims, additive=True)


def _conv1d(node: Node) -> Rule:
    inner, outer = Factor("in"), Factor("out")
    return Rule(((None, inner), (outer, None, inner)), (None, outer), anchor=1)


def _constant(node: Node) -> Rule:
    return Rule((), (None,) * len(node.output.shape))


_RULES: dict[str, Callable[[Node], Rule]] = {
    "constant": _constant,
    "add": _elementwise,
    "multiply": _elementwise,
    "relu": _elementwise,
    "gelu_tanh": _elementwise,
    "gelu": _elementwise,
    "quick_gelu": _elementwise,
    "silu": _elementwise,
    **dict.fromkeys(("tanh", "sigmoid", "elu", "leaky_relu", "snake"), _elementwise),
    "rows": _rows,
    "conv1d": _conv1d,
    "linear": _linear,
    "embedding": _embedding,
    "rms_norm": _norm,
    "layer_norm": _norm,
    "head_norm": _each_head,
    "rope": _each_head,
    "sum": _sum,
    "reshape": _reshape,
    "attention": _attention,
}


def reach_of(node: Node) -> tuple[int, int] | None:
    """For an op that slides along the first dimension: how many rows before and after its own each result reads."""
    if node.op == "rows":
        return -node.attrs["start"], node.attrs["start"]
    if node.op == "conv1d":
        before = node.attrs["padding"][0]
        return before, (node.inputs[1].shape[1] - 1) * node.attrs["dilation"] - before
    if node.op == "attention" and node.attrs["window"] and len(node.attrs["lengths"]) == 1:
        return node.attrs["window"] - 1, 0
    return None


def rule_for(node: Node) -> Rule:
    return _RULES[node.op](node)
