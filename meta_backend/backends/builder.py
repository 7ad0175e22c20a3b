"""The ggml graph of one program, while it is being built."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from meta_backend.backends.backend import Backend, Context, ne
from meta_backend.backends.weights import Stored
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import F32, I32, DType, Shape
from meta_backend.ir.graph import Value

_BUFFER_ALIGNMENT = 64
SomeBackend = TypeVar("SomeBackend", bound=Backend)


class Builder(Generic[SomeBackend]):
    def __init__(self, backend: SomeBackend, weights: Mapping[Value, Stored], capacity: int) -> None:
        self.backend = backend
        self.weights = weights
        self.context = Context(capacity, [capacity])
        self.ctx = self.context.handle
        self.graph: Pointer = gg.new_graph_custom(self.ctx, capacity, False)
        self.tensors = {v: w.address for v, w in weights.items() if not (w.kernel and w.kernel.engine)}
        self.shared: dict[Hashable, Pointer] = {}
        """Tensors that are made once for several ops."""
        self.launches: list[Callable[[], None]] = []
        """The kernels that the current op starts outside ggml, after its ggml nodes."""
        self.idle_nodes: set[Pointer] = set()
        """Nodes that only tell the allocator what is alive, and that ggml must not run."""
        self._constant_context = Context(capacity)
        self._constants: list[tuple[Pointer, np.ndarray]] = []
        self._links: list[tuple[ctypes.Structure | ctypes.Array, str | int, Pointer]] = []

    def define(self, value: Value, tensor: Pointer) -> None:
        self.tensors[value] = tensor
        gg.build_forward_expand(self.graph, tensor)

    def operands(self, values: Sequence[Value]) -> list[Pointer]:
        return [self.tensors[value] for value in values]

    def node_count(self) -> int:
        return gg.graph_n_nodes(self.graph)

    def input(self, shape: Shape, dtype: DType) -> Pointer:
        tensor = self.context.tensor(shape, dtype)
        gg.set_input(tensor)
        return tensor

    def constant(self, data: np.ndarray) -> Pointer:
        """It lies outside the arena, so it is uploaded only once. No op may change it in place."""
        tensor = self._constant_context.tensor(data.shape, I32 if data.dtype == np.int32 else F32)
        self._constants.append((tensor, np.ascontiguousarray(data)))
        return tensor

    def reshape(self, tensor: Pointer, shape: Shape) -> Pointer:
        view = gg.reshape_4d(self.ctx, tensor, *ne(shape))
        if ggml.fields(view).view_offs:
            # Or ggml would write a result over it from the start of its source, and threads would race.
            gg.set_output(view)
        self.idle_nodes.add(view)
        return view

    def placeholder(self, shape: Shape, dtype: DType, after: Sequence[Pointer]) -> Pointer:
        """A result that is written from outside ggml, while the tensors in `after` are alive."""
        tensor = self.context.custom(None, None, shape, after, dtype)
        gg.build_forward_expand(self.graph, tensor)
        self.idle_nodes.add(tensor)
        return tensor

    def pin(self, value: Value, address: int) -> None:
        """Give a CPU tensor memory outside the arena, unless it is part of another or has some."""
        root = ggml.view_source(self.tensors[value]) or self.tensors[value]
        if gg.nbytes(root) == value.nbytes and not gg.get_data(root):
            before = address % _BUFFER_ALIGNMENT
            buffer = gg.backend_cpu_buffer_from_ptr(address - before, before + value.nbytes)
            weakref.finalize(self, gg.backend_buffer_free, buffer).atexit = False
            gg.backend_tensor_alloc(buffer, root, address)

    def link(self, job: ctypes.Structure | ctypes.Array, field: str | int, tensor: Pointer) -> None:
        """Keep `job` alive, and give that field or element the tensor's address once it has one."""
        self._links.append((job, field, tensor))

    def upload_constants(self) -> None:
        if not self._constants:
            return
        buffer = gg.backend_alloc_ctx_tensors_from_buft(self._constant_context.handle, self.backend.buffer_type)
        if not buffer:
            raise DeviceError("out of memory for the function's constants; pass the large ones as weights")
        weakref.finalize(self, gg.backend_buffer_free, buffer).atexit = False
        for tensor, data in self._constants:
            gg.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        self._constants.clear()

    def place(self) -> None:
        self.backend.place(self.graph)
        for job, field, tensor in self._links:
            if isinstance(job, ctypes.Array):
                job[int(field)] = gg.get_data(tensor)
            else:
                setattr(job, str(field), gg.get_data(tensor))
