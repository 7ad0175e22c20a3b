"""The one thread that talks to a mesh's actors, so that they all see requests in the same order."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

import ray

from meta_backend.cluster.group import ActorGroup
from meta_backend.cluster.local_ray import ray_session, uses_users_ray
from meta_backend.errors import DeviceError
from meta_backend.native.gpus import require_gpu

T = TypeVar("T")
_CLOSE_SECONDS = 60


class Dispatcher:
    def __init__(self, names: Sequence[str], grid: tuple[int, ...], threads: int | None, timeout: float) -> None:
        self._names, self._grid, self._threads, self._timeout = names, grid, threads, timeout
        self._queue: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._resources = contextlib.ExitStack()
        self._group: ActorGroup | None = None
        self._current: Future[Any] | None = None
        self._abandoned: Future[Any] | None = None
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="meta-backend-dispatcher", daemon=True)
        self._thread.start()

    def group(self) -> ActorGroup:
        """For jobs. The live actors: new ones if the last failed."""
        if self._group is None:
            for name in self._names:
                if name != "cpu" and not uses_users_ray():  # whose GPUs may be on other hosts
                    require_gpu(name)
            self._resources.enter_context(ray_session(len(self._names)))
        elif not ray.is_initialized():  # any call would start one, with Ray's own defaults
            raise DeviceError("Ray was shut down under this mesh; make a new mesh")
        if self._group is None or not self._group.alive:
            self._group = ActorGroup(self._names, self._grid, self._threads, self._timeout, self._is_abandoned)
        return self._group

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Takes no lock, so a finalizer may call it."""
        future: Future[T] = Future()
        self._queue.put((future, job))
        if self._closed:
            future.cancel()
        return future

    def call(self, job: Callable[[], T]) -> T:
        future = self.submit(job)
        try:
            return future.result()  # the job's own waits have deadlines
        except CancelledError:
            raise DeviceError("the mesh is closed; make a new one") from None
        except BaseException:
            # Ctrl-C: stop the devices rather than make the next call wait for an answer that nobody wants.
            if not future.cancel() and not future.done():
                self._abandoned = future
            raise

    def close(self, wait: bool = True) -> None:
        self._closed = True
        self._queue.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _is_abandoned(self) -> bool:
        return self._closed or self._abandoned is self._current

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
