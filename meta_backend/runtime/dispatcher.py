"""The one thread that talks to a mesh's workers, so that they all see requests in the same order."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from meta_backend.backends.executable import Reply
from meta_backend.errors import DeviceError
from meta_backend.runtime.calls import Usage
from meta_backend.runtime.executor import TIMEOUT_NOTE, Executor, Launcher, MeshOptions
from meta_backend.runtime.forks import UnpicklableError, forked_error
from meta_backend.runtime.inline import InlineLauncher

T = TypeVar("T")
_CLOSE_SECONDS = 60
# Jobs give up this long before their callers, so that they can say which device was late.
_GRACE_SECONDS = 0.5


def _launcher(options: MeshOptions, is_abandoned: Callable[[], bool]) -> Launcher:
    if options.executor == "inline":
        return InlineLauncher(options, is_abandoned)
    from meta_backend.runtime.ray.launcher import RayLauncher  # importing Ray takes longer than many inline calls

    return RayLauncher(options, is_abandoned)


class Dispatcher:
    """Runs jobs one after another on its own thread. A job is a function that uses the mesh's executor."""

    def __init__(self, options: MeshOptions) -> None:
        self.options, self._pid = options, os.getpid()
        self._launcher = _launcher(options, self._is_abandoned)
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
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

    def call(self, job: Callable[[], T], deadline: float | None = None) -> T:
        """The job's own waits have deadlines too."""
        self.refuse_forked_child()
        future = self.submit(job)
        try:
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
                    if item := self._queue.get_nowait():
                        item[0].cancel()
            if self._executor:
                self._executor.kill()

    def _serve_one(self) -> bool:
        """A method of its own, so that nothing of a finished job stays referenced while the thread idles."""
        item = self._queue.get()
        if item is None:
            return False
        future, job = item
        if self._closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            self._current = future
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            self._current = self._abandoned = None
        return True
