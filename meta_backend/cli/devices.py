"""meta-backend devices"""

import argparse
import json
from typing import Any

import psutil
from rich.console import Console

from meta_backend.cli.display import print_table, size
from meta_backend.cluster.devices import check_threads
from meta_backend.device.cores import allowed_cores, usable_cores
from meta_backend.device.matmul_kernels import PRECISIONS, KernelOptions
from meta_backend.device.probe import Case, Probe, rank
from meta_backend.device.probe_cache import ProbeCache, cache_folder
from meta_backend.native import ggml, kernels

_COMMON_CASES = [Case(name, "medium") for name in ("F32", "F16", "BF16", "Q8_0", "Q4_K")]


def run(arguments: argparse.Namespace) -> None:
    check_threads(arguments.threads)
    cores, memory = usable_cores(allowed_cores()), psutil.virtual_memory()
    cpu = {"kind": "cpu", "name": ggml.cpu_name(), "cores": cores, "memory_bytes": memory.total}
    cpu |= {"free_bytes": memory.available, "kernel_build": kernels.chosen_build(), "ggml_build": ggml.cpu_features()}
    choices = _choices(arguments.threads, cores)
    if arguments.json:
        print(json.dumps({"version": 1, "devices": [cpu], "cache": str(cache_folder()), "kernels": choices}, indent=1))
        return

    print(f"cpu: {cpu['name']}, {cores} usable cores, {size(memory.available)} of {size(memory.total)} free")
    print(f"kernel build: {cpu['kernel_build']}\nggml build: {cpu['ggml_build']}\nprobe cache: {cache_folder()}\n")
    print_table(
        ("weights", "size", ">threads", "default", "exact", "tried (GFLOPS)"),
        ((c["type"], c["size"], c["threads"], c["default"], c["exact"], _tried(c["tried"])) for c in choices),
    )


def _choices(threads: int | None, cores: int) -> list[dict[str, Any]]:
    """What was probed before, and the common types for the thread count asked about."""
    known = {count: ProbeCache(count).read() for count in ([threads] if threads else range(1, cores + 1))}
    with Console(stderr=True).status("probing kernels"):
        known[threads or cores] |= {
            str(case): found for case, found in Probe(threads or cores).outcomes(_COMMON_CASES).items()
        }
    choices = []
    for count, cases in known.items():
        for name, outcomes in sorted(cases.items()):
            case = Case(*name.split("/"))
            best = {precision: rank(case, outcomes, KernelOptions(precision))[0] for precision in PRECISIONS}
            choices.append({**case._asdict(), "threads": count, **best, "tried": outcomes})
    return choices


def _tried(outcomes: dict[str, float | str]) -> str:
    return ", ".join(f"{name} {found if isinstance(found, str) else round(found)}" for name, found in outcomes.items())
