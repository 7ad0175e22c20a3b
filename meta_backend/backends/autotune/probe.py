"""Chooses a matmul kernel for each weight type and size class, by trying them all."""

import json
import math
import re
import sys
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from meta_backend.backends.autotune.probe_cache import Failure, Outcomes, ProbeCache, is_usable
from meta_backend.backends.kinds import HOST_KIND, kind_of
from meta_backend.backends.matmul_kernels import KERNELS, ON_CPU, KernelOptions
from meta_backend.compat.child_process import run_child
from meta_backend.errors import DeviceError, InputError
from meta_backend.ir.dtypes import F32, WEIGHT_TYPES, TensorType
from meta_backend.ir.graph import Graph, Role

# For each size class: the most elements that a weight in it has, and the (rows, depth) that stand for it.
_SIZE_CLASSES = {"small": (1 << 17, (256, 256)), "medium": (1 << 22, (1024, 768)), "large": (math.inf, (1024, 4096))}
_CHILD_COMMAND = [sys.executable, "-m", "meta_backend.backends.autotune.probe_trials"]
_CHILD_SECONDS = 120.0
_CRASHED: Failure = "crashed"
_TRACEBACK = "Traceback (most recent call last):"
# A traceback's frames are indented. The error starts on the first line that is not.
_RAISED = re.compile(r"^\S.*", re.MULTILINE | re.DOTALL)
# As CUDA, cuBLAS, NVRTC, Vulkan, ggml and Python put it.
_NO_MEMORY = re.compile(r"out.?of.?(device|host)?.?memory|alloc(ation)?.failed|failed to allocate|MemoryError", re.I)
_REASON_LENGTH = 500


class Case(NamedTuple):
    type: str
    size: str

    def __str__(self) -> str:
        return f"{self.type}/{self.size}"


def case_of(weight: TensorType) -> Case:
    elements = math.prod(weight.shape)
    return Case(weight.dtype.name, next(size for size, (most, _) in _SIZE_CLASSES.items() if elements <= most))


def work_of(graph: Graph, types: Mapping[str, TensorType]) -> Counter[Case]:
    """The elements of the weights that are multiplied by. Filters count as F32 matrices."""
    work = Counter[Case]()
    for (name, role), value in graph.weights.items():
        if role is Role.MATMUL or role is Role.FILTER:
            found = types[name] if role is Role.MATMUL else TensorType((1 << 20,), F32)
            work[case_of(found)] += math.prod(value.shape)
    return +work


