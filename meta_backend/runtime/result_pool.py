"""Shared buffers in which workers leave large results, and which the caller's arrays then own.

So a result is written once, to pages that are mapped already and that a GPU has pinned. A buffer is used again only
when every view of it is gone. Each is a file of its own, so a result that outlives the mesh keeps nothing else alive.
"""

import ctypes
import itertools
import mmap
import os
import threading
import weakref

import numpy as np

from meta_backend.collectives.segment import nameless_file
from meta_backend.runtime.messages import Ask

SMALLEST_BYTES = 128 << 10
"""A smaller result is quicker to copy."""
MOST_BYTES, MOST_BUFFERS = 256 << 20, 16
"""For one mesh. While the caller keeps that much, further results are copied to ordinary memory."""
_MOST_SLACK = 4
_MAP_FIXED = 0x10
_numbers = itertools.count()


class Lease:
    """The use of one buffer, which lasts as long as this object. Arrays that are made from it keep it alive."""

    def __init__(self, number: int, memory: np.ndarray, nbytes: int) -> None:
        self.number, self.memory, self.nbytes = number, memory, nbytes
        self.__array_interface__ = memory[:nbytes].__array_interface__

    def filled(self) -> np.ndarray:
        """Its bytes. Call this once the worker has written them."""
        with _FORKING:  # a fork that is under way may have copied them too early
            return np.asarray(self)


_leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
_snapshots: list[tuple[Lease, bytes]] = []
_FORKING = threading.RLock()


class ResultPool:
    """The buffers of one executor, whose workers are all on this host."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}
        self._is_usable = True

    def lease(self, nbytes: int, ask: Ask) -> Lease | None:
        """None if the pool is full, or if this host cannot share more memory."""
        for number, memory in self._buffers.items():
            if number not in _leases and nbytes <= memory.size < _MOST_SLACK * nbytes:
                return _lend(number, memory, nbytes)
        size = 1 << (nbytes - 1).bit_length()
        leased = [memory.size for number, memory in self._buffers.items() if number in _leases]
        if not self._is_usable or not _is_within_limits([*leased, size]):
            return None
        if not _is_within_limits([*(memory.size for memory in self._buffers.values()), size]):
            self.trim(ask)
        return self._lease_new(size, nbytes, ask)

    def trim(self, ask: Ask) -> None:
        """Free the buffers that no result uses."""
        if idle := [number for number in self._buffers if number not in _leases]:
            ask("close_result_buffers", idle)
            for number in idle:
                del self._buffers[number]

    def _lease_new(self, size: int, nbytes: int, ask: Ask) -> Lease | None:
        if (descriptor := nameless_file()) < 0:
            return None
        try:
            os.ftruncate(descriptor, size)
            memory = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        except OSError:  # a ulimit
            return None
        else:
            number = next(_numbers)
            self._is_usable = all(ask("open_result_buffer", number, f"/proc/{os.getpid()}/fd/{descriptor}", size))
        finally:
            os.close(descriptor)
        if not self._is_usable:
            ask("close_result_buffers", [number])
            return None
        self._buffers[number] = memory
        return _lend(number, memory, nbytes)


def _is_within_limits(sizes: list[int]) -> bool:
    return len(sizes) <= MOST_BUFFERS and sum(sizes) <= MOST_BYTES


def _lend(number: int, memory: np.ndarray, nbytes: int) -> Lease:
    with _FORKING:
        _leases[number] = lease = Lease(number, memory, nbytes)
    return lease


def _before_fork() -> None:
    """A child would share the buffers with its parent, whose next call may overwrite them. So it gets copies."""
    _FORKING.acquire()
    _snapshots.extend((lease, lease.memory[: lease.nbytes].tobytes()) for lease in _leases.values())


def _after_fork() -> None:
    _snapshots.clear()
    _FORKING.release()


def _after_fork_in_child() -> None:
    for lease, data in _snapshots:
        _replace_with_private_pages(lease.memory)
        lease.memory[: len(data)] = np.frombuffer(data, np.uint8)
    _leases.clear()
    _after_fork()


def _replace_with_private_pages(memory: np.ndarray) -> None:
    """They get the same address, which Python's mmap cannot ask for."""
    c_int, pointer = ctypes.c_int, ctypes.c_void_p
    signature = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_size_t, c_int, c_int, c_int, ctypes.c_long)
    address, flags = memory.ctypes.data, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    map_at = signature(("mmap", ctypes.CDLL(None)))
    if map_at(address, memory.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
        raise MemoryError("the forked child has no memory for its copy of a result")


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)
