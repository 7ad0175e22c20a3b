"""A CPU's matmuls, convolutions and attention."""

import ctypes
import math
from collections.abc import Sequence

from meta_backend.backends import jobs
from meta_backend.backends.cpu import blas, kernels, lower_images
from meta_backend.backends.cpu.epilogues import set_epilogue
from meta_backend.backends.cpu.kernels import library
from meta_backend.backends.cpu.native import CpuBuilder, native, native_node
from meta_backend.backends.ggml import common
from meta_backend.backends.matmul_kernels import ON_CPU
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, is_float32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Attention, Conv, Matmul
from meta_backend.ir.primitives.fused import FusedConv, LinearSum, Projections

_BLAS_PANEL_ROWS = 512
# A thread lays the keys out again for each block of queries. Both sizes are whole tiles in every build.
_FEWEST_QUERIES, _MOST_QUERIES = 48, 768


def matmul(b: CpuBuilder, node: Node, op: Matmul) -> Pointer:
    """Of computed matrices, or by a weight that is not in panels."""
    if not op.is_linear(node):
        return _batched_matmul(b, node, op)
    stored = b.weights.get(node.inputs[1])
    if stored and stored.kernel and stored.kernel.name not in ("blas", ON_CPU):
        return _ggml_linear(b, node)
    return _blas_linear(b, node)


def _batched_matmul(b: CpuBuilder, node: Node, op: Matmul) -> Pointer:
    *batches, rows, columns = (1, 1, 1, *node.output.shape)[-KERNEL_RANK:]
    job = kernels.BatchedJob(blas.sgemm_address(), rows=rows, columns=columns, depth=node.inputs[0].shape[-1])
    job.batches, job.transposed = tuple(batches), op.transposed
    job.strides = tuple(s for value in node.inputs for s in jobs.strides_of((1, 1, 1, *value.shape)[-KERNEL_RANK:])[:2])
    return native_node(b, "batched_matmul", job, node, "a", "b")


def _ggml_linear(b: CpuBuilder, node: Node) -> Pointer:
    product, (x, weight) = common.linear(b, node), node.inputs
    if not common.loses_nan(b, node):
        return product
    job = kernels.KeepNanJob(tokens=math.prod(x.shape[:-1]), depth=x.shape[-1], rows=weight.shape[0])
    restored = b.context.custom_in_place(kernels.op_address("keep_nan"), job, product, [b.tensors[x]])
    b.link(job, "x", b.tensors[x])
    b.link(job, "out", restored)
    return restored


def _blas_linear(b: CpuBuilder, node: Node) -> Pointer:
    x, weight = node.inputs
    tokens, (rows, depth) = math.prod(x.shape[:-1]), weight.shape
    panel_rows = min(_BLAS_PANEL_ROWS, rows)
    job = kernels.BlasJob(blas.sgemm_address(), tokens=tokens, depth=depth, rows=rows, panel_rows=panel_rows)
    job.row_bytes = weight.dtype.nbytes((depth,))
    if not is_float32(weight.dtype):
        job.to_float = ggml.to_float_function(weight.dtype.ggml_type)
    job.scratch = b.backend.scratch(F32.nbytes((panel_rows, depth)) if job.to_float else 0)
    return native_node(b, "blas_matmul", job, node, "x", "weight")


def projections(b: CpuBuilder, node: Node, op: Projections) -> None:
    """For weights in panels."""
    _, weights, _ = op.split(node.inputs)
    if not op.gate and all(map(lower_images.suits_convolution, weights)):
        lower_images.projections_as_convs(b, node, op)
    else:
        _projections_by_engine(b, node, op)


def _projections_by_engine(b: CpuBuilder, node: Node, op: Projections) -> None:
    """The results lie one after another in one tensor."""
    x, weights, extras = op.split(node.inputs)
    job = _matmul_job(b, x, weights)
    job.gate = jobs.ACTIVATION_CODES[op.gate] if op.gate else 0

    job.n_epilogues, read = len(op.epilogues), []
    for target, epilogue, operands, output in zip(job.epilogues, op.epilogues, extras, node.outputs, strict=False):
        read += set_epilogue(b, target, epilogue, operands, output)

    sizes = [math.prod(output.shape) for output in node.outputs]
    joined = native(b, "matmul", job, Value((sum(sizes),), F32), read, packed=_packed(b, x, job.engine))
    for index, output in enumerate(node.outputs):
        offset = F32.nbytes((sum(sizes[:index]),))
        piece = gg.view_1d(b.ctx, joined, sizes[index], offset) if sizes[1:] else joined
        b.define(output, b.reshape(piece, output.shape))
        b.link(job.parts[index], "out", piece)


