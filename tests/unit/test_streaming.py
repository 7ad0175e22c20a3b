"""Which weights a device streams from host memory, as planned with no device."""

import numpy as np
import pytest

import meta_backend as mb
from meta_backend import ops
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.backends.kinds import kind_of
from meta_backend.ir.dtypes import BF16, F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.sharding.cost import predict
from meta_backend.sharding.footprint import footprints_of
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition
from meta_backend.sharding.search.banding import plan_bands
from meta_backend.sharding.search.capacity import Limit, fits, fitted, footprints_under
from meta_backend.sharding.search.layout_choice import Resources, choose_layout

WIDTH = 1024
MATRIX = TensorType((WIDTH, WIDTH), BF16)
MATRIX_BYTES = BF16.nbytes(MATRIX.shape)
LAYERS = {f"layers.{index}.weight": MATRIX for index in range(40)}


def chain(weights, x):
    for name in weights:
        x = ops.relu(x @ weights[name].T)
    return x


def graph_of(types, function=chain, tokens=64):
    return trace(function, types, {"x": TensorType((tokens, WIDTH), F32)})[0]


def on_one_card(types, function=chain, tokens=64):
    plan = partition(graph_of(types, function, tokens), Layout.of("mirrored", types, ["x"], 1))
    return footprints_of(plan, [CUDA])[0]


def short_by(footprint, nbytes):
    """The footprint under a limit that is `nbytes` too small, and the positions of the weights that it streams."""
    limits = [Limit("the card", [0], footprint.total_bytes - nbytes, CUDA)]
    (found,) = fitted([footprint], limits)
    assert fits([found], limits)
    return found, [at for at, key in enumerate(found.weights) if key in found.streamed]


def chosen(devices, memory, policy="auto", ratios=None):
    names, graph = devices.split(","), graph_of(LAYERS)
    hardware = assumed(names, [kind_of(name) for name in names], [0] * len(names))
    limits = MeshConfig.of(names, ratios, memory).limits([0] * len(names))
    resources = Resources(hardware.hosts, limits, ratios, lambda: hardware, lambda: hardware.speeds)
    layout = choose_layout(Layout.of(policy, LAYERS, ["x"], len(names)), graph, resources).layout
    return fitted(footprints_under(partition(graph, layout), limits), limits)


def with_packing(*budgets):
    """Two cards each need NCCL's packing buffer too."""
    return [int(budget) + CUDA.packing_bytes for budget in budgets]


def test_the_buffers_count_to_the_byte():
    whole = on_one_card(LAYERS)
    assert whole.scratch_bytes == CUDA.scratch_bytes(list(LAYERS.values())) > 0
    assert whole.total_bytes == 40 * MATRIX_BYTES + whole.activation_bytes + whole.scratch_bytes
    assert short_by(whole, 0)[1] == []
    assert short_by(whole, 1)[1] != []


@pytest.mark.parametrize("matrices", [0.5, 7, 17, 30])
def test_no_more_is_streamed_than_needed_and_it_is_spread_evenly(matrices):
    whole = on_one_card(LAYERS)
    found, positions = short_by(whole, matrices * MATRIX_BYTES)
    assert whole.total_bytes - found.total_bytes < (matrices + 1) * MATRIX_BYTES
    assert np.ptp(np.diff(positions)) <= 1
    assert np.diff([0, *positions, 39]).max() <= 40 / len(positions) + 1


def test_copies_are_spaced_by_work_and_not_by_bytes():
    def few_tokens_later(weights, x):
        for index, name in enumerate(weights):
            x = ops.relu((x[:1] if index == 20 else x) @ weights[name].T)
        return x

    _, positions = short_by(on_one_card(LAYERS, few_tokens_later, tokens=512), 4 * MATRIX_BYTES)
    assert max(positions) <= 20


def test_a_huge_weight_stays_so_that_the_staging_buffers_are_small():
    found, positions = short_by(on_one_card(LAYERS | {"head": TensorType((20 * WIDTH, WIDTH), BF16)}), 20e6)
    assert 40 not in positions
    assert found.streamed_bytes < 20e6 + CUDA.scratch_bytes([], [MATRIX]) + MATRIX_BYTES


