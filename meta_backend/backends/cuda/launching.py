"""Adds our CUDA kernels to a program. ggml only owns their tensors' memory."""

import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from meta_backend.backends.builder import Builder
from meta_backend.backends.cuda import cuda_kernels
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.graph import Value

if TYPE_CHECKING:
    from meta_backend.backends.cuda.cuda_backend import CudaBackend

CudaBuilder: TypeAlias = Builder["CudaBackend"]
THREADS = 256


def result(b: CudaBuilder, value: Value, after: Sequence[Pointer]) -> Pointer:
    """Memory for a kernel's result, apart from that of the tensors in `after`."""
    b.tensors[value] = b.placeholder(value.shape, value.dtype, after)
    return b.tensors[value]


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
