"""The lowering for a CPU, which has a kernel for nearly every primitive."""

import functools

from meta_backend.backends.cpu import lower_images as images
from meta_backend.backends.cpu import lower_products as products
from meta_backend.backends.cpu import lower_tensors as tensors
from meta_backend.backends.cpu.kernels import library
from meta_backend.backends.ggml.common import COMMON_OPS
from meta_backend.backends.lowering import Kernels, Lowering, LowerOp
from meta_backend.ir import primitives
from meta_backend.ir.graph import Node, Op, Role
from meta_backend.ir.passes import fusion
from meta_backend.ir.passes.channels_last import move_channels_last
from meta_backend.ir.passes.rematerialization import rematerialize_deviations
from meta_backend.ir.passes.rewriter import Pass
from meta_backend.ir.primitives import fused

_OPS: dict[type[Op], LowerOp] = {
    **COMMON_OPS,
    fused.Chain: tensors.chain,
    fused.FusedConv: products.stored_conv,
    fused.ImageConv: images.image_conv,
    fused.LinearSum: products.linear_sum,
    fused.Projections: products.projections,
    fused.Sum: tensors.sum_,
    primitives.Attention: products.attention,
    primitives.Conv: products.blas_conv,
    primitives.Lookup: tensors.lookup,
    primitives.Matmul: products.matmul,
    primitives.Norm: tensors.norm,
    primitives.Pool: tensors.pool,
    primitives.Reduce: tensors.pool,
    primitives.Rope: tensors.rope,
    primitives.Scan: tensors.scan,
    primitives.Slice: tensors.slice_,
    primitives.Transpose: tensors.transpose,
    primitives.Zeros: tensors.zeros,
}


@functools.cache
def _has_step(function: str) -> bool:
    return library().mb_chain_code(function.encode()) >= 0


def _supports(node: Node) -> bool:
    op = node.op
    if isinstance(op, primitives.Elementwise):
        return _has_step(op.function)
    if isinstance(op, primitives.Conv):
        is_stored_signal = node.inputs[1].role is Role.FILTER and len(node.output.shape) == 2
        return is_stored_signal or (len(op.stride) == 2 and not op.channels_last)
    return type(op) in _OPS or isinstance(op, primitives.Cast)


def _passes(kernels: Kernels) -> list[Pass]:
    engines = {weight: kernel.engine for weight, kernel in kernels.items()}
    return [
        functools.partial(fusion.fuse_linear_sums, kernel_of=engines.get),
        functools.partial(fusion.fuse_projections, kernel_of=engines.get),
        fusion.fuse_convolutions,
        fusion.fuse_epilogues,
        fusion.fuse_sums,
        fusion.fuse_chains,
    ]


CPU_LOWERING = Lowering(_OPS, _supports, _passes, [rematerialize_deviations, move_channels_last])
