"""Collectives between the processes of one host.

Each rank copies its tensor to its slot, advances its counter, waits for the others' and then reads
their slots. Sums are in F32 and in rank order, so every rank gets the same bits. A rank has two
slots, used in turn: once all have posted an exchange, all have finished reading the one before it.
"""

import ctypes
import math
import mmap
import os
import struct
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from meta_backend.errors import DeviceError
from meta_backend.native.ggml import Pointer, gg
from meta_backend.native.kernels import CombineJob, CombinePiece, library
from meta_backend.sharding.program import Collective

# The file is sparse, so only what is written takes memory, and a slot never has to move.
_SLOT_STRIDE = 1 << 36
_HEADER_BYTES = 128
_TAGS_AT = 64
_TAG = struct.Struct("qqq")
_ELEMENT_BYTES = 4

Combiner = Callable[[CombineJob], Callable[[], None]]
"""Makes a function that runs a copy or a sum on the device's threads."""


class Segment:
    """The memory that a group shares. On Linux it never has a name, so no crash can leave it behind."""

    def __init__(self, ranks: int) -> None:
        if hasattr(os, "memfd_create"):
            self._descriptor = os.memfd_create("meta-backend")
            self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        else:
            self._descriptor, self.path = tempfile.mkstemp(prefix="meta-backend-")
        os.ftruncate(self._descriptor, (1 + 2 * ranks) * _SLOT_STRIDE)

    def release(self) -> None:
        """Call once every rank has opened it."""
        os.close(self._descriptor)
        if not self.path.startswith("/proc/"):
            os.unlink(self.path)


def _address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class SharedMemoryCommunicator:
    def __init__(self, path: str, rank: int, ranks: int, timeout: float, combiner: Combiner) -> None:
        self._descriptor = os.open(path, os.O_RDWR)
        self._rank, self._ranks, self._timeout, self._combiner = rank, ranks, timeout, combiner
        self._headers = mmap.mmap(self._descriptor, ranks * _HEADER_BYTES)
        self._counters = _address(self._headers)
        self._slots: list[mmap.mmap] = []
        self._prepared: weakref.WeakValueDictionary[Hashable, Callable[[], None]] = weakref.WeakValueDictionary()
        self._posted = self._epoch = self._sequence = 0

    def begin(self, epoch: int) -> None:
        self._epoch, self._sequence = epoch, 0

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.prepare_at(step, gg.get_data(source) if source else 0, gg.get_data(result))

    def prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """The same between two addresses."""
        if step.group != tuple(range(self._ranks)):
            raise DeviceError(f"a collective over ranks {step.group} reached a group of {self._ranks}")
        # Layers repeat their exchanges at the same few addresses.
        key = (step.kind, step.whole.shape, step.split, source, result)
        return self._prepared.get(key) or self._prepared.setdefault(key, self._prepare(step, source, result))

    def _prepare(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        size = step.whole.nbytes
        if not self._slots or len(self._slots[0]) < size:
            length = 1 << size.bit_length()
            offsets = range(_SLOT_STRIDE, (1 + 2 * self._ranks) * _SLOT_STRIDE, _SLOT_STRIDE)
            self._slots = [mmap.mmap(self._descriptor, length, offset=offset) for offset in offsets]
        turns = []
        for mappings in (self._slots[0::2], self._slots[1::2]):
            slots = [_address(mapping) for mapping in mappings]
            publish = self._job([_piece(slots[self._rank], [source], 1, step.source.nbytes)])
            turns.append((publish, self._job(list(self._collect(step, slots, result))), mappings))

        def run() -> None:
            publish, collect, _kept_mapped = turns[self._posted % 2]
            publish()
            self.meet(size)
            collect()

        return run

    def _job(self, pieces: list[CombinePiece]) -> Callable[[], None]:
        return self._combiner(CombineJob(_array(CombinePiece, pieces), len(pieces)))

    def _collect(self, step: Collective, slots: list[int], result: int) -> Iterator[CombinePiece]:
        if step.split is None:
            yield _piece(result, slots, 1, step.result.nbytes)
            return
        shape, dim, sizes = step.whole.shape, step.split.dim, step.split.sizes()
        rows, unit = math.prod(shape[:dim]), math.prod(shape[dim + 1 :]) * _ELEMENT_BYTES
        for member in range(self._ranks) if step.kind == "all_gather" else [self._rank]:
            whole_row, part_row, in_part = shape[dim] * unit, sizes[member] * unit, 0
            for start, stop in step.split.ranges(member):
                in_whole, width = start * unit, (stop - start) * unit
                if step.kind == "all_gather":
                    yield _piece(result + in_whole, [slots[member] + in_part], rows, width, whole_row, part_row)
                else:
                    yield _piece(
                        result + in_part, [slot + in_whole for slot in slots], rows, width, part_row, whole_row
                    )
                in_part += width

    def meet(self, size: int = 0) -> None:
        """Wait for every rank, and check that all are at the same step of the same request."""
        tag, tag_at = (self._epoch, self._sequence, size), _TAGS_AT + self._posted % 2 * _TAG.size
        self._posted, self._sequence = (self._posted + 1) % (1 << 32), self._sequence + 1
        _TAG.pack_into(self._headers, self._rank * _HEADER_BYTES + tag_at, *tag)
        library().mb_post(self._counters + self._rank * _HEADER_BYTES, self._posted)
        late = library().mb_wait(self._counters, self._ranks, _HEADER_BYTES, self._posted, self._timeout)
        if late >= 0:
            raise DeviceError(f"device {late} did not join a collective within {self._timeout:g} s")
        for peer in range(self._ranks):
            if (theirs := _TAG.unpack_from(self._headers, peer * _HEADER_BYTES + tag_at)) != tag:
                raise DeviceError(f"device {peer} is out of step: at (request, step, bytes) {theirs}, not {tag}")


def _array(kind: Any, items: Sequence[Any]) -> Any:
    return (kind * len(items))(*items)


def _piece(
    out: int, sources: list[int], rows: int, width: int, out_stride: int = 0, source_stride: int = 0
) -> CombinePiece:
    return CombinePiece(out, _array(ctypes.c_void_p, sources), len(sources), rows, width, out_stride, source_stride)
