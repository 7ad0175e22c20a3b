"""One rule per op, as data: which dimensions of its operands and result are the same thing.

Dimensions that share a *factor* are cut alike. A factor that the result lacks is summed over, so
cutting it leaves a partial sum. A dimension with no factor must be whole on every device.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import MAX_DIMS, Node
from meta_backend.ir.head_ops import head_sizes


class Factor(NamedTuple):
    name: str
    unit: int = 1
    """Elements of the dimension per step of the factor, such as the width of a head."""


Dims = tuple[Factor | None, ...]


class Window(NamedTuple):
    """Along `dim`, result i reads `extent` rows of the first operand, from `i * stride - before` on."""

    dim: int
    extent: int
    stride: int
    before: int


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
    windows: tuple[Window, ...] = ()
    """Dimensions with no factor that can still be cut, given a halo."""


@functools.cache
def _free(rank: int) -> Dims:
    return tuple(Factor(f"d{dim}") for dim in range(rank))


def _free_but(rank: int, whole: int) -> Dims:
    return tuple(None if dim == whole else factor for dim, factor in enumerate(_free(rank)))


def _broadcast(operand: Shape, result: Shape) -> Dims:
    skipped, free = len(result) - len(operand), _free(len(result))
    return tuple(free[skipped + i] if size == result[skipped + i] else None for i, size in enumerate(operand))


def _elementwise(node: Node) -> Rule:
    shape = node.output.shape
    operands = tuple(_broadcast(value.shape, shape) for value in node.inputs)
    return Rule(operands, _free(len(shape)), additive=node.op in ("add", "subtract"))


def _matmul(node: Node) -> Rule:
    batch, rows, inner, columns = node.output.shape[:-2], Factor("rows"), Factor("in"), Factor("out")
    left, right = (_broadcast(value.shape[:-2], batch) for value in node.inputs)
    matrix = (columns, inner) if node.attrs["flipped"] else (inner, columns)
    return Rule(((*left, rows, inner), right + matrix), (*_free(len(batch)), rows, columns))


def _along_one(node: Node) -> Rule:
    """The op works along `dim`, or else the last dimension, and treats the others alike."""
    rank = len(node.output.shape)
    dims = _free_but(rank, node.attrs.get("dim", rank - 1))
    return Rule((dims,) * len(node.inputs), dims, additive=node.op in ("take", "slice") and not node.attrs.get("fill"))


def _pool(node: Node) -> Rule:
    attrs = node.attrs
    window = Window(attrs["dim"], attrs["size"], attrs["stride"], attrs["padding"][0])
    return dataclasses.replace(_along_one(node), windows=(window,))


def _transpose(node: Node) -> Rule:
    dims = _free(len(node.output.shape))
    return Rule((dims,), tuple(dims[dim] for dim in node.attrs["dims"]), additive=True)


def _conv2d(node: Node) -> Rule:
    (x, filters), attrs, batch = node.inputs, node.attrs, Factor("batch")
    out, depth, *taps = filters.shape
    inner, outer, grouped = Factor("in"), Factor("out"), x.shape[1] > depth
    if grouped:
        inner, outer = Factor("groups", depth), Factor("groups", out * depth // x.shape[1])
    windows = tuple(
        Window(2 + side, (taps[side] - 1) * attrs["dilation"][side] + 1, attrs["stride"][side], before)
        for side, (before, _) in enumerate(attrs["padding"])
    )
    operands = (batch, inner, None, None), (outer, None if grouped else inner, None, None)
    return Rule(operands, (batch, outer, None, None), windows=windows)


def _ggml(node: Node) -> Rule:
    """One of ggml's own ops, of which only `free` is known: dimensions that its first operand hands through."""
    dims = tuple(factor if dim in node.attrs["free"] else None for dim, factor in enumerate(_free(MAX_DIMS)))
    return Rule(tuple((None,) * MAX_DIMS if index else dims for index in range(len(node.inputs))), dims)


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
    **dict.fromkeys(("constant", "zeros"), _constant),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"), _elementwise),
    **dict.fromkeys(("greater", "greater_equal", "where", "to_float"), _elementwise),
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos", "erf"), _elementwise),
    **dict.fromkeys(("relu", "gelu_tanh", "gelu", "quick_gelu", "silu"), _elementwise),
    **dict.fromkeys(("tanh", "sigmoid", "elu", "leaky_relu", "snake"), _elementwise),
    **dict.fromkeys(("take", "slice", "max", "softmax"), _along_one),
    "transpose": _transpose,
    "matmul": _matmul,
    "pool": _pool,
    "conv2d": _conv2d,
    "ggml": _ggml,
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
        reach = node.attrs["window"] - 1
        return reach, 0 if node.attrs["causal"] else reach
    return None


def rule_for(node: Node) -> Rule:
    return _RULES[node.op](node)
