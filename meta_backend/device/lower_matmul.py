"""Matmuls as ggml nodes, each through the kernel that its weight was stored for."""

import math

from meta_backend.device.builder import Builder
from meta_backend.device.fusion import Projections
from meta_backend.device.weights import engine_of
from meta_backend.graph.dtypes import F32
from meta_backend.graph.ir import Node, Value
from meta_backend.native import blas, ggml
from meta_backend.native.ggml import Pointer, gg
from meta_backend.native.kernels import BlasJob, MatmulJob, PackJob, library

_BLAS_PANEL_ROWS = 512
_FLOAT_BYTES = 4


def lower_linear(b: Builder, node: Node) -> Pointer:
    """For a weight that is a ggml tensor. One that was computed, not stored, goes to BLAS."""
    x, weight = node.inputs
    tokens, (rows, depth) = math.prod(x.shape[:-1]), weight.shape
    stored = b.weights.get(weight)
    if stored and stored.kernel and stored.kernel.name != "blas":
        product = gg.mul_mat(b.ctx, b.tensors[weight], b.reshape(b.tensors[x], (tokens, depth)))
        return b.reshape(product, node.output.shape)

    panel_rows = min(_BLAS_PANEL_ROWS, rows)
    job = BlasJob(blas.sgemm_address(), tokens=tokens, depth=depth, rows=rows, panel_rows=panel_rows)
    job.row_bytes = weight.dtype.nbytes((depth,))
    if weight.dtype != F32:
        job.to_float = ggml.to_float_function(weight.dtype.ggml_type)
    job.scratch = b.backend.scratch(panel_rows * depth * _FLOAT_BYTES if job.to_float else 0)
    return b.native("blas_matmul", job, node.output.shape, weight=b.tensors[weight], x=b.tensors[x])


def lower_projections(b: Builder, fused: Projections) -> None:
    """For weights in panels."""
    x, first_weight = fused.linears[0].inputs
    kernel = b.weights[first_weight].kernel
    engine = kernel and engine_of(kernel)
    assert engine
    job = MatmulJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1], n_parts=len(fused.linears))
    job.gated, job.scratch = bool(fused.gated), b.backend.scratch(library().mb_matmul_scratch(engine))
    for part, node in zip(job.parts, fused.linears, strict=False):
        weight = node.inputs[1]
        part.panels, part.type, part.rows = b.weights[weight].address, weight.dtype.ggml_type, weight.shape[0]

    outputs = [fused.gated] if fused.gated else [node.output for node in fused.linears]
    sizes = [math.prod(output.shape) for output in outputs]
    joined = b.native("matmul", job, (sum(sizes),), packed=_packed(b, x, engine))
    for index, output in enumerate(outputs):
        piece = gg.view_1d(b.ctx, joined, sizes[index], sum(sizes[:index]) * _FLOAT_BYTES) if sizes[1:] else joined
        b.define(output, b.reshape(piece, output.shape))
        b.link(job.parts[index], "out", piece)


def _packed(b: Builder, x: Value, engine: Pointer) -> Pointer:
    """`x` in an engine's format, made once for all its users."""
    if (x, engine) not in b.packed:
        job = PackJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1])
        words = library().mb_packed_bytes(engine, job.tokens, job.depth) // _FLOAT_BYTES
        b.packed[x, engine] = b.native("pack", job, (words,), x=b.tensors[x])
    return b.packed[x, engine]
