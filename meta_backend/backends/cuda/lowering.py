"""The lowering for a CUDA device. NVIDIA's libraries do most products, with kernels that we write between them."""

import functools
from collections.abc import Hashable

from meta_backend.backends.cuda import lower_convolutions as convolutions
from meta_backend.backends.cuda import lower_products as products
from meta_backend.backends.cuda import lower_tensors as tensors
from meta_backend.backends.cuda.expressions import EXPRESSIONS
from meta_backend.backends.cuda.lower_attention import attention
from meta_backend.backends.cuda.matmul_fusion import fuse_bias_and_gelu, multiply_without_joining
from meta_backend.backends.cuda.precision import narrow_operands
from meta_backend.backends.cuda.rewrites import simplify_for_loops
from meta_backend.backends.ggml.common import COMMON_OPS
from meta_backend.backends.lowering import Kernels, Lowering, LowerOp
from meta_backend.ir import primitives
from meta_backend.ir.graph import Node, Op, Role, Value
from meta_backend.ir.passes.channels_last import move_channels_last
from meta_backend.ir.passes.fusion import fuse_convolutions, fuse_projections
from meta_backend.ir.passes.loop_fusion import FUSIBLE, fuse_loops
from meta_backend.ir.passes.rewriter import Pass
from meta_backend.ir.primitives import fused
from meta_backend.ir.primitives.scaling import WeightScales

_OPS: dict[type[Op], LowerOp] = {
    **COMMON_OPS,
    WeightScales: products.weight_scales,
    fused.FusedConv: convolutions.signal_conv,
    fused.Fusion: tensors.fusion,
    fused.JoinedLinear: products.joined_linear,
    fused.PatchConv: convolutions.image_conv,
    fused.Projections: products.projections,
    primitives.Attention: attention,
    primitives.Lookup: tensors.lookup,
    primitives.Matmul: products.matmul,
    primitives.Pool: tensors.pool,
    primitives.Scan: tensors.scan,
    primitives.Slice: tensors.view,
}


def _supports(node: Node) -> bool:
    op = node.op
    if isinstance(op, primitives.Elementwise):
        return op.function in EXPRESSIONS
    if type(op) is primitives.Conv:
        return node.inputs[1].role is Role.FILTER and len(node.output.shape) == 2
    return type(op) in _OPS or isinstance(op, (*FUSIBLE, primitives.Reduce, fused.ImageConv, fused.MixedPrecision))


def _passes(kernels: Kernels) -> list[Pass]:
    def cublas_kernel(matrix: Value) -> Hashable:
        if matrix not in kernels:
            return "computed"
        return kernels[matrix].cublas and (kernels[matrix], matrix.dtype)

    def can_gate(linear: Node) -> bool:
        x, weight = linear.inputs
        return products.decodes_on_the_way(x, weight, kernels.get(weight))

    def is_bf16(matrix: Value) -> bool:
        return matrix in kernels and kernels[matrix].cublas == "bf16"

    return [
        simplify_for_loops,
        functools.partial(fuse_projections, kernel_of=cublas_kernel, can_gate=can_gate),
        functools.partial(multiply_without_joining, is_bf16=is_bf16),
        functools.partial(fuse_bias_and_gelu, is_bf16=is_bf16),
        fuse_convolutions,
        functools.partial(narrow_operands, kernels=kernels),
        fuse_loops,
    ]


CUDA_LOWERING = Lowering(_OPS, _supports, _passes, [move_channels_last])
