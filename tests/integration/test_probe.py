import json
import sys

import pytest

from meta_backend.backends.autotune import probe
from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.autotune.probe_cache import ProbeCache
from meta_backend.backends.matmul_kernels import KernelOptions

CASE = Case("Q4_1", "small")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("META_BACKEND_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_fastest_right_kernel_comes_first():
    prober = Probe(1)
    outcomes = prober.outcomes([CASE])[CASE]
    assert outcomes.pop("ggml") == "overflows"
    speeds = {name: speed for name, speed in outcomes.items() if not isinstance(speed, str)}
    assert prober.rankings([CASE], KernelOptions())[CASE] == sorted(speeds, key=speeds.get, reverse=True)
    assert set(prober.rankings([CASE], KernelOptions("exact"))[CASE]) == {"tile-f32", "blas"}
    assert prober.rankings([CASE], KernelOptions(pinned="blas"))[CASE][0] == "blas"


def test_results_are_cached_by_thread_count(cache, monkeypatch):
    first = Probe(1).outcomes([CASE])
    (file,) = cache.iterdir()
    assert json.loads(file.read_text())["version"] == 1
    monkeypatch.setattr(probe, "_CHILD_COMMAND", [sys.executable, "-c", "raise SystemExit('probed again')"])
    assert Probe(1).outcomes([CASE]) == first
    with pytest.raises(probe.DeviceError, match="probed again"):
        Probe(2).outcomes([CASE])


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 99'),
        lambda text: text.replace("tile-f32", "no-such-kernel"),
        lambda text: text.replace('"Q4_1/small"', '"nonsense"'),
        lambda text: text.replace('"tile-f32": ', '"tile-f32": -'),
    ],
)
def test_a_damaged_cache_costs_a_new_probe(cache, damage):
    Probe(1).outcomes([CASE])
    (file,) = cache.iterdir()
    file.write_text(damage(file.read_text()))
    assert Probe(1).outcomes([CASE])[CASE]["tile-f32"] > 0
    assert list(json.loads(file.read_text())["cases"]) == ["Q4_1/small"]


def test_a_cache_that_cannot_be_written(cache):
    cache.write_text("a file where the folder should be")
    assert Probe(1).outcomes([CASE])[CASE]["tile-f32"] > 0


@pytest.mark.parametrize("fault", ["ctypes.string_at(0)", "time.sleep(600)"])
def test_a_kernel_that_crashes_or_hangs_is_left_out(monkeypatch, fault):
    child = (
        "import ctypes, time; from meta_backend.backends.cpu import blas;"
        "from meta_backend.backends.autotune import probe_trials;"
        f"blas.sgemm_address = lambda: {fault}; probe_trials.main()"
    )
    monkeypatch.setattr(probe, "_CHILD_COMMAND", [sys.executable, "-c", child])
    monkeypatch.setattr(probe, "_CHILD_SECONDS", 8)
    prober = Probe(1)
    assert prober.outcomes([CASE])[CASE]["blas"] == "crashed"
    assert prober.rankings([CASE], KernelOptions("exact"))[CASE] == ["tile-f32"]


def _raise_in_blas(monkeypatch, message):
    child = (
        "from meta_backend.backends.cpu import blas; from meta_backend.backends.autotune import probe_trials\n"
        f"def fail(): raise RuntimeError({message!r})\n"
        "blas.sgemm_address = fail; probe_trials.main()"
    )
    monkeypatch.setattr(probe, "_CHILD_COMMAND", [sys.executable, "-c", child])


def test_a_kernel_that_raises_gives_its_reason_and_is_tried_again_next_time(monkeypatch):
    _raise_in_blas(monkeypatch, "nvrtcCompileProgram failed:\n  no such type")
    with pytest.warns(UserWarning, match="kernel blas is not used on cpu.*nvrtcCompileProgram failed:\n  no such type"):
        assert Probe(1).rankings([CASE], KernelOptions("exact"))[CASE] == ["tile-f32"]
    assert ProbeCache(1).read() == {}


def test_a_lack_of_memory_is_no_kernels_fault(monkeypatch):
    _raise_in_blas(monkeypatch, "cuMemAlloc_v2 failed: out of memory")
    with pytest.raises(probe.DeviceError, match=r"ran out of memory on cpu \(RuntimeError: cuMemAlloc_v2 failed"):
        Probe(1).outcomes([CASE])
    assert ProbeCache(1).read() == {}
