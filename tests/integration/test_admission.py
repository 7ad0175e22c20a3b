"""A call that cannot fit in memory is refused before it runs."""

import numpy as np
import pytest

import meta_backend as mb
from meta_backend.runtime import worker

WEIGHTS = {"scale": np.full(1, 2, np.float32)}
A_TERABYTE = 500_000  # its square, in float32


def row_sums(w, x):
    return (x[:, None] * x[None, :] * w["scale"]).sum(1)


def outer(w, x):
    return x[:, None] * x[None, :] * w["scale"]


def ones(size):
    return np.ones(size, np.float32)


@pytest.mark.parametrize("function", [row_sums, outer])
@pytest.mark.parametrize("executor", ["meshes", "ray_meshes"])
def test_a_terabyte_is_refused_and_the_same_devices_go_on(request, executor, function):
    mesh = request.getfixturevalue(executor)(2)
    run, workers = mesh.compile(function, WEIGHTS, "batch"), mesh._dispatcher.executor()
    expected = function(WEIGHTS, ones(4))
    np.testing.assert_array_equal(run(ones(4)), expected)
    wanted = r"call does not fit in memory: it needs \d,\d{3},\d{3}\.\d MB on cpu, where .* MB is free. Use a smaller"
    with pytest.raises(mb.DeviceError, match=wanted):
        run(ones(A_TERABYTE))
    np.testing.assert_array_equal(run(ones(4)), expected)
    assert workers.alive


def test_a_first_call_that_is_refused_leaves_the_function_usable(meshes):
    run = meshes(2).compile(row_sums, WEIGHTS)
    with pytest.raises(mb.DeviceError, match=r"does not fit: .* needs .* MB of .* use a smaller batch"):
        run(ones(A_TERABYTE))
    np.testing.assert_array_equal(run(ones(4)), [8] * 4)


def test_the_devices_are_asked_only_about_a_large_call_that_is_the_largest_yet(monkeypatch):
    asked, answer = [], worker.Worker.memory_for_calls
    monkeypatch.setattr(worker.Worker, "memory_for_calls", lambda self: asked.append(1) or answer(self))
    with mb.Mesh("cpu", threads=1, executor="inline") as mesh:
        run, counts = mesh.compile(row_sums, WEIGHTS), []
        for size in (4, 1000, 4200, 4200, 4150, 4300):
            assert run(ones(size))[0] == 2 * size
            counts.append(len(asked))
        assert counts == [0, 0, 1, 1, 1, 2]
        run.sleep()
        run(ones(4200))
        assert len(asked) == 3


def test_what_the_arena_holds_counts_as_free(monkeypatch):
    with mb.Mesh("cpu", threads=1, executor="inline") as mesh:
        run = mesh.compile(row_sums, WEIGHTS)
        run(ones(4))
        (needed,) = run._planned([ones(4300)], {})[0].memory.activations
        monkeypatch.setattr(worker, "available_bytes", lambda: needed - 10**6)
        with pytest.raises(mb.DeviceError, match="the call does not fit"):
            run(ones(4300))
        run(ones(4200))
        assert run(ones(4300))[0] == 8600


def test_a_budget_refuses_no_larger_call_even_after_sleep():
    with mb.Mesh("cpu", threads=1, memory="1MB", executor="inline") as mesh:
        run = mesh.compile(row_sums, WEIGHTS)
        run(ones(4))
        assert run(ones(4200))[0] == 8400
        run.sleep()
        assert run(ones(4200))[0] == 8400
