"""Where the probe's results are kept. Any trouble with the file costs a new probe and nothing more."""

import contextlib
import hashlib
import importlib.metadata
import os
import tempfile
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from meta_backend.backends.cpu import kernels
from meta_backend.backends.kinds import HOST_KIND, kind_of
from meta_backend.backends.matmul_kernels import KERNELS
from meta_backend.compat import ggml
from meta_backend.io.cache_folder import cache_folder
from meta_backend.ir.dtypes import WEIGHT_TYPES

Outcomes = dict[str, pydantic.PositiveFloat | Literal["crashed", "inaccurate", "overflows"]]
"""For each kernel that applies to a case: its GFLOPS, or why it cannot be used."""


_CaseName = Annotated[str, pydantic.StringConstraints(pattern=rf"^({'|'.join(WEIGHT_TYPES)})/[a-z]+$")]


class _File(pydantic.BaseModel):
    version: Literal[1]
    key: dict[str, str]
    cases: dict[_CaseName, Outcomes]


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
            stored = _File.model_validate_json(self.path.read_bytes())
        except (OSError, ValueError):
            return {}
        return {case: found for case, found in stored.cases.items() if stored.key == self._key and is_usable(found)}

    def add(self, cases: dict[str, Outcomes]) -> None:
        text = _File(version=1, key=self._key, cases=self.read() | cases).model_dump_json(indent=1)
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                Path(folder, "new").write_text(text)
                os.replace(Path(folder, "new"), self.path)
