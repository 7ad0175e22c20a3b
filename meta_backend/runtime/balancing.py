"""Notices that devices stay slower or faster than their shares assume, and has other shares planned meanwhile."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from meta_backend.errors import MetaBackendError

T = TypeVar("T")
_CALLS_IN_A_ROW = 3
# A smaller gain is within a shared machine's noise.
_LEAST_GAIN = 1.07
# A shorter call shows the scheduler's luck, and not a device's speed.
_LEAST_SECONDS = 0.05


class Proposal(NamedTuple, Generic[T]):
    """A plan with other shares."""

    plan: T
    flops: Sequence[float]
    """The work of each device in that plan."""
    price: float
    """The seconds that changing to it takes."""


class _Search(Generic[T]):
    """One attempt at planning, on a thread of its own."""

    def __init__(self, propose: Callable[[Sequence[float]], Proposal[T]], shares: np.ndarray) -> None:
        self.shares = shares
        self.found: Proposal[T] | None = None
        self.thread = threading.Thread(target=self._run, args=(propose,), name="meta-backend-balancer", daemon=True)
        self.thread.start()

    def _run(self, propose: Callable[[Sequence[float]], Proposal[T]]) -> None:
        with contextlib.suppress(MetaBackendError):  # nothing else fits, or the mesh has closed
            self.found = propose(self.shares.tolist())


class Balancer(Generic[T]):
    """It changes shares only once keeping them has cost as much as the change will, so it loses at most twice that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._speeds: deque[np.ndarray] = deque(maxlen=_CALLS_IN_A_ROW)
        """Each device's share of the speed, in the latest calls. The same device was the last to finish in all."""
        self._straggler: int | None = None
        self._lost_seconds = 0.0
        self._search: _Search[T] | None = None

    def observe(
        self, flops: Sequence[float], seconds: Sequence[float], propose: Callable[[Sequence[float]], Proposal[T]]
    ) -> T | None:
        """Take note of how much each device did in a call, and in what time. Returns a plan if it is time to change."""
        if max(seconds) < _LEAST_SECONDS:
            return None
        speeds = np.divide(flops, seconds, out=np.zeros(len(flops)), where=np.greater(flops, 0))
        straggler = int(np.argmax(seconds))
        balanced_seconds = sum(flops) / speeds.sum()
        with self._lock:
            if seconds[straggler] < _LEAST_GAIN * balanced_seconds:
                self._forget()
                return None
            if straggler != self._straggler:
                self._forget()
                self._straggler = straggler
            self._lost_seconds += seconds[straggler] - balanced_seconds
            self._speeds.append(speeds / speeds.sum())
            return self._decide(flops, propose) if len(self._speeds) == _CALLS_IN_A_ROW else None

    def _decide(self, flops: Sequence[float], propose: Callable[[Sequence[float]], Proposal[T]]) -> T | None:
        shares, search = np.median(self._speeds, axis=0), self._search
        if search and search.thread.is_alive():
            return None
        found = search.found if search else None
        if found and _seconds(flops, shares) >= _LEAST_GAIN * _seconds(found.flops, shares):
            if self._lost_seconds < found.price:
                return None
            self._forget()
            self._search = None
            return found.plan
        # Work that does not divide any better, such as one prompt under `batch`, is not planned again and again.
        if not search or _seconds(search.shares.tolist(), shares) >= _LEAST_GAIN:
            self._search = _Search(propose, shares)
        return None

    def _forget(self) -> None:
        self._speeds.clear()
        self._lost_seconds = 0.0


def _seconds(work: Sequence[float], speeds: np.ndarray) -> float:
    """The time that one unit of work takes at those speeds, if it is shared out as `work` is."""
    return max(own / speed if speed else np.inf for own, speed in zip(work, speeds, strict=True) if own) / sum(work)
