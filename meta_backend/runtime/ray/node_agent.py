"""An actor that looks after another host's devices, which cannot answer for themselves once they are stopped.

It is sent by value and imports nothing of this package, so that it can report on a host where that is missing.
"""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import psutil

Process = tuple[int, float]
"""Its id and the time that it started, which together no other has."""


def installed() -> dict[str, str]:
    """The versions that all hosts must share. Ours includes a digest, because two checkouts can share a number."""
    found = {}
    for name in ("meta-backend", "ggml-python"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    if (spec := importlib.util.find_spec("meta_backend")) and spec.origin:
        sources = b"".join(path.read_bytes() for path in sorted(Path(spec.origin).parent.rglob("*.py")))
        found["meta-backend"] = f"{found.get('meta-backend', 'checkout')}+{hashlib.sha256(sources).hexdigest()[:8]}"
    return found


def find(process: Process) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        if abs((found := psutil.Process(process[0])).create_time() - process[1]) < 2:
            return found
    return None


def stopped(processes: Sequence[Process]) -> list[int]:
    pids = []
    for found in filter(None, map(find, processes)):
        with contextlib.suppress(psutil.Error):
            pids += [found.pid] * (found.status() == psutil.STATUS_STOPPED)
    return pids


def kill(processes: Sequence[Process]) -> None:
    """Ray asks an actor to exit, which a stopped or waiting one does not hear."""
    for found in filter(None, map(find, processes)):
        with contextlib.suppress(psutil.Error):
            found.kill()


class NodeAgent:
    def __init__(self) -> None:
        self._installed = installed()

    def installed(self) -> dict[str, str]:
        return self._installed

    def stopped(self, processes: Sequence[Process]) -> list[int]:
        return stopped(processes)

    def kill(self, processes: Sequence[Process]) -> None:
        kill(processes)
