"""What the benchmark ran on."""

import contextlib
import importlib.metadata
import itertools
import platform
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_FLAGS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "amx_bf16": "AMX"}
_PACKAGES = ("torch", "transformers", "onnxruntime", "llama-cpp-python", "ggml-python", "ray")


def _cpu_field(name):
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def _cpu_flags():
    """Linux calls them flags on x86, and features on Arm."""
    return {*_cpu_field("flags").split(), *_cpu_field("Features").split()}


def has_bf16():
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & _cpu_flags())


def has_vnni():
    return bool({"avx512_vnni", "avx_vnni"} & _cpu_flags())


def core_peaks(cores):
    """GFLOPS by kind of arithmetic: of one core alone, and of each while all are busy. Measured on x86-64 only."""
    alone, together = {}, {}
    if platform.machine() != "x86_64":
        return alone, together
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(cores)) as pool:
        source, program = Path(__file__).with_name("peak.c"), Path(folder, "peak")
        subprocess.run(["cc", "-O2", "-march=native", source, "-o", program], check=True, timeout=120)

        def measure(core):
            lines = subprocess.check_output(["taskset", "-c", str(core), program], text=True, timeout=120).splitlines()
            return [(kind, round(float(best)), round(float(mean))) for kind, best, mean in map(str.split, lines)]

        # The best of two cores, because a virtual machine's neighbours can halve one for seconds.
        for kind, best, _ in itertools.chain(*map(measure, cores[:2])):
            alone[kind] = max(best, alone.get(kind, 0))
        for kind, _, mean in itertools.chain(*pool.map(measure, cores)):
            together.setdefault(kind, []).append(mean)
    return alone, together


def cpu_name():
    sets = ", ".join(name for flag, name in _FLAGS.items() if flag in _cpu_flags())
    return f"{_cpu_field('model name')} (family {_cpu_field('cpu family')} model {_cpu_field('model')}; {sets})"


def describe(cores):
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    peaks = dict(zip(("core_peak_gflops", "all_busy_gflops"), core_peaks(cores), strict=True))
    return {"cpu": cpu_name(), "cores": len(cores), **peaks, "versions": versions}
