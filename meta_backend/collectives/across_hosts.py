"""Collectives for a group on several hosts: within each host first, then between each host's first member."""

import ctypes
import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from meta_backend.collectives.gloo import GlooGroup
from meta_backend.collectives.shared_memory import SharedMemoryCommunicator
from meta_backend.graph.dtypes import Shape
from meta_backend.graph.ir import Value
from meta_backend.graph.numpy_executor import take_ranges
from meta_backend.native.ggml import Pointer, gg
from meta_backend.sharding.placement import Group, Split
from meta_backend.sharding.program import Collective, put_block

_STEPS_PER_REQUEST, _TAGS = 1 << 12, 1 << 32


def _words_at(address: int, shape: Shape) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint32 * math.prod(shape)).from_address(address)).reshape(shape)


class AcrossHosts:
    """`by_host` has the members on each host. `local` joins those on this one, and the first of them has `gloo`."""

    def __init__(
        self, rank: int, by_host: Sequence[Group], local: SharedMemoryCommunicator, gloo: GlooGroup | None
    ) -> None:
        self._rank, self._by_host, self._local, self._gloo = rank, by_host, local, gloo
        self._here = next(members for members in by_host if rank in members)
        self._tag = 0
        self._scratch = np.empty(0, np.uint32)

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
        if step.kind == "reduce_scatter":
            return self._reduce_then_take(step, source, result)
        if gloo and step.kind == "all_reduce" and len(self._here) == 1:
            return lambda: gloo.all_reduce(source, result, nbytes // 4, self._next_tag())

        words = Value((nbytes // 4,), step.whole.dtype)
        from_first = Split(0, ((*words.shape, *[0] * (len(self._here) - 1)),))
        within = self._local.prepare_at(step, source, result)
        share = self._local.prepare_at(
            Collective("all_gather", self._here, words, words, from_first, ""), result, result
        )

        def run() -> None:
            within()
            if gloo and step.kind == "all_reduce":
                gloo.all_reduce(result, result, nbytes // 4, self._next_tag())
            elif gloo:
                self._swap_parts(gloo, step, _words_at(result, step.whole.shape))
            if self._here[1:]:
                share()

        return run

    def _next_tag(self) -> int:
        self._tag += 1
        return self._tag % _TAGS

    def _room(self, words: int) -> np.ndarray:
        if words > self._scratch.size:
            self._scratch = np.zeros(words, np.uint32)
        return self._scratch[:words]

    def _reduce_then_take(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """The planner seldom asks for this across hosts."""
        split, total = step.split, np.empty(step.whole.shape, np.uint32)
        assert split
        reduce = self.prepare_at(dataclasses.replace(step, kind="all_reduce", split=None), source, total.ctypes.data)

        def run() -> None:
            reduce()
            if step.result.nbytes:
                mine = take_ranges(total, split.dim, split.ranges(step.group.index(self._rank)))
                _words_at(result, step.result.shape)[...] = mine

        return run

    def _swap_parts(self, gloo: GlooGroup, step: Collective, whole: np.ndarray) -> None:
        """Gloo gathers equal parts, so each host's is padded to the largest."""
        split = step.split
        assert split
        held = [sum((split.ranges(step.group.index(rank)) for rank in members), ()) for members in self._by_host]
        mine = take_ranges(whole, split.dim, held[self._by_host.index(self._here)])
        rows = [sum(stop - start for start, stop in ranges) for ranges in held]
        row_words = whole.size // whole.shape[split.dim]
        offered, *gathered = self._room((1 + len(held)) * max(rows) * row_words).reshape(1 + len(held), -1)
        offered[: mine.size].reshape(mine.shape)[...] = mine
        gloo.all_gather(offered.ctypes.data, gathered[0].ctypes.data, offered.nbytes, self._next_tag())
        for members, ranges, count, part in zip(self._by_host, held, rows, gathered, strict=True):
            if members != self._here and count:
                shape = (*whole.shape[: split.dim], count, *whole.shape[split.dim + 1 :])
                put_block(whole, {split.dim: ranges}, part[: count * row_words].reshape(shape))
