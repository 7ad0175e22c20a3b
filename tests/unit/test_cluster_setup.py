"""What the `cluster` commands refuse, what `stop` ends, and what `all` means. No Ray is started."""

import json
import shlex
import subprocess

import pytest

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.runtime.cluster import membership, network
from meta_backend.runtime.cluster.membership import Membership, ProcessId
from meta_backend.runtime.devices import DeviceSpec
from meta_backend.runtime.ray.hosts import Host
from meta_backend.runtime.ray.scheduler import all_devices

HOSTS = {
    "a": Host("a", "10.0.0.1", "desk", {"CPU": 8}),
    "b": Host("b", "10.0.0.2", "rack", {"CPU": 8, "GPU": 2}),
    "c": Host("c", "10.0.0.3", "idle", {}),
    "d": Host("d", "10.0.0.4", "game", {"CPU": 8, "GPU": 1}),
}


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("META_BACKEND_TOKEN", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run(capsys):
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def record(process):
    """This host as a member of a cluster whose head is elsewhere."""
    place = {"head": "127.0.0.2", "ports": network.Ports(7400), "interface": network.Interface("eth0", "127.0.0.1")}
    with membership.changing_membership():
        Membership(**place, token="t" * 32, cache_bytes=0, process=process).save()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("cluster start --interface lo", "other hosts"),
        ("cluster start --cache-size lots", "give a size such as 20GB"),
        ("cluster start --token-file missing", "cannot read the token from 'missing'"),
        ("cluster start --token-file /dev/null", "holds no token"),
        ("cluster join 127.0.0.1:7400", "paste the whole command that `cluster start` printed"),
        ("cluster join 127.0.0.1:http", "give the one that `cluster start` printed"),
        ("cluster join 127.0.0.1:65500", "from 1024 to 65436"),
        ("cluster status", "this host is in no cluster; run `meta-backend cluster start`"),
        ("encode no/model text --devices all -o out.npy", "this host is in no cluster"),
    ],
)
def test_bad_input_is_refused_with_the_fix(run, line, said):
    code, _, errors = run(line)
    assert code in (1, 2)
    assert said in errors


def test_stop_ends_the_recorded_process(run, sleeper):
    record(ProcessId.of(sleeper.pid))
    assert "run `meta-backend cluster stop` first" in run("cluster start")[2]
    assert run("cluster stop")[:2] == (0, "stopped 127.0.0.1\n")
    assert sleeper.poll() is not None
    assert membership.read_membership() is None


@pytest.mark.parametrize("difference", [{"start_ticks": 1}, {"boot": "an earlier one"}])
def test_stop_spares_a_process_that_only_has_the_recorded_pid(run, sleeper, difference):
    record(ProcessId.of(sleeper.pid)._replace(**difference))
    assert "run `meta-backend cluster join 127.0.0.2:7400`" in run("cluster status")[2]
    assert run("cluster stop")[:2] == (0, "nothing of ours is running on this host\n")
    assert sleeper.poll() is None


def test_a_file_of_another_version_or_a_damaged_one_is_named_without_its_token(state):
    record(None)
    (path,) = state.glob("meta-backend/*/cluster.json")
    stored = json.loads(path.read_text())
    for change, said in (({"version": 2}, "format version 2"), ({"ports": "none"}, "is damaged; delete it")):
        path.write_text(json.dumps(stored | change))
        with pytest.raises(mb.InputError, match=said) as raised:
            membership.read_membership()
        assert stored["token"] not in str(raised.value)
        assert membership.membership_at("127.0.0.1:6379") is None, "another Ray can still be joined"


def test_all_is_the_gpus_of_each_host_or_else_its_cpu():
    expected = [("cpu", "a"), ("cuda:0", "b"), ("cuda:1", "b"), ("cuda:0", "d")]
    assert all_devices(HOSTS) == [DeviceSpec(*each) for each in expected]


@pytest.mark.parametrize(
    ("options", "here", "devices", "hosts"),
    [
        ({"devices": "all"}, "a", "cpu,cuda:0,cuda:1,cuda:2", [1, 2, 2, 4]),
        ({"devices": "all"}, "c", "cpu,cuda:0,cuda:1,cuda:2", [3, 1, 2, 2, 4]),
        ({"devices": "cuda"}, "a", "cuda:0", [1, None]),
        ({"devices": "2xcpu", "spread": True}, "a", "cpu,cpu", [1, None]),
    ],
)
def test_a_replica_runs_on_the_host_of_the_command(monkeypatch, options, here, devices, hosts):
    from meta_backend.service import placement
    from meta_backend.service.config import ModelConfig

    monkeypatch.setattr(placement, "live_hosts", lambda: HOSTS)
    monkeypatch.setattr(placement, "_answering_hosts", lambda: HOSTS)
    monkeypatch.setattr(placement, "drivers_host", lambda: here)
    monkeypatch.setattr(placement, "is_our_cluster", lambda: True)
    found = placement.for_command(ModelConfig(source="model", **options))
    assert found.devices == devices
    assert [next((int(key[-1]) for key in each if key.startswith("node:")), None) for each in found.bundles] == hosts