class Probe:
    def __init__(self, threads: int, device: str = HOST_KIND.name) -> None:
        self._threads, self._device = threads, device
        self._cache = ProbeCache(threads, device)
        self._known: dict[str, Outcomes] = {}

    def outcomes(self, cases: Collection[Case]) -> dict[Case, Outcomes]:
        if any(str(case) not in self._known for case in cases):
            self._known = self._cache.read() | self._known
        if missing := sorted({case for case in cases if str(case) not in self._known}):
            measured = _measure(missing, self._threads, self._device)
            self._known |= measured
            self._cache.add(measured)
        return {case: self._known[str(case)] for case in cases}

    def speed(self, work: Mapping[Case, float], options: KernelOptions) -> float:
        """GFLOPS over a mix of cases."""
        outcomes = self.outcomes(work)
        best = {case: float(outcomes[case][rank(case, outcomes[case], options)[0]]) for case in work}
        return sum(work.values()) / sum(amount / best[case] for case, amount in work.items())

    def shape_of(self, case: Case) -> tuple[int, int]:
        return _shape_of(case, self._threads, self._device)

    def rankings(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        """For each case, the usable kernels in order of preference."""
        return {case: rank(case, outcomes, options) for case, outcomes in self.outcomes(cases).items()}


def rank(case: Case, outcomes: Outcomes, options: KernelOptions) -> list[str]:
    if isinstance(failure := outcomes.get(options.pinned or ""), str):
        raise InputError(f"kernel {options.pinned!r} failed its check on {case.type} weights ({failure}); unpin it")
    speeds = {
        name: speed
        for name, speed in outcomes.items()
        if not isinstance(speed, str) and KERNELS[name].suits(options.precision, WEIGHT_TYPES[case.type])
    }
    # 8 bits pay on more tokens than the probe has, so they come first wherever they are allowed.
    return sorted(
        speeds, key=lambda name: (name != options.pinned, not KERNELS[name].is_8_bit, name == ON_CPU, -speeds[name])
    )


def check_pin(rankings: Collection[Mapping[Case, list[str]]], options: KernelOptions) -> None:
    """A pinned kernel must apply to some weight on some device. The probe chooses for the others."""
    usable = sorted({name for by_case in rankings for ranking in by_case.values() for name in ranking})
    if options.pinned and usable and options.pinned not in usable:
        types = sorted({case.type for by_case in rankings for case in by_case})
        raise InputError(
            f"kernel {options.pinned!r} does not apply to {', '.join(types)} weights at precision "
            f"{options.precision!r} on these devices; these do: {', '.join(usable)}"
        )


def _measure(cases: list[Case], threads: int, device: str) -> dict[str, Outcomes]:
    """Run the trials in a child. If it dies or hangs, blame the kernel that it was on and go on without it."""
    measured: dict[str, Outcomes] = {}
    failures: dict[Case, dict[str, str]] = {case: {} for case in cases}
    while pending := cases[len(measured) :]:
        described = [_describe(case, threads, device, list(failures[case])) for case in pending]
        lines, complaint = _run_child({"threads": threads, "device": device, "cases": described})
        suspect = None
        for message in (json.loads(line) for line in lines if line.startswith("{") and line.endswith("}")):
            suspect = message.get("trying")
            if "outcomes" in message:
                case = cases[len(measured)]
                measured[str(case)] = message["outcomes"] | failures[case]
        if len(measured) < len(cases):
            failures[cases[len(measured)]] |= _blame(suspect, complaint, device)
    for name, outcomes in measured.items():
        if not is_usable(outcomes):
            raise DeviceError(f"no F32 matmul kernel works for {name} weights on this machine: {outcomes}")
    for kernel, error in dict.fromkeys(failure for found in failures.values() for failure in found.items()):
        if error != _CRASHED:
            warnings.warn(f"the kernel {kernel} is not used on {device}, because it failed: {error}", stacklevel=1)
    return measured


def _blame(suspect: str | None, complaint: str, device: str) -> dict[str, str]:
    """The outcome of the kernel on which the child ended. Raises DeviceError if the fault is not that kernel's."""
    raised = _RAISED.search(complaint.rpartition(_TRACEBACK)[2]) if _TRACEBACK in complaint else None
    reason = raised[0][:_REASON_LENGTH] if raised else complaint[-_REASON_LENGTH:]
    if _NO_MEMORY.search(raised[0] if raised else complaint):
        raise DeviceError(f"the kernel probe ran out of memory on {device} ({reason}); free some, and try again")
    if suspect is None:
        raise DeviceError(f"the kernel probe could not run: {reason}")
    return {suspect: reason if raised else _CRASHED}


def _shape_of(case: Case, threads: int, device: str) -> tuple[int, int]:
    rows, depth = _SIZE_CLASSES[case.size][1]
    if case.size == "large":
        rows *= kind_of(device).probe_scale(threads)
    return rows, depth


def _describe(case: Case, threads: int, device: str, crashed: list[str]) -> dict[str, object]:
    rows, depth = _shape_of(case, threads, device)
    return {"type": case.type, "rows": rows, "depth": depth, "crashed": crashed}


def _run_child(task: dict[str, object]) -> tuple[list[str], str]:
    printed, complaint = run_child(_CHILD_COMMAND, json.dumps(task).encode(), _CHILD_SECONDS)
    return printed.decode().splitlines(), complaint
