"""A CUDA device's matmuls, convolutions and attention."""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p

import numpy as np

from meta_backend.backends import jobs
from meta_backend.backends.cuda import cuda_conv, cuda_kernels
from meta_backend.backends.cuda.launching import CudaBuilder, blocks_for, launch, result
from meta_backend.backends.ggml import common
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import BF16, F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Attention, Matmul
from meta_backend.ir.primitives.fused import FusedConv, Projections

# Past this many tokens, decoding a weight once for cuBLAS beats decoding it for every 128 tokens.
_MOST_FUSED_TOKENS = 640
_TILE_QUERIES, _ATTENTION_THREADS = 64, 128


def projections(b: CudaBuilder, node: Node, op: Projections) -> None:
    x, *weights = node.inputs
    if all(_decodes_on_the_way(b, x, weight) for weight in weights):
        if not op.gate:
            for _, alike in itertools.groupby(zip(weights, node.outputs, strict=True), lambda pair: pair[0].dtype):
                some_weights, outputs = zip(*alike, strict=True)
                _quantized_matmul(b, x, some_weights, outputs, 0)
            return
        if weights[0].dtype is weights[1].dtype:
            _quantized_matmul(b, x, weights, node.outputs, jobs.ACTIVATION_CODES[op.gate])
            return
    if not op.gate:
        for weight, output in zip(weights, node.outputs, strict=True):
            _cublas_linear(b, x, weight, output)
        return
    gated, count = node.output, math.prod(node.output.shape)
    factors = [_cublas_linear(b, x, weight, Value(gated.shape, gated.dtype)) for weight in weights]
    numbers = jobs.ACTIVATION_CODES[op.gate], gated.dtype is BF16, count
    launch(b, "gate", blocks_for(-(-count // 8)), [*factors, result(b, gated, factors)], *numbers)


def _decodes_on_the_way(b: CudaBuilder, x: Value, weight: Value) -> bool:
    stored = b.weights.get(weight)
    return (
        bool(stored and stored.kernel and stored.kernel.fused)
        and math.prod(x.shape[:-1]) <= _MOST_FUSED_TOKENS
        and weight.shape[1] % cuda_kernels.MATMUL_DEPTH_STEP == 0
        and weight.dtype.nbytes(weight.shape[1:]) % cuda_kernels.MATMUL_ROW_ALIGNMENT == 0
    )


def _quantized_matmul(b: CudaBuilder, x: Value, weights: Sequence[Value], outputs: Sequence[Value], gate: int) -> None:
    (*batch, depth), dtype, stream = x.shape, weights[0].dtype, b.backend.stream
    activations, outs = b.tensors[x], list[Pointer]()
    for value in outputs:  # each names those before, which are written at the same time
        outs.append(result(b, value, [activations, *outs]))
    parts = [
        (weight, value.shape[-1], out, value.dtype is BF16)
        for weight, value, out in zip(b.operands(weights), itertools.cycle(outputs), itertools.cycle(outs))
    ]

    def start() -> None:
        placed = [cuda_kernels.MatmulPart(gg.get_data(w), rows, gg.get_data(out), n) for w, rows, out, n in parts]
        operand = (gg.get_data(activations), math.prod(batch), depth)
        cuda_kernels.quantized_matmul(stream, dtype.name, dtype.nbytes((depth,)), *operand, placed, gate)

    b.launches.append(start)


def _cublas_linear(b: CudaBuilder, x: Value, weight: Value, output: Value) -> Pointer:
    backend, stored = b.backend, b.weights.get(weight)
    mode = (stored and stored.kernel and stored.kernel.cublas) or "f32"
    operands, matrix_type = BF16 if x.dtype is BF16 else F32, weight.dtype if weight.is_packed else F32
    activations, matrix = b.operands([x, weight])
    out, sizes = result(b, output, [activations, matrix]), (math.prod(x.shape[:-1]), *weight.shape)
    if matrix_type is not operands:
        backend.reserve_decoding(operands.nbytes(weight.shape))

    def start() -> None:
        factors = gg.get_data(matrix), matrix_type, gg.get_data(activations), operands
        backend.matmul(mode, *factors, gg.get_data(out), output.dtype, *sizes)

    b.launches.append(start)
    return out


def matmul(b: CudaBuilder, node: Node, op: Matmul) -> None:
    """Of computed matrices, or by a weight whose kernel is ggml's."""
    if not op.is_linear(node):
        _batched_matmul(b, node, op)
        return
    x, weight = node.inputs
    b.define(node.output, common.linear(b, node))
    if common.loses_nan(b, node):
        tensors = b.operands([x, node.output])
        b.placeholder((1,), F32, tensors)  # keeps both alive until the kernel has run
        launch(b, "keep_nan", [math.prod(x.shape[:-1])], tensors, x.shape[-1], weight.shape[0])


def _batched_matmul(b: CudaBuilder, node: Node, op: Matmul) -> None:
    """cuBLAS walks one batch dimension. Two can be walked as one unless an operand is broadcast along just one."""
    backend, operands = b.backend, b.operands(node.inputs)
    tensors = [*operands, result(b, node.output, operands)]
    outer, inner, rows, columns = (1, 1, 1, *node.output.shape)[-KERNEL_RANK:]
    steps = [jobs.strides_of((1, 1, 1, *value.shape)[-KERNEL_RANK:])[:2] for value in (*node.inputs, node.output)]
    if inner == 1 or all(far == inner * near for far, near in steps):
        outer, inner, steps = 1, outer * inner, [(0, far if inner == 1 else near) for far, near in steps]
    sizes = (inner, rows, columns, node.inputs[0].shape[-1])

    def start() -> None:
        for index in range(outer):
            walks = zip(tensors, steps, strict=True)
            matrices = [(gg.get_data(tensor) + F32.nbytes((index, far)), near) for tensor, (far, near) in walks]
            backend.batched_matmul(matrices, sizes, op.transposed)

    b.launches.append(start)


def _link(b: CudaBuilder, job: ctypes.Structure, node: Node, fields: Sequence[str]) -> None:
    """`fields` names the job's field for each of the node's operands."""
    operands = b.operands(node.inputs)
    for field, tensor in zip((*fields, "out"), (*operands, result(b, node.output, operands)), strict=True):
        b.link(job, field, tensor)


def stored_conv(b: CudaBuilder, node: Node, op: FusedConv) -> None:
    job = cuda_conv.Job(**jobs.conv_settings(node, op))
    _link(b, job, node, ("x", "weights", *op.extras))
    b.launches.append(functools.partial(cuda_conv.launch, job, cuda_conv.best_tile(job), b.backend.stream))


class AttentionJob(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "mask", "relative_bias")),
        *((name, c_void_p) for name in ("relative_keys", "relative_values", "out", "tiles")),
        ("mask_strides", c_int64 * 3),
        *((name, c_int) for name in ("n_tiles", "queries", "keys", "group", "width", "value_width")),
        *((name, c_int) for name in ("bias_reach", "embedding_reach", "before", "after")),
        *((name, c_float) for name in ("scale", "blind")),
    )


def attention(b: CudaBuilder, node: Node, op: Attention) -> None:
    batch, _, heads, width = node.output.shape
    if (key := ("tiles", op.spans, op.reach)) not in b.shared:
        b.shared[key] = b.constant(np.array(list(jobs.query_blocks(op, _TILE_QUERIES)), np.int32))
    tiles = sum(-(-span.queries // _TILE_QUERIES) for span in op.spans)
    job = AttentionJob(n_tiles=tiles, **jobs.attention_settings(node, op))
    _link(b, job, node, ("query", "key", "value", *op.extras))
    b.link(job, "tiles", b.shared[key])
    dtype, columns = node.output.dtype, 64 if width <= 64 else 128
    # In BF16 it holds two tiles of keys and two of values, with padded rows.
    shared = BF16.nbytes((4, 64, width + 8)) if dtype is BF16 else 0
    defines = f"COLUMNS={columns}", f"EMBEDDINGS={int('relative_keys' in op.extras)}"
    module = cuda_kernels.Module(("common", "attention", f"attention_{dtype.name.lower()}"), defines)
    grid = batch * tiles, heads, -(-width // columns)
    launch(b, "attention", grid, [], job, threads=_ATTENTION_THREADS, shared=shared, module=module)
