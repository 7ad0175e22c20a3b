import functools
import math
import os

import pytest
from support import download, write_gguf

import meta_backend as mb
from meta_backend.compat import ggml
from testbed import codec_reference

# The tests' processes outnumber the cores, where threads that spin while they wait only slow the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
ggml.quieten()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime is the reference for voices
LONGEST = ("test_cluster.py", "test_t5.py", "test_service.py", "test_deployment.py", "test_lifecycle.py")
LONGEST += ("test_docs.py", "test_service_limits.py", "test_http.py")


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel workers end together."""
    items.sort(key=lambda item: item.path.name not in LONGEST)


@pytest.fixture(scope="session", autouse=True)
def private_probe_cache(tmp_path_factory):
    """One for the whole run, so that parallel workers do not repeat each other's probes."""
    own = tmp_path_factory.getbasetemp()
    os.environ["META_BACKEND_CACHE"] = str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "probe-cache")


def _meshes_of(executor):
    started = {}

    def mesh(devices):
        if devices not in started:
            grid = devices if isinstance(devices, tuple) else (devices,)
            started[devices] = mb.Mesh(f"{math.prod(grid)}xcpu", grid=grid, threads=1, executor=executor)
        return started[devices]

    yield mesh
    for each in started.values():
        each.close()


@pytest.fixture(scope="session")
def meshes():
    """`meshes(n)` is an inline mesh of n one-thread devices, started once. `n` may be a grid."""
    yield from _meshes_of("inline")


@pytest.fixture(scope="session")
def ray_meshes():
    """The same, with a Ray actor for each device. While one is open, other meshes need not start Ray."""
    yield from _meshes_of("ray")


@pytest.fixture(scope="session")
def small():
    return download("google/flan-t5-small")


@pytest.fixture(scope="session")
def small_gguf(small, tmp_path_factory):
    return write_gguf(small, tmp_path_factory.mktemp("gguf") / "small.gguf", "Q8_0")


@pytest.fixture(scope="session")
def seeded_codec(tmp_path_factory):
    """`seeded_codec(size)` is its folder, and what qwen-tts computes with it."""
    site = codec_reference.install(tmp_path_factory.mktemp("qwen-tts") / "site")

    @functools.cache
    def make(size):
        folder = tmp_path_factory.mktemp(size)
        return folder, codec_reference.run(site, folder, size, *{"real": (7, 25_000), "small": (650, 200_001)}[size])

    return make
