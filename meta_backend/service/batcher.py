"""A bounded queue that hands out its jobs in batches. It never waits for a batch to fill."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from meta_backend.service.lanes import LANES
from meta_backend.service.refusal import Refusal

Run = Callable[[list[Any]], Awaitable[Sequence[Any]]]
"""Gives a result or an exception for each job."""


@dataclass(eq=False)
class _Ticket:
    job: Any
    run: Run
    size: float
    kind: Hashable
    lane: int
    result: asyncio.Future[Any]
    since: float


class Batcher:
    """All lanes share the queue's places, but each starts batches of its own.

    `may_start(running, is_full)` says whether a lane with `running` batches has room for another.
    `observe` gets each job's wait.
    """

    def __init__(
        self, places: int, batch_size: int, may_start: Callable[[int, bool], bool], observe: Callable[[float], None]
    ) -> None:
        self._places, self._batch_size, self._may_start, self._observe = places, batch_size, may_start, observe
        self._waiting: list[_Ticket] = []
        self._arriving = 0
        self._batches: list[set[asyncio.Task[None]]] = [set() for _ in range(LANES)]
        self._batch_seconds = 1.0
        self.running = 0
        """Jobs, not batches."""

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self._arriving

    def check_room(self) -> None:
        if self.waiting >= self._places:
            message = f"the queue of {self._places} requests is full; try again after Retry-After seconds"
            raise Refusal(429, message, {"Retry-After": str(math.ceil(self._batch_seconds))})

    @contextlib.contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place while a job is prepared, so that one which would not fit costs nothing."""
        self.check_room()
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    def submit(
        self, run: Run, job: Any, lane: int, size: float = math.inf, kind: Hashable = None
    ) -> asyncio.Future[Any]:
        """Jobs of one `kind` share a batch if their sizes fit. Cancelling the future drops the job."""
        ticket = _Ticket(job, run, size, kind, lane, asyncio.get_running_loop().create_future(), time.monotonic())
        self._waiting.append(ticket)
        ticket.result.add_done_callback(lambda _: self._forget(ticket))
        self.dispatch()
        return ticket.result

    def dispatch(self) -> None:
        for lane in {ticket.lane for ticket in self._waiting}:
            while batch := self._next_batch(lane):
                self._start(batch)

    def _forget(self, ticket: _Ticket) -> None:
        if ticket.result.cancelled() and ticket in self._waiting:
            self._waiting.remove(ticket)

    def _next_batch(self, lane: int) -> list[_Ticket]:
        """The lane's oldest job, and those like it that fit."""
        batch: list[_Ticket] = []
        size, is_full = 0.0, False
        for ticket in self._waiting:
            if ticket.lane != lane or ticket.result.done() or (batch and ticket.kind != batch[0].kind):
                continue
            is_full = is_full or size + ticket.size >= self._batch_size
            if not batch or size + ticket.size <= self._batch_size:
                batch.append(ticket)
                size += ticket.size
        return batch if self._may_start(len(self._batches[lane]), is_full) else []

    def _start(self, batch: list[_Ticket]) -> None:
        started, task = time.monotonic(), asyncio.create_task(_run(batch))
        lane = batch[0].lane

        def drop_if_unwanted(_: object) -> None:
            if all(ticket.result.cancelled() for ticket in batch):
                task.cancel()

        def finish(_: object) -> None:
            self._batches[lane].remove(task)
            self.running -= len(batch)
            self._batch_seconds = max(time.monotonic() - started, 0.001)
            self.dispatch()

        for ticket in batch:
            self._waiting.remove(ticket)
            self._observe(started - ticket.since)
            ticket.result.add_done_callback(drop_if_unwanted)
        self._batches[lane].add(task)
        self.running += len(batch)
        task.add_done_callback(finish)


async def _run(batch: list[_Ticket]) -> None:
    try:
        results = await batch[0].run([ticket.job for ticket in batch])
    except Exception as error:
        results = [error] * len(batch)
    for ticket, result in zip(batch, results, strict=True):
        if not ticket.result.done():
            (ticket.result.set_exception if isinstance(result, Exception) else ticket.result.set_result)(result)
