"""Lets one thread at a time talk to a mesh's workers, so that they all see requests in the same order."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, wait
from dataclasses import replace
from typing import Any, Final, Literal, NoReturn, TypeVar

from meta_backend.backends.executable import Reply
from meta_backend.errors import DeviceError
from meta_backend.runtime.calls import BRIEF_SECONDS, Outcome, PendingCall, Usage
from meta_backend.runtime.executor import INTERRUPTED, TIMEOUT_NOTE, Executor, Launcher, MeshOptions
from meta_backend.runtime.forks import UnpicklableError, forked_error
from meta_backend.runtime.inline import InlineLauncher
from meta_backend.runtime.link import NeedsSetup, asking, link_of

T = TypeVar("T")
_CLOSE_SECONDS = 60
# Jobs give up this long before their callers, so that they can say which device was late.
_GRACE_SECONDS = 0.5
# Other threads need the GIL to start a call, so the caller lets them before it does work of its own.
_HEAD_START_SECONDS = 0.003
Meanwhile = Callable[[], object] | None
"""Work for the caller's thread while the devices compute. It must not raise, wait for a lock, or use the mesh."""
_Item = tuple[Future[Any], Callable[[], Any]]
_WAKE: Final = "wake"
"""In the queue, it only makes the thread look for a job that was handed over."""


def _launcher(options: MeshOptions, is_abandoned: Callable[[], bool]) -> Launcher:
    if options.executor == "inline":
        return InlineLauncher(options, is_abandoned)
    from meta_backend.runtime.ray.launcher import RayLauncher  # importing Ray takes longer than many inline calls

    return RayLauncher(options, is_abandoned)


