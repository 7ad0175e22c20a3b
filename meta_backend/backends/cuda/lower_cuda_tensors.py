"""The general ops for a CUDA device. ggml's own are built with fast math, which loses the sine of a large angle."""

import math

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu.kernels import MAPS
from meta_backend.backends.cuda import cuda_kernels
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.strides import around, broadcast_strides, pooling_of, strides_of
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.graph import MAX_DIMS, Node

_THREADS = 256
_KINDS = {name: kind for kind, name in enumerate((*MAPS, "exp", "log", "sin", "cos", "sqrt", "transpose"))}
TENSOR_OPS = {*_KINDS, "take", "pool", "max", "matmul"} - {"add", "multiply"}


def lower_tensor_op(b: Builder, backend: CudaBackend, node: Node) -> None:
    operands, shape = [b.tensors[value] for value in node.inputs], node.output.shape
    if node.op == "take":
        operands = [operands[0], operands[-1], b.constant(node.attrs["indices"])]
    b.tensors[node.output] = out = b.placeholder(shape, node.output.dtype, operands)

    def launch(name: str, tensors: list[Pointer], *numbers: float) -> None:
        grid = (-(-math.prod(shape) // _THREADS), 1)
        b.launches.append(
            lambda: cuda_kernels.launch(name, grid, _THREADS, backend.stream, *map(gg.get_data, tensors), *numbers)
        )

    if node.op == "matmul":
        _matmul(b, backend, node, operands[0], operands[1], out)
    elif node.op == "take":
        dim = node.attrs["dim"]
        sizes = node.inputs[0].shape[dim], node.inputs[-1].shape[dim]
        launch("take", [*operands, out], *around(shape, dim), *sizes, float(node.attrs["fill"]))
    elif node.op in ("pool", "max"):
        launch("pool", [*operands, out], *pooling_of(node))
    elif node.op == "transpose":
        ones = (1,) * (MAX_DIMS - len(shape))
        strides = (*ones, *(strides_of(node.inputs[0].shape)[dim] for dim in node.attrs["dims"]))
        launch("map", [*operands * 3, out], _KINDS[node.op], *ones, *shape, *strides * 3)
    else:
        values = (*node.inputs, *node.inputs[-1:] * 2)[:3]
        walk, steps = broadcast_strides(shape, [value.shape for value in values])
        launch("map", [*(b.tensors[value] for value in values), out], _KINDS[node.op], *walk, *steps)


def _matmul(b: Builder, backend: CudaBackend, node: Node, left: Pointer, right: Pointer, out: Pointer) -> None:
    """cuBLAS walks one batch dimension. Two can be walked as one unless an operand is broadcast along just one."""
    outer, inner, rows, columns = (1, 1, *node.output.shape)[-MAX_DIMS:]
    steps = [strides_of((1, 1, *value.shape)[-MAX_DIMS:])[:2] for value in (*node.inputs, node.output)]
    if inner == 1 or all(far == inner * near for far, near in steps):
        outer, inner, steps = 1, outer * inner, [(0, far if inner == 1 else near) for far, near in steps]
    sizes, flipped = (inner, rows, columns, node.inputs[0].shape[-1]), node.attrs["flipped"]

    def launch() -> None:
        for index in range(outer):
            tensors = zip((left, right, out), steps, strict=True)
            backend.batched_matmul(
                [(gg.get_data(t) + 4 * index * far, near) for t, (far, near) in tensors], sizes, flipped
            )

    b.launches.append(launch)