def linear_sum(b: CpuBuilder, node: Node, op: LinearSum) -> Pointer:
    """The second product is added to the first one's sums while they are in the cache."""
    ((x, weight), (other_x, other_weight)), extras = op.split(node.inputs)
    job, addend = _matmul_job(b, x, [weight]), _matmul_job(b, other_x, [other_weight])
    job.addend = ctypes.cast(ctypes.pointer(addend), ctypes.c_void_p)
    job.n_epilogues = 1
    read = set_epilogue(b, job.epilogues[0], op.epilogue, extras, node.output)
    other_packed = _packed(b, other_x, job.engine)
    out = native(b, "matmul", job, node.output, [*read, other_packed], packed=_packed(b, x, job.engine))
    b.link(addend, "packed", other_packed)
    b.link(job.parts[0], "out", out)
    return out


def _matmul_job(b: CpuBuilder, x: Value, weights: Sequence[Value]) -> kernels.MatmulJob:
    kernel = b.weights[weights[0]].kernel
    assert kernel and kernel.engine
    engine = kernels.engine_address(kernel.engine)
    job = kernels.MatmulJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1], n_parts=len(weights))
    job.scratch = b.backend.scratch(library().mb_matmul_scratch(engine))
    for part, weight in zip(job.parts, weights, strict=False):
        part.panels, part.type, part.rows = b.weights[weight].address, weight.dtype.ggml_type, weight.shape[0]
    return job


def _packed(b: CpuBuilder, x: Value, engine: Pointer | None) -> Pointer:
    """`x` in an engine's format, made once for all its users."""
    if (x, engine) not in b.shared:
        job = kernels.PackJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1])
        words = library().mb_packed_bytes(engine, job.tokens, job.depth) // F32.block_bytes
        b.shared[x, engine] = native(b, "pack", job, Value((words,), F32), x=b.tensors[x])
    return b.shared[x, engine]


def stored_conv(b: CpuBuilder, node: Node, op: FusedConv) -> Pointer:
    job = kernels.ConvJob(**jobs.conv_settings(node, op))
    job.scratch = b.backend.scratch(library().mb_conv_scratch((job.taps - 1) * job.dilation))
    return native_node(b, "conv", job, node, "x", "panels", *op.extras)


def blas_conv(b: CpuBuilder, node: Node, op: Conv) -> Pointer:
    """Of images that have their channels first: in groups, or by filters that are computed."""
    (x, weight), shape, groups = node.inputs, node.output.shape, op.groups(node)
    job = kernels.Conv2dJob(blas.sgemm_address(), batch=shape[0], groups=groups, filters=shape[1] // groups)
    job.channels, job.image, job.result, job.taps = weight.shape[1], x.shape[2:], shape[2:], weight.shape[2:]
    job.stride, job.dilation, job.before = op.stride, op.dilation, tuple(before for before, _ in op.padding)
    job.scratch = b.backend.scratch(library().mb_conv2d_scratch())
    return native_node(b, "conv2d", job, node, "x", "weight")


def attention_job(node: Node, op: Attention, threads: int) -> kernels.AttentionJob:
    """With blocks of queries that are as large as still leaves each thread several."""
    batch, queries, heads, _ = node.output.shape
    share = batch * heads * queries // (4 * threads) if threads > 1 else _MOST_QUERIES
    most_queries = min(max(share // _FEWEST_QUERIES, 1) * _FEWEST_QUERIES, _MOST_QUERIES)
    blocks = list(jobs.query_blocks(op, most_queries))
    return kernels.AttentionJob(
        blocks=kernels.array_of(kernels.AttentionBlock, blocks),
        n_blocks=len(blocks),
        most_queries=max(block[1] for block in blocks),
        batch=batch,
        heads=heads,
        **jobs.attention_settings(node, op),
    )


def attention(b: CpuBuilder, node: Node, op: Attention) -> Pointer:
    job = attention_job(node, op, b.backend.threads)
    job.scratch = b.backend.scratch(library().mb_attention_scratch(ctypes.byref(job)))
    return native_node(b, "attention", job, node, "query", "key", "value", *op.extras)
