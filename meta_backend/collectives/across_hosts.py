"""Collectives for a group on several hosts: within each host first, then between each host's first member."""

import ctypes
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from meta_backend.collectives.host_exchange import HostExchange
from meta_backend.collectives.interface import AsyncCollective, AsyncCommunicator, HostCommunicator
from meta_backend.collectives.tcp import TcpGroup
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import Shape, resized
from meta_backend.ir.graph import Value
from meta_backend.ir.ranges import Ranges, length_of, located, take_ranges
from meta_backend.sharding.placement import Group, Split
from meta_backend.sharding.program import Collective, put_block


def _array_at(address: int, value: Value) -> np.ndarray:
    """Only float32 is ever summed or rounded, so for the other types any of the same size will do."""
    element = ctypes.c_float if value.dtype.block_bytes == 4 else ctypes.c_uint16
    if not value.nbytes:
        return np.empty(value.shape, element)
    return np.ctypeslib.as_array((element * math.prod(value.shape)).from_address(address)).reshape(value.shape)


def _routed(step: Collective, origins: Group, destinations: Group) -> Ranges:
    """The rows of an all-to-all that go from some ranks to others, counted in all the sources laid end to end."""
    return tuple(step.routed(step.group.index(a), step.group.index(b)) for a in origins for b in destinations)


def _shapes(step: Collective, dim: int, parts: Sequence[Ranges]) -> list[Shape]:
    return [resized(step.whole.shape, dim, length_of(ranges)) for ranges in parts]


