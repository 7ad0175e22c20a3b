"""Shares and memory budgets."""

import json

import numpy as np
import pytest
from support import relative_error, transformers_encoder, transformers_states

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.sharding.planning import partition
from meta_backend.sharding.search.capacity import Limit, fit
from meta_backend.tasks.encoder_spec import EncoderSpec

WHOLE = 141e6  # flan-t5-small's encoder


def held_under(small, speeds, budgets):
    spec = EncoderSpec(small)
    layout, (graph, _) = spec.layout("tensor", len(speeds)), spec.trace([64])
    limits = [Limit(f"device {rank}", [rank], budget) for rank, budget in enumerate(budgets)]
    ratios = fit(lambda shares: partition(graph, layout.with_ratios(shares)), speeds, limits, adjustable=True)
    return np.array(partition(graph, layout.with_ratios(ratios)).weight_bytes())


def test_shares_follow_speed_while_memory_allows(small):
    np.testing.assert_allclose(held_under(small, [2, 1], [1e9, 1e9]), [WHOLE * 2 / 3, WHOLE / 3], rtol=0.01)


@pytest.mark.parametrize(
    ("speeds", "budgets"), [([500, 1], [100e6, 1e9]), ([1, 1, 1], [20e6, 50e6, 85e6]), ([3, 2, 1], [52e6] * 3)]
)
def test_a_full_device_hands_the_rest_to_the_others(small, speeds, budgets):
    held = held_under(small, speeds, budgets)
    assert all(held <= budgets)
    assert held[0] > 0.75 * budgets[0]


def test_a_model_too_big_for_either_device_runs_on_both(small):
    with mb.Mesh("2xcpu", memory=["110MB", "50MB"], executor="inline") as mesh:
        encoder = mb.load(small, mesh)
        found = encoder.encode("a red fox")
        expected = transformers_states(transformers_encoder(small), found.input_ids)
        assert relative_error(found.last_hidden_state, expected) < 1e-4
        assert encoder._typical.plan.weight_bytes()[1] < 50e6

        with pytest.raises(mb.DeviceError, match=r"does not fit: device 0 \(cpu\) needs .* MB of .*; device 1"):
            mb.load(small, mesh)
        encoder.sleep()
        second = mb.load(small, mesh)
        with pytest.raises(mb.DeviceError, match="does not fit"):
            encoder.encode("a red fox")
        second.unload()
        np.testing.assert_array_equal(encoder.encode("a red fox").last_hidden_state, found.last_hidden_state)


def test_plan_takes_ratios_and_budgets(small, capsys):
    command = ["plan", str(small), "--devices", "cuda:0,cpu", "--policy", "tensor", "--json"]
    assert main([*command, "--ratios", "5,1"]) == 0
    assert json.loads(capsys.readouterr().out)["devices"][1]["weight_bytes"] == pytest.approx(WHOLE / 6, rel=0.01)
    assert main([*command, "--memory", "40MB,"]) == 0
    assert json.loads(capsys.readouterr().out)["devices"][0]["weight_bytes"] < 40e6
    assert main([*command, "--ratios", "1,5", "--memory", "100MB"]) == 1
    assert "device 1 (cpu) needs 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [{"ratios": [1]}, {"ratios": [1, 0]}, {"ratios": 2}, {"memory": "lots"}, {"memory": [1, 2, 3]}]
)
def test_bad_allowances(arguments):
    with pytest.raises(mb.InputError, match=next(iter(arguments))):
        mb.Mesh("2xcpu", **arguments)
