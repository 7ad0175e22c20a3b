"""The general ops for a CPU device: arithmetic that broadcasts, moves, pooling, matmuls and 2-D convolutions."""

import ctypes
from collections.abc import Callable

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu import blas
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.kernels import (
    MAPS,
    BatchedJob,
    Conv2dJob,
    MapJob,
    PoolJob,
    TakeJob,
    TransposeJob,
    library,
)
from meta_backend.backends.ggml.lower_ops import GGML_OPS
from meta_backend.backends.strides import around, broadcast_strides, pooling_of, strides_of
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.graph import MAX_DIMS, Node


def _map(b: Builder, node: Node) -> Pointer:
    if node.op in ("add", "multiply") and all(_ends_alike(value.shape, node.output.shape) for value in node.inputs):
        return GGML_OPS[node.op](b, node)  # which can work in place
    operands = (*node.inputs, *node.inputs[-1:] * 2)[:3]
    sizes, strides = broadcast_strides(node.output.shape, [value.shape for value in operands])
    job = MapJob(sizes=sizes, strides=strides, kind=MAPS[node.op])
    first, second, third = (b.tensors[value] for value in operands)
    return b.native("map", job, node.output.shape, first=first, second=second, third=third)


def _ends_alike(operand: tuple[int, ...], result: tuple[int, ...]) -> bool:
    return operand == result or (len(operand) == 1 and operand == result[-1:])


def _take(b: Builder, node: Node) -> Pointer:
    dim, first, second = node.attrs["dim"], node.inputs[0], node.inputs[-1]
    job = TakeJob(first_size=first.shape[dim], second_size=second.shape[dim], fill=node.attrs["fill"])
    job.outer, job.count, job.inner = around(node.output.shape, dim)
    job.indices = (ctypes.c_int32 * job.count).from_buffer_copy(node.attrs["indices"].tobytes())
    return b.native("take", job, node.output.shape, node.output.dtype, first=b.tensors[first], second=b.tensors[second])


def _transpose(b: Builder, node: Node) -> Pointer:
    (x,), shape = node.inputs, node.output.shape
    sources = [strides_of(x.shape)[dim] for dim in node.attrs["dims"]]
    *outer, last = [d for d in zip(shape, sources, strides_of(shape), strict=True) if d[0] > 1] or [(1, 1, 1)]
    # The kernel tiles its last two dimensions, which should be the innermost of the source and of the result.
    dims = [(1, 0, 0)] * (MAX_DIMS - 1 - len(outer)) + sorted(outer, key=lambda d: d[1] == 1) + [last]
    sizes, reads, writes = zip(*dims, strict=True)
    return b.native("transpose", TransposeJob(None, None, sizes, reads, writes), shape, x.dtype, x=b.tensors[x])


def _pool(b: Builder, node: Node) -> Pointer:
    return b.native("pool", PoolJob(None, None, *pooling_of(node)), node.output.shape, x=b.tensors[node.inputs[0]])


def _matmul(b: Builder, node: Node) -> Pointer:
    (left, right), (*batches, rows, columns) = node.inputs, (1, 1, *node.output.shape)[-MAX_DIMS:]
    job = BatchedJob(blas.sgemm_address(), rows=rows, columns=columns, depth=left.shape[-1])
    job.batches, job.flipped = tuple(batches), node.attrs["flipped"]
    job.strides = tuple(s for value in node.inputs for s in strides_of((1, 1, *value.shape)[-MAX_DIMS:])[:2])
    return b.native("batched_matmul", job, node.output.shape, a=b.tensors[left], b=b.tensors[right])


def _conv2d(b: Builder, node: Node) -> Pointer:
    (x, weight), attrs, shape = node.inputs, node.attrs, node.output.shape
    assert isinstance(b.backend, CpuBackend)
    job = Conv2dJob(
        blas.sgemm_address(), batch=shape[0], channels=weight.shape[1], groups=x.shape[1] // weight.shape[1]
    )
    job.filters, job.image, job.result, job.taps = shape[1] // job.groups, x.shape[2:], shape[2:], weight.shape[2:]
    job.stride, job.dilation, job.before = attrs["stride"], attrs["dilation"], tuple(p[0] for p in attrs["padding"])
    job.scratch = b.backend.scratch(library().mb_conv2d_scratch())
    return b.native("conv2d", job, shape, x=b.tensors[x], weight=b.tensors[weight])


TENSOR_OPS: dict[str, Callable[[Builder, Node], Pointer]] = dict.fromkeys(MAPS, _map)
TENSOR_OPS |= {
    "take": _take,
    "transpose": _transpose,
    "pool": _pool,
    "max": _pool,
    "matmul": _matmul,
    "conv2d": _conv2d,
}
