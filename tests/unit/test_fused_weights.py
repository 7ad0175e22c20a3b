"""`tensor` and `heads` cut a fused weight by segments, however a model unpacks it."""

import numpy as np
import pytest
import reference_ops
from support import kinds, plan_of, relative_error

import meta_backend as mb
from meta_backend.ir.graph import Role
from meta_backend.ir.primitives import Transpose
from meta_backend.sharding.program import Compute
from meta_backend.sharding.simulate import simulate

BATCH, TOKENS, HEADS, DEPTH = 2, 5, 4, 4
WIDTH = HEADS * DEPTH


def by_head(x):
    return x.reshape(BATCH, TOKENS, -1, DEPTH).swapaxes(1, 2)


def chunks(o, w, x):
    return map(by_head, o.split(o.linear(x, w["qkv"], w["bias"]), 3, -1))


def grouped(o, w, x):
    return map(by_head, o.split(o.linear(x, w["qkv"], w["bias"]), [WIDTH, WIDTH + 2 * DEPTH], -1))


def grouped_by_heads(o, w, x):
    heads = by_head(o.linear(x, w["qkv"], w["bias"]))
    return heads[:, :HEADS], heads[:, HEADS:-2], heads[:, -2:]


def chunks_of_chunks(o, w, x):
    q, kv = o.split(o.linear(x, w["qkv"], w["bias"]), [WIDTH], -1)
    return map(by_head, [q, *o.split(kv, 2, -1)])


def timm(o, w, x):
    return o.linear(x, w["qkv"], w["bias"]).reshape(BATCH, TOKENS, 3, HEADS, DEPTH).transpose(2, 0, 3, 1, 4)


def multihead_attention(o, w, x):
    packed = o.linear(x.swapaxes(0, 1), w["qkv"], w["bias"]).reshape(1, TOKENS, BATCH, 3, WIDTH).swapaxes(0, 3)
    flat = (each.reshape(TOKENS, BATCH * HEADS, DEPTH).swapaxes(0, 1) for each in packed.squeeze(3))
    return [each.reshape(BATCH, HEADS, TOKENS, DEPTH) for each in flat]


def neox(o, w, x):
    return o.split(o.linear(x, w["qkv"], w["bias"]).reshape(BATCH, TOKENS, HEADS, -1).swapaxes(1, 2), 3, -1)


def gpt2(o, w, x):
    return map(by_head, o.split((x.reshape(-1, WIDTH) @ w["qkv"] + w["bias"]).reshape(BATCH, TOKENS, -1), 3, 2))


def slices_of_the_weight(o, w, x):
    parts = zip((x, x * 2, x * 3), o.split(w["qkv"], 3), o.split(w["bias"], 3), strict=True)
    return [by_head(o.linear(*part)) for part in parts]


def slices_of_the_weight_for_one_input(o, w, x):
    return [by_head(o.linear(x, *part)) for part in zip(o.split(w["qkv"], 3), o.split(w["bias"], 3), strict=True)]


def slices_of_the_weight_and_the_product(o, w, x):
    parts = zip((x, x * 2), o.split(w["qkv"], [WIDTH]), o.split(w["bias"], [WIDTH]), strict=True)
    q, kv = (o.linear(*part) for part in parts)
    return map(by_head, [q, *o.split(kv, 2, -1)])


def attention_from(unpack):
    def block(o, w, x):
        return x + o.linear(o.attention(*unpack(o, w, x)).swapaxes(1, 2).reshape(x.shape), w["out"])

    rows = 2 * WIDTH if unpack in (grouped, grouped_by_heads) else 3 * WIDTH
    return block, {"qkv": (WIDTH, rows) if unpack is gpt2 else (rows, WIDTH), "bias": (rows,), "out": (WIDTH, WIDTH)}


def planned(block, shapes, policy, grid):
    """The plan, once it has given the reference's answer."""
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    x = rng.standard_normal((BATCH, TOKENS, WIDTH), np.float32)
    plan = plan_of(lambda w, x: block(mb.ops, w, x), weights, {"x": x}, policy, grid)
    assert relative_error(simulate(plan, weights | {"x": x})[0], block(reference_ops, weights, x)) < 1e-5
    return plan


FORMS = [chunks, grouped, grouped_by_heads, chunks_of_chunks, timm, multihead_attention, neox, gpt2]
FORMS += [slices_of_the_weight, slices_of_the_weight_for_one_input, slices_of_the_weight_and_the_product]


@pytest.mark.parametrize("devices", [2, 3, 5])
@pytest.mark.parametrize("unpack", FORMS)
def test_attention_needs_one_reduction_and_no_gather(unpack, devices):
    block, shapes = attention_from(unpack)
    plan = planned(block, shapes, "tensor", devices)
    assert kinds(plan) == {"all_reduce": 1}
    assert sum(plan.weight_bytes()) == 4 * sum(map(np.prod, shapes.values()))
    assert len(plan.placements["qkv"].segments) == (1 if unpack is neox else 3)
    assert plan.placements["bias"].segments == plan.placements["qkv"].segments


