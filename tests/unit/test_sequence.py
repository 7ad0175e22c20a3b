"""The `sequence` preset finds the tokens, and moves only what attention needs. The results are checked in NumPy."""

from collections import Counter

import numpy as np
import pytest
import reference_ops
from support import kinds, plan_of, relative_error

import meta_backend as mb
from meta_backend.sharding.program import Compute
from meta_backend.sharding.simulate import simulate

DEPTH = 4
AROUND_ATTENTION = Counter(all_to_all=4)
KEYS_AND_VALUES = Counter(all_gather=2)


class Seeded(dict):
    """Weights that come into being when the reference first asks for them."""

    def of(self, name, *shape):
        rng = np.random.default_rng(len(self))
        return self.setdefault(name, (rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32))


class Traced:
    def __init__(self, weights):
        self.of = lambda name, *shape: weights[name]


def planned(model, shapes, grid, policy="sequence"):
    """The plan, once it has given the reference's answer."""
    rng, weights = np.random.default_rng(0), Seeded()
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    expected = model(reference_ops, weights, **inputs)
    plan = plan_of(lambda w, **given: model(mb.ops, Traced(w), **given), weights, inputs, policy, grid)
    assert relative_error(simulate(plan, weights | inputs)[0], expected) < 1e-5
    if policy == "sequence":
        assert set(plan.weight_bytes()) == {sum(weight.nbytes for weight in weights.values())}
    return plan


def shares_of_work(plan):
    steps = ([step for step in program.steps if isinstance(step, Compute)] for program in plan.programs)
    flops = np.array([sum(node.flops for step in each for node in step.nodes) for each in steps])
    return flops / flops.sum()


def project(o, w, name, x, heads):
    return o.linear(x, w.of(name, heads * DEPTH, x.shape[-1])).reshape(*x.shape[:2], heads, DEPTH).swapaxes(1, 2)


def finish(o, w, name, x, attended):
    h = attended.swapaxes(1, 2).reshape(*x.shape[:2], -1)
    return o.tanh(x + o.linear(h, w.of(f"{name}.out", x.shape[-1], h.shape[-1])))


def layer(o, w, name, x, heads=4, key_heads=None, context=None, rotate=lambda x: x, **options):
    context = x if context is None else context
    k, v = (project(o, w, f"{name}.{part}", context, key_heads or heads) for part in "kv")
    return finish(o, w, name, x, o.attention(rotate(project(o, w, f"{name}.q", x, heads)), rotate(k), v, **options))


def stack(o, w, x, **options):
    return layer(o, w, "second", layer(o, w, "first", x, **options), **options)


@pytest.mark.parametrize(
    ("heads", "key_heads", "tokens", "devices", "moves"),
    [
        (4, 4, 12, 2, AROUND_ATTENTION),
        (4, 4, 13, 4, AROUND_ATTENTION),
        (7, 7, 23, 3, AROUND_ATTENTION),
        (8, 4, 12, 4, AROUND_ATTENTION),
        (6, 6, 2, 3, AROUND_ATTENTION),
        (8, 2, 12, 2, KEYS_AND_VALUES),
        (4, 1, 12, 3, KEYS_AND_VALUES),
        (2, 2, 13, 5, KEYS_AND_VALUES),
        (3, 3, 12, 2, KEYS_AND_VALUES),
        (1, 1, 2, 3, Counter(halo_exchange=2)),
        (4, 4, 1, 2, Counter()),
    ],
)
def test_any_count_of_heads_and_tokens(heads, key_heads, tokens, devices, moves):
    plan = planned(lambda o, w, x: stack(o, w, x, heads=heads, key_heads=key_heads), {"x": (2, tokens, 8)}, devices)
    assert kinds(plan) == moves + moves


@pytest.mark.parametrize(("devices", "moves"), [(2, Counter(halo_exchange=2)), (4, AROUND_ATTENTION)])
def test_short_causal_attention_may_send_its_keys_only_forwards(devices, moves):
    assert kinds(planned(lambda o, w, x: stack(o, w, x, causal=True), {"x": (2, 12, 8)}, devices)) == moves + moves


