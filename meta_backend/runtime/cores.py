"""Which cores this process may use, and which of them no other mesh holds."""

import fcntl
import math
import os
import tempfile
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from meta_backend.runtime.cgroups import cpu_quotas

_TOPOLOGY = Path("/sys/devices/system/cpu")


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _sibling_ranks(cores: Collection[int]) -> dict[int, int]:
    """0 for the first hardware thread of each physical core, 1 for the second, and so on."""
    seen: Counter[str] = Counter()
    ranks = {}
    for core in sorted(cores):
        physical = str(core)
        with suppress(OSError):
            physical = (_TOPOLOGY / f"cpu{core}/topology/thread_siblings_list").read_text()
        ranks[core] = seen[physical]
        seen[physical] += 1
    return ranks


def usable_cores(allowed: Collection[int]) -> int:
    """How many threads are worth running: one for each physical core, within any quota."""
    physical = list(_sibling_ranks(allowed).values()).count(0)
    return max(1, math.floor(min([physical, *cpu_quotas()])))


@dataclass
class CoreShares:
    threads: int
    cores: list[list[int]]
    """For each device, where it may run."""
    locks: list[int] = field(default_factory=list)
    """Open files whose locks tell other meshes that the cores are taken, until this process ends."""

    def release(self) -> None:
        while self.locks:
            lock = self.locks.pop()
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough once a forked child has a copy
            os.close(lock)


def share_cores(allowed: Collection[int], devices: int, threads: int | None) -> CoreShares:
    """Pin each thread to a core of its own if enough are free. Otherwise let the system move them all."""
    threads = threads or max(1, usable_cores(allowed) // devices)
    # Under a quota the cores are shared with other containers, whose locks cannot be seen.
    can_pin = min(cpu_quotas(), default=math.inf) >= len(allowed)
    ranks, claimed = _sibling_ranks(allowed), {}
    for core in sorted(allowed, key=lambda core: (ranks[core], core)) if can_pin else ():
        if (lock := _claim(core)) is not None:
            claimed[core] = lock
        if len(claimed) == devices * threads:
            cores = list(claimed)
            return CoreShares(
                threads, [cores[i : i + threads] for i in range(0, len(cores), threads)], [*claimed.values()]
            )
    for lock in claimed.values():
        os.close(lock)
    return CoreShares(threads, [sorted(allowed)] * devices)


def _claim(core: int) -> int | None:
    path = Path(tempfile.gettempdir(), f"meta-backend-core-{core}.lock")
    with suppress(OSError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o444))
    with suppress(OSError):
        # Read-only is enough for flock, and lets every user of the host share the file.
        lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except OSError:
            os.close(lock)
    return None


def run_thread_on(cores: Collection[int]) -> None:
    """Confine the calling thread alone. Threads that it starts inherit that."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)


def run_on(cores: Collection[int]) -> None:
    """Confine every thread of this process. Threads that start later inherit it."""
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(OSError):
                os.sched_setaffinity(thread.id, cores)
