"""Adds our CUDA kernels to a program. ggml only owns their tensors' memory."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from meta_backend.backends.builder import Builder
from meta_backend.backends.cuda import cuda_kernels
from meta_backend.backends.cuda.cudnn import Plan
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import U8
from meta_backend.ir.graph import Node, Value

if TYPE_CHECKING:
    from meta_backend.backends.cuda.cuda_backend import CudaBackend

CudaBuilder: TypeAlias = Builder["CudaBackend"]
THREADS = 256
_MOST_SOURCES = 8


def results(b: CudaBuilder, values: Sequence[Value], used: Sequence[Pointer]) -> list[Pointer]:
    """Memory for a kernel's results, apart from each other and from the tensors that it uses."""
    *others, last = values
    tensors = [b.placeholder(value.shape, value.dtype, ()) for value in others]
    # The allocator frees a tensor after the last node that names it, and a node can name only a few.
    named = [*dict.fromkeys([*used, *tensors])]
    tensor = b.placeholder(last.shape, last.dtype, named[:_MOST_SOURCES])
    for start in range(_MOST_SOURCES, len(named), _MOST_SOURCES):
        tensor = b.context.custom_in_place(None, None, tensor, named[start : start + _MOST_SOURCES])
        gg.build_forward_expand(b.graph, tensor)
        b.idle_nodes.add(tensor)
    tensors.append(tensor)
    b.tensors.update(zip(values, tensors, strict=True))
    return tensors


def result(b: CudaBuilder, value: Value, used: Sequence[Pointer]) -> Pointer:
    return results(b, [value], used)[0]


def blocks_for(count: int) -> list[int]:
    """The grid that has a thread for each of `count` items."""
    return [-(-count // THREADS)]


def launch(
    b: CudaBuilder,
    name: str,
    grid: Sequence[int],
    tensors: Sequence[Pointer | None],
    *numbers: float | ctypes.Structure,
    threads: int = THREADS,
    shared: int = 0,
    module: cuda_kernels.Module = cuda_kernels.GENERAL,
) -> None:
    """The kernel's parameters are the tensors' addresses, which are known once the graph is placed, and the numbers."""
    stream = b.backend.stream

    def start() -> None:
        addresses = [gg.get_data(tensor) if tensor else 0 for tensor in tensors]
        cuda_kernels.launch(name, grid, threads, stream, *addresses, *numbers, shared=shared, module=module)

    b.launches.append(start)


def link(b: CudaBuilder, job: ctypes.Structure, node: Node, fields: Sequence[str]) -> None:
    """Give a job the addresses of a node's tensors. `fields` names its field for each operand."""
    operands = b.operands(node.inputs)
    for field, tensor in zip((*fields, "out"), (*operands, result(b, node.output, operands)), strict=True):
        b.link(job, field, tensor)


def run_plan(b: CudaBuilder, node: Node, plan: Plan) -> None:
    """Let cuDNN compute a node."""
    operands, scratch = b.operands(node.inputs), b.placeholder((max(plan.workspace_bytes, 1),), U8, ())
    tensors = [*operands, result(b, node.output, [*operands, scratch])]
    b.launches.append(lambda: plan.run([gg.get_data(tensor) for tensor in tensors], gg.get_data(scratch)))