@pytest.mark.parametrize(("heads", "moves"), [(4, AROUND_ATTENTION), (1, KEYS_AND_VALUES)])
def test_long_causal_attention_is_shared_equally(heads, moves):
    plan = planned(lambda o, w, x: stack(o, w, x, heads=heads, causal=True), {"x": (1, 260, 4)}, 2)
    assert kinds(plan) == moves + moves
    np.testing.assert_allclose(shares_of_work(plan), 0.5, atol=0.002)


def vit(o, w, x):
    patches = o.conv2d(x, w.of("patch", 8, 3, 2, 2), None, 2).reshape(2, 8, -1).swapaxes(1, 2)
    tokens = o.concatenate([o.broadcast_to(w.of("class", 1, 1, 8), (2, 1, 8)), patches], 1)
    return o.linear(stack(o, w, tokens + w.of("positions", 1, 36, 8), heads=6)[:, 0], w.of("classes", 3, 8))


def whisper(o, w, x):
    h = o.gelu(o.conv1d(x, w.of("first", 8, 3, 3), None, 1, 1))
    return stack(o, w, o.conv1d(h, w.of("second", 8, 8, 3), None, 2, 1).swapaxes(1, 2), heads=6)


def flux(o, w, text, image, angles):
    """Two double-stream blocks, which join their tokens for attention only."""
    streams = {"text": text, "image": image}
    for block in "12":
        q, k, v = (
            o.concatenate([project(o, w, f"{block}.{name}.{part}", x, 6) for name, x in streams.items()], 2)
            for part in "qkv"
        )
        attended = o.attention(*(o.rope(each, o.cos(angles), o.sin(angles), True) for each in (q, k)), v)
        parts = zip(streams.items(), o.split(attended, [text.shape[1]], 2), strict=True)
        streams = {name: finish(o, w, f"{block}.{name}", x, own) for (name, x), own in parts}
    return o.concatenate(list(streams.values()), 1)[:, text.shape[1] :]


def masked(o, w, x, padding, scores):
    return stack(o, w, x, heads=6, mask=o.where(padding > -1, 0, -np.inf)[:, None, None, :] + scores)


def gpt2(o, w, x):
    """Its products see the tokens of all sequences as one dimension."""
    for name in "12":
        packed = (x.reshape(-1, 8) @ w.of(f"{name}.qkv", 8, 72)).reshape(3, 12, 72)
        q, k, v = (each.reshape(3, 12, 6, DEPTH).swapaxes(1, 2) for each in o.split(packed, 3, -1))
        attended = o.attention(q, k, v, np.where(np.tri(12), 0, -np.inf)).swapaxes(1, 2).reshape(-1, 24)
        x = x + (attended @ w.of(f"{name}.out", 24, 8)).reshape(x.shape)
    return x


@pytest.mark.parametrize("devices", [2, 3])
@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (vit, {"x": (2, 3, 10, 14)}),
        (whisper, {"x": (1, 3, 72)}),
        (flux, {"text": (1, 7, 8), "image": (1, 29, 8), "angles": (36, 2)}),
        (masked, {"x": (2, 12, 8), "padding": (2, 12), "scores": (6, 12, 12)}),
        (gpt2, {"x": (3, 12, 8)}),
    ],
)
def test_tokens_are_found_wherever_they_come_from(model, shapes, devices):
    plan = planned(model, shapes, devices)
    assert kinds(plan) == AROUND_ATTENTION + AROUND_ATTENTION
    np.testing.assert_allclose(shares_of_work(plan), 1 / devices, atol=0.02)


def test_the_rows_of_a_unet_are_its_tokens():
    def unet(o, w, x):
        h = o.group_norm(o.conv2d(x, w.of("in", 8, 3, 3, 3), None, 1, 1), 2)
        h = layer(o, w, "middle", h.reshape(2, 8, -1).swapaxes(1, 2), heads=3).swapaxes(1, 2).reshape(h.shape)
        return o.conv2d(h, w.of("out", 3, 8, 3, 3), None, 1, 1)

    plan = planned(unet, {"x": (2, 3, 8, 5)}, 3)
    assert kinds(plan) == AROUND_ATTENTION + Counter(all_reduce=2, halo_exchange=1)
    assert plan.outputs[0][1].sizes() == (3, 3, 2)


