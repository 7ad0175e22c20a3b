"""The lowering for a CUDA device. Matmuls go to cuBLAS, with our kernels between them."""

import functools

from meta_backend.backends.cuda import lower_products as products
from meta_backend.backends.cuda import lower_tensors as tensors
from meta_backend.backends.cuda.chains import EXPRESSIONS
from meta_backend.backends.cuda.precision import narrow_to_bf16
from meta_backend.backends.ggml.common import COMMON_OPS
from meta_backend.backends.lowering import Kernels, Lowering, LowerOp
from meta_backend.ir import primitives
from meta_backend.ir.graph import Node, Op, Role, Value
from meta_backend.ir.passes.fusion import fuse_chains, fuse_convolutions, fuse_projections, fuse_residual_norms
from meta_backend.ir.passes.rewriter import Pass
from meta_backend.ir.primitives import fused

_OPS: dict[type[Op], LowerOp] = {
    **COMMON_OPS,
    fused.AddNorm: tensors.add_norm,
    fused.Chain: tensors.chain,
    fused.FusedConv: products.stored_conv,
    fused.Projections: products.projections,
    primitives.Attention: products.attention,
    primitives.Lookup: tensors.lookup,
    primitives.Matmul: products.matmul,
    primitives.Norm: tensors.norm,
    primitives.Pool: tensors.pool,
    primitives.Reduce: tensors.reduce,
    primitives.Rope: tensors.rope,
    primitives.Scan: tensors.scan,
    primitives.Slice: tensors.slice_,
    primitives.Transpose: tensors.transpose,
    primitives.Zeros: tensors.zeros,
}


def _supports(node: Node) -> bool:
    op = node.op
    if isinstance(op, primitives.Elementwise):
        return op.function in EXPRESSIONS
    if isinstance(op, primitives.Conv):
        return node.inputs[1].role is Role.FILTER and len(node.output.shape) == 2
    return type(op) in _OPS or isinstance(op, primitives.Cast | fused.MixedPrecision)


def _passes(kernels: Kernels) -> list[Pass]:
    def cublas_mode(matrix: Value) -> str | None:
        return kernels[matrix].cublas if matrix in kernels else "f32"

    return [
        functools.partial(fuse_projections, kernel_of=cublas_mode),
        fuse_convolutions,
        fuse_residual_norms,
        fuse_chains,
        functools.partial(narrow_to_bf16, bf16_weights={each for each in kernels if cublas_mode(each) == "bf16"}),
    ]


CUDA_LOWERING = Lowering(_OPS, _supports, _passes)
