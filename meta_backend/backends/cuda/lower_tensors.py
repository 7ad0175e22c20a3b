"""A CUDA device's ops that make one pass over memory."""

import math

import numpy as np

from meta_backend.backends import jobs
from meta_backend.backends.cuda import cuda_kernels, loop_kernels
from meta_backend.backends.cuda.launching import CudaBuilder, blocks_for, launch, result, results
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, I32
from meta_backend.ir.graph import Node, make_node
from meta_backend.ir.primitives import Lookup, Pool, Reduce, Scan, Slice
from meta_backend.ir.primitives.fused import Fusion


def _with_result(b: CudaBuilder, node: Node) -> list[Pointer]:
    operands = b.operands(node.inputs)
    return [*operands, result(b, node.output, operands)]


def fusion(b: CudaBuilder, node: Node, op: Fusion) -> None:
    name, source, (blocks, threads, partials), runs, numbers = loop_kernels.write_kernel(op)
    operands, (root, *others) = b.operands(node.inputs), node.outputs
    written = results(b, [partials or root, *others], operands)
    table = b.constant(np.array(runs, np.int32)) if runs else None
    module = cuda_kernels.Module(loop_kernels.FILES, generated=source)
    launch(b, name, [blocks], [*operands, *written, table], *numbers, threads=threads, module=module)
    if partials:
        reduce = op.nodes[-1].op
        assert isinstance(reduce, Reduce)
        last = make_node(Reduce(reduce.function, 1), partials)
        fusion(b, last, Fusion.of([last], last.outputs))
        b.define(root, b.reshape(b.tensors[last.output], root.shape))


def view(b: CudaBuilder, node: Node, op: Slice) -> Pointer:
    """Any other slice is part of a Fusion."""
    shape = node.output.shape
    offset = node.output.dtype.nbytes((op.runs[0].start, *shape[op.dim + 1 :]))
    part = gg.view_1d(b.ctx, b.tensors[node.inputs[0]], math.prod(shape), offset)
    b.idle_nodes.add(part)
    return b.reshape(part, shape)


def pool(b: CudaBuilder, node: Node, op: Pool) -> None:
    launch(b, "pool", blocks_for(math.prod(node.output.shape)), _with_result(b, node), *jobs.pooling_of(node, op))


def scan(b: CudaBuilder, node: Node, op: Scan) -> None:
    outer, length, inner = jobs.around(node.output.shape, op.dim)
    flags = op.function == "max", node.output.dtype is I32
    launch(b, "scan", blocks_for(outer * inner), _with_result(b, node), outer, length, inner, *flags)


def lookup(b: CudaBuilder, node: Node, op: Lookup) -> None:
    (ids, table), tensors, held = node.inputs, _with_result(b, node), 0
    module = cuda_kernels.weight_kernels(table.dtype if table.is_packed else F32, F32)
    for start, stop in op.rows(table):
        numbers = table.shape[1], start, stop, held, held == 0
        launch(b, "lookup", [math.prod(ids.shape)], tensors, *numbers, threads=128, module=module)
        held += stop - start
