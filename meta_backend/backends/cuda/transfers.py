"""Copies between the host and a CUDA device."""

import contextlib
import ctypes
import weakref
from collections.abc import Mapping

import numpy as np

from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.backends.transfers import Transfers
from meta_backend.compat.ggml import Pointer
from meta_backend.errors import DeviceError
from meta_backend.ir.graph import Value
from meta_backend.sharding.program import Program


def pinned_memory(nbytes: int) -> np.ndarray:
    """Host memory that the GPU copies at full speed, and without the CPU's help."""
    memory = (ctypes.c_ubyte * nbytes).from_address(address := make(driver.MemHostAlloc, nbytes, 0))
    weakref.finalize(memory, driver.MemFreeHost, address).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


class CudaTransfers(Transfers):
    """`stream` is the one on which the device computes."""

    def __init__(self, stream: int) -> None:
        super().__init__()
        self._stream = stream
        self._locked: set[int] = set()

    def close(self) -> None:
        for address in self._locked:
            with contextlib.suppress(DeviceError):  # locking it may have failed
                driver.MemHostUnregister(address)
        self._locked.clear()
        super().close()

    def collect(
        self, program: Program, tensors: Mapping[Value, Pointer], outbox: np.ndarray | None
    ) -> dict[int, np.ndarray]:
        if outbox is not None:
            self._lock_pages(outbox)
        return super().collect(program, tensors, outbox)

    def _lock_pages(self, memory: np.ndarray) -> None:
        """Make copies to `memory` faster, if that is possible. It must last as long as the backend."""
        if memory.ctypes.data not in self._locked:
            self._locked.add(memory.ctypes.data)
            with contextlib.suppress(DeviceError):
                driver.MemHostRegister_v2(memory.ctypes.data, memory.nbytes, 0)

    def _new_host_buffer(self, nbytes: int) -> np.ndarray:
        return pinned_memory(nbytes)
