"""Carries requests to an actor on the driver's host, and its replies back, without Ray.

A Ray call wakes several threads in each process, which on a virtual machine takes longer than a small model does.
Here a message lies in shared memory, and its length goes through a pipe, which wakes one thread.

A channel reports no errors and watches nobody. If a reply is late or missing, the driver asks for it through Ray.
"""

import contextlib
import os
import select
import struct
import threading
import weakref
from collections.abc import Callable

import numpy as np

from meta_backend.collectives.segment import Segment
from meta_backend.errors import DeviceError

_LENGTH = struct.Struct("q")
_FAILED = 0


def _post(segment: Segment, rank: int, message: bytes) -> int:
    segment.mailbox(rank, len(message))[: len(message)] = np.frombuffer(message, np.uint8)
    return len(message)


def _fetch(segment: Segment, rank: int, length: int) -> bytes:
    return segment.mailbox(rank, length)[:length].tobytes()


class Listener:
    """The worker's end, with a thread that lasts as long as the process.

    The driver sends a request only while the worker has no other work, so `serve` needs no lock.
    """

    def __init__(self, segment: Segment, rank: int, serve: Callable[[bytes], bytes]) -> None:
        self._segment, self._rank, self._serve = segment, rank, serve
        self._requests, drivers_requests = os.pipe()
        drivers_replies, self._replies = os.pipe()
        self.paths = [f"/proc/{os.getpid()}/fd/{each}" for each in (drivers_requests, drivers_replies)]
        """By which the driver opens its end."""
        self._served = 0
        self._outcome: bytes | BaseException = b""
        self._progress = threading.Condition()
        threading.Thread(target=self._listen, name="meta-backend-channel", daemon=True).start()

    def reply(self, number: int, seconds: float) -> bytes:
        """Wait until that many requests are served. Returns the last one's reply, or raises its error."""
        with self._progress:
            if not self._progress.wait_for(lambda: self._served >= number, min(seconds, threading.TIMEOUT_MAX)):
                raise DeviceError(f"its call took over {seconds:g} s")
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _listen(self) -> None:
        while True:
            (length,) = _LENGTH.unpack(os.read(self._requests, _LENGTH.size))
            try:
                self._outcome = self._serve(_fetch(self._segment, self._rank, length))
                length = _post(self._segment, self._rank, self._outcome)
            except BaseException as error:
                self._outcome, length = error, _FAILED
            with self._progress:
                os.write(self._replies, _LENGTH.pack(length))
                self._served += 1
                self._progress.notify_all()


class Channel:
    """The driver's end. One request is under way at a time. Raises OSError if the pipes cannot be opened."""

    def __init__(self, rank: int, paths: list[str]) -> None:
        self._rank = rank
        self.sent = 0
        # While this end can read too, a write never raises SIGPIPE.
        self._requests = self._open(paths[0], os.O_RDWR)
        self._replies = self._open(paths[1], os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(self._replies, select.POLLIN)

    def _open(self, path: str, mode: int) -> int:
        descriptor = os.open(path, mode | os.O_NONBLOCK)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def send(self, segment: Segment, request: bytes) -> None:
        length = _post(segment, self._rank, request)
        self.sent += 1
        os.write(self._requests, _LENGTH.pack(length))

    def receive(self, segment: Segment, seconds: float) -> bytes | None:
        """The reply. It is None if it takes longer than that, if the request failed, or if the worker is dead."""
        if not self._poll.poll(max(seconds, 0) * 1e3) or not (data := os.read(self._replies, _LENGTH.size)):
            return None
        (length,) = _LENGTH.unpack(data)
        return None if length == _FAILED else _fetch(segment, self._rank, length)

    def discard_reply(self) -> None:
        """Call this once the reply has come through Ray."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._replies, _LENGTH.size)
