"""Moves a call's inputs onto a device, and its results off it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Value
from meta_backend.sharding.program import Program

if TYPE_CHECKING:
    from meta_backend.backends.weights import Stored


class Destinations(NamedTuple):
    """Where a program's results go, if some of them stay on the card."""

    on_card: Mapping[int, DeviceArray]
    """By their positions."""
    outbox: np.ndarray | None
    """The others go to their usual places in this. It is None if there are no others."""


class Transfers:
    """The copies of one device. These go through ggml, and are done when the method returns.

    Only a device that names its `card` is given arrays in GPU memory.
    """

    def __init__(self) -> None:
        self._host_buffer = np.empty(0, np.uint8)

    def close(self) -> None:
        self._host_buffer = np.empty(0, np.uint8)

    def attach_thread(self) -> None:
        """Let the calling thread use the device, as the one that opened it can."""

    def feed(self, inputs: Sequence[tuple[Pointer, "np.ndarray | Stored | DeviceArray"]]) -> None:
        """Fill each tensor with its data, which must not change until the results are collected."""
        for tensor, data in inputs:
            if isinstance(data, np.ndarray | np.generic):
                data = np.ascontiguousarray(data)
                gg.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
            else:
                assert not isinstance(data, DeviceArray)
                gg.backend_tensor_copy(data.address, tensor)

    def collect(
        self, program: Program, tensors: Mapping[Value, Pointer], outbox: np.ndarray | Destinations | None
    ) -> dict[int, np.ndarray]:
        """The program's results. Given an `outbox`, they go there instead."""
        if outbox is None:
            self.collect(program, tensors, memory := self.host_buffer(program.output_bytes))
            return program.view_outputs(memory)
        on_card, on_host = outbox if isinstance(outbox, Destinations) else Destinations({}, outbox)
        offset = 0
        for position, value in program.outputs.items():
            if position in on_card:
                self._start_reading(tensors[value], on_card[position].address, value.nbytes)
            elif value.nbytes:
                assert on_host is not None and offset + value.nbytes <= on_host.nbytes
                self._start_reading(tensors[value], on_host.ctypes.data + offset, value.nbytes)
            offset += value.nbytes
        self._finish_reading()
        return {}

    def read(self, tensor: Pointer, into: np.ndarray) -> np.ndarray:
        self._start_reading(tensor, into.ctypes.data, into.nbytes)
        self._finish_reading()
        return into

    def host_buffer(self, nbytes: int) -> np.ndarray:
        """For copies to and from the device. Each caller gets the same memory, until one needs more."""
        if nbytes > self._host_buffer.size:
            self._host_buffer = self._new_host_buffer(1 << (nbytes - 1).bit_length())
        return self._host_buffer[:nbytes]

    def pin(self, memory: np.ndarray) -> None:
        """Make copies to and from `memory` faster, if that is possible. It is kept until `unpin` or `close`."""

    def unpin(self, memory: np.ndarray) -> None:
        """Undo `pin`."""

    def card(self) -> bytes | None:
        """The UUID of the CUDA GPU that this device is, or None for any other device."""
        return None

    def open_shared(self, handle: bytes) -> int:
        """The address of GPU memory that another process has exported under that handle."""
        raise DeviceError("only CUDA devices share their memory")

    def close_shared(self, address: int) -> None:
        """Undo `open_shared`."""

    def _start_reading(self, tensor: Pointer, target: int, nbytes: int) -> None:
        gg.backend_tensor_get(tensor, target, 0, nbytes)

    def _finish_reading(self) -> None:
        """Wait for the copies that were started."""

    def _new_host_buffer(self, nbytes: int) -> np.ndarray:
        return np.empty(nbytes, np.uint8)
