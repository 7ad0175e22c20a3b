"""How a call travels: results in pooled buffers, repeats that bypass threads and Ray, and checks beside the work."""

import mmap
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch_checks import Function, check

import meta_backend as mb
from meta_backend.frontends.torch import staged_call
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.runtime import calls, dispatcher, result_pool
from meta_backend.runtime.blocks import start_if_contiguous
from meta_backend.runtime.endpoint import Endpoint
from meta_backend.runtime.model import ShardedModel
from meta_backend.sharding.program import take_block

ONES = np.ones((256, 256), np.float32)


def doubler(mesh):
    return mesh.compile(lambda w, x: x * 2, {}, "mirrored")


def is_pooled(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, result_pool.Lease)


@pytest.fixture(scope="module", params=["inline", "ray"])
def mesh(request, running_ray):
    """Of its own, so that no other file's results hold its buffers."""
    with mb.Mesh("2xcpu", threads=1, executor=request.param) as started:
        yield started


def test_a_dropped_result_gives_its_buffer_to_the_next(mesh):
    run = doubler(mesh)
    address = run(ONES).ctypes.data
    result = run(ONES * 2)
    assert is_pooled(result) and result.flags.writeable and result.ctypes.data == address
    assert (result == 4).all()


def test_kept_results_never_change_and_the_pool_is_bounded(mesh):
    run = doubler(mesh)
    rows = [run(ONES * number)[-1] for number in range(result_pool.MOST_BUFFERS + 4)]
    assert [set(row) for row in rows] == [{2 * number} for number in range(len(rows))]
    assert sum(map(is_pooled, rows)) == result_pool.MOST_BUFFERS
    rows.clear()
    assert is_pooled(run(np.ones((2048, 256), np.float32))), "idle buffers make way for another size"


def test_a_result_outlives_its_mesh():
    with mb.Mesh("cpu", threads=1, executor="inline") as mesh:
        result = doubler(mesh)(ONES)
    assert is_pooled(result) and (result == 2).all()


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_a_result(mesh):
    run, flag = doubler(mesh), mmap.mmap(-1, 1)
    dropped, kept = run(ONES), run(ONES)
    if not (pid := os.fork()):
        signal.alarm(20)
        while not flag[0]:
            time.sleep(0.001)
        kept[...] = 0
        os._exit(0 if (dropped == 2).all() else 1)
    address = dropped.ctypes.data
    del dropped
    assert run(ONES * 5).ctypes.data == address
    flag[0] = 1
    assert os.waitpid(pid, 0)[1] == 0
    assert (kept == 2).all()


def test_results_are_copied_if_a_worker_cannot_open_a_buffer(monkeypatch):
    monkeypatch.setattr(Endpoint, "open_result_buffer", lambda *arguments: False)
    with mb.Mesh("cpu", threads=1, executor="inline") as mesh:
        result = doubler(mesh)(ONES)
        assert not is_pooled(result) and (result == 2).all()


def test_a_repeated_call_uses_neither_ray_nor_the_dispatchers_thread(mesh, monkeypatch):
    run, executor = doubler(mesh), mesh._dispatcher.call(mesh._dispatcher.executor)
    for module in (calls, dispatcher):
        monkeypatch.setattr(module, "BRIEF_SECONDS", 60)
    run(ONES)
    with mesh._dispatcher._turn:  # the first call's job has let go of its result
        pass
    if mesh._dispatcher.options.executor == "ray":
        monkeypatch.setattr(executor, "submit", None)
    monkeypatch.setattr(mesh._dispatcher, "submit", None)
    assert (run(ONES * 3) == 6).all()


def test_a_slow_repeat_is_handed_over_and_later_calls_get_their_own_replies(mesh, monkeypatch):
    run = mesh.compile(lambda w, x: x @ w["w"].T, {"w": np.eye(4)}, {"w": mb.split(1)})
    for number in range(12):
        for module in (calls, dispatcher):
            monkeypatch.setattr(module, "BRIEF_SECONDS", 60 * (number % 2))
        assert (run(np.full((2, 4), number, np.float32)) == number).all()


