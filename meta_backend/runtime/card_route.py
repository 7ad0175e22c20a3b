"""Takes arrays on the caller's GPU to the workers on the same card, and results back, without the host's memory.

A worker in the caller's process uses the arrays where they are. An actor uses a buffer that the driver shares with it
through CUDA IPC. Whatever can go neither way goes through the host.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from meta_backend.backends.cuda.interop import CallerCard, SharedBuffer, caller_card
from meta_backend.errors import DeviceError
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Value
from meta_backend.runtime.blocks import start_if_contiguous
from meta_backend.runtime.messages import Ask, InCardBuffer, OnCard
from meta_backend.sharding.program import Plan

LARGEST_BUFFER_BYTES = 256 << 20
"""A call to actors whose inputs and results are larger than this goes through the host."""
_SMALLEST_BUFFER_BYTES = 2 << 20  # the driver packs smaller allocations together, and would share them all
_ALIGNMENT = 256
Key = str | int
"""An input's name, or a result's position."""


class Routed(NamedTuple):
    """What one call keeps on the card."""

    parts: Mapping[Key, Mapping[int, OnCard]]
    """For each such input and result, where the ranks find their parts."""
    results: Mapping[int, DeviceArray]
    copies_back: Collection[tuple[int, int, int]] = ()

    def of_rank(self, rank: int) -> tuple[dict[str, OnCard], dict[int, OnCard]]:
        """Its inputs and its results."""
        own = {key: by_rank[rank] for key, by_rank in self.parts.items() if rank in by_rank}
        inputs = {key: part for key, part in own.items() if isinstance(key, str)}
        return inputs, {key: part for key, part in own.items() if isinstance(key, int)}

    def finish(self) -> None:
        """Call this once the workers are done. It waits, because the next call overwrites the buffer."""
        if self.copies_back:
            first = next(iter(self.results.values()))
            caller_card(first.ordinal).copy(self.copies_back, first.stream)


THROUGH_HOST = Routed({}, {})


class CardRoute:
    """What the driver knows about one executor's cards. It carries one call at a time."""

    def __init__(self, in_process: bool) -> None:
        self._in_process = in_process
        self._cards: list[bytes | None] = []
        """Each rank's UUID. It is None for one that is no CUDA GPU, or has refused a buffer."""
        self._buffer: SharedBuffer | None = None
        self._buffer_card: CallerCard | None = None

    def start(self, plan: Plan, arrays: Mapping[Key, DeviceArray], ask: Ask) -> Routed:
        """`arrays` are inputs, and places for results. They must share one card and one stream."""
        self._cards = self._cards or ask("card")
        first = next(iter(arrays.values()))
        card = caller_card(first.ordinal)
        starts = {key: found for key, array in arrays.items() if (found := self._starts(plan, key, array, card))}
        if not starts:
            return THROUGH_HOST
        results = {key: arrays[key] for key in starts if isinstance(key, int)}
        if self._in_process:
            card.copy((), first.stream)  # the workers have other streams, so the caller's must be done
            return Routed({key: _parts(plan, key, arrays[key], starts[key]) for key in starts}, results)

        offsets, nbytes = {}, 0
        for key in starts:
            offsets[key] = nbytes
            nbytes += arrays[key].nbytes + -arrays[key].nbytes % _ALIGNMENT
        if not (buffer := self._buffer_of(card, nbytes, ask)):
            return THROUGH_HOST
        parts: dict[Key, dict[int, OnCard]] = {}
        copies_in, copies_back = [], []
        for key, offset in offsets.items():
            array = arrays[key]
            within = _parts(plan, key, DeviceArray(offset, array.shape, array.dtype), starts[key])
            parts[key] = {rank: InCardBuffer(x.address, x.shape, x.dtype.str) for rank, x in within.items()}
            if key in results:
                copies_back.append((array.address, buffer.address + offset, array.nbytes))
            else:
                copies_in.append((buffer.address + offset, array.address, array.nbytes))
        card.copy(copies_in, first.stream)
        return Routed(parts, results, copies_back)

    def trim(self, ask: Ask) -> None:
        """Free the buffer, until a call needs one again."""
        if self._buffer:
            ask("close_card_buffer")
            self._buffer = self._buffer_card = None

    def _starts(self, plan: Plan, key: Key, array: DeviceArray, card: CallerCard) -> dict[int, int]:
        """Where the part of each rank on the card starts, if it is contiguous. A result needs that of every part."""
        starts = {}
        for rank, value in values_of(plan, key).items():
            start = start_if_contiguous(array.shape, plan.block(rank, key))
            fits = array.part(0, value.shape).nbytes == value.nbytes
            if self._cards[rank] == card.uuid and start is not None and fits:
                starts[rank] = start
            elif isinstance(key, int):
                return {}
        return starts

    def _buffer_of(self, card: CallerCard, nbytes: int, ask: Ask) -> SharedBuffer | None:
        """One that every worker on the card has open."""
        if self._buffer and self._buffer_card is card and nbytes <= self._buffer.nbytes:
            return self._buffer
        if nbytes > LARGEST_BUFFER_BYTES:
            return None
        ask("close_card_buffer")
        self._buffer = buffer = None
        with contextlib.suppress(DeviceError):  # the card is full, or its driver has no IPC
            buffer = SharedBuffer(card, max(1 << (nbytes - 1).bit_length(), _SMALLEST_BUFFER_BYTES))
        wanted = [each == card.uuid for each in self._cards]
        if buffer and ask("open_card_buffer", card.uuid, buffer.handle) == wanted:
            self._buffer, self._buffer_card = buffer, card
        else:
            ask("close_card_buffer")
            self._cards = [None if each == card.uuid else each for each in self._cards]
        return self._buffer


def values_of(plan: Plan, key: Key) -> dict[int, Value]:
    """The part of each rank that has one."""
    found = (each.inputs.get(key) if isinstance(key, str) else each.outputs.get(key) for each in plan.programs)
    return {rank: value for rank, value in enumerate(found) if value is not None and value.nbytes}


def _parts(plan: Plan, key: Key, array: DeviceArray, starts: Mapping[int, int]) -> dict[int, DeviceArray]:
    values = values_of(plan, key)
    return {rank: array.part(start, values[rank].shape) for rank, start in starts.items()}
