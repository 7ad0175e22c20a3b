"""Collectives between the processes of one host.

Each rank puts its tensor in its slot, advances its counter, waits for the others' and then reads their slots. Sums are
in F32 and in rank order, so every rank gets the same bits. The parts of a gather, and the sources of an all-to-all, go
side by side in the first rank's slot. A rank has two slots, used in turn: once all have posted an exchange, all have
finished reading the one before it.
"""

import ctypes
import math
import mmap
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from meta_backend.backends.cpu.kernels import CombineJob, CombinePiece, array_of, library
from meta_backend.collectives.segment import Segment
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective

_HEADER_BYTES = 128
_TAGS_AT = 64
_TAG = struct.Struct("qqq")
_POLL_SECONDS = 0.5

Combiner = Callable[[CombineJob], Callable[[], None]]
"""Makes a function that runs a copy or a sum on the device's threads."""


class _Run(NamedTuple):
    """One piece of a rank's part, in each of `rows` rows. All else is in bytes."""

    rows: int
    width: int
    in_whole: int = 0
    in_part: int = 0
    whole_row: int = 0
    part_row: int = 0


def _runs(step: Collective, rank: int) -> Iterator[_Run]:
    if step.split is None:
        yield _Run(1, step.whole.nbytes)
        return
    shape, dim, in_part = step.whole.shape, step.split.dim, 0
    rows, unit = math.prod(shape[:dim]), step.whole.dtype.nbytes(shape[dim + 1 :])
    for start, stop in step.split.ranges(rank):
        width = (stop - start) * unit
        yield _Run(rows, width, start * unit, in_part, shape[dim] * unit, step.split.sizes()[rank] * unit)
        in_part += width


