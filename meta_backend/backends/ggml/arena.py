"""Estimates the arena that a program needs under `GGML_LOWERING`. Importing this loads no native code."""

from collections.abc import Hashable

from meta_backend.backends.ggml.common import query_blocks
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import Attention, Conv, Elementwise, Lookup, Matmul, Reduce, Rope, Slice
from meta_backend.sharding.program import Access, Compute, Program, accesses_of

# ggml's allocator never moves a tensor, so the gaps between live ones are lost.
_FRAGMENTATION = 1.25
_ONE_KERNEL = frozenset(("add", "subtract", "multiply", "divide", "silu", "gelu", "sigmoid", "tanh", "exp", "sqrt"))
_SELECTING = frozenset(("maximum", "minimum", "where"))
# The blocks of scores that are alive at once. A softmax that hides keys takes several ops.
_PLAIN_SCORES, _MASKED_SCORES = 1, 4


def arena_bytes(program: Program) -> int:
    """The plan's tensors, the copies and scores that the lowering adds to them, and the allocator's gaps."""
    accesses: list[Access] = []
    for step in program.steps:
        if isinstance(step, Compute):
            accesses += [Access(node.inputs, node.outputs, _temporary_bytes(node)) for node in step.nodes]
        else:
            accesses += accesses_of(step)
    return int((program.peak_bytes(accesses) + _shared_bias_bytes(program)) * _FRAGMENTATION)


def _temporary_bytes(node: Node) -> int:
    """What the ggml ops of one node need beside its operands and its result."""
    op, result = node.op, node.output.nbytes
    if isinstance(op, Attention):
        return _attention_bytes(node, op)
    if isinstance(op, Elementwise) and op.function in _SELECTING:
        return 5 * result  # both candidates, a table of the two, and the indices
    if isinstance(op, Elementwise):
        return 0 if op.function in _ONE_KERNEL else result
    if isinstance(op, Rope | Lookup):
        return 2 * result
    if isinstance(op, Slice):
        return _slice_bytes(node, op)
    if isinstance(op, Conv):
        is_direct = len(op.stride) == 2 and op.groups(node) == 1 and all(a >= b for a, b in op.padding)
        return 0 if is_direct else 2 * node.inputs[0].nbytes + result
    if isinstance(op, Matmul) and not op.is_linear(node):
        return node.inputs[1].nbytes
    if isinstance(op, Reduce) and op.dim < len(node.inputs[0].shape) - 1:
        return node.inputs[0].nbytes  # ggml sums only rows
    return 0


def _slice_bytes(node: Node, op: Slice) -> int:
    """Operands are joined two at a time, and so are the runs that are then taken from them."""
    if op.is_join(node):
        return node.output.nbytes if len(node.inputs) > 2 else 0
    joined = sum(value.nbytes for value in node.inputs) if len(node.inputs) > 1 else 0
    is_upsampling = all(run.step == 0 for run in op.runs) and not joined
    return joined + (node.output.nbytes if len(op.runs) > 1 and not is_upsampling else 0)


def _attention_bytes(node: Node, op: Attention) -> int:
    """Keys and values are copied head by head, and the results of the blocks of queries are joined."""
    query, key, value = node.inputs[:3]
    batch, _, heads, _ = query.shape
    blocks = (min(query_blocks(query, span).step, span.queries) * span.keys for span in op.spans)
    scores = F32.nbytes((batch, heads, max(blocks, default=0)))
    copies = _MASKED_SCORES if op.extras or op.causal or op.window else _PLAIN_SCORES
    return key.nbytes + value.nbytes + node.output.nbytes + copies * scores


def _shared_bias_bytes(program: Program) -> int:
    """The biases that depend on a key's distance from its query are made once, and kept for all the layers."""
    biases: dict[Hashable, int] = {}
    for node in program.nodes:
        if not isinstance(op := node.op, Attention):
            continue
        table = op.named(node.inputs).get("relative_bias")
        for span in op.spans:
            square = span._replace(first_key=0)
            if table:
                biases[table, square] = F32.nbytes((table.shape[1], span.queries, span.keys))
            if op.causal or op.window:
                biases[op.reach, square] = F32.nbytes((span.queries, span.keys))
    return sum(biases.values())
