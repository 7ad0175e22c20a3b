"""What the benchmark ran on."""

import contextlib
import importlib.metadata
import platform
import re
import subprocess
import tempfile
from pathlib import Path

_FLAGS = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "amx_bf16": "AMX"}
_PACKAGES = ("torch", "transformers", "onnxruntime", "llama-cpp-python", "ggml-python", "ray")


def _cpu_field(name):
    found = re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def has_bf16():
    return bool({"avx512_bf16", "amx_bf16", "bf16"} & {*_cpu_field("flags").split(), *_cpu_field("Features").split()})


def core_peaks(cores):
    """GFLOPS of one core, by kind of arithmetic. Measured on x86-64 only."""
    if platform.machine() != "x86_64":
        return {}
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.c"), Path(folder, "peak")
        subprocess.run(["cc", "-O2", "-march=native", source, "-o", program], check=True, timeout=120)
        # The best of two cores, because a virtual machine's neighbours can halve one for seconds.
        runs = [
            subprocess.check_output(["taskset", "-c", str(core), program], text=True, timeout=120) for core in cores[:2]
        ]
    measured = sorted((float(speed), kind) for kind, speed in map(str.split, "".join(runs).splitlines()))
    return {kind: round(speed, 1) for speed, kind in measured}


def describe(cores):
    sets = ", ".join(name for flag, name in _FLAGS.items() if flag in _cpu_field("flags").split())
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cpu = f"{_cpu_field('model name')} (family {_cpu_field('cpu family')} model {_cpu_field('model')}; {sets})"
    return {"cpu": cpu, "cores": len(cores), "core_peak_gflops": core_peaks(cores), "versions": versions}