def test_convolutions_even_out_the_rows_after_upsampling():
    def upsampled(o, w, x):
        return convolutions(o, w, o.upsample(o.conv2d(x, w.of("coarse", 3, 3, 1, 1)), (3, 1)))

    assert planned(upsampled, {"x": (1, 3, 4, 5)}, 3).outputs[0][1].sizes() == (4, 4, 4)


@pytest.mark.parametrize(("keys", "moves"), [(5, Counter()), (40, AROUND_ATTENTION)])
def test_only_a_long_context_is_shared_out(keys, moves):
    plan = planned(lambda o, w, x, y: layer(o, w, "cross", x, context=y), {"x": (1, 12, 8), "y": (1, keys, 6)}, 4)
    assert kinds(plan) == moves


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        ({"lengths": [9, 12, 19]}, Counter()),
        ({"lengths": [17, 6, 17]}, Counter(halo_exchange=2)),
        ({"lengths": [40]}, AROUND_ATTENTION),
        ({"window": 3}, Counter(halo_exchange=2)),
    ],
)
def test_packed_sequences_and_windows_move_only_the_keys_that_cross_a_cut(options, moves):
    assert kinds(planned(lambda o, w, x: layer(o, w, "only", x, **options), {"x": (1, 40, 8)}, 2)) == moves


def test_key_heads_move_before_they_are_repeated():
    def model(o, w, x):
        k, v = (project(o, w, part, x, 2)[:, :, None] for part in "kv")
        k, v = (o.broadcast_to(each, (1, 2, 4, 12, DEPTH)).reshape(1, 8, 12, DEPTH) for each in (k, v))
        return o.attention(project(o, w, "q", x, 8), k, v)

    moves = [(step.kind, step.whole.shape) for step in planned(model, {"x": (1, 12, 8)}, 2).collectives]
    assert moves == [("all_gather", (1, 12, 2, DEPTH))] * 2


@pytest.mark.parametrize(
    ("policy", "moves"),
    [
        (("batch", "sequence"), AROUND_ATTENTION),
        (("tensor", "sequence"), AROUND_ATTENTION + Counter(all_reduce=1)),
        (("sequence", "tensor"), KEYS_AND_VALUES + Counter(all_reduce=1)),
        (("sequence", "batch"), KEYS_AND_VALUES),
        (("sequence", "sequence"), None),
    ],
)
def test_it_works_on_either_axis_of_a_grid(policy, moves):
    plan = planned(lambda o, w, x: layer(o, w, "only", x), {"x": (2, 12, 8)}, (2, 2), policy)
    assert moves is None or kinds(plan) == moves
    np.testing.assert_allclose(shares_of_work(plan), 0.25)


def test_a_policy_file_can_name_it(tmp_path):
    def moves(text, grid):
        (path := tmp_path / "policy.toml").write_text(f"version = 1\n{text}")
        return kinds(planned(lambda o, w, x: layer(o, w, "only", x), {"x": (2, 12, 8)}, grid, path))

    assert moves("preset = 'sequence'", 2) == moves("preset = ['batch', 'sequence']", (2, 2)) == AROUND_ATTENTION
    with pytest.raises(mb.PolicyError, match=r"has the preset 'sequenze'; give one of .*sequence"):
        moves("preset = 'sequenze'", 2)
    with pytest.raises(mb.PolicyError, match="both a preset and 'tensors'"):
        moves("preset = 'sequence'\n[tensors]", 2)


def mlp(o, w, x):
    return o.linear(o.relu(o.linear(x, w.of("up", 16, 8))), w.of("down", 8, 16))


def convolutions(o, w, x):
    return o.conv2d(o.relu(o.conv2d(x, w.of("first", 4, 3, 3, 3), None, 1, 1)), w.of("second", 4, 4, 3, 3), None, 1, 1)


@pytest.mark.parametrize(
    ("model", "shape", "moves"), [(mlp, (2, 12, 8), {}), (convolutions, (1, 3, 12, 5), {"halo_exchange": 1})]
)
def test_without_attention_it_shares_out_rows(model, shape, moves):
    plan = planned(model, {"x": shape}, 3)
    assert kinds(plan) == moves
    np.testing.assert_allclose(shares_of_work(plan), 1 / 3)
