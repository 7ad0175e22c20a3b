"""Where the probe's results are kept. Any trouble with the file costs a new probe and nothing more."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Literal, get_args

from meta_backend.backends.cpu import kernels
from meta_backend.backends.kinds import HOST_KIND, kind_of
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.compat import ggml
from meta_backend.io.cache_folder import cache_folder
from meta_backend.ir.dtypes import WEIGHT_TYPES

Failure = Literal["crashed", "inaccurate", "overflows"]
Outcomes = dict[str, float | str]
"""For each kernel that applies to a case: its GFLOPS, or a Failure, or the message of the error that it raised."""

_FILE_VERSION = 1
_CASE_NAME = re.compile(rf"({'|'.join(WEIGHT_TYPES)})/[a-z]+")


def _is_outcome(value: object) -> bool:
    if isinstance(value, int | float):
        return value > 0
    return value in get_args(Failure)


def _are_cases(cases: object) -> bool:
    """This is checked by hand, because importing pydantic would add a fifth to the start of every worker."""
    return isinstance(cases, dict) and all(
        _CASE_NAME.fullmatch(name) and isinstance(outcomes, dict) and all(map(_is_outcome, outcomes.values()))
        for name, outcomes in cases.items()
    )


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def is_usable(outcomes: Outcomes) -> bool:
    return outcomes.keys() <= KERNELS.keys() and any(
        KERNELS[name].always_f32 and not isinstance(outcome, str) for name, outcome in outcomes.items()
    )


class ProbeCache:
    def __init__(self, threads: int, device: str = HOST_KIND.name) -> None:
        build = kernels.chosen_build()
        self._key = {package: _version(package) for package in ("meta-backend", "ggml-python", "scipy-openblas32")}
        self._key |= {
            "kernels": f"{build} {hashlib.sha256(kernels.build_path(build).read_bytes()).hexdigest()[:16]}",
            "ggml-build": ggml.cpu_features(),
            "cpu": ggml.cpu_name(),
            "threads": str(threads),
        }
        self._key |= kind_of(device).probe_key(device)
        self.path = cache_folder() / f"probe-{hashlib.sha256(repr(self._key).encode()).hexdigest()[:16]}.json"

    def read(self) -> dict[str, Outcomes]:
        try:
            stored = json.loads(self.path.read_bytes())
            version, key, cases = stored["version"], stored["key"], stored["cases"]
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}
        if version != _FILE_VERSION or key != self._key or not _are_cases(cases):
            return {}
        return {case: found for case, found in cases.items() if is_usable(found)}

    def add(self, cases: dict[str, Outcomes]) -> None:
        """A case in which a kernel raised an error is left out, because the error's cause may be gone next time."""
        cases = {case: outcomes for case, outcomes in cases.items() if all(map(_is_outcome, outcomes.values()))}
        text = json.dumps({"version": _FILE_VERSION, "key": self._key, "cases": self.read() | cases}, indent=1)
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                Path(folder, "new").write_text(text)
                os.replace(Path(folder, "new"), self.path)