def test_threads_that_repeat_calls_beside_a_pipeline_get_their_own_results(mesh):
    weights = {f"layers.{index}.w": np.eye(256, dtype=np.float32) for index in range(2)}

    def layers(w, x):
        return x @ w["layers.0.w"].T @ w["layers.1.w"].T

    runs = [mesh.compile(layers, weights, policy, precision="exact") for policy in ("tensor", "layers")]
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda number: set(runs[number % 4 == 0](ONES * number).flat), range(24), timeout=60)
        assert list(results) == [{number} for number in range(24)]


def test_ctrl_c_during_a_repeat_leaves_the_mesh_usable(mesh, monkeypatch):
    def interrupt(*arguments):
        assert threading.current_thread() is threading.main_thread()
        patch.undo()
        raise KeyboardInterrupt

    run = doubler(mesh)
    run(ONES[:1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), mesh._dispatcher._turn:
        patch.setattr(calls.PendingCall, "arrives_within", interrupt)
        run(ONES[:1] * 2)
    assert (run(ONES[:1] * 3) == 6).all()


def test_a_block_is_contiguous_exactly_if_its_elements_follow_each_other():
    shape, whole = (2, 4, 3), np.arange(24).reshape(2, 4, 3)
    firsts = [{}, {0: ((1, 2),)}]
    seconds = [{}, {1: ((1, 3),)}, {1: ((2, 3),)}, {1: ((0, 1), (2, 3))}, {1: ((0, 2), (2, 4))}]
    for block in (a | b | c for a in firsts for b in seconds for c in ({}, {2: ((1, 3),)})):
        elements = take_block(whole, block).ravel()
        assert start_if_contiguous(shape, block) == (elements[0] if (np.diff(elements) == 1).all() else None), block


def test_a_change_that_is_found_during_a_call_leaves_no_trace_of_that_call(meshes):
    module = Function(lambda m, x: x.add_(m.linear(x)), linear=torch.nn.Linear(4, 4))
    fast, x = meshes(1).compile_torch(module, precision="exact"), torch.ones(2, 4)
    with torch.no_grad():
        fast(x.clone())
        assert fast._runner.last.can_speculate
        module.linear.weight.mul_(3)
        wanted = module(x.clone())
        fast(x)
    torch.testing.assert_close(x, wanted)


def test_an_exact_table_is_made_again_only_for_other_positions(meshes, monkeypatch):
    module = Function(lambda m, x, places: m.linear(x) * places.double().cos().float(), linear=torch.nn.Linear(64, 64))
    fast, places, ran = meshes(1).compile_torch(module, precision="exact"), torch.arange(64.0), []
    check(fast, module, torch.randn(2, 64), places)
    run_in_torch = staged_call.run_in_torch
    monkeypatch.setattr(staged_call, "run_in_torch", lambda *arguments: ran.append(1) or run_in_torch(*arguments))
    check(fast, module, torch.randn(2, 64), places.clone())
    assert not ran
    places.numpy()[-1] = 0
    check(fast, module, torch.randn(2, 64), places)
    assert ran


@pytest.mark.parametrize("policy", ["batch", "layers"])
def test_large_host_inputs_of_a_gpu_are_converted_straight_into_shared_memory(mesh, monkeypatch, policy):
    """A pipeline has no shared memory for them, so there they become ordinary arrays."""
    monkeypatch.setattr(ShardedModel, "has_cuda", True)
    made, make = [], DeferredArray.made
    monkeypatch.setattr(DeferredArray, "made", lambda array: made.append(array.shape) or make(array))
    layers = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    module = Function(lambda m, x, places: m.layers(x.float() * places.double().cos().float()), layers=layers)
    fast, places = mesh.compile_torch(module, policy, precision="exact"), torch.randn(1024, 64)
    for _ in range(2):
        check(fast, module, torch.randn(1024, 64).bfloat16(), places)
    assert bool(made) == (policy == "layers")
