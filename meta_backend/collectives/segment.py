"""The memory that a mesh's processes on one host share: its actors, and the driver if it is there."""

import contextlib
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

# The file is sparse, so only what is written takes memory, and a region never has to move.
_REGION_BYTES = 1 << 36
_REGIONS = 1 << 19


@contextlib.contextmanager
def new_segment() -> Iterator[str]:
    """A path to open it by, for the duration. On Linux it never has a name, so no crash can leave it behind."""
    with contextlib.ExitStack() as cleanup:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("meta-backend")
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, path = tempfile.mkstemp(prefix="meta-backend-")
            cleanup.callback(os.unlink, path)
        cleanup.callback(os.close, descriptor)
        os.ftruncate(descriptor, _REGIONS * _REGION_BYTES)
        yield path


class Segment:
    """Every mapping lasts as long as this does, so programs may keep addresses."""

    def __init__(self, path: str, ranks: int) -> None:
        self.ranks = ranks
        self._descriptor = os.open(path, os.O_RDWR)
        self._mappings: dict[int, list[mmap.mmap]] = defaultdict(list)
        weakref.finalize(self, os.close, self._descriptor)

    def headers(self, lane: int, nbytes: int) -> mmap.mmap:
        """Each of the groups that a rank is in has a lane of its own."""
        return self._region(self._first_of(lane), nbytes)

    def slot(self, lane: int, rank: int, turn: int, nbytes: int) -> mmap.mmap:
        """One of the two that a rank has for a group's collectives."""
        return self._region(self._first_of(lane) + 1 + 2 * rank + turn, nbytes)

    def inbox(self, nbytes: int) -> np.ndarray:
        """At least `nbytes`, in which the driver leaves a request's inputs for all."""
        return np.frombuffer(self._region(0, nbytes), np.uint8)

    def outbox(self, rank: int, nbytes: int) -> np.ndarray:
        """At least `nbytes`, in which a rank leaves its results for the driver."""
        return np.frombuffer(self._region(1 + rank, nbytes), np.uint8)

    def _first_of(self, lane: int) -> int:
        return 1 + self.ranks + lane * (1 + 2 * self.ranks)

    def _region(self, index: int, nbytes: int) -> mmap.mmap:
        mappings = self._mappings[index]
        if not mappings or len(mappings[-1]) < nbytes:
            length = max(mmap.PAGESIZE, 1 << (nbytes - 1).bit_length())
            mappings.append(mmap.mmap(self._descriptor, length, offset=index * _REGION_BYTES))
            with contextlib.suppress(AttributeError, OSError):
                mappings[-1].madvise(mmap.MADV_HUGEPAGE)
        return mappings[-1]
