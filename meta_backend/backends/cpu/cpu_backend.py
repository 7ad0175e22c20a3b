"""ggml's CPU backend, whose threads also run our C ops."""

import ctypes
import math
import mmap
from collections.abc import Callable, Mapping

import numpy as np
import psutil

from meta_backend.backends.backend import Backend, Context, ggml_supports
from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.filters import arrange
from meta_backend.backends.cpu.image_filters import lay_out_filters
from meta_backend.backends.cpu.lowering import CPU_LOWERING
from meta_backend.backends.cpu.pages import advise, zeroed_pages
from meta_backend.backends.matmul_kernels import Kernel
from meta_backend.backends.weights import Stored, rounded_chunk
from meta_backend.collectives.interface import Communicator, HostCommunicator
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role, Value
from meta_backend.sharding.program import Program


def _prefer_huge_pages(buffer: Pointer | None) -> None:
    """Kernels walk down columns of activations, which with small pages is a TLB miss on every row."""
    if buffer and hasattr(mmap, "MADV_HUGEPAGE"):
        advise(gg.backend_buffer_get_base(buffer), gg.backend_buffer_get_size(buffer), mmap.MADV_HUGEPAGE)


class CpuBackend(Backend):
    lowering = CPU_LOWERING

    def __init__(self, threads: int) -> None:
        ggml.quieten()
        super().__init__(gg.backend_dev_by_type(ggml.DEVICE_CPU), "cpu")
        gg.backend_cpu_set_n_threads(self.handle, threads)
        self.threads = threads
        self._workspace = kernels.Workspace()

    def stop_when_set(self, flag: ctypes.c_int32) -> None:
        """Make a graph fail after its current op once `flag` is not zero. The caller keeps `flag` alive."""
        gg.backend_cpu_set_abort_callback(self.handle, kernels.op_address("is_set"), ctypes.addressof(flag))

    def communicator(
        self, host: HostCommunicator, group_id: bytes | None, place: tuple[int, int], only_sends: bool
    ) -> Communicator:
        return host

    def place(self, graph: Pointer) -> None:
        version = self.arena_version
        super().place(graph)
        if version != self.arena_version and gg.graph_n_nodes(graph):
            _prefer_huge_pages(ggml.fields(gg.graph_node(graph, -1)).buffer)

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available + psutil.swap_memory().free

    def allocate(self, context: Pointer, tensor: Pointer, buffer_type: Pointer | None) -> tuple[Pointer, object]:
        if buffer_type:
            return super().allocate(context, tensor, buffer_type)
        # ggml would use malloc, which keeps much of what an unloaded model held.
        pages = zeroed_pages(gg.nbytes(tensor))
        buffer = gg.backend_cpu_buffer_from_ptr(pages.ctypes.data, pages.size)
        gg.backend_tensor_alloc(buffer, tensor, pages.ctypes.data)
        return buffer, pages

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        if kernel.engine:
            engine = kernels.engine_address(kernel.engine)
            return bool(engine and kernels.library().mb_supports(engine, weight.dtype.ggml_type))
        if not kernel.buffer_type:
            return kernel.name in ("blas", "ggml")
        if kernel.buffer_type not in self.extra_buffer_types:
            return False
        # Ask first, with an empty buffer: loading a shape that the buffer type cannot repack crashes.
        buffer = gg.backend_buft_alloc_buffer(self.extra_buffer_types[kernel.buffer_type], 0)
        supported = ggml_supports(self.device, weight, Role.MATMUL, buffer)
        gg.backend_buffer_free(buffer)
        return supported

    def repack(self, matrix: Loadable) -> np.ndarray:
        (rows, depth), dtype, lib = matrix.type.shape, matrix.type.dtype, kernels.library()
        row_bytes, panel_rows = dtype.nbytes((depth,)), lib.mb_panel_rows()
        panel_bytes = lib.mb_panel_bytes(dtype.ggml_type, depth)
        panels = zeroed_pages(math.ceil(rows / panel_rows) * panel_bytes)
        address = panels.ctypes.data
        for chunk in matrix.chunks(rounded_chunk(panel_rows * row_bytes)):
            count = chunk.size // row_bytes
            lib.mb_repack(dtype.ggml_type, chunk.ctypes.data, count, depth, row_bytes, address)
            address += count // panel_rows * panel_bytes
        return panels

    def arrange_filters(self, filters: np.ndarray) -> np.ndarray:
        return arrange(kernels.library(), filters)

    def lay_out(self, program: Program, weights: Mapping[Value, Stored]) -> None:
        lay_out_filters(program, weights)

    def scratch(self, bytes_per_thread: int) -> Pointer:
        """The address of the workspace, grown if need be. That address stays the same."""
        if bytes_per_thread > self._workspace.stride:
            stride = -(-bytes_per_thread // mmap.PAGESIZE) * mmap.PAGESIZE
            self._scratch = zeroed_pages(stride * self.threads)
            self._workspace.base, self._workspace.stride = self._scratch.ctypes.data, stride
        return ctypes.addressof(self._workspace)

    def combiner(self, job: kernels.CombineJob) -> Callable[[], None]:
        """A function that runs a collective's copy or sum on this device's threads."""
        context = Context(1, [1])
        graph = gg.new_graph_custom(context.handle, 1, False)
        gg.build_forward_expand(graph, context.custom(kernels.op_address("combine"), job, (1,), ()))

        def run(_kept_alive: object = (context, job)) -> None:
            self.compute(graph)

        return run
