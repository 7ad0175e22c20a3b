"""Gives the tensor cores their operands in 16 or 8 bits, by adding casts that the loops before them then take in.

Only what a matmul, a convolution or an attention reads or writes is narrow. All other arithmetic is F32, as are sums
and the residual stream. F16 and the 8-bit types have too little range for activations, so those are scaled into it.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from meta_backend.backends.cuda.attention_tiles import HEAD_ALIGNMENT, MOST_HEAD_WIDTH
from meta_backend.backends.lowering import Kernels
from meta_backend.backends.matmul_kernels import CUBLAS_OPERANDS
from meta_backend.ir.dtypes import BF16, F8, F16, F32, I32, DType
from meta_backend.ir.graph import Graph, Node, Op, Value, make_node
from meta_backend.ir.passes.cleanup import remove_dead_code
from meta_backend.ir.passes.loop_fusion import is_view, lanes_for
from meta_backend.ir.primitives import (
    Attention,
    Cast,
    Constant,
    Elementwise,
    Norm,
    Reduce,
    Reshape,
    Rope,
    Slice,
    Transpose,
)
from meta_backend.ir.primitives.fused import ImageConv, JoinedLinear, MixedPrecision, PatchConv, Projections
from meta_backend.ir.primitives.layout import padded_runs
from meta_backend.ir.primitives.scaling import LEAST_SCALE, Quantize, WeightScales

MOST_QUANTIZED_THREADS = 8192
"""The widest row that Quantize takes has work for this many threads."""
# cuDNN writes an F16 convolution's sums in F16 too, so its operand must leave room for them.
_IMAGE_PEAK = 8.0


def can_quantize_rows(width: int) -> bool:
    return width // lanes_for(width) <= MOST_QUANTIZED_THREADS


def narrow_operands(graph: Graph, kernels: Kernels) -> Graph:
    """Also turns each ImageConv into a PatchConv."""
    narrower = _Narrower(graph, kernels)
    for node in graph.nodes:
        narrower.add(node)
    return remove_dead_code(dataclasses.replace(graph, nodes=narrower.nodes))


class _Narrower:
    """Writes the new graph. Every value of the old one is still defined in it, in F32."""

    def __init__(self, graph: Graph, kernels: Kernels) -> None:
        self.nodes: list[Node] = []
        self._kernels = kernels
        self._is_rounding = any(not kernel.is_exact(weight.dtype) for weight, kernel in kernels.items())
        self._needs_f32 = self._find_wide_values(graph)
        self._in_bf16: dict[Value, Value] = {}
        self._scaled: dict[tuple[Value, DType, bool], tuple[Value, Value]] = {}

    def add(self, node: Node) -> None:
        op = node.op
        if isinstance(op, ImageConv):
            self._convolve(node, op)
        elif self._operand_type(node) is F32:
            self.nodes.append(node)
            if is_view(node) and node.inputs[0] in self._in_bf16:
                self._in_bf16[node.output] = self._apply(op, self._in_bf16[node.inputs[0]])
        elif isinstance(op, Projections):
            self._project(node, op)
        elif isinstance(op, JoinedLinear):
            first, weight, second = node.inputs
            # The second product is added to the first, which must not have been rounded.
            (product,) = self._mixed(op, [self._as_bf16(first), weight, self._as_bf16(second)], [F32])
            self._define(node.output, product)
        else:
            self._attend(node)

    def _operand_type(self, node: Node) -> DType:
        """The type in which a node's kernel takes its activations."""
        if isinstance(node.op, Projections | JoinedLinear | ImageConv) and (
            kernel := self._kernels.get(node.inputs[1])
        ):
            return CUBLAS_OPERANDS[str(kernel.cublas)]
        if isinstance(node.op, Attention) and self._is_rounding and "relative_keys" not in node.op.extras:
            return BF16 if node.inputs[0].shape[3] <= MOST_HEAD_WIDTH else F32
        return F32

    def _find_wide_values(self, graph: Graph) -> set[Value]:
        """Those that reach an output, a residual stream or an F32 kernel before anything else would round them."""
        wide, terms = set(graph.outputs), set[Value]()
        for node in reversed(graph.nodes):
            if self._operand_type(node) is not F32:
                wide.update(node.inputs[3:] if isinstance(node.op, Attention) else ())
                continue
            is_sum = node.op == Elementwise("add") and all(x.shape == node.output.shape for x in node.inputs)
            is_stream = is_sum and (node.output in terms or any(x in terms for x in node.inputs))
            passes_on = isinstance(node.op, Elementwise | Norm | Rope | Reshape | Slice | Transpose)
            if not passes_on or is_stream or node.output in wide:
                wide.update(node.inputs)
            if is_sum or (passes_on and node.output in terms and not isinstance(node.op, Elementwise | Norm | Rope)):
                terms.update(node.inputs)
        return wide

    def _apply(self, op: Op, *operands: Value) -> Value:
        self.nodes.append(make_node(op, *operands))
        return self.nodes[-1].outputs[0]

    def _number(self, number: float) -> Value:
        return self._apply(Constant(np.array(number, np.float32)))

    def _as_bf16(self, value: Value) -> Value:
        if value not in self._in_bf16:
            self._in_bf16[value] = self._apply(Cast(BF16), value)
        return self._in_bf16[value]

    def _as_scaled(self, value: Value, dtype: DType, by_row: bool) -> tuple[Value, Value]:
        """`value` over its scales in `dtype`, and those scales."""
        key = value, dtype, by_row
        if key in self._scaled:
            return self._scaled[key]
        if by_row:
            self.nodes.append(node := make_node(Quantize(dtype), value))
            self._scaled[key] = node.outputs[0], node.outputs[1]
        else:
            sizes = self._apply(Reshape((math.prod(value.shape),)), self._apply(Elementwise("abs"), value))
            scale = self._apply(Elementwise("divide"), self._apply(Reduce("max", 0), sizes), self._number(_IMAGE_PEAK))
            scale = self._apply(Elementwise("maximum"), scale, self._number(LEAST_SCALE))
            self._scaled[key] = self._apply(Cast(dtype), self._apply(Elementwise("divide"), value, scale)), scale
        return self._scaled[key]

    def _mixed(self, op: Op, operands: Sequence[Value], types: Sequence[DType]) -> tuple[Value, ...]:
        self.nodes.append(make_node(MixedPrecision(op, tuple(types)), *operands))
        return self.nodes[-1].outputs

    def _define(self, result: Value, narrow: Value, scales: Sequence[Value] = ()) -> None:
        """Let `result` be `narrow` in F32, times the scales."""
        if narrow.dtype is BF16 and not scales:
            self._in_bf16[result] = narrow
        value = self._apply(Reshape(narrow.shape) if narrow.dtype is F32 else Cast(F32), narrow)
        for scale in scales:
            value = self._apply(Elementwise("multiply"), value, scale)
        last = self.nodes.pop()
        self.nodes.append(Node(last.op, last.inputs, (result,)))

    def _project(self, node: Node, op: Projections) -> None:
        (x, weights, extras), dtype = op.split(node.inputs), self._operand_type(node)
        types = [self._product_type(dtype, value) for value in node.outputs]
        if dtype is BF16:
            # cuBLAS takes a bias in the type of the result.
            pairs = [(bias, result) for own, result in zip(extras, types, strict=False) for bias in own]
            biases = [self._as_bf16(bias) if result is BF16 else bias for bias, result in pairs]
            products = self._mixed(op, [self._as_bf16(x), *weights, *biases], types)
            for result, product in zip(node.outputs, products, strict=True):
                self._define(result, product)
            return
        narrow, scale = self._as_scaled(x, dtype, by_row=True)
        products = self._mixed(dataclasses.replace(op, weights_in=dtype), [narrow, *weights], types)
        for result, product, weight in zip(node.outputs, products, weights, strict=True):
            self._define(result, product, [scale, self._apply(WeightScales(dtype), weight)])

    def _product_type(self, factors: DType, result: Value) -> DType:
        if factors in (F16, BF16):
            return F32 if result in self._needs_f32 else factors
        # After 8-bit factors, rounding the product to BF16 adds nothing to speak of.
        return BF16 if factors is F8 else I32

    def _attend(self, node: Node) -> None:
        def aligned(value: Value) -> Value:
            width = value.shape[3]
            if padding := -width % HEAD_ALIGNMENT:
                value = self._apply(Slice(3, padded_runs(0, width + padding, width)), value)
            return self._as_bf16(value)

        (mixed,) = self._mixed(node.op, [*map(aligned, node.inputs[:3]), *node.inputs[3:]], [BF16])
        if mixed.shape != node.output.shape:
            mixed = self._apply(Slice(3, padded_runs(0, node.output.shape[3], mixed.shape[3])), mixed)
        self._define(node.output, mixed)

    def _convolve(self, node: Node, op: ImageConv) -> None:
        (x, filters), dtype = node.inputs, self._operand_type(node)
        if op.plane is not None:
            plane = self._apply(Slice(2, padded_runs(op.plane, op.plane + 1, filters.shape[2])), filters)
            filters = self._apply(Reshape(op.flat(filters).shape), plane)
        filters = self._apply(Transpose((0, 2, 3, 1)), filters)
        conv = PatchConv(op.conv.stride, op.conv.padding, op.conv.dilation, channels_last=True)
        if dtype is F32:
            self.nodes.append(Node(conv, (x, filters), node.outputs))
            return
        x, *scales = (self._as_bf16(x),) if dtype is BF16 else self._as_scaled(x, dtype, by_row=False)
        (y,) = self._mixed(conv, [x, self._apply(Cast(dtype), filters)], [dtype])
        self._define(node.output, y, scales)
