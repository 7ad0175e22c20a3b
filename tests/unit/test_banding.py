"""Into how many bands of rows a graph is cut."""

import pytest

from meta_backend import ops
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding.search.banding import plan_bands
from meta_backend.sharding.search.capacity import Limit

WEIGHTS = {"filters": TensorType((64, 64, 3, 3), F32)}
PICTURE = TensorType((1, 64, 512, 512), F32)
PICTURE_BYTES = F32.nbytes(PICTURE.shape)


def two_layers(weights, x):
    return ops.conv2d(ops.silu(ops.conv2d(x, weights["filters"], padding=1)), weights["filters"], padding=1)


def bands_within(budget):
    graph, _ = trace(two_layers, WEIGHTS, {"x": PICTURE})
    return plan_bands(graph, WEIGHTS, [Limit("the host", [0], budget)], 1)


def largest_band(plan):
    return max(program.peak_activation_bytes() for program in plan.programs)


@pytest.mark.parametrize("budget", [10 * PICTURE_BYTES, 1e6], ids=["it fits whole", "no band fits"])
def test_bands_are_used_only_where_they_help(budget):
    assert bands_within(budget) is None


def test_a_band_leaves_room_for_its_copies_on_the_way_to_the_device_and_back():
    budget = 1.5 * PICTURE_BYTES
    assert budget / 20 < largest_band(bands_within(budget)) < budget / 5


def test_a_budget_with_no_room_for_those_copies_gets_the_smallest_bands():
    plan = bands_within(4e6)
    assert len(plan.programs) == 256
    assert largest_band(plan) < 4e6
