"""Plans, run in numpy."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import kinds, plan_of, relative_error, save_seeded_t5, transformers_encoder, transformers_states

import meta_backend as mb
from meta_backend.sharding.planning import partition
from meta_backend.sharding.simulate import simulate
from meta_backend.tasks.encoder_spec import EncoderSpec


def mlp(w, x):
    return mb.ops.linear(mb.ops.relu(mb.ops.linear(x, w["up"])), w["down"], w["bias"])


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("mirrored", {}),
        ("batch", {}),
        ("tensor", {"all_reduce": 1}),
        ({"up": mb.split(0), "down": mb.split(1)}, {"all_reduce": 1}),
        ({"up": mb.split(0), "down": mb.split(0)}, {"all_gather": 1}),
        ({"up": mb.split(0, [5, 7]), "down": mb.split(1)}, {"halo_exchange": 1, "all_reduce": 1}),
    ],
)
def test_collectives_of_an_mlp(policy, expected):
    weights = {"up": np.ones((12, 4)), "down": np.ones((4, 12)), "bias": np.ones(4)}
    assert kinds(plan_of(mlp, weights, {"x": np.ones((6, 4))}, policy, 2)) == expected


def test_two_partial_sums_are_added_before_one_reduction():
    def both(w, x):
        return mb.ops.linear(x, w["a"]) + mb.ops.linear(x, w["b"])

    plan = plan_of(both, {"a": np.ones((3, 4)), "b": np.ones((3, 4))}, {"x": np.ones((2, 4))}, mb.split(1), 2)
    assert kinds(plan) == {"all_reduce": 1}


@pytest.mark.parametrize("devices", [2, 3, 8, 64])
def test_tensor_costs_t5_two_reductions_a_layer(small, devices):
    spec = EncoderSpec(small)
    plan = partition(spec.trace([256])[0], spec.layout("tensor", devices))
    reductions = [step.label.split(".")[-2] for step in plan.collectives if step.kind != "all_gather"]
    assert reductions == ["shared"] + ["o", "wo"] * 8
    assert kinds(plan)["all_gather"] == (0 if devices == 2 else 16)


@pytest.mark.parametrize("devices", [2, 3, 5, 8])
def test_tensor_gives_each_device_an_equal_share(small, devices):
    spec = EncoderSpec(small)
    graph, _ = spec.trace([8])
    held = partition(graph, spec.layout("tensor", devices)).weight_bytes()
    one_head = 8 * 4 * 64 * 512 * 4
    assert max(held) - min(held) < (one_head * 1.01 if 6 % devices else 0.005 * max(held))
    assert sum(held) < 1.005 * sum(value.nbytes for value in graph.weights.values())


def test_batch_cuts_between_sequences_and_needs_no_collective(small):
    spec = EncoderSpec(small)
    plan = partition(spec.trace([10, 30, 25, 7])[0], spec.layout("batch", 2))
    assert plan.placements["input_ids"].sizes() == (40, 32)
    assert not plan.collectives


@pytest.mark.parametrize(("heads", "shares"), [(4, (2, 1, 1)), (64, (22, 21, 21))])
def test_heads_stay_whole(tmp_path, heads, shares):
    spec = EncoderSpec(save_seeded_t5(tmp_path, num_heads=heads))
    placements = partition(spec.trace([5])[0], spec.layout("tensor", 3)).placements
    prefix = "encoder.block.0.layer.0.SelfAttention"
    assert placements[f"{prefix}.relative_attention_bias.weight"].sizes() == shares
    assert {placements[f"{prefix}.{part}.weight"].sizes() for part in "qkvo"} == {tuple(8 * n for n in shares)}


def test_t5_is_right_under_random_policies(tmp_path):
    spec, tensors = EncoderSpec(save_seeded_t5(tmp_path)), load_file(tmp_path / "model.safetensors")
    rng, lengths = np.random.default_rng(0), [5, 9, 3]
    tensors |= {"input_ids": rng.integers(96, size=sum(lengths)), "key_mask": np.zeros(sum(lengths))}
    reference = transformers_encoder(tmp_path)
    rows = np.split(tensors["input_ids"], np.cumsum(lengths)[:-1])
    expected = np.concatenate([transformers_states(reference, ids[None])[0] for ids in rows])

    def anyhow(info, devices):
        axis = int(rng.choice([0, 1, 10]))
        return {"axis": axis, "ne": rng.multinomial(info.ne[axis % 10], np.ones(devices) / devices).tolist()}

    for devices in [2, 3, 5, 9] * 8:
        (found,) = simulate(partition(spec.trace(lengths)[0], spec.layout(anyhow, devices)), tensors)
        assert relative_error(found, expected) < 1e-5
