"""The limits that Linux's control groups put on this process, as in a container. Both versions of them are read."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")


def _own_groups(controller: str) -> list[Path]:
    """This process's group and its ancestors, each of which may set a limit."""
    own = Path()
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(",") or (not controllers and own == Path()):
                own = Path(path.lstrip("/"))
    return [own, *own.parents]


def cpu_quotas() -> Iterator[float]:
    """Each limit on processor time, in cores."""
    for group in _own_groups("cpu"):
        for files in ([group / "cpu.max"], ["cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((_ROOT / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


def memory_left() -> float:
    """The bytes that the tightest limit still allows, or infinity if there is none."""
    left = math.inf
    for group in _own_groups("memory"):
        left = min(
            left,
            _left_in(_ROOT / group, "memory.max", "memory.current", ""),
            _left_in(_ROOT / "memory" / group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        )
    return left


def _left_in(folder: Path, limit_file: str, usage_file: str, prefix: str) -> float:
    try:
        limit = int((folder / limit_file).read_text())
        usage = int((folder / usage_file).read_text())
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        # The usage includes cached files, which the kernel drops when it needs the room.
        cached = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    except (OSError, ValueError):  # a group without a limit has "max" there
        return math.inf
    return max(limit - usage + cached, 0)
