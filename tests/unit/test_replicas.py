"""What `auto` chooses when several calls come at a time."""

import dataclasses

from meta_backend import ops
from meta_backend.backends.kinds import kind_of
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.sharding.cost import Prediction
from meta_backend.sharding.demand import Demand
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.search.capacity import Limit
from meta_backend.sharding.search.layout_choice import Resources, choose_layout

WIDTH, TOKENS = 1024, 256
WEIGHTS = {f"blocks.{n}.{name}": TensorType((WIDTH, WIDTH), F32) for n in range(8) for name in ("up", "down")}
MODEL_BYTES = 4 * WIDTH**2 * len(WEIGHTS)


def blocks(w, x):
    for n in range(8):
        x = x + ops.linear(ops.relu(ops.linear(x, w[f"blocks.{n}.up"])), w[f"blocks.{n}.down"])
    return x


GRAPH, _ = trace(blocks, WEIGHTS, {"x": TensorType((1, TOKENS, WIDTH), F32)})


def chosen(hosts, demand, memory=1e12, names=None, limits=None, ratios=None):
    """Gigabit Ethernet joins the hosts. Returns the preset and the devices of each replica."""
    names = names or ["cpu"] * len(hosts)
    hardware = assumed(names, [kind_of(name) for name in names], hosts)
    limits = limits or [Limit(f"device {rank}", [rank], memory) for rank in range(len(hosts))]
    layout = dataclasses.replace(Layout.of("auto", WEIGHTS, ["x"], len(hosts)), demand=demand)
    choice = choose_layout(layout, GRAPH, Resources(hosts, limits, ratios, lambda: hardware, list))
    return [(each.preset, each.working_ranks) for each in (choice.layout, *choice.other_replicas)]


def test_a_round_of_calls_takes_as_long_as_its_busiest_replica():
    alone, slow = Prediction(4, 4, 4, 0, []), Prediction(9, 9, 9, 0, [])
    assert [Demand(1, 2).seconds(replicas) for replicas in ([alone], [alone, alone], [alone, slow])] == [8, 4, 8]
    assert Demand(3, 1).seconds([alone, slow]) == 9
    two_stages = [Prediction(4, 2, 2, 0, [])]
    assert Demand(1, 2).seconds(two_stages) == 6, "the pipeline drains between steps"
    assert Demand(2, 1).seconds(two_stages) == 4
    assert Demand(8, 1).with_useful_callers(two_stages) == Demand(2, 1)
    assert Demand(8, 2).with_useful_callers([alone, alone]) == Demand(1, 2)


def test_pictures_in_flight_fill_a_pipeline_without_any_copy():
    assert chosen([0, 1], Demand(2, 1)) == [("layers", (0, 1))]


def test_each_host_gets_a_replica_for_its_branch_if_its_memory_allows():
    demand = Demand(1, 2)
    assert len(chosen([0, 1], Demand())) == 1
    assert chosen([0, 1], demand) == [("layers", (0,)), ("layers", (1,))]
    assert chosen([0, 1], demand, memory=0.7 * MODEL_BYTES) == [("layers", (0, 1))]


def test_replicas_mix_with_the_other_presets():
    assert chosen([0, 0, 1, 1], Demand(1, 2)) == [("tensor", (0, 1)), ("tensor", (2, 3))]
    in_pairs = chosen([0, 0, 1, 1], Demand(1, 3), memory=0.7 * MODEL_BYTES)
    assert [ranks for _, ranks in in_pairs] == [(0, 1), (2, 3)], "three do not fit"


def test_replicas_on_one_host_must_fit_in_it_together():
    def on(nbytes):
        return chosen([0, 0], Demand(1, 2), names=["cuda:0", "cuda:1"], limits=[Limit("both", [0, 1], nbytes)])

    assert len(on(2.5 * MODEL_BYTES)) == 2
    assert len(on(1.5 * MODEL_BYTES)) == 1


def test_no_copy_is_made_for_a_small_gain_or_a_slow_device_or_against_given_ratios():
    assert chosen([0, 0], Demand(1, 2)) == [("tensor", (0, 1))]
    assert chosen([0, 0], Demand(1, 2), names=["cuda:0", "cpu"]) == [("layers", (0,))]
    assert len(chosen([0, 1], Demand(1, 2), ratios=[2, 1])) == 1
