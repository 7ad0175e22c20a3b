"""What the partitioner moves, and how it shares the work out. The results are checked in NumPy."""

import numpy as np
import pytest
import reference_ops
from support import kinds, plan_of, relative_error

import meta_backend as mb
from meta_backend.sharding.program import Compute
from meta_backend.sharding.simulate import simulate

ops = mb.ops


def planned(function, shapes, policy, devices, weights=None):
    """The plan, once it has given the reference's answer."""
    rng = np.random.default_rng(0)
    inputs, weights = (
        {name: rng.standard_normal(s, np.float32) for name, s in x.items()} for x in (shapes, weights or {})
    )
    plan = plan_of(lambda w, **given: function(ops, w, **given), weights, inputs, policy, devices)
    assert relative_error(simulate(plan, weights | inputs)[0], function(reference_ops, weights, **inputs)) < 1e-5
    return plan


def shares_of_work(plan):
    steps = ([step for step in program.steps if isinstance(step, Compute)] for program in plan.programs)
    flops = np.array([sum(node.flops for step in each for node in step.nodes) for each in steps])
    return flops / flops.sum()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("split", ["q", "qkv"])
def test_one_sequence_over_four_devices_gives_each_a_quarter_of_the_work(causal, split):
    def attend(o, w, q, k, v):
        return o.attention(q, k, v, causal=causal)

    plan = planned(attend, dict.fromkeys("qkv", (2, 520, 4)), dict.fromkeys(split, mb.split(1)), 4)
    np.testing.assert_allclose(shares_of_work(plan), 0.25, atol=0.002)
    assert kinds(plan) == ({} if split == "q" else {"all_gather": 2})


def test_a_window_needs_only_its_neighbours_keys():
    plan = planned(lambda o, w, x: o.attention(x, x, x, window=3), {"x": (2, 64, 4)}, {"x": mb.split(1)}, 4)
    (step,) = plan.collectives
    assert step.kind == "halo_exchange"
    assert step.counts == ((0, 2, 0, 0), (2, 0, 2, 0), (0, 2, 0, 2), (0, 0, 2, 0))


@pytest.mark.parametrize(("policy", "sizes"), [("batch", (40, 0)), ({"x": mb.split(0)}, (20, 20))])
def test_only_batch_keeps_a_lone_sequence_on_one_device(policy, sizes):
    def attend(o, w, x):
        return o.attention(x, x, x, lengths=[40])

    assert sorted(planned(attend, {"x": (40, 4)}, policy, 2).placements["x"].sizes()) == sorted(sizes)


@pytest.mark.parametrize("devices", [2, 3, 5])
def test_a_split_of_another_dimension_takes_one_all_to_all(devices):
    policy = {"a": mb.split(0), "b": mb.split(1)}
    plan = planned(lambda o, w, a, b: a * b, dict.fromkeys("ab", (7, 4, 3)), policy, devices)
    assert [(step.kind, step.whole.shape) for step in plan.collectives] == [("all_to_all", (7 * 4 * 3,))]


def test_a_mirrored_op_computes_only_the_rows_that_its_users_read():
    def gated(o, w, x, y):
        return o.tanh(x @ w["w"].T) * y

    plan = planned(gated, {"x": (12, 4), "y": (12, 5)}, {"y": mb.split(0, [6, 2, 4])}, 3, {"w": (5, 4)})
    np.testing.assert_allclose(shares_of_work(plan), [6 / 12, 2 / 12, 4 / 12])
    assert not plan.collectives


def test_a_sum_is_scattered_if_only_its_parts_are_read_further_on():
    def gated(o, w, x, y):
        return o.tanh(x @ w["w"].T) * y

    plan = planned(gated, {"x": (12, 4), "y": (12, 5)}, {"w": mb.split(1), "y": mb.split(0)}, 2, {"w": (5, 4)})
    assert kinds(plan) == {"reduce_scatter": 1}


@pytest.mark.parametrize(("policy", "moves"), [("time", {}), ({"x": mb.split(0)}, {"halo_exchange": 3})])
def test_every_sliding_op_has_a_halo_that_is_recomputed_or_exchanged(policy, moves):
    def sliding(o, w, x):
        h = o.conv1d(x, w["w"], padding=[(2, 0)], channels_last=True)
        return o.max_pool2d(o.attention(h, h, h, causal=True, window=4)[None], (3, 1), 1)[0]

    plan = planned(sliding, {"x": (90, 4)}, policy, 3, {"w": (4, 3, 4)})
    assert kinds(plan) == moves
    np.testing.assert_allclose(shares_of_work(plan), 1 / 3, atol=0.03)
