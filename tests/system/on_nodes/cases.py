"""The cases of test_cluster.py, in order: later ones add nodes."""

import functools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import ray
from huggingface_hub.constants import HF_HUB_CACHE
from packed_weights import quantized
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support import ROOT, eventually, relative_error, run_python, worst_window_db

import meta_backend as mb
from meta_backend.cli import plan_report
from meta_backend.cli.main import main
from meta_backend.runtime import redealing
from meta_backend.runtime.balancing import Balancer
from meta_backend.runtime.ray import health_monitor, launcher
from meta_backend.runtime.ray.reservation import bundles_for
from meta_backend.runtime.ray.session import ray_session
from meta_backend.runtime.weight_store import WeightStore
from meta_backend.sharding.search import auto
from meta_backend.sharding.search.options import Option
from testbed import faults, nodes

SMALL, VOICE = os.environ["SMALL"], "en_US-john-medium"
IDS, PHONEMES = np.random.default_rng(0).integers(32000, size=(4, 70)), [1, 0, 41, 0, 59, 0, 3, 0, 23, 0, 35, 0, 2]


def mesh_of(devices, **options):
    return mb.Mesh(devices, address=nodes.ADDRESS, threads=1, **options)


def hosts_of(mesh):
    return mesh._dispatcher.call(mesh._dispatcher.executor).hosts


def sent_to(node):
    return psutil.net_io_counters(pernic=True)[f"to{node.number}"].bytes_sent


def received_from(node):
    return psutil.net_io_counters(pernic=True)[f"to{node.number}"].bytes_recv


def last_plan(run):
    return run._model.last_compiled.plan


def answers(mesh, policy):
    return mb.load(SMALL, mesh, policy).encode(input_ids=IDS).last_hidden_state


def speech(mesh):
    return mb.load(VOICE, mesh, "time").synthesize(PHONEMES, noise_scale=0, noise_w=0)


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    return tmp_path_factory.mktemp("private")


@pytest.fixture(scope="module", autouse=True)
def network(private):
    """The second node has no hub cache, a `private` folder of its own, and the agents of a usual Ray node."""
    with nodes.Network(head_cpus=2, agents=False) as started:
        started.add(cpus=2, hidden=[HF_HUB_CACHE, private])
        with ray_session(1, nodes.ADDRESS):
            yield started


@pytest.fixture(scope="module")
def one_device():
    with mesh_of("cpu") as mesh:
        assert mesh._dispatcher._executor.segment, "the driver's host comes first"
        return answers(mesh, "mirrored"), speech(mesh)


def test_two_nodes_equal_one_device_when_only_the_driver_has_the_files(network, one_device, private, capsys):
    worker = network.nodes[1]
    with mesh_of("cpu@each", ratios=[1, 1]) as mesh:
        before = sent_to(worker)
        assert relative_error(answers(mesh, "tensor"), one_device[0]) < 1e-5
        assert 70e6 < sent_to(worker) - before < 90e6, "half of the 141 MB, and the activations"
        for policy in ("layers", "batch"):
            assert relative_error(answers(mesh, policy), one_device[0]) < 1e-5
        assert worst_window_db(speech(mesh), one_device[1]) > 80

        by_heads = mb.load(SMALL, mesh, "heads")
        by_heads.encode(input_ids=IDS)
        before = sent_to(worker)
        assert relative_error(by_heads.encode(input_ids=IDS).last_hidden_state, one_device[0]) < 1e-5
        assert 7.5 < (sent_to(worker) - before) / one_device[0].nbytes < 8.5, "one tensor a layer; `tensor` sends two"

        shutil.copytree(SMALL, private / "model")
        theirs = Path(f"/proc/{worker.processes()[0].pid}/root{private}/model")
        theirs.mkdir()
        changed = bytearray((private / "model/model.safetensors").read_bytes())
        changed[-1] ^= 1
        (theirs / "model.safetensors").write_bytes(changed)
        with pytest.raises(mb.ModelFileError, match=r"on 10.77.0.2\) has a different .*model.safetensors"):
            mb.load(private / "model", mesh, "tensor")

        worker.shape(100)
        before = received_from(worker)
        wide = mesh.compile(lambda w, x: mb.ops.broadcast_to(x, (2, 2 << 20)), {}, "batch")(np.ones((2, 1)))
        assert received_from(worker) - before < 0.6 * wide.nbytes, "it is sent once"

    with mock.patch.object(plan_report, "choose_layout", wraps=plan_report.choose_layout) as choosing:
        assert main(["plan", SMALL, "--devices", "cpu@each", "--address", nodes.ADDRESS, "--json"]) == 0
    worker.shape()
    assert not choosing.call_args.args[0].rounded_types, "it asks the hosts' kernels, which round nothing for F32"
    report = json.loads(capsys.readouterr().out)
    assert 4e6 < report["prediction"]["links"][0]["bytes_per_second"] < 16e6
    assert not report["collectives"], "the link is too slow for `tensor`"


