"""Predictions for devices that share a host's cores and memory, or one card."""

import json
import types

import pytest

import meta_backend as mb
from meta_backend import ops
from meta_backend.backends.kinds import KINDS, kind_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.cli import plan_report
from meta_backend.cli.main import main
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.runtime import profiling
from meta_backend.runtime.worker import AllowedCores
from meta_backend.sharding.cost import predict
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.hardware_file import read_hardware_file
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition
from meta_backend.sharding.speeds import Speed

WEIGHTS = {f"w{index}": TensorType((4096, 4096), F32) for index in range(4)}


def chain(weights, x):
    for name in weights:
        x = ops.linear(x, weights[name])
    return x


def predicted(hardware, policy="tensor", tokens=1024):
    graph, _ = trace(chain, WEIGHTS, {"x": TensorType((tokens, 4096), F32)})
    return predict(partition(graph, Layout.of(policy, WEIGHTS, ["x"], len(hardware.names))), hardware)


def one_host(names, cores=None, threads=None):
    return assumed(names, [kind_of(name) for name in names], [0] * len(names), cores, threads)


@pytest.fixture
def described(tmp_path):
    def read(devices, host="", version=2):
        (tmp_path / "h.toml").write_text(f"version = {version}\n[[hosts]]\n{host}\ndevices = [{{ {devices} }}]")
        return read_hardware_file(tmp_path / "h.toml", KINDS)

    return read


def test_more_devices_than_cores_compute_no_faster():
    one = predicted(one_host(["cpu"], cores=2)).compute
    assert one == pytest.approx(4 * 2 * 1024 * 4096**2 / 200e9)
    for devices in (2, 8):
        assert predicted(one_host(["cpu"] * devices, cores=2)).compute == pytest.approx(one, rel=0.01)
    assert predicted(one_host(["cpu"] * 8, cores=8)).compute == pytest.approx(one / 4, rel=0.01)
    assert predicted(one_host(["cpu"] * 2, cores=8, threads=1)).compute == pytest.approx(one, rel=0.01)


def test_one_token_is_held_to_the_bandwidth_of_the_host(described):
    weight_bytes = 4 * 4 * 4096**2
    assert predicted(one_host(["cpu"] * 8), tokens=1).compute == pytest.approx(weight_bytes / 60e9, rel=0.01)
    hardware, _ = described("kind = 'cpu', count = 8, gflops = 100", "memory_gb_per_second = 20")
    assert predicted(hardware, tokens=1).compute == pytest.approx(weight_bytes / 20e9, rel=0.01)


def test_actors_on_one_card_gain_nothing_even_as_a_pipeline():
    alone = predicted(one_host(["cuda:0"]))
    assert predicted(one_host(["cuda:0"] * 2)).compute == pytest.approx(alone.compute, rel=0.01)
    shared, two_cards = (predicted(one_host(["cuda:0", other]), "layers", 64) for other in ("cuda:0", "cuda:1"))
    assert shared.seconds == pytest.approx(two_cards.seconds)  # its stages take turns anyway
    assert two_cards.period < shared.period


def test_a_file_describes_cores_and_actors(described):
    crowded, _ = described("kind = 'cpu', count = 4, gflops = 200, threads = 2", "cores = 2")
    roomy, _ = described("kind = 'cpu', count = 4, gflops = 200", version=1)
    assert predicted(crowded).compute == pytest.approx(4 * predicted(roomy).compute, rel=0.01)

    cards, memory = described("kind = 'cuda', count = 2, actors = 2, gflops = 8, memory = 600")
    assert (cards.names, memory) == (["cuda:0", "cuda:0", "cuda:1", "cuda:1"], [300] * 4)
    assert [speed.flops for speed in cards.concurrent_speeds] == [4e9] * 4


@pytest.mark.parametrize(
    ("device", "version", "message"),
    [
        ("kind = 'cpu', threads = 2", 1, "has 'threads', which needs version = 2"),
        ("kind = 'cpu', actors = 2", 2, "gives actors to a cpu device, which takes count and threads"),
        ("kind = 'cuda', threads = 2", 2, "gives threads to a cuda device, which takes actors"),
        ("kind = 'cpu'", 3, "version: Input should be 1 or 2"),
    ],
)
def test_a_mistake_in_a_file_is_named(described, device, version, message):
    with pytest.raises(mb.InputError, match=message):
        described(f"{device}, gflops = 1", version=version)


@pytest.mark.parametrize(
    ("name", "cores", "timed", "each_gets"),
    [
        ("cpu", [[0, 1]] * 4, [0, 1], 50),
        ("cpu", [[0], [1], [2], [3]], [0, 1, 2, 3], 100),
        ("cuda:0", [[0]] * 4, [0], 25),
    ],
)
def test_only_the_devices_that_can_run_at_once_are_timed(name, cores, timed, each_gets):
    submitted = []
    executor = types.SimpleNamespace(
        kinds=[kind_of(name)] * 4,
        hosts=[0] * 4,
        representatives=[0] * 4,
        threads=[1] * 4,
        hardware=["a chip"] * 4,
        spans_hosts=True,
        measurements={},
        rpc=lambda *arguments: None,
        collective_rpc=lambda method: [AllowedCores(own, len(own)) for own in cores],
        submit=lambda rank, *arguments: submitted.append(rank),
        wait=lambda calls: [Speed(100, 100, 1, 1)] * len(calls),
    )
    speeds = profiling.speeds_if_unequal(executor, {"a case": 1}, KernelOptions())
    assert (submitted, [speed.flops for speed in speeds]) == (timed, [each_gets] * 4)


def test_plan_promises_no_more_than_the_cores_can_do(small, monkeypatch, capsys):
    monkeypatch.setattr(plan_report, "usable_cores", lambda allowed: 2)

    def prediction(devices):
        assert main(["plan", str(small), "--devices", devices, "--policy", "tensor", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["prediction"]

    one, many = prediction("cpu"), prediction("8xcpu")
    assert many["candidates"][0]["seconds"] >= one["candidates"][0]["seconds"]
    assert many["pools"] == [{"devices": list(range(8)), "cores": 2, "gflops": 200, "bytes_per_second": 30e9}]
    assert main(["plan", str(small), "--devices", "3xcpu", "--policy", "tensor"]) == 0
    assert "devices 0-2 share 200 GFLOPS and 30.0 GB/s of memory bandwidth, on 2 cores" in capsys.readouterr().out
