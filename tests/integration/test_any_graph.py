"""Hypothesis draws graphs, shapes, policies and devices. `META_BACKEND_PLANS` and `META_BACKEND_SEED` draw others."""

import os
import pickle
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from random_programs import RandomProgram
from support import plan_of

from meta_backend.sharding.partition import annotations
from meta_backend.sharding.simulate import simulate

GRIDS = [1, 2, 3, 4, 5, 6, 7, (2, 2), (2, 3), (3, 2), (1, 3), (2, 1, 3)]
PRESETS = ["tensor", "batch", "rows", "sequence", "heads", "time", "layers"]


def seeded(examples):
    quiet = settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(int(os.environ.get("META_BACKEND_SEED", 0)))(quiet(test))


def policy_for(program, grid, random):
    if random.random() < 0.8:
        return program.policy
    if isinstance(grid, int):
        return random.choice(PRESETS)
    return tuple(random.choice(PRESETS if axis == 0 else PRESETS[:-2]) for axis in range(len(grid)))


def check(results, program):
    for found, expected in zip(results, program.expected, strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.timeout(3600 if "META_BACKEND_PLANS" in os.environ else 300)
@seeded(int(os.environ.get("META_BACKEND_PLANS", 700)))
@given(st.sampled_from(GRIDS), st.sampled_from([0, annotations.SCATTER_MIN_BYTES]), st.randoms(note_method_calls=False))
def test_any_plan_gives_numpys_answer(grid, scatter_from_bytes, random):
    program = RandomProgram(random, grid)
    with mock.patch.object(annotations, "SCATTER_MIN_BYTES", scatter_from_bytes):
        plan = plan_of(program, program.weights, {"x": program.x}, policy_for(program, grid, random), grid)
    check(simulate(pickle.loads(pickle.dumps(plan)), {**program.weights, "x": program.x}), program)


@pytest.mark.parametrize("grid", [1, 2, 3, (2, 2)], ids=str)
@seeded(40)
@given(st.sampled_from([0, annotations.SCATTER_MIN_BYTES]), st.randoms(note_method_calls=False))
def test_any_plan_gives_numpys_answer_on_actors(meshes, grid, scatter_from_bytes, random):
    program = RandomProgram(random, grid)
    run = meshes(grid).compile(program, program.weights, policy_for(program, grid, random))
    with mock.patch.object(annotations, "SCATTER_MIN_BYTES", scatter_from_bytes):
        for _ in range(2):
            check(run(program.x), program)
