"""Keeps in BF16 the tensors that only BF16 kernels read, so that no pass over memory is spent on converting them.

The residual stream, norms' sums, the softmax and all reductions stay F32.
"""

import dataclasses
from collections.abc import Collection

from meta_backend.ir.dtypes import BF16, F32, is_float32
from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.primitives import Attention, Cast, Norm, Reshape, Rope, Slice, Transpose
from meta_backend.ir.primitives.fused import AddNorm, Chain, MixedPrecision, Projections, Step

FLASH_WIDTHS = (64, 128)


def narrow_to_bf16(graph: Graph, bf16_weights: Collection[Value]) -> Graph:
    """`bf16_weights` are the matrices whose kernels take their activations in BF16."""
    narrow_reads, only_narrow = _find_narrow_uses(graph, bf16_weights)
    nodes: list[Node] = []
    narrowed: dict[Value, Value] = {}

    def in_bf16(value: Value) -> Value:
        if value not in narrowed:
            narrowed[value] = Value(value.shape, BF16)
            nodes.append(Node(Chain((Step(Cast(BF16), (0,), BF16),)), (value,), (narrowed[value],)))
        return narrowed[value]

    for node in graph.nodes:
        count = narrow_reads.get(node, 0)
        inputs = (*map(in_bf16, node.inputs[:count]), *node.inputs[count:])
        for value in _narrowable_results(node, reads_bf16=count > 0):
            if value in only_narrow:
                narrowed[value] = Value(value.shape, BF16)
        outputs = tuple(narrowed.get(value, value) for value in node.outputs)
        op = node.op
        if isinstance(op, Chain) and outputs != node.outputs:
            op = Chain((*op.steps, Step(Cast(BF16), (len(inputs) + len(op.steps) - 1,), BF16)))
        elif not _is_move(node) and (count or outputs != node.outputs):
            op = MixedPrecision(op, tuple(value.dtype for value in outputs))
        nodes.append(Node(op, inputs, outputs))
    return dataclasses.replace(graph, nodes=nodes)


def _find_narrow_uses(graph: Graph, bf16_weights: Collection[Value]) -> tuple[dict[Node, int], set[Value]]:
    """How many leading operands each node reads in BF16, and the values that nothing reads otherwise."""
    narrow_reads: dict[Node, int] = {}
    read_narrow, read_wide = set[Value](), set(graph.outputs)
    for node in reversed(graph.nodes):
        is_result_narrow = all(value in read_narrow and value not in read_wide for value in node.outputs)
        if isinstance(node.op, Projections) and node.inputs[1] in bf16_weights:
            narrow_reads[node] = 1
        elif is_result_narrow and _is_move(node):
            narrow_reads[node] = len(node.inputs)
        elif is_result_narrow and _fits_flash_attention(node):
            narrow_reads[node] = 3
        count = narrow_reads.get(node, 0)
        read_narrow.update(node.inputs[:count])
        read_wide.update(node.inputs[count:])
    return narrow_reads, read_narrow - read_wide


def _is_move(node: Node) -> bool:
    """Whether it works alike on any type. 16-bit tensors can be padded only with zeros."""
    op = node.op
    return (isinstance(op, Reshape | Transpose) or (isinstance(op, Slice) and not op.fill)) and is_float32(
        node.output.dtype
    )


def _fits_flash_attention(node: Node) -> bool:
    if not isinstance(node.op, Attention):
        return False
    operands = node.op.named(node.inputs)
    has_row_mask = "mask" in operands and operands["mask"].shape[2] > 1
    width, value_width = operands["query"].shape[3], operands["value"].shape[3]
    return width == value_width and width in FLASH_WIDTHS and not has_row_mask and "relative_keys" not in operands


def _narrowable_results(node: Node, reads_bf16: bool) -> tuple[Value, ...]:
    """Those that its kernel can write in BF16."""
    op = node.op
    if isinstance(op, Chain):
        return node.outputs if node.output.dtype is F32 else ()
    if isinstance(op, Norm | AddNorm | Rope):
        return node.outputs[-1:]
    return node.outputs if reads_bf16 else ()
