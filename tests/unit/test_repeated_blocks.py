"""A repeated block is planned once and rewritten for a backend once, and its copies are what that would have given."""

import functools
from unittest import mock

import pytest
from support import relative_error
from traced import types_of

from meta_backend.backends.cpu.lowering import CPU_LOWERING
from meta_backend.backends.executable import prepared
from meta_backend.ir.interpreter import run_graph
from meta_backend.ir.tracing import trace
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.partition import outline, propagation, writing
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Compute
from meta_backend.sharding.simulate import simulate
from testbed.deep_model import seeded_inputs, seeded_weights, transformer

INPUTS = seeded_inputs(6)


@functools.cache
def model(blocks):
    weights = seeded_weights(blocks)
    return weights, trace(transformer, types_of(weights), types_of(INPUTS))[0]


def plan_for(blocks, policy, grid):
    weights, graph = model(blocks)
    return partition(graph, Layout.of(policy, types_of(weights), INPUTS, grid))


def listing(program):
    """All that a program says, with numbers for its values."""
    numbers = {}

    def described(values):
        return [(numbers.setdefault(x, len(numbers)), x.shape, x.dtype, x.name, x.role) for x in values]

    lines = [described([*program.inputs.values(), *program.weights.values()])]
    for step in program.steps:
        if isinstance(step, Compute):
            lines.append([(node.op, described(node.inputs), described(node.outputs)) for node in step.nodes])
        else:
            moved = described([step.source, step.result])
            lines.append((step.kind, step.group, moved, step.split, step.counts, step.label, step.reason))
    return [*lines, described(program.outputs.values())]


@pytest.mark.parametrize(
    ("policy", "grid"),
    [
        ("tensor", 3),
        ("heads", 2),
        ("sequence", 4),
        ("layers", 3),
        ("time", 2),
        (("layers", "tensor"), (2, 2)),
        (("tensor", "sequence"), (2, 2)),
    ],
)
def test_the_copies_are_what_planning_each_block_gives(policy, grid):
    plan = plan_for(11, policy, grid)
    with mock.patch.object(outline, "as_blocks", return_value=[]):
        plain = plan_for(11, policy, grid)
    assert list(map(listing, plan.programs)) == list(map(listing, plain.programs))


def test_copies_compute_with_their_own_weights():
    (weights, graph), plan = model(11), plan_for(11, "tensor", 2)
    plan.programs = [prepared(program, CPU_LOWERING, {}) for program in plan.programs]
    assert relative_error(simulate(plan, weights | INPUTS)[0], run_graph(graph, weights | INPUTS)[0]) < 1e-5


def count_calls(owner, name, action):
    calls, original = [], getattr(owner, name)
    with mock.patch.object(owner, name, lambda *arguments: calls.append(name) or original(*arguments)):
        action()
    return len(calls)


@pytest.mark.parametrize("policy", ["tensor", "sequence", "batch"])
@pytest.mark.parametrize(
    ("owner", "name"), [(propagation.ForwardPropagation, "_place"), (writing._Writer, "_write_node")]
)
def test_more_blocks_take_no_more_planning(policy, owner, name):
    shallow, deep = (count_calls(owner, name, functools.partial(plan_for, blocks, policy, 2)) for blocks in (14, 29))
    assert 0 < deep <= shallow < len(model(14)[1].nodes)


def test_more_blocks_take_no_more_of_the_backends_passes():
    def nodes_seen(blocks):
        seen = []
        counting = CPU_LOWERING._replace(supports=lambda node: seen.append(node) or CPU_LOWERING.supports(node))
        prepared(plan_for(blocks, "tensor", 2).programs[0], counting, {})
        return len(seen)

    assert 0 < nodes_seen(29) == nodes_seen(14)


def test_a_deep_model_runs_on_devices(meshes):
    weights, graph = model(11)
    found = meshes(2).compile(transformer, weights, "sequence")(**INPUTS)
    assert relative_error(found, run_graph(graph, weights | INPUTS)[0]) < 1e-5
