"""Copies to and from a CUDA device, queued on the stream on which it computes."""

import contextlib
import ctypes
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from meta_backend.backends.cuda import interop
from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.backends.transfers import Transfers
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.ir.device_array import DeviceArray

if TYPE_CHECKING:
    from meta_backend.backends.weights import Stored

# Pinned pages can never be swapped out. Anything larger is copied through the driver's own small buffers.
_LARGEST_PINNED_BYTES = 256 << 20
_LARGEST_STAGING_BYTES = 64 << 20
_ALIGNMENT = 256


def pinned_memory(nbytes: int) -> np.ndarray:
    """Host memory that the GPU copies at full speed, and without the CPU's help."""
    memory = (ctypes.c_ubyte * nbytes).from_address(address := make(driver.MemHostAlloc, nbytes, 0))
    weakref.finalize(memory, driver.MemFreeHost, address).atexit = False
    return np.frombuffer(memoryview(memory), np.uint8)


class CudaTransfers(Transfers):
    """`stream` is the one on which the device computes. Make this on a thread whose context is the device's."""

    def __init__(self, stream: int) -> None:
        super().__init__()
        self._stream = stream
        self._context = make(driver.CtxGetCurrent)
        self._pinned: dict[int, np.ndarray] = {}
        """By address."""
        self._refused: set[int] = set()
        self._staging = np.empty(0, np.uint8)

    def close(self) -> None:
        for memory in list(self._pinned.values()):
            self.unpin(memory)
        self._staging = np.empty(0, np.uint8)
        super().close()

    def attach_thread(self) -> None:
        driver.CtxSetCurrent(self._context)

    def feed(self, inputs: Sequence[tuple[Pointer, "np.ndarray | Stored | DeviceArray"]]) -> None:
        """The copies are only queued. The staging memory is free again, since the last call ended with a wait."""
        pageable = []
        for tensor, data in inputs:
            if isinstance(data, DeviceArray):
                self._copy(gg.get_data(tensor), data.address, data.nbytes)
            elif not isinstance(data, np.ndarray | np.generic):
                self._copy(gg.get_data(tensor), gg.get_data(data.address), gg.nbytes(tensor))
            elif self._is_pinned(array := np.asarray(data)):
                self._copy(gg.get_data(tensor), array.ctypes.data, array.nbytes)
            else:
                pageable.append((tensor, array))
        self._feed_through_staging(pageable)

    def _feed_through_staging(self, inputs: Sequence[tuple[Pointer, np.ndarray]]) -> None:
        """The GPU fetches each array while the CPU stages the next."""
        needed = min(sum(array.nbytes + _ALIGNMENT for _, array in inputs), _LARGEST_STAGING_BYTES)
        if needed > self._staging.size:
            with contextlib.suppress(DeviceError):  # the host may have no more to pin
                self._staging = pinned_memory(1 << (needed - 1).bit_length())
        offset = 0
        for tensor, array in inputs:
            if offset + array.nbytes <= self._staging.size:
                source = np.ndarray(array.shape, array.dtype, self._staging.data, offset)
                source[...] = array
                offset += array.nbytes + -array.nbytes % _ALIGNMENT
            else:
                source = np.ascontiguousarray(array)  # the driver has read pageable memory by the time it returns
            self._copy(gg.get_data(tensor), source.ctypes.data, source.nbytes)

    def pin(self, memory: np.ndarray) -> None:
        address = memory.ctypes.data
        if address in self._pinned or address in self._refused or memory.nbytes > _LARGEST_PINNED_BYTES:
            return
        try:
            driver.MemHostRegister_v2(address, memory.nbytes, 0)
        except DeviceError:
            self._refused.add(address)
        else:
            self._pinned[address] = memory

    def unpin(self, memory: np.ndarray) -> None:
        address = memory.ctypes.data
        self._refused.discard(address)
        if self._pinned.pop(address, None) is not None:
            with contextlib.suppress(DeviceError):  # after a fault, the context refuses every call
                driver.MemHostUnregister(address)

    def card(self) -> bytes:
        return interop.uuid_of(make(driver.CtxGetDevice))

    def open_shared(self, handle: bytes) -> int:
        return interop.open_shared(handle)

    def close_shared(self, address: int) -> None:
        driver.IpcCloseMemHandle(address)

    def _is_pinned(self, array: np.ndarray) -> bool:
        first = array.ctypes.data
        within = (0 <= first - start <= memory.nbytes - array.nbytes for start, memory in self._pinned.items())
        return array.flags.c_contiguous and any(within)

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        """The driver knows from each address whose memory it is."""
        if nbytes:
            driver.MemcpyAsync(target, source, int(nbytes), self._stream)

    def _start_reading(self, tensor: Pointer, target: int, nbytes: int) -> None:
        self._copy(target, gg.get_data(tensor), nbytes)

    def _finish_reading(self) -> None:
        driver.StreamSynchronize(self._stream)

    def _new_host_buffer(self, nbytes: int) -> np.ndarray:
        return pinned_memory(nbytes)
