"""What every kind of device has: a ggml backend, and the memory that all of its programs share."""

import ctypes
import math
import mmap
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from meta_backend.backends.lowering import Lowering
from meta_backend.backends.matmul_kernels import Kernel
from meta_backend.backends.transfers import Transfers
from meta_backend.collectives.interface import Communicator, HostCommunicator
from meta_backend.collectives.staged import StagedCommunicator
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.dtypes import F32, I32, DType, Shape, TensorType
from meta_backend.ir.graph import Role, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.sharding.program import Program

if TYPE_CHECKING:
    from meta_backend.backends.weights import Stored

_ALL_THREADS = -1
_OWN_PAGES_BYTES = 64 << 10


def ne(shape: Shape) -> Shape:
    """The sizes in ggml's order. Leading dimensions that it has no room for are merged."""
    if len(shape) > KERNEL_RANK:
        shape = (math.prod(shape[: 1 - KERNEL_RANK]), *shape[1 - KERNEL_RANK :])
    return shape[::-1] + (1,) * (KERNEL_RANK - len(shape))


class Context:
    """Room for the descriptions of `tensors` tensors, and for graphs of the given sizes."""

    def __init__(self, tensors: int, graphs: Sequence[int] = ()) -> None:
        size = tensors * gg.tensor_overhead() + sum(gg.graph_overhead_custom(nodes, False) for nodes in graphs)
        size, address = size + gg.tensor_overhead(), None
        if size >= _OWN_PAGES_BYTES:
            # Most of the room stays unused. In malloc's heap, programs that come and go would touch all of it in time.
            self._pages = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
            address = self._pages.ctypes.data
        self.handle: Pointer = gg.init(ggml.InitParams(size, address, True))
        weakref.finalize(self, gg.free, self.handle)

    def tensor(self, shape: Shape, dtype: DType = F32) -> Pointer:
        return gg.new_tensor_4d(self.handle, dtype.ggml_type, *ne(shape))

    def custom(
        self,
        function: int | None,
        job: ctypes.Structure | None,
        shape: Shape,
        after: Sequence[Pointer],
        dtype: DType = F32,
    ) -> Pointer:
        """A result that the C function at that address computes, once the tensors in `after` are ready."""
        sources, data = (ctypes.c_void_p * len(after))(*after), None if job is None else ctypes.addressof(job)
        return gg.custom_4d(self.handle, dtype.ggml_type, *ne(shape), sources, len(after), function, _ALL_THREADS, data)

    def custom_in_place(
        self, function: int | None, job: ctypes.Structure | None, target: Pointer, after: Sequence[Pointer]
    ) -> Pointer:
        """`target`, once that function has changed it."""
        sources = (ctypes.c_void_p * len(after))(*after)
        data = None if job is None else ctypes.addressof(job)
        return gg.custom_inplace(self.handle, target, sources, len(after), function, _ALL_THREADS, data)

    def graph(self, nodes: Sequence[Pointer]) -> Pointer:
        graph = gg.new_graph_custom(self.handle, len(nodes), False)
        for node in nodes:
            gg.graph_add_node(graph, node)
        return graph


def ggml_supports(device: Pointer, weight: TensorType, role: Role, buffer: Pointer | None = None) -> bool:
    context = Context(3)
    tensor = context.tensor(weight.shape, weight.dtype)
    ggml.fields(tensor).buffer = buffer
    if role is Role.TABLE:
        node = gg.get_rows(context.handle, tensor, context.tensor((256,), I32))
    else:
        node = gg.mul_mat(context.handle, tensor, context.tensor((256, weight.shape[1])))
    return gg.backend_dev_supports_op(device, node)


Work = Pointer | Callable[[], None]
"""A ggml graph, or a function that launches a kernel."""


