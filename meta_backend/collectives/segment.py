"""The memory that a mesh's processes on one host share: its actors, and the driver if it is there."""

import contextlib
import ctypes
import fcntl
import itertools
import mmap
import os
import resource
import struct
import tempfile
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from meta_backend.errors import DeviceError

# The file starts with a table of its extents, in the order that they follow each other. An entry has the number of a
# region and the extent's size. The first entry is the table's own extent, and no other is smaller.
_ENTRY = struct.Struct("qq")
_TABLE, _TABLE_BYTES = -1, 1 << 18
# The file is sparse, so only what is written takes memory. With extents this large, a region never needs a second.
_LARGEST_EXTENT_BYTES = 1 << 36
_LARGEST_DISK_FILE_BYTES = 1 << 40
# Where the file's size is limited, it has room for this many of the smallest extents.
_EXTENTS = 1024
_LOCK_SECONDS = 10.0
_CLOSE_ON_EXEC = 1


@contextlib.contextmanager
def new_segment() -> Iterator[str]:
    """A path to open it by, for the duration. On Linux it never has a name, so no crash can leave it behind."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    most_bytes = _EXTENTS * _LARGEST_EXTENT_BYTES if limit == resource.RLIM_INFINITY else limit
    with contextlib.ExitStack() as cleanup:
        if (descriptor := nameless_file()) >= 0:
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, path = tempfile.mkstemp(prefix="meta-backend-")
            cleanup.callback(os.unlink, path)
            most_bytes = min(most_bytes, _LARGEST_DISK_FILE_BYTES)
        cleanup.callback(os.close, descriptor)
        extent_bytes = min(_power_of_two(most_bytes // _EXTENTS), _LARGEST_EXTENT_BYTES)
        os.write(descriptor, _ENTRY.pack(_TABLE, max(extent_bytes, _TABLE_BYTES)))
        yield path


def nameless_file() -> int:
    """Its descriptor, or -1. It asks the C library, because Pythons built for old systems lack `os.memfd_create`."""
    libc = ctypes.CDLL(None)
    return libc.memfd_create(b"meta-backend", _CLOSE_ON_EXEC) if hasattr(libc, "memfd_create") else -1


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class Segment:
    """Every mapping lasts as long as this does, so programs may keep addresses.

    Processes see the same memory if they ask for the same region with the same size.
    """

    def __init__(self, path: str, ranks: int) -> None:
        self.ranks = ranks
        self._descriptor = os.open(path, os.O_RDWR)
        self._mappings: dict[tuple[int, int], list[mmap.mmap]] = defaultdict(list)
        """By the region and the size of its extent."""
        _, self._least_extent_bytes = _ENTRY.unpack(os.pread(self._descriptor, _ENTRY.size, 0))
        weakref.finalize(self, os.close, self._descriptor)

    def headers(self, group_number: int, nbytes: int) -> mmap.mmap:
        """Each of the groups that a rank is in has regions of its own."""
        return self._region(self._first_of(group_number), nbytes)

    def slot(self, group_number: int, rank: int, turn: int, nbytes: int) -> mmap.mmap:
        """One of the two that a rank has for a group's collectives."""
        return self._region(self._first_of(group_number) + 1 + 2 * rank + turn, nbytes)

    def inbox(self, nbytes: int) -> np.ndarray:
        """At least `nbytes`, in which the driver leaves a request's inputs for all."""
        return np.frombuffer(self._region(0, nbytes), np.uint8)

    def outbox(self, rank: int, nbytes: int) -> np.ndarray:
        """At least `nbytes`, in which a rank leaves its results for the driver."""
        return np.frombuffer(self._region(1 + rank, nbytes), np.uint8)

    def mailbox(self, rank: int, nbytes: int) -> np.ndarray:
        """At least `nbytes`, which hold a request for a rank and then its reply."""
        return np.frombuffer(self._region(1 + self.ranks + rank, nbytes), np.uint8)

    def _first_of(self, group_number: int) -> int:
        return 1 + 2 * self.ranks + group_number * (1 + 2 * self.ranks)

    def _region(self, index: int, nbytes: int) -> mmap.mmap:
        length = max(mmap.PAGESIZE, _power_of_two(nbytes))
        extent = (index, max(length, self._least_extent_bytes))
        mappings = self._mappings[extent]
        if not mappings or len(mappings[-1]) < nbytes:
            try:
                mappings.append(mmap.mmap(self._descriptor, length, offset=self._offset_of(extent)))
            except OSError as error:
                raise DeviceError(
                    f"cannot get {length:,} more bytes of shared memory ({error.strerror}); "
                    "raise `ulimit -f` and `ulimit -v`, or use a smaller batch"
                ) from None
            with contextlib.suppress(AttributeError, OSError):
                mappings[-1].madvise(mmap.MADV_HUGEPAGE)
        return mappings[-1]

    def _offset_of(self, extent: tuple[int, int]) -> int:
        """The first process to ask for an extent adds it to the end of the file."""
        with self._locked():
            table = _ENTRY.iter_unpack(os.pread(self._descriptor, _TABLE_BYTES, 0))
            entries = list(itertools.takewhile(lambda entry: entry[1], table))
            place = entries.index(extent) if extent in entries else len(entries)
            offset = sum(size for _, size in entries[:place])
            if place < len(entries):
                return offset
            if place * _ENTRY.size == _TABLE_BYTES:
                raise DeviceError(f"the mesh needs over {place:,} blocks of shared memory; use fewer devices on a host")
            os.ftruncate(self._descriptor, offset + extent[1])
            os.pwrite(self._descriptor, _ENTRY.pack(*extent), place * _ENTRY.size)
            return offset

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise DeviceError(f"a device has kept the shared memory locked for {_LOCK_SECONDS:g} s")
            time.sleep(0.0002)
        try:
            yield
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
