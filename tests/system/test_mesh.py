"""Sharing a mesh, and what happens when its devices fail."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import eventually, relative_error

import meta_backend as mb
from meta_backend.runtime.ray import health_monitor, node_agent

pytestmark = pytest.mark.usefixtures("running_ray")

W = np.random.default_rng(0).standard_normal((16, 16), np.float32)


def matmul(w, x):
    return mb.ops.linear(x, w["w"])


def test_threads_and_models_share_a_mesh(ray_meshes):
    runs = [ray_meshes(3).compile(matmul, {"w": W * (index + 1)}, {"w": mb.split(1)}) for index in range(3)]

    def call(seed):
        x = np.random.default_rng(seed).normal(size=(1 + seed % 23, 16))
        return relative_error(runs[seed % 3](x), x @ W.T * (seed % 3 + 1))

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(call, range(300))) < 1e-5
    runs[0].unload()
    with pytest.raises(mb.InputError, match="was unloaded"):
        call(0)
    assert call(1) < 1e-5


@pytest.fixture
def own():
    """A mesh that a test may break, and a function on it that needs a collective."""
    with mb.Mesh("2xcpu", threads=1, retries=0) as mesh:
        run = mesh.compile(matmul, {"w": W}, {"w": mb.split(1)})
        run(W)
        yield mesh, run


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("inside_collective", [False, True])
def test_a_killed_actor_is_named_within_5_s_and_the_next_call_recovers(own, victim, inside_collective):
    mesh, run = own
    pids = mesh._pids()
    os.kill(pids[victim], signal.SIGSTOP if inside_collective else signal.SIGKILL)
    if inside_collective:
        threading.Timer(0.5, os.kill, (pids[victim], signal.SIGKILL)).start()
    start = time.monotonic()
    with pytest.raises(mb.DeviceError, match=rf"^device {victim} \(cpu, pid {pids[victim]}\) died"):
        run(W)
    assert time.monotonic() - start < 5
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))
    assert relative_error(run(W), W @ W.T) < 1e-5


def test_a_call_runs_again_when_an_actor_is_lost_and_ends_at_its_deadline():
    with mb.Mesh("2xcpu", threads=1) as mesh:
        run = mesh.compile(matmul, {"w": W}, {"w": mb.split(1)})
        run(W)
        os.kill(mesh._pids()[1], signal.SIGKILL)
        with pytest.warns(UserWarning, match=r"device 1 \(cpu, pid \d+\) died.*starting the devices again"):
            assert relative_error(run(W), W @ W.T) < 1e-5
        assert [usage.memory_bytes >= W.nbytes / 2 and usage.compute_seconds > 0 for usage in mesh._usage()] == [
            True
        ] * 2
        mesh._dispatcher.options = mesh._dispatcher.options._replace(timeout=1.2)
        os.kill(mesh._pids()[1], signal.SIGSTOP)
        with pytest.raises(mb.DeviceError, match=r"device 1 .* missed the call's deadline"):
            run(W)


def test_a_late_device_is_named_even_if_ending_it_is_slow(own, monkeypatch):
    mesh, run = own
    answered, kill = threading.Event(), node_agent.kill
    monkeypatch.setattr(node_agent, "kill", lambda processes: (answered.wait(20), kill(processes)))
    mesh._dispatcher.options = mesh._dispatcher.options._replace(timeout=1.2)
    os.kill(mesh._pids()[1], signal.SIGSTOP)
    start = time.monotonic()
    with pytest.raises(mb.DeviceError, match=r"device 1 .* missed the call's deadline"):
        run(W)
    answered.set()
    assert time.monotonic() - start < 10


def test_an_actor_that_stops_while_it_starts_is_replaced_too(monkeypatch):
    def starting():
        for process in set(psutil.Process().children(recursive=True)) - known:
            with contextlib.suppress(psutil.Error):
                if "DeviceActor" in "".join(process.cmdline()):
                    process.suspend()
                    return True
        return False

    monkeypatch.setattr(health_monitor, "SILENCE_SECONDS", 4)
    with mb.Mesh("cpu", retries=5) as mesh, ThreadPoolExecutor(1) as pool:
        run = mesh.compile(matmul, {"w": W})
        run(W)
        known = {p for p in psutil.Process().children(recursive=True) if "DeviceActor" in p.name()}
        os.kill(mesh._pids()[0], signal.SIGKILL)
        stopping = pool.submit(eventually, starting)
        with pytest.warns(UserWarning, match="starting the devices again") as told:
            assert relative_error(run(W), W @ W.T) < 1e-5
        assert stopping.result()
        assert len(told) >= 2


def test_a_stopped_actor_is_named_and_its_peers_are_released(own):
    mesh, run = own
    pids = mesh._pids()
    os.kill(pids[1], signal.SIGSTOP)
    with pytest.raises(mb.DeviceError, match=r"^device 1 \(cpu, pid \d+\) stopped answering"):
        run(W)
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_closing_releases_a_waiting_caller_and_refuses_later_ones(own):
    mesh, run = own
    os.kill(mesh._pids()[1], signal.SIGSTOP)
    threading.Timer(0.5, mesh.close).start()
    with pytest.raises(mb.DeviceError, match="closed"):
        run(W)
    with pytest.raises(mb.DeviceError, match="the mesh is closed"):
        run(W)
    run.unload()


def test_a_mesh_that_nothing_refers_to_stops():
    mesh = mb.Mesh("1xcpu")
    run, (pid,) = mesh.compile(matmul, {"w": W}), mesh._pids()
    del mesh
    assert relative_error(run(W), W @ W.T) < 1e-5
    del run
    assert eventually(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"devices": "0xcpu"}, "cannot read '0xcpu'"),
        ({"devices": "2xtpu"}, "not a supported device"),
        ({"devices": 2}, "devices is 2"),
        ({"threads": 0}, "threads is 0"),
        ({"timeout": -1}, "timeout is -1"),
        ({"wait": "long"}, "wait is 'long'"),
        ({"retries": -1}, "retries is -1"),
        ({"address": 6379}, "address is 6379"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(mb.InputError, match=message):
        mb.Mesh(**arguments)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_result_is_put_together_whole(ray_meshes, axis):
    x = np.random.default_rng(0).standard_normal((3, 1501, 701), np.float32)
    run = ray_meshes(2).compile(lambda w: w["x"] * 2, {"x": x}, mb.split(axis))
    assert (run() == x * 2).all()