class Backend:
    """One open device. It stores weights, lowers programs by its `lowering`, runs them, and joins collectives.

    A kind of device is a folder with a subclass of this, and with a `DeviceKind` that describes it to the driver.
    """

    lowering: ClassVar[Lowering]

    def __init__(self, device: Pointer, name: str, host: "Backend | None" = None) -> None:
        self.device, self.name = device, name
        self.host = host or self
        """The CPU, which runs the ops that a GPU lacks."""
        self.transfers = Transfers()
        self.handle: Pointer = gg.backend_dev_init(device, None)
        self.buffer_type: Pointer = gg.backend_get_default_buffer_type(self.handle)
        self.extra_buffer_types = dict(ggml.extra_buffer_types(device))
        self.arena_version = 0
        """Changes when the activations' memory moves, which spoils every graph placed before."""
        self._allocator = gg.gallocr_new(self.buffer_type)

    def close(self) -> None:
        """Free the device's memory and threads, once nothing that was made on it is left. A second call is harmless."""
        if self.handle:
            gg.gallocr_free(self._allocator)
            gg.backend_free(self.handle)
            self._allocator = self.handle = 0
            self.transfers.close()

    def card_uuid(self) -> str | None:
        """What tells this card from all others, whatever number a process knows it by. None if that is not known."""
        return None

    def new_group_id(self) -> bytes:
        """An id by which devices can form a group that bypasses host memory, if their kind has a `group_transport`."""
        raise NotImplementedError

    def communicator(
        self, host: HostCommunicator, group_id: bytes | None, place: tuple[int, int], only_sends: bool
    ) -> Communicator:
        """This device's end of a group that `host` joins. `place` is its index there, and the group's size."""
        return StagedCommunicator(host, self.transfers.host_buffer, self.synchronize)

    def place(self, graph: Pointer) -> None:
        """Give a graph's tensors addresses in the arena. Programs run one at a time, so they share it."""
        before = self.arena_bytes()
        if not (gg.gallocr_reserve(self._allocator, graph) and gg.gallocr_alloc_graph(self._allocator, graph)):
            self.release_arena()
            raise DeviceError("out of memory for the activations; use a smaller batch or shorter inputs")
        if self.arena_bytes() != before:
            self.arena_version += 1

    def arena_bytes(self) -> int:
        return gg.gallocr_get_buffer_size(self._allocator, 0)

    def release_arena(self) -> None:
        gg.gallocr_free(self._allocator)
        self._allocator = gg.gallocr_new(self.buffer_type)
        self.arena_version += 1

    def free_bytes(self) -> int:
        return ggml.device_memory(self.device)[0]

    def allocate(self, context: Pointer, tensor: Pointer, buffer_type: Pointer | None) -> tuple[Pointer, object]:
        """Memory for the one weight in `context`: its ggml buffer or null, and whatever must outlive that."""
        return gg.backend_alloc_ctx_tensors_from_buft(context, buffer_type or self.buffer_type), None

    def supports(self, node: Pointer) -> bool:
        return gg.backend_dev_supports_op(self.device, node)

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        raise NotImplementedError

    def repack(self, matrix: Loadable) -> np.ndarray:
        """The panels of a matrix, for a kernel that has an engine."""
        raise NotImplementedError

    def store_matrix(self, source: Loadable, kernel: Kernel, is_streamed: bool) -> "Stored":
        """A matrix, for a kernel that uses cuBLAS."""
        raise NotImplementedError

    def filter_kernel(self, dtype: DType, precision: str) -> Kernel | None:
        """The arithmetic of convolutions of images by filters that a file has in `dtype`. None stands for F32."""
        return None

    def arrange_filters(self, filters: np.ndarray) -> np.ndarray:
        """[out, taps, in] as this device's convolution wants it."""
        return np.ascontiguousarray(filters.swapaxes(0, 1))

    def lay_out(self, program: Program, weights: Mapping[Value, "Stored"]) -> None:
        """Arrange the weights whose layout depends on how a program reads them. The program has had its passes."""

    def can_look_up(self, table: TensorType) -> bool:
        return ggml_supports(self.device, table, Role.TABLE)

    def compute(self, graph: Pointer) -> None:
        if status := gg.backend_graph_compute(self.handle, graph):
            raise DeviceError(f"ggml could not compute a graph (status {status})")

    def runner(self, work: Sequence[Work]) -> Callable[[], None]:
        """A function that starts `work`, in order."""

        def run() -> None:
            for piece in work:
                piece() if callable(piece) else self.compute(piece)

        return run

    def synchronize(self) -> None:
        """Wait for the work that was started, on a device that does not finish it at once."""
