"""The cases of test_cluster_commands.py, in order. They share one cluster, and type the manual's commands."""

import json
import os
import re
import stat
from pathlib import Path

import numpy as np
import pytest
from bare_hosts import BareHost, make_switch
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from support import ROOT, eventually

FOLDER, SMALL = Path(os.environ["HOSTS"]), os.environ["SMALL"]
_SHORT_PATH = (ROOT / "docs/clusters.md").read_text().partition("\n## ")[0]
START, JOIN, STATUS, GENERATE, STOP = re.findall(r"^    (\S.*)", _SHORT_PATH, re.MULTILINE)
PORTS = range(7400, 7500)
ASK_THE_SERVER = """
import numpy as np, meta_backend as mb
served = mb.connect("http://127.0.0.1:8000").encode("a red fox").last_hidden_state
with mb.Mesh("cpu", executor="inline") as mesh:
    alone = mb.load("model", mesh).encode("a red fox").last_hidden_state
print(np.linalg.norm(served - alone) / np.linalg.norm(alone))
"""


@pytest.fixture(scope="module")
def head():
    make_switch()
    host = BareHost(1, FOLDER / "head")
    yield host
    host.close()


@pytest.fixture(scope="module")
def other(head):
    """It sees no model's files."""
    host = BareHost(2, FOLDER / "other", hidden=[head.folder, HF_HUB_CACHE])
    yield host
    host.close()


@pytest.fixture(scope="module")
def pasted(head):
    """The command that `cluster start` prints."""
    (line,) = re.findall(r"^    (\S.*)", head.check(START), re.MULTILINE)
    return line


def refusal(host, line, **variables):
    done = host.run(line, **variables)
    assert done.returncode in (1, 2)
    assert done.stderr.startswith("error: "), done.stderr
    return done.stderr


def assert_confined(host):
    for where, port in host.listeners():
        if (where, port) != ("127.0.0.1", 8000):  # the routes of `serve`
            assert where in (host.address, f"[::ffff:{host.address}]") or where.endswith("%eth0"), (where, port)
            assert port in PORTS


def test_start_prints_the_manuals_command_and_keeps_the_token_private(head, pasted):
    token = re.fullmatch(re.escape(JOIN).replace(r"\.\.\.", "([0-9a-f]{64})"), pasted)[1]
    (stored,) = head.folder.glob("state/meta-backend/*/cluster.json")
    assert stat.S_IMODE(stored.stat().st_mode) == 0o600
    assert json.loads(stored.read_text())["token"] == token
    assert any("raylet" in line for line in head.command_lines())
    assert not any(token in line for line in head.command_lines())
    assert pasted in head.check("meta-backend cluster start")


def test_a_wrong_token_is_named(other, pasted):
    assert "the token is wrong" in refusal(other, pasted.replace("TOKEN=", "TOKEN=0"))


def test_other_versions_are_named(other, pasted):
    site = other.folder / "site"
    for name in ("ray", "meta_backend"):
        (site / f"{name}-0.0.1.dist-info").mkdir(parents=True)
        (site / f"{name}-0.0.1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 0.0.1\n")
    (site / "sitecustomize.py").write_text("import platform\nplatform.python_version = lambda: '3.99.0'\n")
    said = refusal(other, pasted, PYTHONPATH=str(site))
    assert re.search(r"has Python 3.99.0, but the head has (\S+); .* `uv venv --python \1`", said)
    assert re.search(r"has ray 0.0.1, but the head has (\S+); run `pip install ray==\1`", said)
    assert re.search(r"has meta-backend 0.0.1\S+, but the head has \S+; install the same", said)


def test_a_blocked_port_is_named(other, pasted):
    with other.firewall("7465-7470"):
        said = refusal(other, pasted)
    assert "10.0.0.1 cannot reach TCP port 7465-7470 of 10.0.0.2" in said
    assert "ufw allow proto tcp from 10.0.0.1 to any port 7400:7499" in said
    assert not other.command_lines()


def test_join_and_status(head, other, pasted):
    other.check(pasted)
    head.check("tc qdisc replace dev eth0 root tbf rate 100mbit burst 32kb latency 50ms")
    said = head.check(STATUS)
    head.check("tc qdisc del dev eth0 root")
    assert re.findall(r"(\S+) +cpu +\d+ core", said) == ["10.0.0.1", "10.0.0.2"]
    assert 50 < int(re.search(r"10.0.0.1 to 10.0.0.2 +(\d+)", said)[1]) < 130, "Mbit/s"


def test_a_picture(head, other):
    """test_cluster_commands.py then compares it with one device's."""
    before = other.received_bytes()
    head.check(GENERATE)
    assert other.received_bytes() - before > 1e6
    assert np.asarray(Image.open(head.folder / "fox.png")).std() > 1


def test_serve_needs_the_files_only_on_its_host_and_every_listener_is_confined(head, other):
    (head.folder / "model").symlink_to(SMALL)
    before = other.received_bytes()
    server = head.spawn("meta-backend serve model --devices all --policy layers & echo $!; wait $!")
    pid = int(server.stdout.readline())
    assert server.stdout.readline().startswith("ready"), server.stderr.read()
    assert other.received_bytes() - before > 10e6, "its layers were sent"
    report = json.loads(other.check(f"{STATUS} --json"))  # it tries every port, which must not disturb the devices
    assert (len(report["hosts"]), report["problems"]) == (2, [])
    assert float(head.check(f"python - <<'END'{ASK_THE_SERVER}END")) < 1e-5
    for host in (head, other):
        assert_confined(host)
    assert any(port >= 7465 for _, port in head.listeners()), "the replica's is among them"
    assert all(port < 7465 for _, port in other.listeners()), "a collective listens only while it connects"
    head.check(f"kill {pid}")
    server.communicate(timeout=60)
    assert server.returncode == 0


def test_slices_are_sent_once_and_a_silent_host_is_left_out(head, other):
    program = """
import os, numpy as np, psutil, meta_backend as mb
from meta_backend.runtime.ray import hosts
def sent():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
with mb.Mesh("all", ratios=[1, 1], threads=1) as mesh:
    results = []
    for _ in range(2):
        before = sent()
        results.append(mb.load("model", mesh, "tensor").encode("a red fox").last_hidden_state)
        print(sent() - before)
assert np.array_equal(*results)

hosts._FIRST_ANSWER_SECONDS = 1
os.system("ip route add blackhole 10.0.0.2")
with mb.Mesh("all") as mesh:
    print(len(mesh.devices))
os.system("ip route del blackhole 10.0.0.2")
"""
    done = head.run(f"python - <<'END'{program}END")
    assert done.returncode == 0, done.stderr
    first, second, devices_left = map(int, done.stdout.split())
    assert first > 60e6
    assert second < 3e6
    assert devices_left == 1
    assert "host 10.0.0.2 does not answer, so it is left out" in done.stderr


def test_stop_ends_every_host_and_nothing_else(head, other):
    head.check("ln -s $(command -v sleep) raylet; ./raylet 600 >/dev/null 2>&1 &")  # `ray stop` would end it
    assert head.check(STOP) == "stopped 10.0.0.1, 10.0.0.2\n"
    assert head.command_lines() == ["./raylet 600"]
    assert eventually(lambda: not other.command_lines())
    assert not list(FOLDER.glob("*/state/meta-backend/*/cluster.json"))
