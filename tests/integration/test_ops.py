"""Every op, under every placement of its operands."""

import numpy as np
import pytest
import reference_ops
import value_checks
from op_cases import CASES, Case
from support import kinds, plan_of, relative_error

import meta_backend as mb
from meta_backend.compat.ggml import gg
from meta_backend.sharding.simulate import simulate

o = mb.ops


def test_every_public_op_has_a_case():
    assert set(o.__all__) <= {name.split()[0] for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_every_placement_in_numpy(name):
    case = Case(name)
    for placements in case.every_policy():
        function, weights, policy = case.program(placements)
        case.check(simulate(plan_of(function, weights, {}, policy, 3), weights)[0], placements)


@pytest.mark.parametrize("name", CASES)
def test_each_placement_of_each_operand_on_actors(meshes, name):
    case = Case(name)
    choices = list(map(case.placements, range(len(case.shapes))))
    for turn in range(max(map(len, choices))):
        placements = [each[turn % len(each)] for each in choices]
        case.check(meshes(3).compile(*case.program(placements))(), placements)


def test_threads_share_out_every_op():
    with mb.Mesh("cpu", threads=3, executor="inline") as mesh:
        for case in map(Case, CASES):
            case.check(mesh.compile(*case.program([mb.MIRRORED] * len(case.shapes)))(), case.call)
        # More pixels and taps than one piece of patches holds.
        rng = np.random.default_rng(0)
        x, w = rng.standard_normal((2, 96, 31, 33)), rng.standard_normal((6, 48, 3, 3))
        for filters, groups in ((w, 2), (w.reshape(3, 96, 3, 3), 1), (w.reshape(27, 96, 1, 1), 1)):
            run = mesh.compile(lambda w, x, groups=groups: o.conv2d(x, w["w"], groups=groups), {"w": filters})
            assert relative_error(run(x), reference_ops.conv2d(x, filters, groups=groups)) < 1e-6


def test_what_is_not_a_number_stays_so(meshes):
    x = np.array([[np.nan, 1, -np.inf], [0, np.inf, -1], [-np.inf] * 3], np.float32)

    def extremes(ops, x):
        return ops.maximum(x, 0), ops.minimum(0, x), ops.max(x, 1), ops.min(x, 0), ops.where(x > 0, x, 5)

    run = meshes(2).compile(lambda w, x: extremes(o, x), {}, {"x": mb.split(1)})
    for found, expected in zip(run(x), extremes(np, x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_ids_can_be_moved_and_are_checked_where_they_are_used(meshes):
    rng = np.random.default_rng(0)
    weights, ids = (
        {"words": rng.normal(size=(9, 2, 3)), "kinds": rng.normal(size=(2, 2, 3))},
        np.array([[8, 1], [3, 0]]),
    )

    def look_up(w, ids):
        return w["words"][ids.T[0]] + w["kinds"][ids[:, 1]]

    run = meshes(2).compile(look_up, weights, {"ids": mb.split(0), "words": mb.split(0)})
    assert relative_error(run(ids), look_up(weights, ids)) < 1e-6
    with pytest.raises(mb.InputError, match="ids holds 2, but the table only has rows 0 to 1"):
        run(ids + [0, 1])  # noqa: RUF005


def test_a_row_split_moves_only_halos_and_statistics():
    def block(w, x):
        h = o.upsample(o.silu(o.group_norm(o.conv2d(x, w["a"], padding=1), 2)), 2)
        return o.pad(o.max_pool2d(h, 2), ((0, 0), (0, 0), (1, 1), (0, 0)))[:, :, 2:]

    plan = plan_of(block, {"a": np.ones((4, 4, 3, 3))}, {"x": np.ones((1, 4, 64, 64))}, "auto", 4)
    assert [step.whole.shape for step in plan.collectives] == [(6, 4, 1, 64), (1, 4), (1, 4)]


def test_the_largest_of_a_split_dimension_gathers_one_candidate_from_each_device():
    plan = plan_of(lambda w, x: x.max(1), {}, {"x": np.ones((5, 1000))}, {"x": mb.split(1)}, 4)
    assert [step.whole.shape for step in plan.collectives] == [(5, 4)]


def test_tensor_finds_the_heads_of_a_layer_in_numpys_style():
    def layer(w, x):
        q, k, v = ((x @ w[part]).reshape(10, 6, 8).swapaxes(0, 1) for part in "qkv")
        return o.layer_norm(x + o.attention(q, k, v).swapaxes(0, 1).reshape(10, 48) @ w["o"])

    plan = plan_of(layer, dict.fromkeys("qkvo", np.ones((48, 48))), {"x": np.ones((10, 48))}, "tensor", 4)
    assert kinds(plan) == {"all_reduce": 1}
    assert sorted(plan.placements["o"].sizes()) == [8, 8, 16, 16]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x @ x, r"matmul: shapes \(2, 3, 4, 5\) and \(2, 3, 4, 5\) do not fit"),
        (lambda x: x @ np.ones((2, 5, 1)), "leading dimensions that do not broadcast"),
        (lambda x: x - x.T, "subtract: shapes .* do not broadcast"),
        (lambda x: x.sum(4), "sum: shape .* has no dimension 4"),
        (lambda x: x.mean((1, -3)), "names a dimension twice"),
        (lambda x: x[:0].max(0), "dimension 0 of shape .* is empty"),
        (lambda x: x[2], "has no index 2"),
        (lambda x: x[0, 0, 0, 0, 0], "too many entries"),
        (lambda x: x[::0], "step cannot be zero"),
        (lambda x: x[0.5], "indices must be integers"),
        (lambda x: x[x > 0], "ids must be integers"),
        (lambda x: x[0, :, [1]], "index in two steps"),
        (lambda x: x.transpose(0, 1), "does not name each dimension"),
        (lambda x: o.concatenate([x, x.T]), "may differ only in dimension 0"),
        (lambda x: o.concatenate(x), "takes a list of tensors"),
        (lambda x: o.split(x, 2, 1), "cannot cut dimension 1"),
        (lambda x: o.pad(x, -1), "zero or more"),
        (lambda x: o.pad(x, 1, "mirror"), "the modes are"),
        (lambda x: o.conv2d(x, np.ones((1, 2, 3, 3))), r"must be \[batch, in, height, width\]"),
        (lambda x: o.conv2d(x, np.ones((1, 3, 5, 5))), "do not fit"),
        (lambda x: o.conv2d(x, np.ones((1, 3, 1, 1)), stride=0), "stride is 0"),
        (lambda x: o.conv2d(x, np.ones((1, 3, 1, 1)), np.ones(2)), "the bias has shape"),
        (lambda x: o.max_pool2d(x, 5), "do not fit"),
        (lambda x: o.upsample(x, 1.5), "whole numbers"),
        (lambda x: o.group_norm(x, 2), "in 2 equal groups"),
        (lambda x: o.attention(x, x.T, x), "attention: shapes"),
        (lambda x: o.attention(x, x, x, window=0), "window is 0"),
        (lambda x: o.attention(x, x, x, lengths=[1, 2]), "add up to the 4 queries"),
        (lambda x: o.attention(x, x, x, relative_bias=np.ones((4, 3))), r"must be \[2 \* reach \+ 1, 3\]"),
        (lambda x: o.attention(x, x, x, relative_embeddings=np.ones((3, 5))), "a pair of tables"),
        (lambda x: o.attention(x, x[:, :2], x[:, :2]), "leading dimensions that do not broadcast"),
        (lambda x: o.rope(x, np.ones(2), np.ones(2)), "the width must be even"),
        (lambda x: x.astype("int8"), "choose float32"),
        (lambda x: x.astype(int) @ x.swapaxes(2, 3), "holds integers.*astype"),
        (lambda x: o.pad(x.astype(int), 1, constant_values=0.5), "integers cannot be padded with 0.5"),
        (lambda x: x.squeeze(0), "does not have size 1"),
        (lambda x: o.expand_dims(x, 5), "has no dimension 5"),
        (lambda x: x.flatten(2, 1), "comes after end_dim"),
        (lambda x: x[:0].argmax(0), "must have 1 to"),
        (lambda x: o.einsum("abc->a", x), "does not fit an operand of 4"),
        (lambda x: o.einsum("abcd,dbca", x, x), "'d' has the sizes 5 and 2"),
        (lambda x: o.einsum("abcd->e", x), "must name dimensions of the operands"),
        (lambda x: o.einsum("ab,cd", x), "not an equation for 1 operands"),
        (lambda x: o.conv1d(x, np.ones((1, 3, 3))), r"must be \[batch, in, length\]"),
        (lambda x: o.conv3d(x[None], np.ones((1, 2, 1, 1, 1)), stride=(1, 1)), "one or three whole numbers"),
        (lambda x: o.conv_transpose2d(x, np.ones((1, 3, 1, 1))), r"and \[in, out / groups, height, width\]"),
        (lambda x: o.conv_transpose2d(x, np.ones((3, 1, 1, 1)), padding=2), "leaves nothing"),
        (lambda x: np.asarray(x), "no data to give to NumPy"),
    ],
)
def test_a_mistake_is_named_with_the_users_line(mistake, message):
    with pytest.raises(mb.InputError, match=message) as raised:
        plan_of(lambda w, x: mistake(x), {}, {"x": np.ones((2, 3, 4, 5))}, "mirrored", 1)
    assert f"test_ops.py:{mistake.__code__.co_firstlineno}: (lambda x: " in str(raised.value)


@pytest.mark.parametrize("grid", [2, 3, (2, 2)], ids=str)
def test_all_to_all_and_halos_in_every_type(meshes, grid):
    value_checks.check_exchanges(meshes(grid))


def test_long_attention(meshes):
    value_checks.check_long_attention(meshes(3), {"q": mb.split(1)})
    with mb.Mesh("cpu", threads=3, executor="inline") as mesh:
        value_checks.check_long_attention(mesh)


def test_constants_are_uploaded_once(meshes, monkeypatch):
    table = np.arange(5000.0)
    run = meshes(1).compile(lambda w, x: x * table, {})
    run(1.0)
    sizes, upload = [], gg.backend_tensor_set
    monkeypatch.setattr(gg, "backend_tensor_set", lambda *arguments: sizes.append(arguments[-1]) or upload(*arguments))
    np.testing.assert_array_equal(run(2.0), 2 * table)
    assert sizes == [4]
