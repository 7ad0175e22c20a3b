"""Layouts never change, and choosing one needs no devices."""

import dataclasses

import pytest

import meta_backend as mb
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition, partition_and_fix
from meta_backend.sharding.search.capacity import Limit
from meta_backend.sharding.search.layout_choice import Resources, choose_layout

WEIGHTS = {"up": TensorType((96, 16), F32), "down": TensorType((16, 96), F32)}


def graph_of(function, width=16):
    return trace(function, WEIGHTS, {"x": TensorType((4, width), F32)})[0]


def mlp(w, x):
    return mb.ops.relu(x @ w["up"].T) @ w["down"].T


def never_measured():
    pytest.fail("the hardware was measured")


def test_only_the_returned_layout_keeps_a_weight_where_the_first_graph_put_it():
    layout = Layout.of("tensor", WEIGHTS, ["x"], 2)
    first, fixed = partition_and_fix(graph_of(mlp), layout)
    down_alone = graph_of(lambda w, x: x @ w["down"].T, 96)
    assert first.placements["down"].dim == 1
    assert partition(down_alone, fixed).placements["down"] == first.placements["down"]
    assert partition(down_alone, layout).placements["down"].dim == 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        layout.ratios = (2, 1)


def test_shares_follow_speed_and_then_memory():
    layout, graph = Layout.of("tensor", WEIGHTS, ["x"], 2), graph_of(mlp)
    resources = Resources([0, 0], [], None, never_measured, lambda: [Speed(2, 1, 1, 1), Speed(1, 1, 1, 1)])
    assert partition(graph, choose_layout(layout, graph, resources).layout).placements["up"].sizes() == (64, 32)
    limited = resources._replace(limits=[Limit("device 0", [0], 5000)])
    assert partition(graph, choose_layout(layout, graph, limited).layout).weight_bytes()[0] < 5000
    assert layout.ratios == (1, 1)


def test_auto_takes_the_usual_preset_for_small_work_without_measuring():
    layout = Layout.of("auto", WEIGHTS, ["x"], 2)
    choice = choose_layout(layout, graph_of(mlp), Resources([0, 0], [], [1, 3], never_measured, never_measured))
    assert (choice.layout.preset, choice.layout.ratios, choice.winner) == ("batch", (0.25, 0.75), None)
    assert layout.preset == "auto"
