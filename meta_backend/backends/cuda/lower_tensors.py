"""A CUDA device's ops that make one pass over memory."""

import math

import numpy as np

from meta_backend.backends import jobs
from meta_backend.backends.cuda.chains import chain_kernel
from meta_backend.backends.cuda.launching import THREADS, CudaBuilder, blocks_for, launch, result
from meta_backend.backends.ggml import common
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.dtypes import BF16, I32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Lookup, Norm, Pool, Reduce, Rope, Scan, Slice, Transpose, Zeros
from meta_backend.ir.primitives.fused import AddNorm, Chain
from meta_backend.ir.runs import FILL

_WIDEST_WORD = 16
_MOST_GRID_ROWS = 65535


def _with_result(b: CudaBuilder, node: Node) -> list[Pointer]:
    operands = b.operands(node.inputs)
    return [*operands, result(b, node.output, operands)]


def chain(b: CudaBuilder, node: Node, op: Chain) -> None:
    module, threads, numbers = chain_kernel(node, op)
    launch(b, "chain", blocks_for(threads), _with_result(b, node), *numbers, module=module)


def slice_(b: CudaBuilder, node: Node, op: Slice) -> None:
    outer, length, inner = jobs.around(node.output.shape, op.dim)
    sizes, table = [node.inputs[at].shape[op.dim] for at in (0, -1)], np.array(jobs.run_table(op))
    # Rows that always stay together are moved as one, in words that are as wide as can be.
    together = 1
    if all(run.step == 1 or run.start == FILL for run in op.runs):
        together = math.gcd(*sizes, *(n for run in op.runs for n in (run.length, max(run.start, 0))))
    table[:, :2] //= together
    element_bytes = node.output.dtype.block_bytes
    row_bytes = together * inner * element_bytes
    word = _WIDEST_WORD if row_bytes % _WIDEST_WORD == 0 else element_bytes
    operands = [*b.operands([node.inputs[0], node.inputs[-1]]), b.constant(table.astype(np.int32))]
    launch(
        b,
        f"slice_{word}",
        blocks_for(node.output.nbytes // word),
        [*operands, result(b, node.output, operands)],
        *(len(op.runs), outer, length // together, row_bytes // word),
        *(size // together for size in sizes),
        jobs.fill_bits(node, op),
    )


def zeros(b: CudaBuilder, node: Node, op: Zeros) -> None:
    """A slice that is all padding."""
    table, count = b.constant(np.array([0, FILL, 0], np.int32)), math.prod(op.shape)
    tensors = [None, None, table, result(b, node.output, [table])]
    launch(b, f"slice_{op.dtype.block_bytes}", blocks_for(count), tensors, 1, 1, 1, count, 0, 0, 0)


def transpose(b: CudaBuilder, node: Node, op: Transpose) -> None:
    (x,), word = node.inputs, node.output.dtype.block_bytes
    shape = list(x.shape)
    if op.dims[-1] == len(shape) - 1 and shape[-1] * word % _WIDEST_WORD == 0:
        shape[-1], word = shape[-1] * word // _WIDEST_WORD, _WIDEST_WORD
    strides, ones = jobs.strides_of(tuple(shape)), (1,) * (KERNEL_RANK - len(shape))
    walk = (*ones, *(shape[dim] for dim in op.dims), *ones, *(strides[dim] for dim in op.dims))
    launch(b, f"transpose_{word}", blocks_for(math.prod(shape)), _with_result(b, node), *walk)


def pool(b: CudaBuilder, node: Node, op: Pool | Reduce) -> None:
    launch(b, "pool", blocks_for(math.prod(node.output.shape)), _with_result(b, node), *jobs.pooling_of(node, op))


def reduce(b: CudaBuilder, node: Node, op: Reduce) -> Pointer | None:
    if op.function == "sum":
        return common.sum_along(b, node, op)
    pool(b, node, op)
    return None


def scan(b: CudaBuilder, node: Node, op: Scan) -> None:
    outer, length, inner = jobs.around(node.output.shape, op.dim)
    flags = op.function == "max", node.output.dtype is I32
    launch(b, "scan", blocks_for(outer * inner), _with_result(b, node), outer, length, inner, *flags)


def lookup(b: CudaBuilder, node: Node, op: Lookup) -> None:
    (ids, table), tensors, held = node.inputs, _with_result(b, node), 0
    for start, stop in op.rows(table):
        numbers = table.dtype.ggml_type, table.shape[1], start, stop, held, held == 0
        launch(b, "lookup", [math.prod(ids.shape)], tensors, *numbers, threads=128)
        held += stop - start


def norm(b: CudaBuilder, node: Node, op: Norm) -> None:
    x, *factors = b.operands(node.inputs)
    _normalise(b, [x, None, None], factors, node.output, op)


def add_norm(b: CudaBuilder, node: Node, op: AddNorm) -> None:
    (x, residual, *factors), (total, normed) = b.operands(node.inputs), node.outputs
    _normalise(b, [x, residual, result(b, total, [x, residual])], factors, normed, op.norm)


def _normalise(b: CudaBuilder, terms: list[Pointer | None], factors: list[Pointer], normed: Value, op: Norm) -> None:
    *rows, width = normed.shape
    out = result(b, normed, [*filter(None, terms), *factors])
    tensors = [*terms, factors[0], factors[1] if op.centred else None, out]
    threads = min(32 * -(-width // (8 * 32)), 512)
    launch(b, "normalise", [math.prod(rows)], tensors, normed.dtype is BF16, width, op.eps, threads=threads)


def rope(b: CudaBuilder, node: Node, op: Rope) -> None:
    (sizes, strides), (x, cos, _) = jobs.rope_strides(node), node.inputs
    grid = sizes[0] * sizes[1], min(-(-sizes[2] * x.shape[-1] // (8 * THREADS)), _MOST_GRID_ROWS)
    numbers = node.output.dtype is BF16, *sizes[1:], *strides, x.shape[-1], cos.shape[-1], op.interleaved
    launch(b, "rope", grid, _with_result(b, node), *numbers)
