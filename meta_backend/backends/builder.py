"""The ggml graph of one program, while it is being built."""

import ctypes
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from meta_backend.backends.backend import Backend, Context, ne
from meta_backend.backends.weights import Stored
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32, I32, DType, Shape
from meta_backend.ir.graph import Value

_BUFFER_ALIGNMENT = 64


class Builder:
    def __init__(self, backend: Backend, weights: Mapping[Value, Stored], capacity: int) -> None:
        self.backend = backend
        self.weights = weights
        self.context = Context(capacity, [capacity])
        self.ctx = self.context.handle
        self.graph: Pointer = gg.new_graph_custom(self.ctx, capacity, False)
        self.tensors = {v: w.address for v, w in weights.items() if not (w.kernel and w.kernel.engine)}
        self.constants: list[tuple[Pointer, np.ndarray]] = []
        self.shared: dict[Hashable, Pointer] = {}
        """Tensors that are made once for several ops."""
        self.launches: list[Callable[[], None]] = []
        """Set by an op that runs outside ggml."""
        self._jobs: list[ctypes.Structure] = []
        self._links: list[tuple[ctypes.Structure, str, Pointer]] = []

    def define(self, value: Value, tensor: Pointer) -> None:
        self.tensors[value] = tensor
        gg.build_forward_expand(self.graph, tensor)

    def node_count(self) -> int:
        return gg.graph_n_nodes(self.graph)

    def input(self, shape: Shape, dtype: DType) -> Pointer:
        tensor = self.context.tensor(shape, dtype)
        gg.set_input(tensor)
        return tensor

    def constant(self, data: np.ndarray) -> Pointer:
        tensor = self.input(data.shape, I32 if data.dtype == np.int32 else F32)
        self.constants.append((tensor, data))
        return tensor

    def reshape(self, tensor: Pointer, shape: Shape) -> Pointer:
        view = gg.reshape_4d(self.ctx, tensor, *ne(shape))
        if ggml.fields(view).view_offs:
            # Or ggml would write a result over it from the start of its source, and threads would race.
            gg.set_output(view)
        return view

    def native(
        self, op: str, job: ctypes.Structure, shape: Shape, dtype: DType = F32, /, **operands: Pointer
    ) -> Pointer:
        """Add one of our C ops. The job's fields named in `operands`, and its `out`, get addresses later."""
        result = self.context.custom(op, job, shape, list(operands.values()), dtype)
        return self._linked(job, result, operands)

    def native_in_place(self, op: str, job: ctypes.Structure, target: Pointer, /, **operands: Pointer) -> Pointer:
        """The same for an op whose `out` is `target`, which nothing else may read."""
        return self._linked(job, self.context.custom_in_place(op, job, target, list(operands.values())), operands)

    def _linked(self, job: ctypes.Structure, result: Pointer, operands: Mapping[str, Pointer]) -> Pointer:
        self._jobs.append(job)
        for field, tensor in operands.items():
            self.link(job, field, tensor)
        if hasattr(job, "out"):
            self.link(job, "out", result)
        return result

    def placeholder(self, shape: Shape, dtype: DType, after: Sequence[Pointer]) -> Pointer:
        """A result that is written from outside ggml. Its node only tells the allocator what is alive."""
        tensor = self.context.custom(None, None, shape, after, dtype)
        gg.build_forward_expand(self.graph, tensor)
        return tensor

    def pin(self, value: Value, address: int) -> None:
        """Give a CPU tensor memory outside the arena, unless it is part of another or has some."""
        root = ggml.view_source(self.tensors[value]) or self.tensors[value]
        if gg.nbytes(root) == value.nbytes and not gg.get_data(root):
            before = address % _BUFFER_ALIGNMENT
            buffer = gg.backend_cpu_buffer_from_ptr(address - before, before + value.nbytes)
            weakref.finalize(self, gg.backend_buffer_free, buffer).atexit = False
            gg.backend_tensor_alloc(buffer, root, address)

    def link(self, job: ctypes.Structure, field: str, tensor: Pointer) -> None:
        self._links.append((job, field, tensor))

    def place(self) -> None:
        self.backend.place(self.graph)
        for job, field, tensor in self._links:
            setattr(job, field, gg.get_data(tensor))