@pytest.mark.parametrize("unpack", FORMS)
def test_heads_cuts_them_alike(unpack):
    assert kinds(planned(*attention_from(unpack), "heads", 2)) == {"reduce_scatter": 1}


@pytest.mark.parametrize("unpack", [chunks, timm])
def test_unpacking_takes_no_transpose(unpack):
    (program,) = planned(*attention_from(unpack), "tensor", 1).programs
    assert not [node for step in program.steps for node in step.nodes if isinstance(node.op, Transpose)]


def test_a_weight_whose_slices_share_an_input_stays_as_it_is_stored():
    plan = planned(*attention_from(slices_of_the_weight_for_one_input), "tensor", 2)
    assert [role for name, role in plan.programs[0].weights if name == "qkv"] == [Role.MATMUL]


def test_two_axes_cut_each_segment():
    assert kinds(planned(*attention_from(chunks), ("tensor", "tensor"), (2, 2))) == {"all_reduce": 2}


def test_a_lone_key_head_is_all_that_is_gathered():
    def lone(o, w, x):
        return map(by_head, o.split(o.linear(x, w["qkv"]), [WIDTH, WIDTH + DEPTH], -1))

    plan = planned(attention_from(lone)[0], {"qkv": (WIDTH + 2 * DEPTH, WIDTH), "out": (WIDTH, WIDTH)}, "tensor", 2)
    moves = [(step.kind, step.whole.shape[-1]) for step in plan.collectives]
    assert moves == [("all_gather", DEPTH), ("all_gather", DEPTH), ("all_reduce", WIDTH)]


def parallel_blocks(count):
    """As in FLUX: one product for attention and a gated MLP, one for their join, and a modulation of each block."""

    def blocks(o, w, x):
        condition = x[:, :1] * 0.5
        for at in range(count):
            shift, scale, gate = o.split(o.linear(condition, w[f"{at}.modulation"]), 3, -1)
            h = o.linear(o.rms_norm(x, w[f"{at}.gain"], 1e-6) * (1 + scale) + shift, w[f"{at}.in"], w[f"{at}.bias"])
            *qkv, mlp = o.split(h, [WIDTH, 2 * WIDTH, 3 * WIDTH], -1)
            attended = o.attention(*map(by_head, qkv)).swapaxes(1, 2).reshape(x.shape)
            first, second = o.split(mlp, 2, -1)
            x = x + gate * o.linear(o.concatenate([attended, o.silu(first) * second], -1), w[f"{at}.out"])
        return x

    shapes = {"in": (7 * WIDTH, WIDTH), "bias": (7 * WIDTH,), "out": (WIDTH, 3 * WIDTH), "gain": (WIDTH,)}
    shapes["modulation"] = (3 * WIDTH, WIDTH)
    return blocks, {f"{at}.{name}": shape for at in range(count) for name, shape in shapes.items()}


@pytest.mark.parametrize("devices", [2, 3])
def test_a_parallel_block_reduces_once_and_gathers_only_its_modulation(devices):
    plan = planned(*parallel_blocks(2), "tensor", devices)
    moves = [(step.kind, step.whole.shape) for step in plan.collectives]
    assert moves == [("all_gather", (BATCH, 1, 3 * WIDTH)), ("all_reduce", (BATCH, TOKENS, WIDTH))] * 2


def test_a_residual_stream_is_gathered_once_where_it_begins():
    def model(o, w, x):
        x = o.linear(x, w["embedding"])
        for _ in range(2):
            x = x + o.linear(o.relu(o.linear(o.rms_norm(x, w["gain"], 1e-6), w["up"])), w["down"])
        return x

    plan = planned(model, dict.fromkeys(["embedding", "up", "down"], (WIDTH, WIDTH)) | {"gain": (WIDTH,)}, "tensor", 2)
    assert [step.kind for step in plan.collectives] == ["all_gather", "all_reduce", "all_reduce"]


def test_spare_heads_go_to_each_device_in_turn():
    plan = planned(*parallel_blocks(3), "tensor", 3)
    assert np.sum([plan.placements[f"{at}.in"].segments[0] for at in range(3)], 0).tolist() == [WIDTH] * 3
    steps = ([step for step in program.steps if isinstance(step, Compute)] for program in plan.programs)
    flops = [sum(node.flops for step in each for node in step.nodes) for each in steps]
    assert max(flops) < 1.03 * min(flops)
    assert max(plan.weight_bytes()) < 1.03 * min(plan.weight_bytes())
