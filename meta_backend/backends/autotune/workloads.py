"""The small programs on which kernels and devices are checked and timed."""

import functools
from collections.abc import Callable

import numpy as np

from meta_backend.backends.backend import Backend
from meta_backend.backends.executable import Executable, Reply
from meta_backend.backends.matmul_kernels import Kernel
from meta_backend.backends.weights import keep, store
from meta_backend.compat import ggml
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import F32, DType, Shape, has_decoder
from meta_backend.ir.graph import Node, Op, Role, Value, make_node
from meta_backend.ir.primitives import Constant, Elementwise, Matmul, Norm, Slice
from meta_backend.ir.runs import Run
from meta_backend.sharding.program import Compute, Program

DISTINCT_ROWS = 64
BLOCK_MATMULS = 8
Workload = Callable[[], Reply]


def weight_rows(rng: np.random.Generator, dtype: DType, depth: int) -> np.ndarray:
    if has_decoder(dtype):
        return ggml.quantize(rng.standard_normal((DISTINCT_ROWS, depth), np.float32) / 32, dtype.ggml_type)
    # The IQ quantizers take many seconds to start. Any bytes will do, with a modest F16 scale.
    blocks = rng.integers(256, size=(DISTINCT_ROWS, depth // dtype.block, dtype.block_bytes), dtype=np.uint8)
    exponent_at = -1 if dtype.name == "IQ1_M" else 1
    blocks[..., exponent_at] = blocks[..., exponent_at] & 0x0F | 0x10
    return blocks.reshape(DISTINCT_ROWS, -1)


def multiplier(backend: Backend, kernel: Kernel, weight: ArrayTensor, x: np.ndarray) -> Workload:
    """A function that computes `x @ weight.T` exactly as a model's program would."""
    key, shape = ("weight", Role.MATMUL), weight.type.shape
    data, matrix = Value(x.shape, F32), Value(shape, weight.type.dtype, *key)
    node = make_node(Matmul(transposed=True), data, matrix)
    program = Program({"x": data}, {key: matrix}, [Compute([node])], {0: node.output})
    weights = {key: store(backend, weight, Role.MATMUL, [kernel])}
    return functools.partial(Executable(backend, program, weights, None).run, {"x": x})


def random_weight(dtype: DType, shape: Shape) -> ArrayTensor:
    rows = weight_rows(np.random.default_rng(0), dtype, shape[1])
    return ArrayTensor.from_bytes(rows[np.arange(shape[0]) % len(rows)], shape, dtype)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def first_row(value: Value) -> Node:
    """A result that costs nothing to fetch, but needs all of `value` in memory."""
    return make_node(Slice(0, (Run(0, 1),)), value)


def mlp_blocks(backend: Backend, kernel: Kernel, up: ArrayTensor, down: ArrayTensor) -> Callable[[int], Workload]:
    """For a number of tokens, residual MLPs that have BLOCK_MATMULS matmuls in all.

    On a GPU a matmul's kernel decides the types of its operands, and so what the ops around it cost.
    """
    weights = {("up", Role.MATMUL): up, ("down", Role.MATMUL): down}
    matrices = {key: Value(weight.type.shape, weight.type.dtype, *key) for key, weight in weights.items()}
    stored = {key: store(backend, weight, Role.MATMUL, [kernel]) for key, weight in weights.items()}
    width = up.type.shape[1]

    def workload(tokens: int) -> Workload:
        nodes: list[Node] = []

        def apply(op: Op, *operands: Value) -> Value:
            nodes.append(make_node(op, *operands))
            return nodes[-1].output

        x = stream = Value((tokens, width), F32)
        gain, (first, second) = apply(Constant(np.ones(width, np.float32))), matrices.values()
        for _ in range(BLOCK_MATMULS // 2):
            hidden = apply(Matmul(transposed=True), apply(Norm(1e-6), stream, gain), first)
            branch = apply(Matmul(transposed=True), apply(Elementwise("silu"), hidden), second)
            stream = apply(Elementwise("add"), stream, branch)
        nodes.append(first_row(stream))
        program = Program({"x": x}, matrices, [Compute(nodes)], {0: nodes[-1].output})
        # A copy from the host would take longer than the matmuls.
        inputs = {"x": keep(backend, noise(tokens, width), F32)}
        return functools.partial(Executable(backend, program, stored, None).run, inputs)

    return workload
