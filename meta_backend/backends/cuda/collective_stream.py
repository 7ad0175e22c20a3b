"""The stream on which a GPU's collectives run, beside the one on which it computes."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint64, c_void_p

from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.collectives.interface import AsyncCollective

_NON_BLOCKING, _NO_TIMING, _DEVICE_MEMORY = 1, 2, 2
# The driver clamps this to the highest that the card has. A collective that waits for room keeps its peers waiting.
_HIGHEST_PRIORITY = -100


class _Matrix(ctypes.Structure):
    """Either side of a CUDA_MEMCPY2D."""

    _fields_ = (
        ("x_bytes", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Copy2D(ctypes.Structure):
    _fields_ = (("source", _Matrix), ("target", _Matrix), ("width_bytes", c_size_t), ("height", c_size_t))


class CollectiveStream:
    """All of a device's groups share one, because NCCL's communicators can deadlock if they run at the same time.

    It lasts as long as its process.
    """

    scratch_bytes = 16 << 20

    def __init__(self, compute_stream: int) -> None:
        self._compute_stream = compute_stream
        self.handle = make(driver.StreamCreateWithPriority, _NON_BLOCKING, _HIGHEST_PRIORITY)
        self.scratch = make(driver.MemAlloc_v2, self.scratch_bytes)
        """The address of memory that only work on this stream uses."""
        self._spare_events: list[int] = []

    def beside_compute(self, launch: Callable[[], None]) -> AsyncCollective:
        """`launch` queues work on this stream. The waits are the GPU's, and the host goes on."""
        ends: list[int] = []

        def start() -> None:
            self._wait(self.handle, self._record(self._compute_stream))
            launch()
            ends.append(self._record(self.handle))

        return AsyncCollective(start, lambda: self._wait(self._compute_stream, ends.pop()))

    def copy_rows(self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, rows: int) -> None:
        """Queue a copy of `width` bytes from each of `rows` rows."""
        copy = _Copy2D(
            _Matrix(memory_type=_DEVICE_MEMORY, device=source, pitch=source_pitch),
            _Matrix(memory_type=_DEVICE_MEMORY, device=target, pitch=target_pitch),
            width,
            rows,
        )
        driver.Memcpy2DAsync_v2(ctypes.byref(copy), self.handle)

    def _record(self, stream: int) -> int:
        event = self._spare_events.pop() if self._spare_events else make(driver.EventCreate, _NO_TIMING)
        driver.EventRecord(event, stream)
        return event

    def _wait(self, stream: int, event: int) -> None:
        """A stream waits for what the event stood for at this moment, so the event is free again at once."""
        driver.StreamWaitEvent(stream, event, 0)
        self._spare_events.append(event)