def test_quantized_activations_cross_in_16_bits_and_exact_ones_in_32(network):
    rng = np.random.default_rng(0)
    (weight, values), x = quantized(rng.normal(size=(512, 512)), "Q4_0"), np.float32(rng.normal(size=(1024, 512)))
    with mesh_of("cpu@each", ratios=[1, 1]) as mesh:
        for options, bits, bound in (({"kernel": "tile-int8"}, 16, 1e-2), ({"precision": "exact"}, 32, 1e-5)):
            run = mesh.compile(
                lambda w, x: mb.ops.relu(mb.ops.linear(x, w["w"])), {"w": weight}, mb.split(1), **options
            )
            run(x)
            before = received_from(network.nodes[1])
            assert relative_error(run(x), np.maximum(x @ values.T, 0)) < bound
            assert bits <= 8 * (received_from(network.nodes[1]) - before) / x.size < bits + 2
            assert len(last_plan(run).collectives) == 4, "the sum travels in pieces"


def test_16_bits_between_hosts_add_nothing_to_a_real_models_error():
    with mesh_of("cpu@each", ratios=[1, 1]) as mesh:

        def states(policy, **options):
            return mb.load(SMALL, mesh, policy, quantize="q4_0", **options).encode(input_ids=IDS).last_hidden_state

        exact = states("batch", precision="exact")
        errors = [relative_error(states(each, kernel="tile-int8"), exact) for each in ("batch", "tensor", "sequence")]
    assert max(errors) < 1.15 * errors[0], "`batch` exchanges nothing"


def test_new_shares_give_the_same_answer(network, monkeypatch):
    """The devices' times are made up, so that a busy machine cannot change what the balancer sees."""
    observe = Balancer.observe
    monkeypatch.setattr(
        Balancer, "observe", lambda self, flops, _, propose: observe(self, flops, np.multiply(flops, [1, 3]), propose)
    )
    rng = np.random.default_rng(0)
    weights = {name: np.float32(rng.normal(size=(256, 256)) / 16) for name in ("up", "down")}
    x = np.float32(rng.normal(size=(64, 256)))

    def mlp(w, x):
        return mb.ops.linear(mb.ops.relu(mb.ops.linear(x, w["up"])), w["down"])

    def is_dealt_again():
        assert relative_error(run(x), np.maximum(x @ weights["up"].T, 0) @ weights["down"].T) < 1e-5
        first, second = last_plan(run).flops
        return first == 3 * second

    with mesh_of("cpu@each") as mesh:
        # Each call may then load only one of the two weights.
        monkeypatch.setattr(redealing, "LOADING_SHARE", 1e-9)
        for preset, room, loads in (("batch", True, [2]), ("tensor", True, [2, 1, 1]), ("tensor", False, [2, 2])):
            monkeypatch.setattr(WeightStore, "fits_beside_the_others", lambda *_, room=room: room)
            only = [Option(preset, (preset,), (2,))]
            monkeypatch.setattr(auto, "options_for", lambda *_, only=only: only)
            run = mesh.compile(mlp, weights, "auto")
            with mock.patch.object(WeightStore, "_send", autospec=True, side_effect=WeightStore._send) as send:
                assert eventually(is_dealt_again)
                assert is_dealt_again()
            assert [len(call.args[4]) for call in send.call_args_list] == loads, "split weights load between calls"
            run.unload()
            assert not mesh._dispatcher.call(lambda: mesh._dispatcher.executor().held), "no copy is left"


def test_devices_on_a_host_reduce_among_themselves_first(network, one_device):
    from random_programs import RandomProgram
    from value_checks import check_exchanges

    with mesh_of("4xcpu", grid=(2, 2)) as mesh:
        assert hosts_of(mesh) == [0, 0, 1, 1]
        check_exchanges(mesh)
        assert relative_error(answers(mesh, "heads"), one_device[0]) < 1e-5
        for seed in range(40):
            program = RandomProgram(seed, (4, (2, 2))[seed % 2])
            policy = ("layers", "tensor") if seed % 10 == 9 else program.policy
            for found, expected in zip(
                mesh.compile(program, program.weights, policy)(program.x), program.expected, strict=True
            ):
                np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=f"seed {seed}")
        run = mesh.compile(
            lambda w, x: (x * w["w"]).sum(0)[:, None] * x[:1, :1], {"w": np.ones((4, 1 << 18))}, mb.split(0)
        )
        run(x := np.ones((1, 1)))
        before = sent_to(network.nodes[1])
        assert (run(x) == 4).all()
        assert 1 < (sent_to(network.nodes[1]) - before) / (1 << 20) < 1.2, (
            "one sum crosses, and not one for each device"
        )


