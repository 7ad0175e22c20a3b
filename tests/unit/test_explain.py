import re
from xml.etree import ElementTree

import numpy as np
import pytest
from support import plan_of

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.sharding.explain.plan_summary import disagreements

SVG = "{http://www.w3.org/2000/svg}"


def layers(w, x):
    for layer in range(3):
        x = mb.ops.rms_norm(x + mb.ops.relu(x @ w[f"blk.{layer}.up"].T) @ w[f"blk.{layer}.down"].T)
    return x


WEIGHTS = {
    f"blk.{i}.{name}": np.zeros(shape) for i in range(3) for name, shape in [("up", (512, 64)), ("down", (64, 512))]
}


def test_the_text_shows_blocks_and_moves(meshes):
    def product(w, x):
        return x @ w["<w>"] + w["bias"]

    policy = {"x": (mb.split(0), mb.split(1, [1, 3])), "<w>": (mb.MIRRORED, mb.split(0, [1, 3]))}
    run = meshes((2, 2)).compile(product, {"<w>": np.ones((4, 6)), "bias": np.ones(6)}, policy)
    with pytest.raises(mb.InputError, match="call the function first"):
        run.explain()
    explanation = run.explain(np.ones((5, 4)))
    assert str(explanation) == TEXT
    picture = ElementTree.fromstring(explanation._repr_svg_())
    assert [tip.text for tip in picture.iter(f"{SVG}title")] == [
        "on 0",
        "on 1",
        "on 2",
        "on 3",
        "on 0,2",
        "on 1,3",
        "on 0",
        "on 2",
    ]
    assert "<w>" in [text.text for text in picture.iter(f"{SVG}text")]


TEXT = """\
4 devices in a 2 x 2 grid
Weights on 0 (cpu): 48 bytes, 1 (cpu): 96 bytes, 2 (cpu): 48 bytes, 3 (cpu): 96 bytes

x: 5 x 4; dim 0 down, dim 1 across
┌─────┬──────┬──────┐
│     │ 0:1  │ 1:4  │
├─────┼──────┼──────┤
│ 0:3 │ on 0 │ on 1 │
├─────┼──────┼──────┤
│ 3:5 │ on 2 │ on 3 │
└─────┴──────┴──────┘
<w>: 4 x 6; dim 0 down, dim 1 across
┌─────┬────────┐
│     │ 0:6    │
├─────┼────────┤
│ 0:1 │ on 0,2 │
├─────┼────────┤
│ 1:4 │ on 1,3 │
└─────┴────────┘
the result: 5 x 6; dim 0 down, dim 1 across
┌─────┬──────┐
│     │ 0:6  │
├─────┼──────┤
│ 0:3 │ on 0 │
├─────┼──────┤
│ 3:5 │ on 2 │
└─────┴──────┘
Mirrored: bias.
Moves: 1, of 72 bytes in each call.
move                   after   times   each       why
────────────────────────────────────────────────────────────────────────────────────────────────────────────
all_reduce on axis 1   <w>     1       72 bytes   each device has one term of a sum, and add needs the total"""


def test_a_reshard_in_every_layer_names_the_two_tensors(meshes):
    run = meshes(2).compile(layers, WEIGHTS, {"*.up": mb.split(0)})
    wanted = r"3 gathers, .* 'blk.0.up' is split along dim 0 but 'blk.0.down' is mirrored"
    with pytest.warns(UserWarning, match=wanted) as caught:
        text = " ".join(str(run.explain(np.ones((256, 64)))).split())
        run.explain(np.ones((512, 64)))
    assert [warning.filename for warning in caught] == [__file__]
    assert "blk.{0..2}.up is split along dim 0, but blk.{0..2}.down is mirrored" in text


@pytest.mark.parametrize("devices", [2, 4])
def test_tensors_that_agree_get_no_warning(devices):
    plan = plan_of(layers, WEIGHTS, {"x": np.ones((2048, 64))}, {"*.up": mb.split(0), "*.down": mb.split(1)}, devices)
    small = plan_of(layers, WEIGHTS, {"x": np.ones((8, 64))}, {"*.up": mb.split(0)}, devices)
    assert not disagreements(plan)
    assert not disagreements(small)
    assert plan.collectives
    assert small.collectives


def test_the_command_draws_a_grid_and_warns(small, tmp_path, capsys):
    (policy := tmp_path / "policy.toml").write_text('version = 1\n[tensors]\n"*.wi_?.weight" = { dim = 0 }')
    options = ["--devices", "4xcpu", "--grid", "2x2", "--policy", f"batch,{policy}", "--batch", "2"]
    assert main(["plan", str(small), *options, "--svg", str(tmp_path / "plan.svg")]) == 0
    printed = capsys.readouterr()
    assert "mirrored; then split dim 0: 2 x 512" in printed.out
    assert re.search(r"warning: .*wi_.\.weight' is split along dim 0 but .*wo\.weight' is mirrored", printed.err)
    tips = [tip.text for tip in ElementTree.parse(tmp_path / "plan.svg").iter(f"{SVG}title")]
    assert tips[:2] + tips[4:6] == ["on 0,1", "on 2,3", "on 0,2", "on 1,3"]
