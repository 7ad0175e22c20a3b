"""A CPU's ops that make one pass over memory."""

import ctypes
import math

from meta_backend.backends import jobs
from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.native import CpuBuilder, native, native_node
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, I32
from meta_backend.ir.graph import Node
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Elementwise, Lookup, Norm, Pool, Reduce, Rope, Scan, Slice, Transpose, Zeros
from meta_backend.ir.primitives.fused import Chain, Sum
from meta_backend.ir.runs import FILL


def chain_job(node: Node, op: Chain, library: ctypes.CDLL) -> kernels.ChainJob:
    sizes, strides = jobs.broadcast_strides(node.output.shape, [value.shape for value in node.inputs])
    job = kernels.ChainJob(sizes=sizes, strides=tuple(strides), n_operands=len(node.inputs), n_steps=len(op.steps))
    job.types = tuple(value.dtype.ggml_type for value in node.inputs)
    job.out_type = node.output.dtype.ggml_type
    for target, step, name in zip(job.steps, op.steps, op.step_names(node.inputs), strict=False):
        target.code, target.operands = library.mb_chain_code(name.encode()), step.operands
        target.parameter = (isinstance(step.op, Elementwise) and step.op.parameter) or 0
    return job


def chain(b: CpuBuilder, node: Node, op: Chain) -> Pointer:
    job, operands = chain_job(node, op, kernels.library()), b.operands(node.inputs)
    out = b.context.custom(kernels.op_address("chain"), job, node.output.shape, operands, node.output.dtype)
    for index, operand in enumerate(operands):
        b.link(job.operands, index, operand)
    b.link(job, "out", out)
    return out


def slice_job(node: Node, op: Slice) -> kernels.SliceJob:
    (outer, _, inner), table = jobs.around(node.output.shape, op.dim), jobs.run_table(op)
    job = kernels.SliceJob(
        runs=kernels.array_of(kernels.SliceRun, table), n_runs=len(op.runs), outer=outer, inner=inner
    )
    job.first_size, job.second_size = node.inputs[0].shape[op.dim], node.inputs[-1].shape[op.dim]
    job.element_bytes, job.fill_bits = node.output.dtype.block_bytes, jobs.fill_bits(node, op)
    return job


def slice_(b: CpuBuilder, node: Node, op: Slice) -> Pointer:
    if not op.is_view(node):
        return native_node(b, "slice", slice_job(node, op), node, "first", "second")
    shape = node.output.shape
    offset = node.output.dtype.nbytes((op.runs[0].start, *shape[op.dim + 1 :]))
    return b.reshape(gg.view_1d(b.ctx, b.tensors[node.inputs[0]], math.prod(shape), offset), shape)


def zeros(b: CpuBuilder, node: Node, op: Zeros) -> Pointer:
    """A slice that is all padding."""
    runs = kernels.array_of(kernels.SliceRun, [(0, FILL, 0), (math.prod(op.shape), FILL, 0)])
    job = kernels.SliceJob(runs=runs, n_runs=1, outer=1, inner=1, element_bytes=op.dtype.block_bytes)
    return native(b, "slice", job, node.output)


def transpose_job(node: Node, op: Transpose) -> kernels.TransposeJob:
    (x,), shape = node.inputs, node.output.shape
    sources = [jobs.strides_of(x.shape)[dim] for dim in op.dims]
    *outer, last = [d for d in zip(shape, sources, jobs.strides_of(shape), strict=True) if d[0] > 1] or [(1, 1, 1)]
    # The kernel tiles its last two dimensions, which should be the innermost of the source and of the result.
    dims = [(1, 0, 0)] * (KERNEL_RANK - 1 - len(outer)) + sorted(outer, key=lambda d: d[1] == 1) + [last]
    sizes, reads, writes = zip(*dims, strict=True)
    return kernels.TransposeJob(sizes=sizes, reads=reads, writes=writes, element_bytes=x.dtype.block_bytes)


def transpose(b: CpuBuilder, node: Node, op: Transpose) -> Pointer:
    return native_node(b, "transpose", transpose_job(node, op), node, "x")


def pool(b: CpuBuilder, node: Node, op: Pool | Reduce) -> Pointer:
    return native_node(b, "pool", kernels.PoolJob(None, None, *jobs.pooling_of(node, op)), node, "x")


def sum_job(node: Node, op: Sum) -> kernels.SumJob:
    shape, (start, stop) = node.inputs[0].shape, op.dims
    return kernels.SumJob(
        outer=math.prod(shape[:start]), length=math.prod(shape[start:stop]), inner=math.prod(shape[stop:])
    )


def sum_(b: CpuBuilder, node: Node, op: Sum) -> Pointer:
    return native_node(b, "sum", sum_job(node, op), node, "x", "centre")


def scan(b: CpuBuilder, node: Node, op: Scan) -> Pointer:
    job = kernels.ScanJob(None, None, *jobs.around(node.output.shape, op.dim))
    job.largest, job.integers = op.function == "max", node.output.dtype is I32
    return native_node(b, "scan", job, node, "x")


def lookup(b: CpuBuilder, node: Node, op: Lookup) -> Pointer:
    ids, table = node.inputs
    held = [edge for run in op.rows(table) for edge in run]
    job = kernels.LookupJob(
        held=kernels.array_of(ctypes.c_int64, held), runs=len(held) // 2, count=math.prod(ids.shape)
    )
    job.width, job.row_bytes = table.shape[1], table.dtype.nbytes(table.shape[1:])
    job.to_float = None if table.dtype is F32 else ggml.to_float_function(table.dtype.ggml_type)
    return native_node(b, "lookup", job, node, "ids", "table")


def norm(b: CpuBuilder, node: Node, op: Norm) -> Pointer:
    *rows, width = node.output.shape
    job = kernels.NormJob(rows=math.prod(rows), width=width, eps=op.eps)
    return native_node(b, "norm", job, node, "x", "gain", "bias")


def rope_job(node: Node, op: Rope) -> kernels.RopeJob:
    (sizes, strides), (x, cos, _) = jobs.rope_strides(node), node.inputs
    return kernels.RopeJob(
        sizes=sizes, strides=strides, width=x.shape[-1], entries=cos.shape[-1], interleaved=op.interleaved
    )


def rope(b: CpuBuilder, node: Node, op: Rope) -> Pointer:
    return native_node(b, "rope", rope_job(node, op), node, "x", "cos", "sin")