class Dispatcher:
    """Runs jobs one after another on its own thread. A job is a function that uses the mesh's executor.

    Whoever uses the executor has the *turn*. A caller that repeats the last call takes the turn itself, which spares
    two threads a wake-up. It hands over whatever takes long, so that it can always leave at its deadline.
    """

    def __init__(self, options: MeshOptions) -> None:
        self.options, self._pid = options, os.getpid()
        self._launcher = _launcher(options, self._is_abandoned)
        self._queue: queue.SimpleQueue[_Item | Literal["wake"] | None] = queue.SimpleQueue()
        self._turn = threading.RLock()
        self._wants_turn = False
        self._handed_over: _Item | None = None
        """The rest of a caller's turn, which comes before any other job."""
        self.last_call: int | None = None
        """A job that has run a program to its end sets this to the program's number. The next job clears it."""
        self._executor: Executor | None = None
        self._current: Future[Any] | None = None
        self._abandoned: Future[Any] | None = None
        self._closed = False
        self._usage: dict[int, Usage] = {}
        self._thread = threading.Thread(target=self._serve, name="meta-backend-dispatcher", daemon=True)
        self._thread.start()

    def __reduce__(self) -> NoReturn:
        raise UnpicklableError

    def device_names(self) -> tuple[str, ...]:
        """Only a job may call this. It may start Ray, to learn which hosts there are."""
        names = tuple(spec.name for spec in self._launcher.specs())
        self._usage = self._usage or {rank: Usage(rank, name) for rank, name in enumerate(names)}
        return names

    def executor(self) -> Executor:
        """Only a job may call this. It starts a new executor if the last failed, or if more devices are back."""
        if self._executor and self._executor.alive:
            self._launcher.retire_if_outgrown(self._executor)
        if self._executor is None or not self._executor.alive:
            if self._executor:
                self._executor.kill()  # waits for another thread that is doing so
                self._executor.awaited = None  # a slow start of new devices is not the fault of the old ones
            self._executor = self._launcher.launch()
        return self._executor

    @property
    def is_up(self) -> bool:
        return bool(not self.is_forked and self._executor and self._executor.is_whole)

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def is_forked(self) -> bool:
        """Whether this is a forked child's copy, which has no thread behind it."""
        return os.getpid() != self._pid

    def refuse_forked_child(self) -> None:
        if self.is_forked:
            raise forked_error(f"this mesh belongs to process {self._pid}, and a forked child cannot use it")

    def account(self, replies: Mapping[int, Reply]) -> None:
        if executor := self._executor:
            for rank, reply in replies.items() if len(executor.members) > max(replies, default=0) else ():
                usage = self._usage[executor.members[rank]]
                usage.compute_seconds += reply.feed_seconds + reply.compute_seconds - reply.waiting_seconds
                usage.waiting_seconds += reply.waiting_seconds
                usage.memory_bytes = reply.arena_bytes

    def usage(self) -> list[Usage]:
        executor = self._executor if self.is_up else None
        held = (
            {m: sum(each[r] for each in list(executor.held.values())) for r, m in enumerate(executor.members)}
            if executor
            else {}
        )
        return [replace(u, memory_bytes=held[m] + u.memory_bytes if m in held else 0) for m, u in self._usage.items()]

    def deadline(self) -> float:
        return time.monotonic() + self.options.timeout - self._grace

    @property
    def _grace(self) -> float:
        return min(_GRACE_SECONDS, self.options.timeout / 2)

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Takes no lock, so a finalizer may call it."""
        future: Future[T] = Future()
        self._queue.put((future, job))
        if self._closed or self.is_forked:
            future.cancel()
        return future

    def call(self, job: Callable[[], T], deadline: float | None = None, meanwhile: Meanwhile = None) -> T:
        """The job's own waits have deadlines too."""
        self.refuse_forked_child()
        return self._result(self.submit(job), deadline, meanwhile)

    def repeat(
        self, number: int, start: Callable[[Executor], PendingCall], deadline: float, meanwhile: Meanwhile
    ) -> Outcome | None:
        """Run the last call's program again from this thread. Returns None, having sent nothing, if it cannot."""
        self.refuse_forked_child()
        try:
            if self._wants_turn or not self._queue.empty() or not self._turn.acquire(blocking=False):
                return None
            executor = self._executor
            if self._closed or self.last_call != number or not executor or not executor.alive:
                return None
            outcome = self._repeat_in_turn(executor, start, deadline, meanwhile)
        finally:
            with contextlib.suppress(RuntimeError):  # after Ctrl-C, only the lock knows whether this thread has it
                self._turn.release()
        return self._result(outcome, deadline, None) if isinstance(outcome, Future) else outcome

    def _repeat_in_turn(
        self, executor: Executor, start: Callable[[Executor], PendingCall], deadline: float, meanwhile: Meanwhile
    ) -> Outcome | Future[Outcome] | None:
        pending = None

        def finish() -> Outcome:
            assert pending
            outcome = pending.result(deadline)
            self.last_call = number
            return outcome

        number = self.last_call
        try:
            pending = start(executor)
            if meanwhile and not (pending.in_process and pending.arrives_within(_HEAD_START_SECONDS)):
                meanwhile()
            if pending.arrives_within(min(BRIEF_SECONDS, deadline - time.monotonic())):
                return finish()
            return self._hand_over(finish)
        except NeedsSetup:
            return None
        except BaseException as error:
            if pending:
                self._abandoned = self._hand_over(finish)
            elif not isinstance(error, Exception):  # after Ctrl-C, only some devices may have the request
                self._hand_over(lambda: executor.kill(INTERRUPTED))
            raise

    def _hand_over(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()  # the devices have begun, so it cannot be cancelled
        self._handed_over, self.last_call = (future, job), None
        self._queue.put(_WAKE)
        return future

    def trim_buffers(self) -> None:
        """Only a job may call this. It frees the buffers for inputs and results that are not in use."""
        if self._executor and self._executor.alive and (link := link_of(self._executor)):
            link.trim(asking(self._executor, self.deadline()))

    def _result(self, future: Future[T], deadline: float | None, meanwhile: Meanwhile) -> T:
        try:
            if meanwhile and not wait([future], _HEAD_START_SECONDS).done:
                meanwhile()
            return future.result(deadline and min(deadline + self._grace - time.monotonic(), threading.TIMEOUT_MAX))
        except CancelledError:
            raise DeviceError("the mesh is closed; make a new one") from None
        except BaseException as error:
            if future.done() and not isinstance(error, TimeoutError):
                raise
            # Ctrl-C or the deadline: stop the devices rather than make the next call wait for an unwanted answer.
            if not future.cancel():
                self._abandoned = future
            if isinstance(error, TimeoutError):
                raise self._timeout_error(deadline) from None
            raise

    def _timeout_error(self, deadline: float | None) -> DeviceError:
        """A job kills the late devices before it names them, which on a busy host can outlast the grace."""
        executor = self._executor
        if executor and deadline and (lateness := executor.lateness(deadline)):
            return DeviceError(lateness)
        return DeviceError(f"the call took over {self.options.timeout:g} s {TIMEOUT_NOTE}")

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._queue.put(None)
        if wait and not self.is_forked and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _is_abandoned(self) -> bool:
        return self._closed or (threading.current_thread() is self._thread and self._abandoned is self._current)

    def _serve(self) -> None:
        with contextlib.closing(self._launcher):
            while self._serve_one():
                pass
            with contextlib.suppress(queue.Empty):
                while True:
                    if isinstance(item := self._queue.get_nowait(), tuple):
                        item[0].cancel()
            if self._executor:
                self._executor.kill()

    def _serve_one(self) -> bool:
        item = self._queue.get()
        goes_on, self._wants_turn = item is not None, True
        with self._turn:  # a caller keeps it only briefly
            self._wants_turn = False
            self._take_turn(item)
            del item  # a finished job's result may hold a buffer that the next call could use
        return goes_on

    def _take_turn(self, item: _Item | Literal["wake"] | None) -> None:
        handed_over, self._handed_over = self._handed_over, None
        if handed_over:
            self._run(*handed_over)
        if isinstance(item, tuple):
            future, job = item
            if self._closed:
                future.cancel()
            if future.set_running_or_notify_cancel():
                self._run(future, job)

    def _run(self, future: Future[Any], job: Callable[[], Any]) -> None:
        self._current, self.last_call = future, None
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        self._current = None
        if self._abandoned is future:
            self._abandoned = None
