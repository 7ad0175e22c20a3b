"""The inline executor gives Ray's answers, stops when it is told to, and leaves its process as it found it."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import eventually, relative_error, run_python

import meta_backend as mb
from meta_backend.backends.executable import Executable

W = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8
SPLIT_INPUTS = {"w": mb.split(1)}


def matmul(w, x):
    return mb.ops.linear(x, w["w"])


def device_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("meta-backend-device")}


@pytest.fixture
def mesh():
    with mb.Mesh("2xcpu", threads=1, executor="inline") as opened:
        yield opened


@pytest.mark.parametrize("policy", ["tensor", "layers", "batch"])
def test_it_gives_the_same_bits_as_ray(meshes, ray_meshes, small, policy):
    prompts = ["a red fox in snow " * 20, "dusk"] * 4
    inline, on_ray = (mb.load(small, each(2), policy).encode(prompts) for each in (meshes, ray_meshes))
    assert (inline.last_hidden_state == on_ray.last_hidden_state).all()


def test_overlapping_calls_of_a_pipeline_keep_their_own_large_results(meshes):
    weights = {f"layers.{index}.w": W for index in range(2)}
    run = meshes(2).compile(lambda w, x: x @ w["layers.0.w"].T @ w["layers.1.w"].T, weights, "layers")

    def error(seed):
        x = np.random.default_rng(seed).normal(size=(1024, 64))
        return relative_error(run(x), x @ W.T @ W.T)

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, range(40))) < 1e-5


def test_a_device_that_fails_is_named_its_peer_is_released_and_the_next_call_recovers(mesh, monkeypatch):
    run, original = mesh.compile(matmul, {"w": W}, SPLIT_INPUTS), Executable.run
    run(W)
    before = device_threads()

    def fail_on_device_1(*arguments):
        if threading.current_thread().name.startswith("meta-backend-device-1"):
            raise MemoryError("no room")
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(mb.DeviceError, match=r"^device 1 \(cpu\) failed: no room"):
        patch.setattr(Executable, "run", fail_on_device_1)
        run(W)
    assert eventually(lambda: len(before - device_threads()) == 2)
    assert relative_error(run(W), W @ W.T) < 1e-5


def minutes_of_work(w, x):
    for _ in range(1500):
        x = mb.ops.tanh(x @ w["w"].T)
    return x


@pytest.mark.parametrize("reason", ["missed the call's deadline", "closed"])
def test_a_long_call_stops_computing_at_its_deadline_or_when_the_mesh_closes(reason):
    x, others = np.ones((2048, 2048), np.float32), device_threads()
    with mb.Mesh("cpu", threads=1, executor="inline") as mesh:
        run = mesh.compile(minutes_of_work, {"w": x}, "mirrored")
        run.explain(x)
        if reason == "closed":
            threading.Timer(1.5, mesh.close).start()
        else:
            mesh._dispatcher.options = mesh._dispatcher.options._replace(timeout=2)
        with pytest.raises(mb.DeviceError, match=reason):
            run(x)
        assert eventually(lambda: device_threads() <= others)


def test_closing_gives_back_threads_files_and_memory_and_the_process_is_unchanged():
    def state():
        return dict(os.environ), os.sched_getaffinity(0), device_threads(), psutil.Process().num_fds()

    def use_a_mesh():
        with mb.Mesh("2xcpu", threads=1, executor="inline") as mesh:
            run = mesh.compile(lambda w, x: (x * w["w"]).sum(), {"w": np.ones((2000, 1), np.float32)}, mb.split(0))
            assert run(np.zeros((2000, 10_000), np.float32)) == 0

    use_a_mesh()
    time.sleep(0.1)
    before, memory = state(), psutil.Process().memory_info().rss
    for _ in range(3):
        use_a_mesh()
    assert eventually(lambda: state() == before), (state(), before)
    assert psutil.Process().memory_info().rss < memory + 80e6  # one call takes over twice that


def test_a_command_on_one_device_does_not_import_ray(small, tmp_path):
    script = (
        "import sys; from meta_backend.cli.main import main;"
        f"assert main(['encode', '{small}', 'a fox', '--devices', 'cpu', '--check', '-o', 'fox.npy']) == 0;"
        "assert 'ray' not in sys.modules"
    )
    done = run_python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert np.load(tmp_path / "fox.npy").shape == (1, 5, 512)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"executor": "threads"}, "executor is 'threads'"),
        ({"address": "127.0.0.1:6379"}, "an address names a cluster"),
        ({"devices": "cpu@each"}, "a device names a host"),
        ({"devices": "cuda:0,cuda:1"}, "each GPU needs a process of its own"),
        ({"devices": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_run_inline_says_why(arguments, message):
    with pytest.raises(mb.InputError, match=message):
        mb.Mesh(**{"executor": "inline"} | arguments)