def _address(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


class SharedMemoryCommunicator:
    """For the ranks of `group`; by default for all. Of a step's larger group, it leaves the others' parts out."""

    def __init__(
        self,
        segment: Segment,
        rank: int,
        timeout: float,
        combiner: Combiner,
        group: Group = (),
        group_number: int = 0,
        only_sends: bool = False,
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._segment, self._group, self._group_number = segment, group or tuple(range(segment.ranks)), group_number
        self._rank, self._member = rank, self._group.index(rank)
        self._timeout, self._combiner = timeout, combiner
        self._headers = segment.headers(group_number, segment.ranks * _HEADER_BYTES)
        self._counters = _address(self._headers)
        self._only_sends, self._is_cancelled = only_sends, is_cancelled
        # Evenly spaced counters take one wait.
        spacing = self._group[:2][-1] - self._group[0]
        is_even = self._group == tuple(self._group[0] + at * spacing for at in range(len(self._group)))
        self._waits = [(self._group, spacing)] if is_even else [((peer,), 0) for peer in self._group]
        self._prepared: weakref.WeakValueDictionary[Hashable, Callable[[], None]] = weakref.WeakValueDictionary()
        self._posted = self._epoch = self._sequence = 0

    def begin(self, epoch: int) -> None:
        self._epoch, self._sequence = epoch, 0
        if self._posted % 2 and not self._only_sends:  # programs are laid out for starting in the first slots
            self.meet()

    def homes(self, step: Collective, index: int) -> tuple[int | None, int | None]:
        if step.kind == "send" or step.counts:
            return None, None
        slots = self._slots(step, index % 2)
        if step.kind != "all_gather":
            return slots[self._member], None
        runs = list(_runs(step, self._member))
        return slots[0] + runs[0].in_whole if len(runs) == 1 and runs[0].rows == 1 else None, slots[0]

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.prepare_at(step, gg.get_data(source) if source else 0, gg.get_data(result))

    def prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """The same between two addresses."""
        if not set(self._group) <= set(step.group):
            raise DeviceError(f"a collective over ranks {step.group} reached the group {self._group}")
        # Layers repeat their exchanges at the same few addresses.
        key = (step.kind, step.group, step.whole.shape, step.whole.dtype, step.split, step.counts, source, result)
        return self._prepared.get(key) or self._prepared.setdefault(key, self._prepare(step, source, result))

    def _slots(self, step: Collective, turn: int) -> list[int]:
        return [_address(self._segment.slot(self._group_number, rank, turn, step.whole.nbytes)) for rank in self._group]

    def _prepare(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        turns = [tuple(map(self._job, self._pieces(step, self._slots(step, turn), source, result))) for turn in (0, 1)]

        def run() -> None:
            publish, collect = turns[self._posted % 2]
            publish()
            self.meet(step.whole.nbytes)
            collect()

        return run

    def _job(self, pieces: list[CombinePiece]) -> Callable[[], None]:
        needed = [piece for piece in pieces if (piece.n_sources, piece.rows, piece.sources[0]) != (1, 1, piece.out)]
        return self._combiner(CombineJob(array_of(CombinePiece, needed), len(needed))) if needed else lambda: None

    def _pieces(
        self, step: Collective, slots: list[int], source: int, result: int
    ) -> tuple[list[CombinePiece], list[CombinePiece]]:
        """What to write before the ranks meet, and what after."""
        if step.counts:
            return self._pieces(step.as_gather(), slots, source, result)[0], _arrivals(
                step, self._member, slots[0], result
            )
        size, runs = step.whole.nbytes, list(_runs(step, step.group.index(self._rank)))
        if step.kind == "send":
            return (
                ([], [_piece(result, slots[:1], 1, size)])
                if self._member
                else ([_piece(slots[0], [source], 1, size)], [])
            )
        if step.kind == "all_gather":
            parts = [
                _piece(slots[0] + r.in_whole, [source + r.in_part], r.rows, r.width, r.whole_row, r.part_row)
                for r in runs
            ]
            return parts, [_piece(result, slots[:1], 1, size)]
        sums = [
            _piece(result + r.in_part, [slot + r.in_whole for slot in slots], r.rows, r.width, r.part_row, r.whole_row)
            for r in runs
        ]
        return [_piece(slots[self._member], [source], 1, size)], sums

    def meet(self, size: int = 0) -> None:
        """Wait for every rank, and check that all are at the same step of the same request."""
        tag, tag_at = (self._epoch, self._sequence, size), _TAGS_AT + self._posted % 2 * _TAG.size
        self._posted, self._sequence = (self._posted + 1) % (1 << 32), self._sequence + 1
        _TAG.pack_into(self._headers, self._rank * _HEADER_BYTES + tag_at, *tag)
        library().mb_post(self._counters + self._rank * _HEADER_BYTES, self._posted)
        for peers, spacing in self._waits:
            self._wait_for(peers, spacing)
        for peer in self._group:
            if (theirs := _TAG.unpack_from(self._headers, peer * _HEADER_BYTES + tag_at)) != tag:
                raise DeviceError(f"device {peer} is out of step: at (request, step, bytes) {theirs}, not {tag}")

    def _wait_for(self, peers: Group, spacing: int) -> None:
        counters = self._counters + peers[0] * _HEADER_BYTES, len(peers), spacing * _HEADER_BYTES
        left = self._timeout
        while (late := library().mb_wait(*counters, self._posted, min(left, _POLL_SECONDS))) >= 0:
            left -= _POLL_SECONDS
            if self._is_cancelled():
                raise DeviceError(f"it was stopped while it waited for device {peers[late]}")
            if left <= 0:
                raise DeviceError(f"device {peers[late]} did not join a collective within {self._timeout:g} s")


def _arrivals(step: Collective, member: int, offered: int, result: int) -> list[CombinePiece]:
    """The copies that bring a member its rows of an all-to-all."""
    row_bytes, pieces = step.source.dtype.nbytes(step.source.shape[1:]), []
    for origin in range(len(step.group)):
        start, stop = step.routed(origin, member)
        if stop > start:
            pieces.append(_piece(result, [offered + start * row_bytes], 1, (stop - start) * row_bytes))
            result += (stop - start) * row_bytes
    return pieces


def _piece(
    out: int, sources: list[int], rows: int, width: int, out_stride: int = 0, source_stride: int = 0
) -> CombinePiece:
    return CombinePiece(out, array_of(ctypes.c_void_p, sources), len(sources), rows, width, out_stride, source_stride)
