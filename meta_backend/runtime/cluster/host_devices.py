"""The devices of this host, for `cluster status`. Run as a program, it prints the GPUs as JSON."""

import json
import sys
from typing import Any

import psutil

from meta_backend.backends.kinds import HOST_KIND
from meta_backend.compat.child_process import run_child
from meta_backend.errors import DeviceError
from meta_backend.runtime import cgroups
from meta_backend.runtime.cores import allowed_cores, usable_cores

GPU_SECONDS = 30.0


def cpu_device() -> dict[str, Any]:
    memory, cores = psutil.virtual_memory(), usable_cores(allowed_cores())
    free = int(min(memory.available, cgroups.memory_left()))
    description = f"{cores} cores" if cores > 1 else "1 core"
    return {"name": HOST_KIND.name, "description": description, "free_bytes": free, "memory_bytes": memory.total}


def gpu_devices() -> list[dict[str, Any]]:
    """A child asks the cards, because whoever does keeps some of their memory until it ends."""
    output, complaint = run_child([sys.executable, "-P", "-m", __name__], b"", GPU_SECONDS)
    try:
        return list(json.loads(output.splitlines()[-1]))
    except (ValueError, IndexError):
        reason = complaint.rpartition("\n")[2]
        raise DeviceError(f"cannot list this host's GPUs ({reason}); see what `meta-backend devices` says") from None


def _print_gpus() -> None:
    from meta_backend.backends.gpus import usable_gpus
    from meta_backend.compat.ggml import device_memory

    found = []
    for gpu in usable_gpus():
        free, total = device_memory(gpu.handle)
        found.append({"name": gpu.name, "description": gpu.description, "free_bytes": free, "memory_bytes": total})
    print(json.dumps(found))


if __name__ == "__main__":
    _print_gpus()
