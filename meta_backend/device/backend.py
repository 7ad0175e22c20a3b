"""A ggml backend, with the memory that all of its programs share."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from meta_backend.errors import DeviceError
from meta_backend.graph.dtypes import F32, DType, Shape
from meta_backend.graph.ir import MAX_DIMS
from meta_backend.native import ggml, kernels
from meta_backend.native.ggml import Pointer, gg

_ALL_THREADS = -1


def ne(shape: Shape) -> Shape:
    return shape[::-1] + (1,) * (MAX_DIMS - len(shape))


def zeroed_pages(nbytes: int) -> np.ndarray:
    """Page-aligned memory that goes back to the system as soon as it is dropped."""
    try:
        mapping = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise DeviceError(f"out of memory for {nbytes:,} more bytes; use a quantized file or a smaller batch") from None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class Context:
    """Room for the descriptions of `tensors` tensors, and for graphs of the given sizes."""

    def __init__(self, tensors: int, graphs: Sequence[int] = ()) -> None:
        size = tensors * gg.tensor_overhead() + sum(gg.graph_overhead_custom(nodes, False) for nodes in graphs)
        self.handle: Pointer = gg.init(ggml.InitParams(size + gg.tensor_overhead(), None, True))
        weakref.finalize(self, gg.free, self.handle)

    def tensor(self, shape: Shape, dtype: DType = F32) -> Pointer:
        return gg.new_tensor_4d(self.handle, dtype.ggml_type, *ne(shape))

    def custom(
        self, op: str | None, job: ctypes.Structure | None, shape: Shape, after: Sequence[Pointer], dtype: DType = F32
    ) -> Pointer:
        """A result that one of our C ops computes, once the tensors in `after` are ready."""
        sources = (ctypes.c_void_p * len(after))(*after)
        function, data = op and kernels.op_address(op), None if job is None else ctypes.addressof(job)
        return gg.custom_4d(self.handle, dtype.ggml_type, *ne(shape), sources, len(after), function, _ALL_THREADS, data)

    def graph(self, nodes: Sequence[Pointer]) -> Pointer:
        graph = gg.new_graph_custom(self.handle, len(nodes), False)
        for node in nodes:
            gg.graph_add_node(graph, node)
        return graph


class Backend:
    def __init__(self, threads: int) -> None:
        ggml.quieten()
        self.threads = threads
        self.device: Pointer = gg.backend_dev_by_type(ggml.DEVICE_CPU)
        self.handle: Pointer = gg.backend_dev_init(self.device, None)
        gg.backend_cpu_set_n_threads(self.handle, threads)
        self.buffer_type: Pointer = gg.backend_get_default_buffer_type(self.handle)
        self.extra_buffer_types = dict(ggml.extra_buffer_types(self.device))
        self.arena_version = 0
        """Changes when the activations' memory moves, which spoils every graph placed before."""
        self._allocator = gg.gallocr_new(self.buffer_type)
        self._workspace = kernels.Workspace()

    def place(self, graph: Pointer) -> None:
        """Give a graph's tensors addresses in the arena. Programs run one at a time, so they share it."""
        before = gg.gallocr_get_buffer_size(self._allocator, 0)
        if not (gg.gallocr_reserve(self._allocator, graph) and gg.gallocr_alloc_graph(self._allocator, graph)):
            self.release_arena()
            raise DeviceError("out of memory for the activations; use a smaller batch or shorter inputs")
        if gg.gallocr_get_buffer_size(self._allocator, 0) != before:
            self.arena_version += 1

    def release_arena(self) -> None:
        gg.gallocr_free(self._allocator)
        self._allocator = gg.gallocr_new(self.buffer_type)
        self.arena_version += 1

    def scratch(self, bytes_per_thread: int) -> Pointer:
        """The address of the workspace, grown if need be. That address stays the same."""
        if bytes_per_thread > self._workspace.stride:
            stride = -(-bytes_per_thread // mmap.PAGESIZE) * mmap.PAGESIZE
            self._scratch = zeroed_pages(stride * self.threads)
            self._workspace.base, self._workspace.stride = self._scratch.ctypes.data, stride
        return ctypes.addressof(self._workspace)

    def compute(self, graph: Pointer) -> None:
        if status := gg.backend_graph_compute(self.handle, graph):
            raise DeviceError(f"ggml could not compute a graph (status {status})")

    def combiner(self, job: kernels.CombineJob) -> Callable[[], None]:
        """A function that runs a collective's copy or sum on this device's threads."""
        context = Context(1, [1])
        graph = gg.new_graph_custom(context.handle, 1, False)
        gg.build_forward_expand(graph, context.custom("combine", job, (1,), ()))

        def run(_kept_alive: object = (context, job)) -> None:
            self.compute(graph)

        return run