class AcrossHosts(AsyncCommunicator):
    """`by_host` has the members on each host. `local` joins those on this one, and the first of them has `tcp`.

    A member that is alone on its host can leave a collective to a thread, and compute meanwhile.
    """

    def __init__(self, rank: int, by_host: Sequence[Group], local: HostCommunicator, tcp: TcpGroup | None) -> None:
        self._rank, self._by_host, self._local = rank, by_host, local
        self._here = next(members for members in by_host if rank in members)
        self._host = list(by_host).index(self._here)
        self._exchange = HostExchange(self._host, len(by_host), tcp) if tcp else None
        self._totals = weakref.WeakValueDictionary[int, np.ndarray]()
        self._thread = ThreadPoolExecutor(1, "meta-backend-exchange")
        self._last_started: Future[None] | None = None

    def begin(self, epoch: int) -> None:
        self._local.begin(epoch)
        if self._exchange:
            self._exchange.tcp.begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def meet(self, size: int = 0) -> None:
        self._local.meet(size)
        if self._exchange:
            self._exchange.all_gather(np.zeros(1, np.uint8), [(1,)] * len(self._by_host), in_bf16=False)

    def can_overlap(self, step: Collective) -> bool:
        return step.may_overlap and len(self._here) == 1

    def prepare_async(self, step: Collective, source: Pointer | None, result: Pointer) -> AsyncCollective:
        run = self._alone(step, gg.get_data(source) if source else 0, gg.get_data(result))
        started: list[Future[None]] = []

        def start() -> None:
            self._last_started = self._thread.submit(run)
            started.append(self._last_started)

        return AsyncCollective(start, wait=lambda: started.pop().result())

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.prepare_at(step, gg.get_data(source) if source else 0, gg.get_data(result))

    def prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        if len(self._here) > 1:
            return self._with_neighbours(step, source, result)
        exchange = self._alone(step, source, result)

        def run() -> None:
            if self._last_started:  # the thread may still be using the connections
                self._last_started.result()
            exchange()

        return run

    def _alone(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """For a member that has its host to itself. It calls no kernel, so any thread may run it."""
        exchange, given, out = self._exchange, _array_at(source, step.source), _array_at(result, step.result)
        assert exchange
        if step.kind == "send":
            return functools.partial(exchange.tcp.exchange, {1 - self._host: given}, {1 - self._host: out})
        if step.counts:
            held = _routed(step, self._here, step.group)
            wanted = _routed(step, step.group, self._here)
            return functools.partial(self._route, step, given, out, held, wanted)
        if step.kind == "all_reduce":
            return functools.partial(exchange.all_reduce, given, out, step.may_round)
        return functools.partial(self._gather if step.kind == "all_gather" else self._scatter, step, given, out)

    def _with_neighbours(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """The host's members join their tensors, the first exchanges that with the other hosts, and all get a copy."""
        is_whole = step.kind in ("all_reduce", "all_gather")
        memory = None if is_whole else self._shared_total(step.whole)
        address = result if memory is None else memory.ctypes.data
        whole = _array_at(address, step.whole)
        if step.counts:
            local = step.as_gather()
        else:
            local = dataclasses.replace(step, kind="all_reduce", split=None) if step.kind == "reduce_scatter" else step
        join, share = self._local.prepare_at(local, source, address), self._sharing(step.whole, address)

        def run(_kept_alive: object = memory) -> None:
            join()
            if self._exchange:
                self._complete(self._exchange, step, whole)
            share()
            if not is_whole and step.result.nbytes:
                _array_at(result, step.result)[...] = self._own_part(step, whole)

        return run

    def _shared_total(self, value: Value) -> np.ndarray:
        """Collectives of one size use the same memory in turn."""
        words = -(-value.nbytes // 4)
        return self._totals.setdefault(words, np.empty(words, np.float32))

    def _sharing(self, value: Value, address: int) -> Callable[[], None]:
        """Copies the first member's tensor to the others on its host."""
        flat = Value((math.prod(value.shape),), value.dtype)
        from_first = Split(0, ((flat.shape[0], *[0] * (len(self._here) - 1)),))
        return self._local.prepare_at(
            Collective("all_gather", self._here, flat, flat, from_first, ""), address, address
        )

    def _complete(self, exchange: HostExchange, step: Collective, whole: np.ndarray) -> None:
        """`whole` has all that this host's members gave, and gets all that they need."""
        if step.counts:
            everything = ((0, len(whole)),)
            self._route(step, whole, whole, everything, everything)
        elif step.kind == "all_reduce":
            exchange.all_reduce(whole, whole, step.may_round)
        else:
            dim, parts = self._parts(step)
            part = take_ranges(whole, dim, parts[self._host])
            if step.kind == "all_gather":
                self._gather(step, part, whole)
            else:
                part = np.ascontiguousarray(part)
                self._scatter(step, whole, part)
                put_block(whole, {dim: parts[self._host]}, part)

    def _own_part(self, step: Collective, whole: np.ndarray) -> np.ndarray:
        if step.split:
            return take_ranges(whole, step.split.dim, step.split.ranges(step.group.index(self._rank)))
        return take_ranges(whole, 0, _routed(step, step.group, (self._rank,)))

    def _parts(self, step: Collective) -> tuple[int, list[Ranges]]:
        """The dimension along which the step's tensor is split, and what each host has of it."""
        split = step.split
        assert split
        held = [sum((split.ranges(step.group.index(rank)) for rank in members), ()) for members in self._by_host]
        return split.dim, held

    def _gather(self, step: Collective, part: np.ndarray, whole: np.ndarray) -> None:
        assert self._exchange
        dim, parts = self._parts(step)
        shapes = _shapes(step, dim, parts)
        gathered = self._exchange.all_gather(part.reshape(shapes[self._host]), shapes, step.may_round)
        for ranges, arrived in zip(parts, gathered, strict=True):
            put_block(whole, {dim: ranges}, arrived)

    def _scatter(self, step: Collective, whole: np.ndarray, part: np.ndarray) -> None:
        assert self._exchange
        dim, parts = self._parts(step)
        terms = [take_ranges(whole, dim, ranges) for ranges in parts]
        self._exchange.reduce_scatter(terms, part.reshape(terms[self._host].shape), step.may_round)

    def _route(self, step: Collective, source: np.ndarray, result: np.ndarray, held: Ranges, wanted: Ranges) -> None:
        """An all-to-all. `held` and `wanted` are the rows that `source` and `result` stand for."""
        assert self._exchange
        outgoing = [located(held, _routed(step, self._here, there)) for there in self._by_host]
        incoming = [located(wanted, _routed(step, there, self._here)) for there in self._by_host]
        offered = [take_ranges(source, 0, rows) for rows in outgoing]
        received = self._exchange.all_to_all(offered, _shapes(step, 0, incoming), step.may_round)
        for rows, arrived in zip(incoming, received, strict=True):
            put_block(result, {0: rows}, arrived)
