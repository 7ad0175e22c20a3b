import numpy as np
import pytest

import meta_backend as mb
from meta_backend.ir.dtypes import F32, WEIGHT_TYPES, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition

WEIGHTS = {"block.up": TensorType((96, 64), F32), "block.down": TensorType((10, 96), WEIGHT_TYPES["Q8_0"])}


def placements(policy, devices=2):
    def mlp(w, x):
        return mb.ops.linear(mb.ops.relu(mb.ops.linear(x, w["block.up"])), w["block.down"])

    graph, _ = trace(mlp, WEIGHTS, {"x": TensorType((5, 64), F32)})
    return partition(graph, Layout.of(policy, WEIGHTS, ["x"], devices)).placements


def test_split_function_is_told_of_tensors_in_ggmls_terms():
    seen = {}

    def policy(tensor_info, n_devs):
        seen[tensor_info.name] = (tensor_info.type, tensor_info.ne, tensor_info.op, tensor_info.flags, n_devs)
        return mb.SplitState(axis=10)

    placements(policy, 3)
    assert seen == {
        "block.up": (0, (64, 96, 1, 1), 0, 0, 3),
        "block.down": (8, (96, 10, 1, 1), 0, 0, 3),
        "x": (0, (64, 5, 1, 1), 0, 1, 3),
    }


@pytest.mark.parametrize(
    ("answer", "dim", "ranges"),
    [
        (mb.SplitState(axis=1, ne=[40, 56], n_segments=1), 0, ((0, 40),)),
        ({"axis": 0, "ne": [np.int64(64), 0, 0, 0], "n_segments": 1}, 1, ((0, 64),)),
        ({"axis": 1, "ne": [30, 18, 8, 16], "n_segments": 2, "nr": [1, 2]}, 0, ((0, 30), (48, 56), (72, 80))),
        ({"axis": 2, "ne": [0, 1], "n_segments": 1}, 0, ()),
        (mb.split(-1), 1, ((0, 32),)),
        (mb.split(0, ratios=[3, 1]), 0, ((0, 72),)),
        (mb.split(0, sizes=np.array([1, 95])), 0, ((0, 1),)),
    ],
)
def test_what_the_first_device_holds(answer, dim, ranges):
    placement = placements(lambda info, n: answer if info.name == "block.up" else mb.MIRRORED)["block.up"]
    assert (placement.dim, placement.ranges(0)) == (dim, ranges)


@pytest.mark.parametrize("policy", ["tensor", {"*up": mb.split(0), "*down": mb.split(1)}])
def test_a_blocks_grain_flows_back_to_the_matmul_before(policy):
    found = placements(policy)
    assert found["block.down"].sizes() == found["block.up"].sizes() == (64, 32)


def test_exact_names_win_then_earlier_globs_and_the_rest_is_mirrored():
    found = placements({"block.*": mb.split(0), "*.down": mb.split(1), "block.up": mb.MIRRORED})
    assert (found["block.down"].dim, found["block.up"], found["x"]) == (0, mb.MIRRORED, mb.MIRRORED)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"*.dwn": mb.split(0)}, r"'\*.dwn' matches no .* nearest name is 'block.down'"),
        ({"*up": mb.split(0, [50, 50])}, r"'block.up'.*add up to 100, not 96.*\[48, 48\]"),
        ({"*up": mb.split(0, [0, 0])}, r"add up to 0, not 96.*\[48, 48\]"),
        ({"*down": mb.split(1, [50, 46])}, r"'block.down'.*cut at 50, inside a Q8_0 block of 32.*\[64, 32\]"),
        ({"x": mb.split(0, [2, 2])}, r"'x'.*add up to 4, not 5"),
        ({"*up": mb.split(2)}, r"'block.up'.*no dim 2.*split\(1\)"),
        ({"*up": mb.split(0, ratios=[1, 1, 1])}, "'block.up': 3 ratios for 2 devices"),
        ({"*up": {"axis": 11}}, "'block.up'.*axis.*10 for MIRRORED"),
        ({"*up": {"axis": 0, "ne": [64]}}, "'block.up': ne has 1 sizes.*needs 2"),
        ({"*up": {"axis": 0, "ne": [-1, 65]}}, "'block.up'.*ne.0"),
        ({"*up": {"axis": 0, "ne": [32, 32], "nr": [0]}}, "'block.up': nr"),
        ({"*up": {"axis": 3, "ne": [1, 1]}}, "'block.up' has size 1 along axis 3"),
        (lambda info, n: None, "gave None for 'block.up'"),
        ("tensors", "did you mean 'tensor'"),
        (3, "a policy is"),
    ],
)
def test_a_bad_policy_names_the_tensor_and_the_fix(policy, message):
    with pytest.raises(mb.PolicyError, match=message):
        placements(policy)


@pytest.mark.parametrize(
    "arguments",
    [("0",), (0, [1], [1]), (0, [1.5, 2]), (0, 4), (0, None, [0, 0]), (0, None, [1, float("nan")]), (0, None, [-1, 2])],
)
def test_bad_split_arguments(arguments):
    with pytest.raises(mb.PolicyError, match="split: "):
        mb.split(*arguments)


def test_version_1_policy_file(tmp_path):
    text = 'version = 1\n[tensors]\n"*.up" = { dim = 0, ratios = [1, 2] }\n"*.down" = { dim = 0, sizes = [3, 7] }\n'
    (tmp_path / "p.toml").write_text(text + 'x = "mirrored"\n', encoding="utf-8-sig", newline="\r\n")
    found = placements(tmp_path / "p.toml")
    assert (found["block.up"].sizes(), found["block.down"].sizes(), found["x"]) == ((32, 64), (3, 7), mb.MIRRORED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tensors]", "add `version = 1`"),
        ("version = 2\n[tensors]", "has version 2"),
        ("version = 1\n[tensor]", "unknown key 'tensor'"),
        ("version = 1\n[tensors]\nx = { axis = 0 }", "'x' is invalid.*dim"),
        ("version = ", "as UTF-8 TOML"),
    ],
)
def test_bad_policy_file(tmp_path, text, message):
    (tmp_path / "p.toml").write_text(text)
    with pytest.raises(mb.PolicyError, match=message):
        placements(str(tmp_path / "p.toml"))
