"""`layers` finds its cuts from a graph's structure. The results are checked in NumPy."""

import numpy as np
import pytest
import reference_ops
from support import plan_of, relative_error
from traced import types_of

import meta_backend as mb
from meta_backend.ir.graph import Role
from meta_backend.ir.tracing import trace
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition_and_fix
from meta_backend.sharding.simulate import simulate

NAMES = ["alpha", "beta", "gamma", "delta", "epsilon", "zeta"]
MLPS = {f"{name}.{part}": shape for name in NAMES for part, shape in {"up": (32, 8), "down": (8, 32)}.items()}


def seeded(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}


def planned(model, weights, x, devices):
    plan = plan_of(lambda w, x: model(mb.ops, w, x), weights, {"x": x}, "layers", devices)
    assert relative_error(simulate(plan, weights | {"x": x})[0], model(reference_ops, weights, x)) < 1e-5
    return plan


def held(plan):
    return [[name for (name, _), part in program.weights.items() if part.nbytes] for program in plan.programs]


def mlps(o, w, x):
    for name in NAMES:
        x = x + o.linear(o.tanh(o.linear(o.tanh(x), w[f"{name}.up"])), w[f"{name}.down"])
    return x


@pytest.mark.parametrize(("devices", "blocks"), [(2, [3, 3]), (3, [2, 2, 2]), (6, [1] * 6)])
def test_blocks_without_numbers_are_cut_where_only_the_residual_crosses(devices, blocks):
    plan = planned(mlps, seeded(MLPS), np.ones((5, 8), np.float32), devices)
    assert [len(names) / 2 for names in held(plan)] == blocks
    assert [step.whole.shape for step in plan.collectives] == [(5, 8)] * (devices - 1)


def test_a_narrow_place_is_worth_some_imbalance():
    def five(o, w, x):
        return mlps(o, w | {"zeta.up": np.ones((1, 8)), "zeta.down": np.ones((8, 1))}, x)

    weights = seeded({name: shape for name, shape in MLPS.items() if "zeta" not in name})
    plan = planned(lambda o, w, x: five(o, dict(w), x), weights, np.ones((5, 8), np.float32), 2)
    assert [step.whole.shape for step in plan.collectives] == [(5, 8)]


def test_work_counts_as_well_as_memory():
    def shrinking(o, w, x):
        for at, name in enumerate(NAMES):
            x = o.tanh(o.linear(x[:4] if at == 2 else x, w[name]))
        return x

    plan = planned(shrinking, seeded(dict.fromkeys(NAMES, (8, 8))), np.ones((64, 8), np.float32), 2)
    assert held(plan) == [NAMES[:2], NAMES[2:]]


@pytest.mark.parametrize(("devices", "sends"), [(2, 3), (3, 6)])
def test_skip_connections_are_handed_on_from_stage_to_stage(devices, sends):
    def unet(o, w, x):
        skips = []
        for name in NAMES[:3]:
            skips.append(x := o.tanh(o.conv2d(x, w[name], None, 1, 1)))
        for name in NAMES[3:]:
            x = o.tanh(o.conv2d(x, w[name], None, 1, 1)) * skips.pop()
        return x

    plan = planned(unet, seeded(dict.fromkeys(NAMES, (4, 4, 3, 3))), np.ones((1, 4, 6, 6), np.float32), devices)
    assert held(plan) == np.reshape(NAMES, (devices, -1)).tolist()
    assert all(step.group[1] == step.group[0] + 1 for step in plan.collectives)
    assert len(plan.collectives) == sends - (devices == 3)


def test_tied_embeddings_are_stored_once_at_each_end_for_every_shape():
    def tied(o, w, ids):
        return o.linear(mlps(o, w, o.embedding(ids, w["tokens"])), w["tokens"])

    weights = seeded(MLPS | {"tokens": (20, 8)})
    layout, stored = Layout.of("layers", types_of(weights), ["ids"], 3), []
    for ids in (np.arange(5), np.arange(1)):
        graph, _ = trace(lambda w, ids: tied(mb.ops, w, ids), types_of(weights), types_of({"ids": ids}))
        plan, layout = partition_and_fix(graph, layout)
        assert relative_error(simulate(plan, weights | {"ids": ids})[0], tied(reference_ops, weights, ids)) < 1e-5
        assert [step.whole.shape for step in plan.collectives] == [(len(ids), 8)] * 2
        stored.append([{key for key, part in program.weights.items() if part.nbytes} for program in plan.programs])
    assert stored[0] == stored[1]
    roles = [[role for name, role in keys if name == "tokens"] for keys in stored[0]]
    assert roles == [
        [Role.TABLE],
        [],
        [Role.MATMUL],
    ]
