"""A join along a split dimension leaves its parts where they are, and so do the slices of a fused product."""

import numpy as np
import pytest
from packed_weights import quantized
from support import kinds, plan_of, relative_error

import meta_backend as mb
from testbed.flux_block import HEAD_DIM, pytorch_block, seeded_inputs, seeded_weights, single_stream_block

HEADS, TOKENS = 4, 24


@pytest.mark.parametrize("devices", [2, 3, 5])
def test_fluxs_block_needs_one_reduction_and_no_gather(meshes, devices):
    weights, inputs = seeded_weights(HEADS), seeded_inputs(HEADS, TOKENS)
    plan = plan_of(single_stream_block, weights, inputs, "tensor", devices)
    assert kinds(plan) == {"all_reduce": 1}
    assert [sum(sizes) for sizes in plan.placements["out"].segments] == [HEADS * HEAD_DIM, 4 * HEADS * HEAD_DIM]
    found = meshes(devices).compile(single_stream_block, weights, "tensor")(**inputs)
    assert relative_error(found, pytorch_block(weights, inputs)) < 1e-5


def test_the_parts_are_cut_between_the_blocks_of_a_quantized_weight(meshes):
    weights, inputs = seeded_weights(HEADS), seeded_inputs(HEADS, TOKENS)
    packed, values = quantized(weights["out"], "Q4_K")
    run = meshes(3).compile(single_stream_block, weights | {"out": packed}, "tensor", precision="exact")
    assert relative_error(run(**inputs), pytorch_block(weights | {"out": values}, inputs)) < 1e-5
    assert "all_gather" not in str(run.explain())


@pytest.mark.parametrize("sizes", [([3, 0, 2], [0, 4, 3]), ([0, 0, 5], [7, 0, 0]), ([2, 2, 1], [3, 2, 2])])
def test_a_join_of_uneven_and_empty_shards_exchanges_nothing(meshes, sizes):
    def join(w, a, b):
        return mb.ops.concatenate([a, b, a]) * 2

    inputs = {"a": np.arange(10.0).reshape(5, 2), "b": -np.arange(14.0).reshape(7, 2)}
    policy = {name: {"axis": 1, "ne": each} for name, each in zip(inputs, sizes, strict=True)}
    assert not kinds(plan_of(join, {}, inputs, policy, 3))
    assert (meshes(3).compile(join, {}, policy)(**inputs) == 2 * np.concatenate([*inputs.values(), inputs["a"]])).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_a_fused_quantized_weight_is_cut_in_segments_of_whole_blocks(meshes, transposed):
    def gated(w, x):
        gate, up = mb.ops.split(x @ (w["fused"] if transposed else w["fused"].T), 2, -1)
        return mb.ops.linear(mb.ops.silu(gate) * up, w["down"])

    rng = np.random.default_rng(0)
    fused, fused_values = quantized(rng.normal(size=(64, 320) if transposed else (320, 64)) / 8, "Q8_0")
    down, down_values = quantized(rng.normal(size=(8, 160)), "Q4_0")
    x = rng.normal(size=(5, 64))
    run = meshes(3).compile(gated, {"fused": fused, "down": down}, "tensor", precision="exact")
    gate, up = np.split(x @ (fused_values if transposed else fused_values.T), 2, -1)
    assert relative_error(run(x), gate / (1 + np.exp(-gate)) * up @ down_values.T) < 1e-5
    assert "Moves: 1," in str(run.explain())
    assert "all_reduce" in str(run.explain())