def test_a_mesh_uses_the_placement_group_that_it_is_in():
    @ray.remote(num_cpus=0)
    def inside():
        with mb.Mesh("2xcpu", threads=1) as mesh:
            total = mesh.compile(lambda w, x: x.sum(), {}, "batch")(np.ones(6))
            return (
                total,
                mesh._dispatcher._executor.hosts,
                [g["state"] for g in ray.util.placement_group_table().values()],
            )

    group = ray.util.placement_group(bundles_for("2xcpu", cpus=2), "STRICT_SPREAD")
    total, hosts, states = ray.get(
        inside.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group)).remote(), timeout=90
    )
    assert (total, hosts, states.count("CREATED")) == (6, [0, 1], 1)
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


def test_faults_under_load(network, monkeypatch):
    monkeypatch.setattr(health_monitor, "SILENCE_SECONDS", 3)
    monkeypatch.setattr(launcher, "REGROW_SECONDS", 0.5)
    outcomes, slowest, _, left = faults.fault_run(
        network, functools.partial(faults.encoding, SMALL), ["kill", "stop", "cut"], seed=4, longest_cut=7, overlap=0
    )
    assert set(outcomes) == {"right"}
    assert slowest < faults.DEADLINE
    assert not left


def test_a_mesh_waits_for_a_third_node(network):
    def asks_for_nodes():
        return any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values())

    with pytest.raises(
        mb.DeviceError, match=r"no room for 5 devices .* within 0 s: 10.77.0.1 has 2 CPUs .*raise `wait`"
    ):
        mesh_of("5xcpu", wait=0)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(mb.Mesh, "3xcpu", address=nodes.ADDRESS, threads=2, wait=60)
        assert eventually(asks_for_nodes)
        network.add(cpus=2, agents=False)
        coming.result(90).close()


def test_a_link_that_breaks_between_two_workers_is_noticed(network, monkeypatch):
    monkeypatch.setattr(health_monitor, "SILENCE_SECONDS", 3)
    with mesh_of("cpu@10.77.0.2,cpu@10.77.0.3", retries=0, timeout=60) as mesh:
        run = mesh.compile(lambda w, x: x.sum(), {}, "batch")
        assert run(np.ones(6)) == 6
        for node in network.nodes[1:]:
            node.keep_apart()
        try:
            with pytest.raises(mb.DeviceError, match="another host stopped or cannot be reached"):
                run(np.ones(6))
        finally:
            for node in network.nodes[1:]:
                node.keep_apart(False)


def test_three_nodes_equal_one_device_and_go_on_when_one_is_lost(network, one_device):
    from value_checks import check_exchanges

    third = network.nodes[2]
    with mesh_of("all", wait=0) as mesh:
        assert hosts_of(mesh) == [0, 1, 2]
        check_exchanges(mesh)
        before, encoder = sent_to(third), mb.load(SMALL, mesh, {"*.wo.weight": mb.split(1, [24, 500, 500])})
        assert sent_to(third) - before < 2e6, "this node reads the file itself"
        for policy in ("tensor", "heads", "layers"):
            assert relative_error(answers(mesh, policy), one_device[0]) < 1e-5
        assert worst_window_db(speech(mesh), one_device[1]) > 80
        third.kill()
        with pytest.warns(UserWarning, match="only 2 of the 3 devices are left|starting the devices again") as told:
            assert relative_error(encoder.encode(input_ids=IDS).last_hidden_state, one_device[0]) < 1e-5
        assert "planned again" in str(told[-1].message)


def test_a_node_with_other_code_is_refused(network, tmp_path):
    shutil.copytree(ROOT / "meta_backend", tmp_path / "meta_backend")
    (tmp_path / "meta_backend/errors.py").write_text("")
    # Ahead of an editable install, and of the driver's folders that Ray hands to its workers.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, types, importlib.machinery as m\n"
        f"find = lambda n, *_: m.PathFinder.find_spec(n, [{str(tmp_path)!r}]) if n == 'meta_backend' else None\n"
        "sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find))"
    )
    odd = network.add(environment={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(mb.DeviceError, match=rf"host {odd.address} .* has meta-backend \S+, but the driver has"):
        mesh_of(f"cpu@{odd.address}")
    with pytest.raises(mb.DeviceError, match=r"no host 'elsewhere'; it has 10.77.0.1"):
        mesh_of("cpu@elsewhere", wait=0)


def test_a_wrong_token_is_refused_with_the_fix():
    done = run_python(
        "-c", f"import meta_backend as mb; mb.Mesh(address='{nodes.ADDRESS}')", env=os.environ | {"RAY_AUTH_TOKEN": "0"}
    )
    assert "DeviceError: cannot join the Ray cluster" in done.stderr
    assert "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN" in done.stderr
