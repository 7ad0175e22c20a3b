"""What becomes of a plan's collectives when its devices are on different hosts."""

import dataclasses

import numpy as np
import pytest
from random_programs import RandomProgram
from support import relative_error

import meta_backend as mb
from meta_backend.backends.cpu.kind import CPU
from meta_backend.ir.dtypes import F32, I32, WEIGHT_TYPES, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding import crossings, pieces
from meta_backend.sharding.cost import predict
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.overlap import Start, Wait, overlapped
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Compute
from meta_backend.sharding.simulate import simulate
from testbed import flux_block

Q4_0 = WEIGHT_TYPES["Q4_0"]
BLOCK = flux_block.seeded_weights(4), flux_block.seeded_inputs(4, 515)


def planned(function, weights, inputs, policy, hosts, grid=None, matrices=F32, rounded=()):
    types = {name: TensorType(x.shape, matrices if x.ndim == 2 else F32) for name, x in weights.items()}
    given = {name: TensorType(x.shape, I32 if x.dtype.kind == "i" else F32) for name, x in inputs.items()}
    graph, _ = trace(function, types, given)
    layout = Layout.of(policy, types, inputs, grid or len(hosts))
    return partition(graph, dataclasses.replace(layout, hosts=hosts, rounded_types=frozenset(rounded)))


def block_plan(policy, hosts, **options):
    return planned(flux_block.single_stream_block, *BLOCK, policy, hosts, **options)


def weights_used_during_collectives(program):
    under_way, names = 0, []
    for step in overlapped(program, lambda step: step.may_overlap):
        under_way += isinstance(step, Start) - isinstance(step, Wait)
        if isinstance(step, Compute) and under_way:
            names += [node.inputs[1].name for node in step.nodes if node.label == "linear"]
    return names


@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 2, 3, 4), (0, 0, 1)], ids=str)
@pytest.mark.parametrize("policy", ["tensor", "sequence", "heads"])
def test_the_result_stays_the_same(policy, hosts):
    """Five devices are more than the heads, so one has an empty shard."""
    (found,) = simulate(block_plan(policy, hosts), BLOCK[0] | BLOCK[1])
    assert relative_error(found, flux_block.pytorch_block(*BLOCK)) < 1e-5


@pytest.mark.parametrize("grid", [(3,), (2, 2)], ids=str)
def test_random_programs_with_every_collective_cut_and_moved(monkeypatch, grid):
    for module, name in ((crossings, "_LEAST_BYTES"), (pieces, "_LEAST_BYTES"), (pieces, "_FEWEST_TOKENS")):
        monkeypatch.setattr(module, name, 1)
    hosts, overlapping = tuple(range(np.prod(grid))), 0
    for seed in range(60):
        program = RandomProgram(seed, grid if grid[1:] else grid[0])
        plan = planned(program, program.weights, {"x": program.x}, program.policy, hosts, grid)
        overlapping += sum(step.may_overlap for step in plan.collectives)
        for found, expected in zip(simulate(plan, program.weights | {"x": program.x}), program.expected, strict=True):
            np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")
    assert overlapping > 30


def test_one_piece_of_a_sum_travels_while_the_next_is_computed():
    plan = block_plan("tensor", (0, 1))
    assert [step.source.shape[0] for step in plan.collectives] == [128, 129, 129, 129]
    assert weights_used_during_collectives(plan.programs[0]) == ["out"] * 3
    assert len(block_plan("tensor", (0, 0)).collectives) == 1


def test_attentions_operands_travel_while_the_other_projections_are_computed():
    assert weights_used_during_collectives(block_plan("sequence", (0, 1, 2, 3)).programs[0]) == ["k", "v", "up"]


@pytest.mark.parametrize("policy", ["tensor", "sequence"])
def test_only_what_a_coarse_matmul_makes_or_reads_is_rounded(policy):
    def rounding(**options):
        return {step.may_round for step in block_plan(policy, (0, 1), **options).collectives}

    assert rounding(matrices=Q4_0, rounded=[Q4_0]) == {True}
    assert rounding(matrices=Q4_0) == rounding(rounded=[Q4_0]) == {False}


def test_a_residual_stream_is_not_rounded():
    def residual(w, x):
        return (x + mb.ops.linear(x, w["w"])).cumsum(0)

    weights, inputs = {"w": np.ones((256, 256))}, {"x": np.ones((512, 256))}
    plan = planned(residual, weights, inputs, {"x": mb.split(0)}, (0, 1), matrices=Q4_0, rounded=[Q4_0])
    assert {step.may_round for step in plan.collectives} == {False}


def test_the_cost_model_counts_only_what_is_not_hidden():
    hardware = assumed(["cpu"] * 2, [CPU] * 2, [0, 1])
    hardware = dataclasses.replace(hardware, speeds=[speed.times(0.05) for speed in hardware.speeds], pools=[])
    plans = block_plan("tensor", (0, 0)), block_plan("tensor", (0, 1))
    rounded = block_plan("tensor", (0, 1), matrices=Q4_0, rounded=[Q4_0])
    whole, cut, narrow = (predict(plan, hardware).transfer for plan in (*plans, rounded))
    assert cut / whole == pytest.approx(1 / 4, abs=0.08)
    assert narrow / cut == pytest.approx(1 / 2, abs=0.15)
