"""Moves a call's inputs onto a device, and its results off it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.graph import Value
from meta_backend.sharding.program import Program

if TYPE_CHECKING:
    from meta_backend.backends.weights import Stored


class Transfers:
    """The copies of one device. These go through ggml, and are done when the method returns."""

    def __init__(self) -> None:
        self._host_buffer = np.empty(0, np.uint8)

    def close(self) -> None:
        self._host_buffer = np.empty(0, np.uint8)

    def feed(self, inputs: Sequence[tuple[Pointer, "np.ndarray | Stored"]]) -> None:
        """Fill each tensor with its data."""
        for tensor, data in inputs:
            if isinstance(data, np.ndarray | np.generic):
                data = np.ascontiguousarray(data)
                gg.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
            else:
                gg.backend_tensor_copy(data.address, tensor)

    def collect(
        self, program: Program, tensors: Mapping[Value, Pointer], outbox: np.ndarray | None
    ) -> dict[int, np.ndarray]:
        """The program's results. Given an `outbox`, they go there instead."""
        memory = self.host_buffer(program.output_bytes) if outbox is None else outbox
        offset = 0
        for value in program.outputs.values():
            self.read(tensors[value], memory[offset : offset + value.nbytes])
            offset += value.nbytes
        return program.view_outputs(memory) if outbox is None else {}

    def read(self, tensor: Pointer, into: np.ndarray) -> np.ndarray:
        gg.backend_tensor_get(tensor, into.ctypes.data, 0, into.nbytes)
        return into

    def host_buffer(self, nbytes: int) -> np.ndarray:
        """For copies to and from the device. Each caller gets the same memory, until one needs more."""
        if nbytes > self._host_buffer.size:
            self._host_buffer = self._new_host_buffer(1 << (nbytes - 1).bit_length())
        return self._host_buffer[:nbytes]

    def _new_host_buffer(self, nbytes: int) -> np.ndarray:
        return np.empty(nbytes, np.uint8)
