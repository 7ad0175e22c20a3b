"""`layers`, and what `auto` chooses for hardware that is only described."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
from support import relative_error, run_python, transformers_encoder, transformers_states

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.io.tensors.file_copies import Original, find_copy
from meta_backend.runtime import calls
from meta_backend.runtime.devices import parse_device_specs
from meta_backend.runtime.ray.reservation import claims_in, pack
from meta_backend.sharding.planning import partition
from meta_backend.tasks.encoder_spec import EncoderSpec
from testbed.servers import hub_of

CORE = "{ kind = 'cpu', gflops = 100 }"


@pytest.fixture
def plan(small, tmp_path, capsys):
    def run(*hosts, gigabits=1, options=()):
        lines = [f"[[hosts]]\ndevices = [{devices}]" for devices in hosts]
        (tmp_path / "h.toml").write_text("\n".join([f"version = 1\nnetwork.gbit_per_second = {gigabits}", *lines]))
        assert main(["plan", str(small), "--hardware", str(tmp_path / "h.toml"), "--json", *options]) == 0
        report = json.loads(capsys.readouterr().out)
        (report["winner"],) = (each["name"] for each in report["prediction"]["candidates"] if each["chosen"])
        return report

    return run


def test_the_link_and_the_goal_decide(plan):
    throughput = ("--policy", "auto:throughput")
    assert plan(CORE, CORE, gigabits=100)["winner"] == "tensor"
    assert plan(CORE, CORE, gigabits=1)["winner"] == "sequence", "it hides most of its exchanges"
    too_small_for_all = CORE.replace(" }", ", memory = '140MB' }")
    assert plan(too_small_for_all, too_small_for_all, gigabits=2.5)["winner"] == "heads"
    assert plan(CORE, CORE, gigabits=0.1)["winner"] == "device 0 alone"
    assert plan(CORE, CORE, options=throughput)["winner"] == "batch"
    assert plan(CORE, CORE.replace("100", "900"))["winner"] == "device 1 alone"
    assert plan(f"{CORE}, {CORE}", f"{CORE}, {CORE}", gigabits=0.1)["winner"] == "tensor on the first host alone"


def test_memory_rules_candidates_out(plan):
    tight = CORE.replace(" }", ", memory = '120MB' }")
    report = plan(tight, tight, gigabits=0.1)
    assert report["winner"] == "layers"
    assert [step["kind"] for step in report["collectives"]] == ["send", "send"]
    problems = {each["name"]: each.get("problem", "") for each in report["prediction"]["candidates"]}
    assert "does not fit" in problems["device 0 alone"]
    assert report["prediction"]["hardware"] == "described"


def test_a_slower_device_gets_less(plan):
    fast, slow = plan(CORE, CORE.replace("100", "50"), gigabits=100)["devices"]
    assert fast["weight_bytes"] / slow["weight_bytes"] == pytest.approx(2, rel=0.02)


def test_a_slow_device_is_left_out_while_the_others_work_together(plan):
    report = plan(f"{CORE.replace('100', '1')}, {CORE}, {CORE}")
    assert report["winner"] == "tensor on devices 1,2"
    assert {tuple(step["group"]) for step in report["collectives"]} == {(1, 2)}
    assert [device["weight_bytes"] > 0 for device in report["devices"]] == [False, True, True]
    assert report["laggards"] == [{"devices": [0], "hold_weights": False, "why": "device 1 is 100 times as fast"}]
    assert report["reason"].endswith("; device 0 is left out: device 1 is 100 times as fast")


def test_a_device_behind_a_slow_link_is_left_out(plan):
    report = plan(f"{CORE}, {CORE}", CORE, gigabits=0.1)
    assert report["winner"] == "tensor on devices 0,1"
    assert report["reason"].endswith("device 2 is left out: exchanges at 11.8 MB/s would take longer than they save")


def test_a_slow_device_holds_what_a_fast_one_has_no_room_for(plan):
    report = plan(f"{CORE.replace(' }', ', memory = 100000000 }')}, {CORE.replace('100', '5')}")
    assert report["reason"].endswith("device 1 holds weights: the faster devices lack the memory")
    assert report["devices"][0]["weight_bytes"] > report["devices"][1]["weight_bytes"] > 0


def test_a_prediction_follows_from_the_description(plan):
    (only,) = plan(CORE, CORE, options=("--policy", "tensor"))["prediction"]["candidates"]
    assert only["transfer"] == pytest.approx(17 * (256 * 512 * 4 / 118e6 + 0.0005), rel=0.01)
    assert only["compute"] == pytest.approx(256 * 8 * 512 * (4 * 384 + 3 * 1024) / 100e9, rel=0.25)


def test_heads_sends_half_as_much_and_shares_out_the_tokens_too(plan, small):
    (only,) = plan(CORE, CORE, options=("--policy", "heads"))["prediction"]["candidates"]
    assert only["transfer"] == pytest.approx(16 * (128 * 512 * 4 / 118e6 + 0.0005), rel=0.05)
    spec = EncoderSpec(small)
    made = partition(spec.trace([30])[0], spec.layout("heads", 2).with_ratios([2, 1]))
    assert [step.kind for step in made.collectives] == ["reduce_scatter", "all_gather"] * 7 + ["reduce_scatter"]
    assert {step.split.sizes() for step in made.collectives} == {(20, 10)}
    assert made.placements["encoder.block.0.layer.0.SelfAttention.q.weight"].sizes() == (4 * 64, 2 * 64)


def test_sequence_wins_for_a_long_prompt_and_exchanges_nothing_between_prompts(plan):
    assert plan(*[CORE] * 3, gigabits=2.5, options=("--tokens", "2000"))["winner"] == "sequence"
    one, two = (plan(CORE, CORE, options=("--policy", "sequence", "--batch", count)) for count in "12")
    assert [step["kind"] for step in one["collectives"]] == ["all_to_all"] * 4 * 8
    assert not two["collectives"]


def test_the_text_says_that_it_is_a_prediction_and_a_bad_file_is_refused(small, tmp_path, capsys):
    command = ["plan", str(small), "--hardware", str(path := tmp_path / "h.toml")]
    path.write_text(f"version = 1\n[[hosts]]\ncount = 2\ndevices = [{CORE}]")
    assert main(command) == 0
    assert "Predicted times in ms, for the hardware described; nothing was measured" in capsys.readouterr().out
    path.write_text("version = 1\n[[hosts]]\ndevices = [{ kind = 'cpu', gflops = -1 }]")
    assert main(command) == 2
    assert "hosts.0.devices.0.gflops: Input should be greater than 0" in capsys.readouterr().err


def test_layers_stay_whole_and_follow_the_shares(small):
    spec = EncoderSpec(small)
    made = partition(spec.trace([20])[0], spec.layout("layers", 4).with_ratios([1, 0, 2, 1]))
    held = [
        sorted({int(name.split(".")[2]) for (name, _), part in p.weights.items() if part.nbytes and ".q." in name})
        for p in made.programs
    ]
    assert held == [[0, 1], [], [2, 3, 4, 5], [6, 7]]
    assert [(step.group, step.whole.shape) for step in made.collectives] == [
        (group, shape) for group in [(0, 2), (2, 3)] for shape in [(39, 6), (20, 512)]
    ]


def test_a_pipeline_has_several_calls_in_flight_and_equals_transformers(small, meshes, monkeypatch):
    encoder, ids = mb.load(small, meshes(3), "layers"), np.random.default_rng(0).integers(32000, size=(8, 70))
    events, take_off, result = [], calls.PendingCall.__init__, calls.PendingCall.result
    monkeypatch.setattr(calls.PendingCall, "__init__", lambda *a: events.append(1) or take_off(*a))
    monkeypatch.setattr(calls.PendingCall, "result", lambda *a: events.append(-1) or result(*a))
    found = encoder.encode(input_ids=ids, layers=[1, -1])
    assert np.cumsum(events).max() == 4
    expected = transformers_states(transformers_encoder(small), ids)
    assert relative_error(found.last_hidden_state, expected) < 1e-5

    errors = []
    threads = [
        threading.Thread(
            target=lambda n=n: errors.append(
                relative_error(encoder.encode(input_ids=ids[n]).last_hidden_state[0], expected[n])
            )
        )
        for n in range(8)
    ]
    [thread.start() for thread in threads]
    [thread.join(60) for thread in threads]
    assert len(errors) == 8
    assert max(errors) < 1e-5


def test_devices_are_packed_onto_few_hosts():
    free, anywhere = {"driver": {"CPU": 2}, "a": {"CPU": 3}, "b": {"CPU": 8, "GPU": 1}}, ["driver", "a", "b"]
    assert pack([{"CPU": 1}] * 2, [anywhere] * 2, free) == {0: "driver", 1: "driver"}
    assert set(pack([{"CPU": 1}] * 5, [anywhere] * 5, free).values()) == {"b"}
    assert pack([{"CPU": 1}, {"GPU": 1}], [anywhere] * 2, free) == {0: "b", 1: "b"}
    assert pack([{"CPU": 1}] * 3, [anywhere, ["a"], anywhere], free) == dict.fromkeys(range(3), "a")
    assert len(pack([{"CPU": 3}] * 4, [anywhere] * 4, free)) == 3


def test_a_placement_groups_gpu_fractions_are_used_as_they_are():
    bundles = [{"CPU": 1}, {"CPU": 1, "GPU": 0.5}, {"CPU": 1}]
    assert claims_in(bundles, parse_device_specs("2xcuda:0,cpu")) == [(1, 0.25, None), (1, 0.25, None), (2, 0, "")]
    with pytest.raises(mb.DeviceError, match="need 2 GPUs, but the placement group has 1"):
        claims_in(bundles, parse_device_specs("2xcuda"))


def test_a_host_gets_a_hub_file_by_its_revision(small):
    inside = Path(*Path(small).parts[-3:], "config.json")
    assert find_copy(Original("/another/home" / inside, (0, 0))).path == Path(small) / "config.json"
    assert find_copy(Original(Path("/another/home/config.json"), (0, 0))) is None


def test_a_host_downloads_a_hub_file_once(tmp_path):
    (tmp_path / "model.gguf").write_text("weights")
    script = f"""
from pathlib import Path
from meta_backend.io.tensors.file_copies import Original, find_copy
for name in ("model.gguf", "model.gguf", "gone.gguf"):
    copy = find_copy(Original(Path("/another/home/models--us--t5/snapshots/{"a" * 40}", name), (0, 0)))
    print(copy and copy.path.read_text())
"""
    with hub_of(tmp_path) as (environment, fetched):
        done = run_python("-c", script, env=environment)
    assert (done.stdout.split(), fetched) == (["weights", "weights", "None"], ["model.gguf"]), done.stderr


def test_a_pipeline_takes_an_empty_batch(meshes):
    run = meshes(2).compile(lambda w, x: (x @ w["1"].T @ w["2"].T).sum(0), dict.fromkeys("12", np.eye(4)), "layers")
    for rows in (3, 0):
        assert run(np.ones((rows, 4))).tolist() == [rows] * 4
