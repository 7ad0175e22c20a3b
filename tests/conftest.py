import math
import os

import pytest
from support import download, write_gguf

import meta_backend as mb
from meta_backend.native import ggml

ggml.quieten()


@pytest.fixture(scope="session", autouse=True)
def private_probe_cache(tmp_path_factory):
    os.environ["META_BACKEND_CACHE"] = str(tmp_path_factory.mktemp("probe-cache"))


@pytest.fixture(scope="session")
def meshes():
    """`meshes(n)` is a mesh of n one-thread devices, started once. `n` may be a grid."""
    started = {}

    def mesh(devices):
        if devices not in started:
            grid = devices if isinstance(devices, tuple) else (devices,)
            started[devices] = mb.Mesh(f"{math.prod(grid)}xcpu", grid=grid, threads=1)
        return started[devices]

    yield mesh
    for each in started.values():
        each.close()


@pytest.fixture(scope="session")
def small():
    return download("google/flan-t5-small")


@pytest.fixture(scope="session")
def small_gguf(small, tmp_path_factory):
    return write_gguf(small, tmp_path_factory.mktemp("gguf") / "small.gguf", "Q8_0")
