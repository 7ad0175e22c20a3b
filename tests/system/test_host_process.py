"""A mesh in a process that forks, or on a host with a proxy, limits and an odd temporary folder.

Each driver is started once, and reports what it saw as JSON.
"""

import json
import os
import pickle
import socket
import textwrap

import pytest
from support import run_python

from meta_backend.runtime.ray.environment import proxy_exemption

PRELUDE = """
import json, multiprocessing, os, resource, signal, sys, time
import numpy as np, psutil, meta_backend as mb

report = {}
def compiled(mesh):
    return mesh.compile(lambda w, x: x @ w["w"].T, {"w": np.ones((4, 4))}, {"w": mb.split(1)})
def works(run, rows=1):
    return bool((run(np.arange(rows)[:, None] * np.ones(4)) == 4 * np.arange(rows)[:, None]).all())
"""

FORKS = """
from torch.utils.data import DataLoader

def outcome(action):
    signal.alarm(20)
    try:
        action()
        return "it worked"
    except mb.DeviceError as error:
        return str(error)
    finally:
        signal.alarm(0)

def call_the_model(_): return outcome(lambda: works(run))
def open_a_mesh(_): return outcome(lambda: mb.Mesh("cpu"))
def let_go(_): return outcome(lambda: (run.sleep(), run.unload(), repr(run), repr(mesh), mesh.close()))

def exit_code_of_a_child(action):
    if not (pid := os.fork()):
        signal.alarm(20)
        multiprocessing.process._children.clear()  # or multiprocessing would end the parent's workers at exit
        action()
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def fail():
    sys.stderr = open(os.devnull, "w")
    raise KeyError

context = multiprocessing.get_context("fork")
with mb.Mesh("2xcpu") as mesh:
    works(run := compiled(mesh))
    report["exit codes"] = [exit_code_of_a_child(lambda: sys.exit(3)), exit_code_of_a_child(fail)]
    pool = context.Pool(1)
    loader = DataLoader(range(3), num_workers=1, persistent_workers=True, multiprocessing_context=context)
    list(loader)
    for action in (call_the_model, open_a_mesh, let_go):
        report[action.__name__] = pool.map_async(action, [0]).get(30)[0]
    with context.Pool(1) as ended:
        ended.apply_async(time.sleep, [60])
        time.sleep(0.1)
    report["the parent goes on"] = works(run)
    ours = {child.pid for child in multiprocessing.active_children()}
    rays = [child for child in psutil.Process().children(recursive=True) if child.pid not in ours]
report["left after close"] = [process.cmdline() for process in psutil.wait_procs(rays, 10)[1]]

with context.Pool(1) as later:
    report["after close"] = later.map_async(open_a_mesh, [0]).get(30)[0]
report["exit codes"].append(exit_code_of_a_child(lambda: sys.exit(3)))
with mb.Mesh("cpu") as second:
    report["a second mesh"] = works(compiled(second))
report["the workers go on"] = [pool.apply(abs, [-1]), len(list(loader))]
pool.terminate()
"""

HOST = """
before = dict(os.environ)
with mb.Mesh("2xcpu") as mesh:
    run = compiled(mesh)
    # The larger calls outgrow the parts of shared memory that the limit leaves.
    report["works"] = [works(run, rows) for rows in (1, 5000, 300_000, 5000, 70_000, 1)]
    report["changed while open"] = [name for name in before if os.environ[name] != before[name]]
    time.sleep(1)  # so that whatever Ray connects to in the background has had time
report["changed"] = [name for name, _ in before.items() ^ os.environ.items() if name.lower().endswith("proxy")]
"""


def report_of(script, prefix=(), **options):
    program = PRELUDE + textwrap.dedent(script) + "\nprint(json.dumps(report))"
    done = run_python("-c", "\n".join((*prefix, program)), **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) | {"stderr": done.stderr}


@pytest.fixture(scope="module")
def forks():
    return report_of(FORKS)


def test_a_pool_and_a_data_loader_do_not_hold_up_close_or_the_next_mesh(forks):
    assert forks["left after close"] == []
    assert forks["a second mesh"]
    assert forks["the workers go on"] == [1, 3]


def test_a_forked_child_that_uses_a_mesh_is_told_what_to_do(forks):
    assert "a forked child cannot use it" in forks["call_the_model"]
    for action in ("open_a_mesh", "after close"):
        assert "cannot be opened in the forked child" in forks[action]
        assert '"spawn"' in forks[action]


def test_a_forked_child_ends_quietly_and_leaves_the_parents_mesh_running(forks):
    assert forks["let_go"] == "it worked"
    assert forks["exit codes"] == [3, 1, 3]
    assert forks["the parent goes on"]
    assert "SIGTERM" not in forks["stderr"]


def test_a_model_that_is_sent_to_a_pool_says_why_it_cannot_go(meshes):
    for handle in (meshes(1), meshes(1).compile(add_one, {})):
        with pytest.raises(TypeError, match="cannot be pickled, copied or sent to another process"):
            pickle.dumps(handle)


def add_one(w, x):
    return x + 1


@pytest.fixture(scope="module")
def odd_host(tmp_path_factory):
    """Every oddity at once, since each start of Ray takes seconds."""
    folder = tmp_path_factory.mktemp("host") / "José's temporary files, in a folder with a rather long name"
    folder.mkdir()
    (site := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text("import os; del os.memfd_create")
    limits = ["import resource"]
    limits += [f"resource.setrlimit(resource.RLIMIT_FSIZE, ({10**9},) * 2)"]
    limits += [f"resource.setrlimit(resource.RLIMIT_AS, ({(8 + os.cpu_count()) << 30},) * 2)"]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment.pop("RAY_TMPDIR", None)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        environment |= dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"), address)
        environment |= {"TMPDIR": str(folder), "PYTHONPATH": str(site), "no_proxy": "example.invalid"}
        report = report_of(HOST, limits, env=environment)
        proxy.setblocking(False)
        try:
            with proxy.accept()[0] as connection:
                report["the proxy got"] = connection.recv(200)
        except BlockingIOError:
            report["the proxy got"] = None
    return report | {"folder": folder}


def test_a_long_temporary_folder_with_accents_and_spaces_holds_rays_files(odd_host):
    assert list(odd_host["folder"].glob("ray/session_*/logs/raylet.out"))
    assert odd_host["stderr"] == ""


def test_shared_memory_works_under_ulimits_and_without_memfd_create(odd_host):
    assert odd_host["works"] == [True] * 6


def test_rays_metrics_are_exempt_from_the_proxy(monkeypatch):
    """Our own Ray has no metrics, but a cluster that a mesh joins does."""
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "example.invalid")
    monkeypatch.delenv("no_grpc_proxy", raising=False)
    assert proxy_exemption() == {"no_grpc_proxy": "example.invalid,127.0.0.1,localhost,::1"}


def test_loopback_traffic_avoids_the_proxy_and_the_users_variables_stay(odd_host):
    assert odd_host["the proxy got"] is None
    assert odd_host["changed while open"] == odd_host["changed"] == []
