"""The work that follows from steady inputs is split off, and the two plans together compute what the whole did."""

import numpy as np
import pytest

from meta_backend import ops
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.tracing import trace
from meta_backend.sharding import steady
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Collective, in_lockstep
from meta_backend.sharding.simulate import exchange, simulate

SHAPES = {"up": (24, 8), "down": (8, 24), "query": (8, 8), "x": (6, 8), "prompt": (5, 8)}
ARRAYS = {name: np.random.default_rng(len(name)).standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
INPUTS = ("x", "prompt")
PROMPT_FLOPS = 2 * 2 * 5 * 8 * 24


def model(w, x, prompt):
    context = ops.linear(ops.relu(ops.linear(prompt, w["up"])), w["down"])
    return ops.linear(x, w["query"]) @ (context + prompt).T


def planned(policy, grid):
    types = {name: TensorType(shape, F32) for name, shape in SHAPES.items()}
    weights = {name: each for name, each in types.items() if name not in INPUTS}
    graph, _ = trace(model, weights, {name: types[name] for name in INPUTS})
    return partition(graph, Layout.of(policy, weights, INPUTS, grid))


def run(plan, kept):
    """Each device's results. It has only its weights, the plan's inputs, and what it has kept."""

    def device(program, state):
        for step in program.steps:
            if isinstance(step, Collective):
                state[step.result] = yield step.group, (step, state.get(step.source, np.empty(step.source.shape)))
            else:
                run_nodes(step.nodes, state)

    states = []
    for rank, program in enumerate(plan.programs):
        leaves = program.inputs | {name: value for (name, _), value in program.weights.items()}
        own = {steady.kept_name(position): array for position, array in kept[rank].items()}
        states.append({v: own[n] if n in own else plan.share(rank, n, ARRAYS[n]) for n, v in leaves.items()})
    in_lockstep(list(map(device, plan.programs, states)), exchange)
    return [{at: state[v] for at, v in p.outputs.items()} for p, state in zip(plan.programs, states, strict=True)]


def flops(plan):
    return sum(node.flops for program in plan.programs for node in program.nodes)


@pytest.mark.parametrize(
    ("policy", "grid"), [("mirrored", 1), ("tensor", 3), ("batch", 2), ("layers", 2), (("batch", "tensor"), (2, 2))]
)
@pytest.mark.parametrize("is_too_large", [False, True])
def test_the_two_plans_give_the_result_of_the_whole(monkeypatch, policy, grid, is_too_large):
    if is_too_large:
        monkeypatch.setattr(steady, "MOST_KEPT_BYTES", 0)
    whole = planned(policy, grid)
    prelude, each_call = steady.split_off_steady(whole, {"prompt"})
    assert "x" not in prelude.programs[0].inputs and "prompt" not in each_call.programs[0].inputs
    assert flops(prelude) == (0 if is_too_large else PROMPT_FLOPS)
    assert flops(each_call) <= flops(whole) - flops(prelude)
    found = each_call.assemble(run(each_call, run(prelude, [{}] * len(whole.programs))))
    np.testing.assert_array_equal(found, simulate(whole, ARRAYS))
