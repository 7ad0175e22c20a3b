"""meta-backend devices"""

import argparse
import json
from typing import Any

import psutil
from rich.console import Console

from meta_backend.backends import gpus
from meta_backend.backends.autotune.probe import Case, Probe, rank
from meta_backend.backends.autotune.probe_cache import Outcomes, ProbeCache, cache_folder
from meta_backend.backends.cpu import kernels
from meta_backend.backends.kinds import HOST_KIND
from meta_backend.backends.matmul_kernels import PRECISIONS, KernelOptions
from meta_backend.cli.display import print_table, size
from meta_backend.compat import ggml
from meta_backend.errors import InputError
from meta_backend.runtime.cores import allowed_cores, usable_cores
from meta_backend.runtime.devices import check_threads, is_auto

_COMMON_CASES = [Case(name, "medium") for name in ("F32", "F16", "BF16", "Q8_0", "Q4_K")]


def run(arguments: argparse.Namespace) -> None:
    check_threads(arguments.threads)
    if arguments.check:
        return _check(arguments)
    if arguments.address or not is_auto(arguments.devices):
        raise InputError("--devices and --address say which devices to check; add --check, or leave them out")
    report = _report(arguments.threads)
    if arguments.json:
        print(json.dumps(report, indent=1))
    else:
        _print_report(report)


def _check(arguments: argparse.Namespace) -> None:
    from meta_backend.cli import device_pairs  # a mesh takes long to import

    pairs, warnings = device_pairs.check(arguments.devices, arguments.address, arguments.threads)
    if arguments.json:
        found = {"pairs": [pair._asdict() for pair in pairs], "warnings": warnings}
        print(json.dumps(_report(arguments.threads) | found, indent=1))
    else:
        device_pairs.print_pairs(pairs)
    device_pairs.require_right(pairs)


def _report(threads: int | None) -> dict[str, Any]:
    cores, memory = usable_cores(allowed_cores()), psutil.virtual_memory()
    cpu = _device(HOST_KIND.name, ggml.cpu_name(), memory.available, memory.total)
    cpu |= {"cores": cores, "kernel_build": kernels.chosen_build(), "ggml_build": ggml.cpu_features()}
    cards = [_device(gpu.name, gpu.description, *ggml.device_memory(gpu.handle)) for gpu in gpus.usable_gpus()]
    advice = gpus.advice_for_unusable_gpu()
    choices = _choices(threads, cores) + [
        c for g in cards for c in _ranked(g["name"], 1, ProbeCache(1, g["name"]).read())
    ]
    return {"version": 1, "devices": [cpu, *cards], "advice": advice, "cache": str(cache_folder()), "kernels": choices}


def _print_report(report: dict[str, Any]) -> None:
    cpu = report["devices"][0]
    for d in report["devices"]:
        print(f"{d['name']}: {d['description']}, {size(d['free_bytes'])} of {size(d['memory_bytes'])} free")
    if report["advice"]:
        print(report["advice"])
    print(f"usable cores: {cpu['cores']}\nkernel build: {cpu['kernel_build']}\nggml build: {cpu['ggml_build']}")
    print(f"probe cache: {cache_folder()}\n")
    print_table(
        ("device", "weights", "size", ">threads", "default", "exact", "tried (GFLOPS)"),
        (
            (c["device"], c["type"], c["size"], c["threads"], c["default"], c["exact"], _tried(c["tried"]))
            for c in report["kernels"]
        ),
    )


def _device(name: str, description: str, free: int, total: int) -> dict[str, Any]:
    return {"name": name, "description": description, "free_bytes": free, "memory_bytes": total}


def _choices(threads: int | None, cores: int) -> list[dict[str, Any]]:
    """What was probed before, and the common types for the thread count asked about."""
    known = {count: ProbeCache(count).read() for count in ([threads] if threads else range(1, cores + 1))}
    with Console(stderr=True).status("probing kernels"):
        known[threads or cores] |= {
            str(case): found for case, found in Probe(threads or cores).outcomes(_COMMON_CASES).items()
        }
    return [choice for count, cases in known.items() for choice in _ranked(HOST_KIND.name, count, cases)]


def _ranked(device: str, threads: int, cases: dict[str, Outcomes]) -> list[dict[str, Any]]:
    choices = []
    for name, outcomes in sorted(cases.items()):
        case = Case(*name.split("/"))
        best = {precision: rank(case, outcomes, KernelOptions(precision))[0] for precision in PRECISIONS}
        choices.append({"device": device, **case._asdict(), "threads": threads, **best, "tried": outcomes})
    return choices


def _tried(outcomes: Outcomes) -> str:
    return ", ".join(f"{name} {found if isinstance(found, str) else round(found)}" for name, found in outcomes.items())
