"""Collectives for a group on several hosts: within each host first, then between each host's first member."""

import ctypes
import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.collectives.gloo import GlooGroup
from meta_backend.collectives.interface import HostCommunicator
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import Shape, resized
from meta_backend.ir.graph import Value
from meta_backend.ir.ranges import Ranges, length_of, take_ranges
from meta_backend.sharding.placement import Group, Split
from meta_backend.sharding.program import Block, Collective, put_block, take_block

_STEPS_PER_REQUEST, _TAGS = 1 << 12, 1 << 32


def _array_at(address: int, value: Value) -> np.ndarray:
    """Only float32 is ever summed, so for the other types any of the same size will do."""
    element = ctypes.c_float if value.dtype.block_bytes == 4 else ctypes.c_uint16
    return np.ctypeslib.as_array((element * math.prod(value.shape)).from_address(address)).reshape(value.shape)


class _Part(NamedTuple):
    block: Block
    shape: Shape

    def within(self, piece: np.ndarray) -> np.ndarray:
        return piece[: math.prod(self.shape)].reshape(self.shape)


class AcrossHosts:
    """`by_host` has the members on each host. `local` joins those on this one, and the first of them has `gloo`."""

    def __init__(self, rank: int, by_host: Sequence[Group], local: HostCommunicator, gloo: GlooGroup | None) -> None:
        self._rank, self._by_host, self._local, self._gloo = rank, by_host, local, gloo
        self._here = next(members for members in by_host if rank in members)
        self._host, self._tag = list(by_host).index(self._here), 0
        self._scratch = np.empty(0, np.float32)
        self._totals = weakref.WeakValueDictionary[Shape, np.ndarray]()

    def begin(self, epoch: int) -> None:
        self._local.begin(epoch)
        self._tag = epoch * _STEPS_PER_REQUEST

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def meet(self, size: int = 0) -> None:
        self._local.meet(size)
        if self._gloo:
            token = np.zeros(1, np.float32)
            self._gloo.all_reduce(token.ctypes.data, token.ctypes.data, 1, self._next_tag())

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.prepare_at(step, gg.get_data(source) if source else 0, gg.get_data(result))

    def prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        gloo, nbytes = self._gloo, step.whole.nbytes
        if step.kind == "send":
            assert gloo
            if step.source.nbytes:
                return lambda: gloo.send(source, nbytes, 1, self._next_tag())
            return lambda: gloo.receive(result, nbytes, 0, self._next_tag())
        if step.counts:
            return self._all_to_all(step, source, result)
        if gloo and step.kind == "all_reduce" and len(self._here) == 1:
            return lambda: gloo.all_reduce(source, result, nbytes // 4, self._next_tag())
        if step.kind != "reduce_scatter":
            return self._into_whole(step, source, result)
        if gloo and len(self._here) == 1:
            mine = _array_at(result, step.result) if step.result.nbytes else None
            return lambda: self._sum_parts(gloo, step, _array_at(source, step.whole), mine)
        return self._reduce_then_take(step, source, result)

    def _into_whole(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """After a reduce-scatter, only this host's rows of `result` are complete."""
        gloo, whole = self._gloo, _array_at(result, step.whole)
        local = dataclasses.replace(step, kind="all_reduce", split=None) if step.kind == "reduce_scatter" else step
        within = self._local.prepare_at(local, source, result)
        share = self._sharing(step.whole, result)

        def run() -> None:
            within()
            if gloo and step.kind == "all_reduce":
                gloo.all_reduce(result, result, whole.size, self._next_tag())
            elif gloo and step.kind == "all_gather":
                self._swap_parts(gloo, step, whole)
            elif gloo:
                self._sum_parts(gloo, step, whole, None)
            if self._here[1:]:
                share()

        return run

    def _sharing(self, value: Value, address: int) -> Callable[[], None]:
        """Copies the first member's tensor to the others on its host."""
        flat = Value((math.prod(value.shape),), value.dtype)
        from_first = Split(0, ((flat.shape[0], *[0] * (len(self._here) - 1)),))
        return self._local.prepare_at(
            Collective("all_gather", self._here, flat, flat, from_first, ""), address, address
        )

    def _all_to_all(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """The sources are laid end to end on each host, which then gets from the others just what its members need."""
        gloo, whole, words = self._gloo, step.whole, -(-step.whole.nbytes // 4)
        memory = self._totals.setdefault((words,), np.empty(words, np.float32))
        offered = _array_at(memory.ctypes.data, whole)
        within = self._local.prepare_at(step.as_gather(), source, memory.ctypes.data)
        share = self._sharing(whole, memory.ctypes.data)

        def routed(origins: Group, destinations: Group) -> Ranges:
            return tuple(step.routed(step.group.index(a), step.group.index(b)) for a in origins for b in destinations)

        def part(origins: Group, destinations: Group) -> _Part:
            rows = () if origins is destinations else routed(origins, destinations)
            return _Part({0: rows}, resized(whole.shape, 0, length_of(rows)))

        outgoing = [part(self._here, there) for there in self._by_host]
        incoming = [part(there, self._here) for there in self._by_host]
        largest = max(math.prod(part(a, b).shape) for a in self._by_host for b in self._by_host)
        own_rows = routed(step.group, (self._rank,))

        def run(_kept_alive: object = memory) -> None:
            within()
            if gloo and largest:
                sent, arrived = np.split(self._room(2 * len(outgoing), largest, offered.dtype), 2)
                for each, piece in zip(outgoing, sent, strict=True):
                    each.within(piece)[...] = take_block(offered, each.block)
                gloo.all_to_all(sent, arrived, self._next_tag())
                for each, piece in zip(incoming, arrived, strict=True):
                    put_block(offered, each.block, each.within(piece))
            if self._here[1:]:
                share()
            if step.result.nbytes:
                _array_at(result, step.result)[...] = take_ranges(offered, 0, own_rows)

        return run

    def _next_tag(self) -> int:
        self._tag += 1
        return self._tag % _TAGS

    def _room(self, pieces: int, elements: int, dtype: np.dtype) -> np.ndarray:
        """Each piece is a whole number of 32-bit words, which is how Gloo moves them."""
        words = -(-elements * dtype.itemsize // 4)
        if pieces * words > self._scratch.size:
            self._scratch = np.zeros(pieces * words, np.float32)
        return self._scratch[: pieces * words].reshape(pieces, words).view(dtype)

    def _reduce_then_take(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        split, shape = step.split, step.whole.shape
        assert split
        total = self._totals.setdefault(shape, np.empty(shape, np.float32))
        reduce = self._into_whole(step, source, total.ctypes.data)

        def run() -> None:
            reduce()
            if step.result.nbytes:
                mine = take_ranges(total, split.dim, split.ranges(step.group.index(self._rank)))
                _array_at(result, step.result)[...] = mine

        return run

    def _parts(self, step: Collective) -> list[_Part]:
        """What each host has of the step's tensor. Gloo moves equal pieces, so all are padded to the largest."""
        split = step.split
        assert split
        held = (sum((split.ranges(step.group.index(rank)) for rank in members), ()) for members in self._by_host)
        return [
            _Part({split.dim: ranges}, resized(step.whole.shape, split.dim, sum(b - a for a, b in ranges)))
            for ranges in held
        ]

    def _swap_parts(self, gloo: GlooGroup, step: Collective, whole: np.ndarray) -> None:
        parts = self._parts(step)
        mine = parts[self._host]
        (offered,), gathered = np.split(
            self._room(1 + len(parts), max(math.prod(part.shape) for part in parts), whole.dtype), [1]
        )
        mine.within(offered)[...] = take_block(whole, mine.block)
        gloo.all_gather(offered, gathered, self._next_tag())
        for part, piece in zip(parts, gathered, strict=True):
            if part is not mine:
                put_block(whole, part.block, part.within(piece))

    def _sum_parts(self, gloo: GlooGroup, step: Collective, whole: np.ndarray, out: np.ndarray | None) -> None:
        """This host's part of all hosts' sum goes to `out`, or else back to its place in `whole`."""
        parts = self._parts(step)
        mine = parts[self._host]
        offered, arrived = np.split(
            self._room(2 * len(parts), max(math.prod(part.shape) for part in parts), whole.dtype), 2
        )
        for part, piece in zip(parts, offered, strict=True):
            part.within(piece)[...] = take_block(whole, part.block)
        gloo.all_to_all(offered, arrived, self._next_tag())
        total, *others, last = map(mine.within, arrived)
        with np.errstate(all="ignore"):
            for other in others:
                total += other
            np.add(total, last, out=total if out is None else out)
        if out is None:
            put_block(whole, mine.block, total)
