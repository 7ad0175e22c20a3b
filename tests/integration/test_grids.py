"""Policies that place tensors along each axis of a device grid."""

import numpy as np
import pytest
from support import kinds, plan_of, relative_error, transformers_encoder, transformers_states

import meta_backend as mb
from meta_backend.sharding.planning import partition, partition_and_fix
from meta_backend.tasks.encoder_spec import EncoderSpec

ROWS, COLUMNS, BOTH = (mb.split(0), mb.MIRRORED), (mb.MIRRORED, mb.split(1)), (mb.split(0), mb.split(1))
MATRICES = {"a": np.ones((5, 7)), "b": np.ones((7, 20)), "c": np.ones((5, 20))}


def sgemm(w, a, b, c):
    return 2 * (a @ b) + 3 * c


def test_a_matmul_tiles_in_two_dimensions_with_no_exchange():
    plan = plan_of(sgemm, {}, MATRICES, {"a": ROWS, "b": COLUMNS, "c": BOTH}, (2, 6))
    assert not plan.collectives
    assert [program.outputs[0].shape for program in plan.programs] == [
        (r, c) for r in (3, 2) for c in (4, 4, 3, 3, 3, 3)
    ]


def test_a_sum_is_settled_within_each_row_of_the_grid():
    plan = plan_of(sgemm, {}, MATRICES, {"a": BOTH, "b": (mb.MIRRORED, mb.split(0))}, (2, 3))
    groups = [[step.group for step in program.steps if hasattr(step, "group")] for program in plan.programs]
    assert groups == [[(0, 1, 2)]] * 3 + [[(3, 4, 5)]] * 3


def test_a_one_axis_policy_sees_all_the_devices_in_a_row(meshes):
    def split_fn(info, devices):
        return {"axis": 1, "ne": [2] + [1] * (devices - 1)} if info.name == "a" else mb.MIRRORED

    run = meshes((2, 2)).compile(sgemm, {}, split_fn)
    assert (run(**MATRICES) == 17).all()
    assert str(run.explain()).startswith("4 devices\n")


def test_batch_and_tensor_combine(small):
    spec = EncoderSpec(small)
    layout = spec.layout(("batch", "tensor"), (2, 3))
    _, layout = partition_and_fix(spec.trace([9])[0], layout)  # one row of the grid has nothing to do
    plan = partition(spec.trace([9, 12])[0], layout)
    assert kinds(plan) == {"all_reduce": 17}
    assert [program.inputs["input_ids"].shape for program in plan.programs] == [(9,)] * 3 + [(12,)] * 3
    assert plan.weight_bytes()[:3] == plan.weight_bytes()[3:]


@pytest.mark.parametrize("policy", [("batch", "tensor"), "file"], ids=str)
def test_t5_on_a_grid_equals_transformers(meshes, small, tmp_path, policy):
    if policy == "file":
        (policy := tmp_path / "policy.toml").write_text(
            'version = 1\n[tensors]\n"*.wi_?.weight" = [{ dim = 0 }, { dim = 1 }]\n"*.wo.weight" = { dim = 1 }\n'
            '"shared.weight" = [{ dim = 0 }, { dim = 0 }]\n"input_ids" = ["mirrored", { dim = 0 }]'
        )
    encoder, ids = mb.load(small, meshes((2, 2)), policy), np.random.default_rng(0).integers(32000, size=(3, 11))
    for rows in (ids[:1], ids):
        expected = transformers_states(transformers_encoder(small), rows)
        assert relative_error(encoder.encode(input_ids=rows).last_hidden_state, expected) < 1e-5


@pytest.mark.parametrize(
    ("policy", "grid", "message"),
    [
        ({"a": BOTH}, 4, r"the placement of 'a' has 2 entries, but the mesh's grid is \(4,\)"),
        (("batch",), (2, 2), "the policy has 1 entries"),
        (("tensor", "time"), (2, 2), "put it first"),
        ({"a": (mb.MIRRORED, mb.split(0, [1, 1, 1, 2]))}, (2, 2), "4 sizes for 2 devices"),
        ({"a": BOTH, "b": mb.split(0, [1, 2, 2, 2])}, (2, 2), "give it one placement for each axis"),
    ],
)
def test_a_policy_must_fit_the_grid(policy, grid, message):
    with pytest.raises(mb.PolicyError, match=message):
        plan_of(sgemm, {}, MATRICES, policy, grid)


@pytest.mark.parametrize("grid", [(2, 3), (4.0,), 4, (), (-2, -2), (1, 1, 2, 2)], ids=str)
def test_a_grid_must_fit_the_devices(grid):
    with pytest.raises(mb.InputError, match="whose product is the 4 devices"):
        mb.Mesh("4xcpu", grid=grid)
