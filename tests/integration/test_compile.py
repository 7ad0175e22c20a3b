"""Users' own functions, through real actors."""

import numpy as np
import pytest
from packed_weights import quantized
from support import WEIGHT_TYPES, relative_error

import meta_backend as mb


def mlp(w, x):
    return mb.ops.linear(mb.ops.relu(mb.ops.linear(x, w["up"])), w["down"], w["bias"])


def matmul(w, x):
    return mb.ops.linear(x, w["w"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_more_shapes_than_the_program_cache_holds(meshes, rng):
    w = {"up": rng.normal(size=(50, 7)), "down": rng.normal(size=(9, 50)), "bias": rng.normal(size=9)}
    run = meshes(2).compile(mlp, w, policy={"up": mb.split(0), "down": mb.split(1)})
    for rows in [*range(1, 80), 5000, 79, 1, 5000]:
        x = rng.normal(size=(7, rows)).T
        assert relative_error(run(x=x), np.maximum(x @ w["up"].T, 0) @ w["down"].T + w["bias"]) < 1e-5
    assert run(np.ones((0, 7))).shape == (0, 9)


def test_several_threads_on_each_device(rng):
    w = {"up": rng.normal(size=(301, 70)), "down": rng.normal(size=(45, 301)), "bias": rng.normal(size=45)}
    x = rng.normal(size=(2, 333, 70))
    with mb.Mesh("2xcpu", threads=3, executor="inline") as mesh:
        found = mesh.compile(mlp, w, "tensor")(x)
    assert relative_error(found, np.maximum(x @ w["up"].T, 0) @ w["down"].T + w["bias"]) < 1e-5


def test_results_keep_their_structure_and_weights_are_copied(meshes):
    weights = {"w": np.eye(2, dtype=np.float32)}
    run = meshes(2).compile(lambda w, a, *, b: {"ab": mb.ops.linear(a, b), "w": w["w"], "a": a}, weights, mb.split(0))
    weights["w"][:] = 9
    found = run([[1.0, 2.0]], b=[[3.0, 4.0]])
    assert {key: value.tolist() for key, value in found.items()} == {"ab": [[11]], "w": [[1, 0], [0, 1]], "a": [[1, 2]]}


def test_mean_of_unevenly_split_rows(meshes):
    run = meshes(2).compile(lambda w, x: mb.ops.mean(x), {}, {"x": mb.split(0)})
    assert run(np.arange(12.0).reshape(3, 4)) == 5.5


def test_reshape_across_a_split(meshes):
    x = np.arange(96.0).reshape(12, 8)
    run = meshes(4).compile(lambda w, x: mb.ops.reshape(x, (16, 6)), {}, {"x": mb.split(1)})
    np.testing.assert_array_equal(run(x), x.reshape(16, 6))


def test_bias_and_residual_are_added_once(meshes):
    weights = {"w": np.zeros((4, 4)), "b": np.ones(4)}
    run = meshes(2).compile(lambda w, x: x + mb.ops.linear(x, w["w"], w["b"]), weights, {"w": mb.split(1)})
    np.testing.assert_array_equal(run(np.full((3, 4), 10.0)), np.full((3, 4), 11))


def test_partial_sums_are_reduced_in_f32(meshes):
    run = meshes(2).compile(matmul, {"w": np.ones((1, 2), np.float16)}, {"w": mb.split(1)}, precision="exact")
    assert run(np.array([[70000.0, -69999.0]])) == 1


def test_an_empty_shard_adds_true_zeros_over_memory_full_of_nan(meshes, rng):
    (up, up_values), (down, down_values) = (quantized(rng.normal(size=s), "Q4_K") for s in ((768, 256), (32, 768)))
    run = meshes(4).compile(mlp, {"up": up, "down": down, "bias": np.zeros(32)}, "tensor", precision="exact")
    poison = meshes(4).compile(lambda w, x: x + x, {}, "mirrored")
    x = rng.normal(size=(8, 256))
    for _ in range(2):
        assert np.isnan(poison(np.full((512, 512), np.nan))).all()
        assert relative_error(run(x), np.maximum(x @ up_values.T, 0) @ down_values.T) < 1e-5


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_huge_activations_stay_finite_and_near_f32(meshes, rng, type_name):
    weight, values = quantized(rng.normal(size=(64, 512)), type_name)
    x = rng.normal(size=(3, 512))
    x[0, 7], x[1, :32], x[2] = 1e5, 3000, x[2] * 1e5
    for precision, bound in (("default", 1e-5 if type_name == "F32" else 2e-2), ("exact", 1e-5)):
        found = meshes(2).compile(matmul, {"w": weight}, {"w": mb.split(1)}, precision=precision)(x)
        assert max(map(relative_error, found, x @ values.T)) < bound


@pytest.mark.parametrize("kernel", ["ggml", "ggml-repack", "blas", "tile-f32"])
@pytest.mark.parametrize("rows", [64, 50])
def test_a_pinned_kernel_runs_or_yields_on_a_shard_that_it_cannot_take(meshes, rng, kernel, rows):
    weight, values = quantized(rng.normal(size=(rows, 64)), "Q4_0")
    x, timings = rng.normal(size=(9, 64)).astype(np.float32), [[], []]
    run = meshes(2).compile(matmul, {"w": weight}, {"w": mb.split(0)}, kernel=kernel)
    assert relative_error(run(x), x @ values.T) < 2e-2
    run._model.run(run._model.last_compiled, {"x": x}, timings)
    assert (f"({kernel})" in timings[0][0].op) == (kernel != "ggml-repack" or rows == 64)


def test_a_pinned_kernel_that_overflows_or_does_not_apply_is_refused(meshes):
    with pytest.raises(mb.InputError, match=r"'ggml' failed its check on F16 weights \(overflows\)"):
        meshes(1).compile(matmul, {"w": np.ones((4, 4), np.float16)}, kernel="ggml")(np.ones((1, 4)))
    with pytest.raises(mb.InputError, match=r"'tile-int8' does not apply to F32.*tile-f32"):
        meshes(1).compile(matmul, {"w": np.ones((4, 4))}, kernel="tile-int8")(np.ones((1, 4)))


@pytest.mark.parametrize("bad_id", [5, -1, 2**32])
def test_an_id_outside_the_table_is_refused_before_any_kernel_runs(meshes, bad_id):
    table = np.arange(10.0).reshape(5, 2)
    run = meshes(2).compile(lambda w, ids: mb.ops.embedding(mb.ops.reshape(ids, (-1,)), w["t"]), {"t": table}, "tensor")
    with pytest.raises(mb.InputError, match=f"holds {bad_id}"):
        run(np.array([[0, bad_id]]))
    np.testing.assert_array_equal(run(np.array([[4, 0]])), table[[4, 0]])


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (matmul, np.ones((2, 5)), r"x has shape \(2, 5\) and weight 'w' has \(3, 4\)"),
        (matmul, np.ones((2, 4), int), "holds integers"),
        (matmul, "text", "has dtype"),
        (lambda w, x: x + w["w"], np.ones((2, 4)), "do not broadcast"),
        (lambda w, x: w["v"], np.ones(1), "no weight 'v'; the nearest name is 'w'"),
        (lambda w, x: mb.ops.linear(x, w["w"], x), np.ones(4), "the bias has shape"),
        (lambda w, x: mb.ops.reshape(x, (3, -1)), np.ones(4), "cannot turn shape"),
        (lambda w, x: mb.ops.embedding(x, w["w"]), np.ones(4), "ids must be integers"),
        (lambda w, x: 1.0, np.ones(1), "must return a tensor"),
        (lambda w, x, y: x, np.ones(1), "missing a required argument: 'y'"),
    ],
)
def test_bad_calls_are_refused_and_leave_the_devices_running(ray_meshes, function, x, message):
    pids = ray_meshes(2)._pids()
    with pytest.raises(mb.InputError, match=message):
        ray_meshes(2).compile(function, {"w": np.ones((3, 4))})(x)
    assert ray_meshes(2)._pids() == pids
