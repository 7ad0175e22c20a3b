import fcntl
import functools
import gc
import math
import os

import numpy as np
import pytest
from support import download, write_gguf

import meta_backend as mb
from meta_backend.compat import ggml
from testbed import codec_reference

# The tests' processes outnumber the cores, where threads that spin while they wait only slow the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Ray's default of 15 would leave an actor 3% of a core that another test is using.
os.environ.setdefault("RAY_worker_niceness", "0")
ggml.quieten()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime is the reference for voices
LONGEST = """
    cluster image_service service t5 deployment cluster_commands generation pipelines generate torch_models piper codec
    config_fields docs service_limits http part_files pipeline_loras kernels lifecycle install own_models
    diffusers mesh torch_processes two_cards cuda_sources cuda_on_cpu memory file_forms aten_table torch_modules
""".split()  # noqa: SIM905
# With torch and transformers imported, a full collection takes half a second, and by default there are hundreds.
gc.set_threshold(20_000, 10, 10)


def pytest_collection_modifyitems(items):
    """The longest files first, so that parallel workers end together."""
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


def pytest_collection_finish():
    gc.freeze()  # what has been imported by now stays, so the collector need not look at it again


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A folder that the parallel workers of one run share."""
    own = tmp_path_factory.getbasetemp()
    # A pytest that a test starts inherits xdist's variables, so the folder's name is the surer sign.
    return own.parent if own.name.startswith("popen-gw") else own


@pytest.fixture(scope="session", autouse=True)
def private_probe_cache(run_folder):
    """One for the whole run, so that parallel workers do not repeat each other's probes."""
    os.environ["META_BACKEND_CACHE"] = str(run_folder / "probe-cache")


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


@pytest.fixture(scope="module")
def ray_meshes(running_ray):
    """The same, with a Ray actor for each device. They end with the file: two idle minutes cost as much as a start."""
    yield from _meshes_of("ray")


@pytest.fixture(scope="session")
def running_ray():
    """For a test that opens meshes of its own, and is not about starting Ray."""
    from meta_backend.runtime.ray.session import ray_session

    with ray_session(2):
        yield


@pytest.fixture(scope="session")
def small():
    return download("google/flan-t5-small")


@pytest.fixture(scope="session")
def small_gguf(small, tmp_path_factory):
    return write_gguf(small, tmp_path_factory.mktemp("gguf") / "small.gguf", "Q8_0")


@pytest.fixture(scope="session")
def seeded_codec(run_folder):
    """`seeded_codec(size)` is its folder, and what qwen-tts computes with it."""
    lengths = {"real": (7, 25_000), "small": (650, 200_001)}

    @functools.cache
    def make(size):
        folder = run_folder / f"{size}-codec"
        with open(run_folder / "codec.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the first worker to ask makes it for all
            if not (folder / "reference.npz").exists():
                site = codec_reference.install(run_folder / "qwen-tts")
                codec_reference.run(site, folder, size, *lengths[size])
        return folder, dict(np.load(folder / "reference.npz"))

    return make
