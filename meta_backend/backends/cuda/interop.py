"""GPU memory that is not a worker's own: the caller's arrays, and buffers that processes share through CUDA IPC."""

import contextlib
import ctypes
import functools
import os
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.errors import DeviceError
from meta_backend.ir.device_array import DeviceArray

_UUID_BYTES = 16
_LAZY_PEER_ACCESS = 1


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


def uuid_of(device: int) -> bytes:
    """Unlike its ordinal, it is the same in every process. Each MIG instance has its own."""
    uuid = ctypes.create_string_buffer(_UUID_BYTES)
    driver.DeviceGetUuid_v2(uuid, device)
    return uuid.raw


def open_shared(handle: bytes) -> int:
    """The address, in the current context, of another process's SharedBuffer."""
    return make(driver.IpcOpenMemHandle_v2, _IpcHandle.from_buffer_copy(handle), _LAZY_PEER_ACCESS)


class CallerCard:
    """A GPU on which the caller has arrays. Any thread may use it, and is left with the context that it had."""

    def __init__(self, ordinal: int) -> None:
        driver.Init(0)
        device = make(driver.DeviceGet, ordinal)
        self.uuid = uuid_of(device)
        self._context = make(driver.DevicePrimaryCtxRetain, device)  # the one that torch uses

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        driver.CtxPushCurrent_v2(self._context)
        try:
            yield
        finally:
            make(driver.CtxPopCurrent_v2)

    def copy(self, copies: Iterable[tuple[int, int, int]], stream: int) -> None:
        """Each is a target, a source and a size. It returns once they, and the stream's earlier work, are done."""
        with self.current():
            for target, source, nbytes in copies:
                driver.MemcpyAsync(target, source, nbytes, stream)
            driver.StreamSynchronize(stream)


@functools.cache
def caller_card(ordinal: int) -> CallerCard:
    return CallerCard(ordinal)


def to_host(array: DeviceArray) -> np.ndarray:
    copy = np.empty(array.shape, array.dtype)
    if copy.nbytes:
        caller_card(array.ordinal).copy([(copy.ctypes.data, array.address, copy.nbytes)], array.stream)
    return copy


class SharedBuffer:
    """GPU memory that other processes can open by its `handle`. They must close it, or end, before it is dropped."""

    def __init__(self, card: CallerCard, nbytes: int) -> None:
        self.nbytes = nbytes
        with card.current():
            self.address = make(driver.MemAlloc_v2, nbytes)
            weakref.finalize(self, _free, card, self.address, os.getpid()).atexit = False
            driver.IpcGetMemHandle(ctypes.byref(handle := _IpcHandle()), self.address)
        self.handle = bytes(handle)


def _free(card: CallerCard, address: int, pid: int) -> None:
    if pid == os.getpid():  # a forked child must not call CUDA
        with contextlib.suppress(DeviceError), card.current():
            driver.MemFree_v2(address)