def test_weights_that_are_used_twice_stay():
    def first_layers_twice(weights, x):
        return chain(weights, chain({name: weights[name] for name in list(LAYERS)[:10]}, x))

    _, positions = short_by(on_one_card(LAYERS, first_layers_twice), 5 * MATRIX_BYTES)
    assert positions and min(positions) >= 10


def test_what_cannot_be_streamed_must_fit():
    with pytest.raises(mb.DeviceError, match=r"of 1.0 MB even with 83.9 MB of weights streamed .* for activations"):
        chosen("cuda:0", "1MB")


def test_a_kind_that_cannot_stream_is_refused():
    with pytest.raises(mb.DeviceError, match=r"needs 84.\d MB of 60.0 MB\. Free"):
        chosen("vulkan:0", "60MB")


@pytest.mark.parametrize("policy", ["tensor", "layers"])
@pytest.mark.parametrize(
    ("devices", "memory"), [("cuda:0,cpu", ["40MB", None]), ("cuda:0,cuda:1", with_packing(40e6, 90e6))]
)
def test_nothing_is_streamed_if_other_shares_fit(devices, memory, policy):
    assert not any(each.streamed for each in chosen(devices, memory, policy))


def test_auto_streams_to_do_without_a_slow_device_but_not_without_a_second_card():
    card, cpu = chosen("cuda:0,cpu", ["40MB", None])
    assert card.streamed and not cpu.total_bytes
    assert not any(each.streamed for each in chosen("cuda:0,cuda:1", with_packing(40e6, 90e6)))


@pytest.mark.parametrize("policy", ["auto", "tensor"])
def test_cards_that_are_too_small_together_are_both_filled(policy):
    budgets = with_packing(25e6, 45e6)
    found = chosen("cuda:0,cuda:1", budgets, policy)
    assert any(each.streamed for each in found)
    for each, budget in zip(found, budgets, strict=True):
        assert budget - MATRIX_BYTES < each.total_bytes <= budget


def test_only_the_card_streams_beside_a_full_cpu_or_under_fixed_ratios():
    for memory, ratios in ((["40MB", "10MB"], None), (["40MB", None], (5, 1))):
        card, cpu = chosen("cuda:0,cpu", memory, "tensor", ratios)
        assert card.streamed and not cpu.streamed


def test_devices_on_one_card_share_the_streaming():
    whole = on_one_card(LAYERS)
    limits = [Limit("the card", [0, 1], 1.5 * whole.total_bytes, CUDA)]
    first, second = fitted([whole, whole], limits)
    assert abs(len(first.streamed) - len(second.streamed)) <= 1
    assert 0 <= limits[0].nbytes - first.total_bytes - second.total_bytes < MATRIX_BYTES


def test_only_copies_that_the_work_does_not_hide_take_time():
    plan = partition(graph_of(LAYERS, tokens=4096), Layout.of("mirrored", LAYERS, ["x"], 1))
    resident, hidden, stalled = (predict(plan, assumed(["cuda:0"], [CUDA], [0]), [n]) for n in (0, 10**6, 10**10))
    assert resident.seconds == hidden.seconds < stalled.seconds / 10


def test_bands_leave_room_for_the_buffers():
    types = {"filters": TensorType((8, 8, 3, 3), F32), "mixer": TensorType((8192, 64), BF16)}

    def decoder(weights, x):
        return ops.conv2d(x, weights["filters"], padding=1), x[0, 0, :1] @ weights["mixer"].T

    graph, _ = trace(decoder, types, {"x": TensorType((1, 8, 2048, 64), F32)})
    (whole,) = footprints_of(partition(graph, Layout.of("mirrored", types, ["x"], 1)), [CUDA])
    assert plan_bands(graph, types, [Limit("the card", [0], whole.total_bytes, CUDA)], 1) is None
    assert plan_bands(graph, types, [Limit("the card", [0], whole.total_bytes - 1, CUDA)], 1)
