"""A CUDA device's matmuls."""

import contextlib
import itertools
import math
from collections.abc import Sequence

from meta_backend.backends import jobs
from meta_backend.backends.cuda import quantized_matmul
from meta_backend.backends.cuda.blas import Product
from meta_backend.backends.cuda.launching import CudaBuilder, launch, result, results
from meta_backend.backends.cuda.matrices import Matrix
from meta_backend.backends.ggml import common
from meta_backend.backends.matmul_kernels import CUBLAS_OPERANDS, Kernel
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import BF16, F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Matmul
from meta_backend.ir.primitives.fused import Epilogue, JoinedLinear, Projections
from meta_backend.ir.primitives.scaling import WeightScales

# Past this many tokens, decoding a weight once for cuBLAS beats decoding it for every 128 tokens.
_MOST_FUSED_TOKENS = 640
_GATE_WEIGHTS = 2
_NO_EPILOGUE = Epilogue()


def decodes_on_the_way(x: Value, weight: Value, kernel: Kernel | None) -> bool:
    """Whether our own matmul, which reads quantized weights as they are, takes this layer."""
    return (
        bool(kernel and kernel.fused)
        and math.prod(x.shape[:-1]) <= _MOST_FUSED_TOKENS
        and weight.shape[1] % quantized_matmul.DEPTH_STEP == 0
        and weight.dtype.nbytes(weight.shape[1:]) % quantized_matmul.ROW_ALIGNMENT == 0
    )


def projections(b: CudaBuilder, node: Node, op: Projections) -> None:
    """The weights have one type and one kernel."""
    x, weights, extras = op.split(node.inputs)
    outs = results(b, node.outputs, b.operands([value for value in node.inputs if not value.role]))
    kernel = b.weights[weights[0]].kernel if weights[0].is_packed else None
    sizes = math.prod(x.shape[:-1]), x.shape[-1], [weight.shape[0] for weight in weights]
    if decodes_on_the_way(x, weights[0], kernel) and (op.gate or not quantized_matmul.leaves_the_card_idle(*sizes)):
        _quantized_matmul(b, node, op, outs)
        return
    mode = str(kernel.cublas) if kernel else "f32"
    for position, (weight, output) in enumerate(zip(weights, node.outputs, strict=True)):
        if op.epilogues:
            _cublas_linear(b, mode, [x], weight, output, op.epilogues[position], extras[position])
        else:
            _cublas_linear(b, mode, [x], weight, output)


def joined_linear(b: CudaBuilder, node: Node, op: JoinedLinear) -> None:
    first, weight, second = node.inputs
    result(b, node.output, b.operands([first, second]))
    _cublas_linear(b, "bf16", [first, second], weight, node.output)


def _quantized_matmul(b: CudaBuilder, node: Node, op: Projections, outs: list[Pointer]) -> None:
    (x, *weights), prefetcher = node.inputs, b.backend.prefetcher
    activations, stream, gate = b.tensors[x], b.backend.stream, jobs.ACTIVATION_CODES.get(str(op.gate), 0)
    matrices = [_matrix(b, weight) for weight in weights]
    parts = list(zip(matrices, itertools.cycle(node.outputs), itertools.cycle(outs)))
    b.backend.arena_version += sum(prefetcher.reserve(matrix, None) for matrix in matrices)
    # Streamed weights must all be in their staging slots at once.
    step = _GATE_WEIGHTS if any(matrix.is_streamed for matrix in matrices) else len(parts)

    def start() -> None:
        for first in range(0, len(parts), step):
            with contextlib.ExitStack() as staged:
                placed = []
                for matrix, value, out in parts[first : first + step]:
                    address = staged.enter_context(prefetcher.on_device(matrix, stream))
                    placed.append(quantized_matmul.Part(address, matrix.rows, gg.get_data(out), value.dtype is BF16))
                operand = gg.get_data(activations), math.prod(x.shape[:-1]), x.shape[-1]
                quantized_matmul.launch(stream, weights[0].dtype, *operand, placed, gate)

    b.launches.append(start)


def _matrix(b: CudaBuilder, weight: Value) -> Matrix:
    if weight.is_packed:
        return b.weights[weight].details
    rows, depth = weight.shape
    return Matrix(b.tensors[weight], F32, rows, depth)


def _cublas_linear(
    b: CudaBuilder, mode: str, inputs: Sequence[Value], weight: Value, output: Value, epilogue: Epilogue = _NO_EPILOGUE,
    biases: Sequence[Value] = (),
) -> None:  # fmt: skip
    """The `inputs` lie side by side, and each meets its own columns of the weight."""
    backend, matrix, operands = b.backend, _matrix(b, weight), CUBLAS_OPERANDS[mode]
    xs, out, own_biases = b.operands(inputs), b.tensors[output], b.operands(biases)
    tokens, depths = math.prod(output.shape[:-1]), [x.shape[-1] for x in inputs]
    backend.arena_version += backend.prefetcher.reserve(matrix, operands)

    def start() -> None:
        for rows, piece in backend.prefetcher.pieces(matrix, operands):
            target, *bias = (gg.get_data(each) + output.dtype.nbytes((rows.start,)) for each in (out, *own_biases))
            for position, (x, depth) in enumerate(zip(xs, depths, strict=True)):
                sizes = tokens, len(rows), depth, matrix.rows, matrix.depth
                product = Product(mode, output.dtype, *sizes, epilogue, accumulates=position > 0, alpha=matrix.alpha)
                columns = piece + operands.nbytes((sum(depths[:position]),))
                backend.blas.multiply(product, gg.get_data(x), columns, target, *bias)

    b.launches.append(start)


def weight_scales(b: CudaBuilder, node: Node, op: WeightScales) -> Pointer | None:
    return _matrix(b, node.inputs[0]).scales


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
            backend.blas.multiply_batches(matrices, sizes, op.transposed)

    b.launches.append(start)
