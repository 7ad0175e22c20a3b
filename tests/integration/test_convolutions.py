"""Convolutions under every split, in numpy and through real actors, against PyTorch."""

import image_block
import numpy as np
import pytest
from random_signals import RandomSignalNetwork
from support import plan_of, relative_error

import meta_backend as mb
from meta_backend.models.audio import convolutions
from meta_backend.sharding.simulate import simulate


def test_random_networks_in_numpy():
    for seed in range(300):
        net, devices = RandomSignalNetwork(seed), 1 + seed % 7
        for policy in ("time", "tensor", net.random_policy()):
            plan = plan_of(net, net.weights, {"x": net.x}, policy, devices)
            (found,) = simulate(plan, net.weights | {"x": net.x})
            assert relative_error(found, net.expected) < 1e-5, (seed, policy)
            assert policy != "time" or not plan.collectives


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_random_networks_on_actors(meshes, devices):
    for seed in range(15 * devices, 15 * devices + 15):
        net = RandomSignalNetwork(seed)
        for policy in ("time", net.random_policy()):
            assert relative_error(meshes(devices).compile(net, net.weights, policy)(net.x), net.expected) < 1e-5, seed


@pytest.mark.parametrize(
    "policy",
    ["auto", "batch", "time", {"x": mb.split(2)}, {"x": mb.split(3)}, {"last": mb.split(0)}, {"last": mb.split(1)}],
    ids=str,
)
def test_images_under_each_split(meshes, policy):
    weights, inputs, expected = image_block.seeded(channels=40, height=22, width=18)
    assert relative_error(meshes(3).compile(image_block.block, weights, policy)(**inputs), expected) < 3e-6


@pytest.mark.parametrize("ranks", [(4, 1, 4, 1), (1, 4, 1), (4, 5, 4)], ids=str)
def test_filters_stay_right_for_the_programs_that_read_them_as_they_are(ranks):
    def by_rank(w, x):
        if x.ndim == 1:
            return w["filters"] * x
        return mb.ops.conv2d(x, w["filters"]) if x.ndim == 4 else mb.ops.conv2d(x[0], w["filters"]) + w["filters"].sum()

    filters = np.random.default_rng(0).standard_normal((37, 50, 3, 3), np.float32)
    convolved = filters.sum((1, 2, 3)).reshape(1, -1, 1, 1)
    cases = {1: ((1,), filters), 4: ((1, 50, 3, 3), convolved), 5: ((1, 1, 50, 3, 3), convolved + filters.sum())}
    with mb.Mesh("cpu", executor="inline") as mesh:
        run = mesh.compile(by_rank, {"filters": filters})
        for shape, expected in map(cases.get, ranks):
            assert relative_error(run(np.ones(shape)), expected) < 2e-6


def test_a_halo_wider_than_a_shard_is_all_that_is_computed_twice():
    def two_layers(w, x):
        return convolutions.conv1d(convolutions.conv1d(x, w["a"], None, (3, 3)), w["a"], None, (27, 27), dilation=9)

    plan = plan_of(two_layers, {"a": np.zeros((2, 7, 2))}, {"x": np.zeros((64, 2))}, "auto", 4)
    assert plan.placements["x"].pieces == (((0, 46),), ((0, 62),), ((2, 64),), ((18, 64),))
    computed = [[node.output.shape[0] for node in program.steps[0].nodes] for program in plan.programs]
    assert computed == [[43, 16], [59, 16], [59, 16], [43, 16]]
    with pytest.raises(mb.PolicyError, match="'a' cannot be split along its taps"):
        plan_of(two_layers, {"a": np.zeros((2, 7, 2))}, {"x": np.zeros((64, 2))}, mb.split(1), 2)


def test_threads_do_not_overwrite_rows_that_are_still_to_be_read():
    x = np.random.default_rng(0).standard_normal((4000, 64), np.float32)
    with mb.Mesh("cpu", threads=2, executor="inline") as mesh:
        run = mesh.compile(lambda w, x: (x * 2)[900:] + 1, {}, "mirrored")
        for _ in range(10):
            np.testing.assert_array_equal(run(x), x[900:] * 2 + 1)


def test_time_is_right_for_a_graph_that_mixes_all_rows(meshes):
    x = np.random.default_rng(0).normal(size=(5, 3))
    centred, total = meshes(3).compile(lambda w, x: (x + mb.ops.mean(x, 0) * -1, mb.ops.mean(x)), {}, "time")(x)
    assert relative_error(centred, x - x.mean(0)) < 1e-6
    assert total == pytest.approx(x.mean())
