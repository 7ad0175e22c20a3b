"""Buffers that a stream of their own fills ahead of the stream that reads them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.compat.ggml import Pointer
from meta_backend.errors import DeviceError

NON_BLOCKING, _NO_TIMING = 1, 2
_ALIGNMENT = 1024


class Ring:
    """Its slots are used in turn. A slot is filled again as soon as its last reader is done."""

    def __init__(self, slots: int) -> None:
        self.stream = make(driver.StreamCreate, NON_BLOCKING)
        """It has the lowest priority, so its kernels run in what the matmuls leave idle."""
        self._filled, *self._freed = (make(driver.EventCreate, _NO_TIMING) for _ in range(slots + 1))
        self._memory = self._slot_bytes = 0
        self._turns = itertools.cycle(range(slots))

    def close(self) -> None:
        self.release()
        for event in (self._filled, *self._freed):
            driver.EventDestroy_v2(event)
        driver.StreamDestroy_v2(self.stream)

    def release(self) -> None:
        if self._memory:
            driver.MemFree_v2(self._memory)
        self._memory = self._slot_bytes = 0

    def reserve(self, nbytes: int) -> bool:
        """Let each slot hold that much. Returns whether they have moved."""
        if nbytes <= self._slot_bytes:
            return False
        self.release()
        nbytes += -nbytes % _ALIGNMENT
        try:
            self._memory, self._slot_bytes = make(driver.MemAlloc_v2, len(self._freed) * nbytes), nbytes
        except DeviceError as error:
            raise DeviceError(f"no memory is left for the weights' buffers ({error}); free some on the GPU") from None
        return True

    def begin(self, stream: int) -> None:
        """Make the next fills follow what is on `stream` now. A CUDA graph can wait only for events of its own."""
        for event in self._freed:
            driver.EventRecord(event, stream)

    @contextlib.contextmanager
    def filled(self, fill: Callable[[Pointer, int], None], reader: int) -> Iterator[Pointer]:
        """A slot that `fill(slot, stream)` has written, for the work that is queued on `reader` meanwhile."""
        turn = next(self._turns)
        slot = self._memory + turn * self._slot_bytes
        driver.StreamWaitEvent(self.stream, self._freed[turn], 0)
        fill(slot, self.stream)
        driver.EventRecord(self._filled, self.stream)
        driver.StreamWaitEvent(reader, self._filled, 0)
        yield slot
        driver.EventRecord(self._freed[turn], reader)
