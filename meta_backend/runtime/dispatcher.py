"""The one thread that talks to a mesh's actors, so that they all see requests in the same order."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, TypeVar

import ray

from meta_backend.backends.executable import Reply
from meta_backend.backends.gpus import require_gpu
from meta_backend.errors import DeviceError
from meta_backend.runtime.calls import Usage
from meta_backend.runtime.devices import parse_device_specs
from meta_backend.runtime.forks import UnpicklableError, forked_error
from meta_backend.runtime.ray.group import TIMEOUT_NOTE, ActorGroup
from meta_backend.runtime.ray.local_ray import ray_session, refuse_forked_child, uses_users_ray
from meta_backend.runtime.ray.scheduler import Scheduler

T = TypeVar("T")
_CLOSE_SECONDS = 60
# Jobs give up this long before their callers, so that they can say which device was late.
_GRACE_SECONDS = 0.5
REGROW_SECONDS = 10.0


class Settings(NamedTuple):
    devices: str
    address: str | None
    threads: int | None
    timeout: float
    wait: float
    retries: int


class Dispatcher:
    def __init__(self, settings: Settings) -> None:
        refuse_forked_child()
        self.settings, self._pid = settings, os.getpid()
        self._borrowed = ray.util.get_current_placement_group() if ray.is_initialized() else None
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._resources = contextlib.ExitStack()
        self._scheduler: Scheduler | None = None
        self._group: ActorGroup | None = None
        self._current: Future[Any] | None = None
        self._abandoned: Future[Any] | None = None
        self._closed = False
        self._next_look, self._usage = 0.0, dict[int, Usage]()
        self._thread = threading.Thread(target=self._serve, name="meta-backend-dispatcher", daemon=True)
        self._thread.start()

    def __reduce__(self) -> NoReturn:
        raise UnpicklableError

    def scheduler(self) -> Scheduler:
        """For jobs."""
        if self._scheduler is None:
            s, specs = self.settings, parse_device_specs(self.settings.devices)
            for spec in specs:
                if spec.name != "cpu" and not (s.address or uses_users_ray()):  # whose GPUs may be on other hosts
                    require_gpu(spec.name)
            self._resources.enter_context(ray_session(len(specs), s.address))
            self._scheduler = Scheduler(s.devices, s.threads, s.wait, self._borrowed, self._is_abandoned)
            self._resources.callback(self._scheduler.agents.close)
            self._usage = {rank: Usage(rank, spec.name) for rank, spec in enumerate(self._scheduler.specs)}
        elif not ray.is_initialized():  # any call would start one, with Ray's own defaults
            raise DeviceError("Ray was shut down under this mesh; make a new mesh")
        return self._scheduler

    def group(self) -> ActorGroup:
        """For jobs. The live actors: new ones if the last failed, or if there is room again for those it lacked."""
        scheduler, group = self.scheduler(), self._group
        if group and group.alive and len(group.members) < len(scheduler.specs) and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + REGROW_SECONDS
            if scheduler.could_grow(group.members):
                group.on_all("locate")  # after any requests that are under way
                group.kill("more devices are available again")
        if group is None or not group.alive:
            if group:
                group.kill()  # waits for another thread that is doing so
            self._group = group = ActorGroup(
                scheduler, self.settings.threads, self.settings.timeout, self._is_abandoned
            )
        return group

    @property
    def is_up(self) -> bool:
        return bool(not self.is_forked and self._group and self._group.is_whole)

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
        if group := self._group:
            for rank, reply in replies.items() if len(group.members) > max(replies, default=0) else ():
                usage = self._usage[group.members[rank]]
                usage.compute_seconds += reply.feed_seconds + reply.compute_seconds - reply.waiting_seconds
                usage.waiting_seconds += reply.waiting_seconds
                usage.memory_bytes = reply.arena_bytes

    def usage(self) -> list[Usage]:
        group = self._group if self.is_up else None
        held = (
            {m: sum(each[r] for each in list(group.held.values())) for r, m in enumerate(group.members)}
            if group
            else {}
        )
        return [replace(u, memory_bytes=held[m] + u.memory_bytes if m in held else 0) for m, u in self._usage.items()]

    def deadline(self) -> float:
        return time.monotonic() + self.settings.timeout - self._grace

    @property
    def _grace(self) -> float:
        return min(_GRACE_SECONDS, self.settings.timeout / 2)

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
                raise DeviceError(f"the call took over {self.settings.timeout:g} s {TIMEOUT_NOTE}") from None
            raise

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._queue.put(None)
        if wait and not self.is_forked and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _is_abandoned(self) -> bool:
        return self._closed or (threading.current_thread() is self._thread and self._abandoned is self._current)

    def _serve(self) -> None:
        with self._resources:
            while self._serve_one():
                pass
            with contextlib.suppress(queue.Empty):
                while True:
                    if item := self._queue.get_nowait():
                        item[0].cancel()
            if self._group:
                self._group.kill()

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
