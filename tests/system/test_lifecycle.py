"""Starting and stopping Ray, each case in a driver process of its own."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from support import eventually, run_python

PRELUDE = """
import os, signal, threading, numpy as np, psutil, meta_backend as mb
def use(mesh):
    run = mesh.compile(lambda w, x: mb.ops.linear(x, w["w"]), {"w": np.ones((2, 4))}, {"w": mb.split(1)})
    assert run(np.ones(4)).tolist() == [4, 4]
    return run
"""


def passes(script, **options):
    done = run_python("-c", PRELUDE + textwrap.dedent(script), **options)
    assert done.returncode == 0, done.stderr
    return done


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_last_mesh_stops_ray_and_leaves_no_setting_behind():
    done = passes("""
        import ray
        before, made = dict(os.environ), []
        thread = threading.Thread(target=lambda: made.append(mb.Mesh("1xcpu")))
        thread.start(), thread.join()
        with mb.Mesh("2xcpu") as second:
            use(made[0])
            made[0].close()
            use(second)
        assert not ray.is_initialized()
        assert not [name for name in os.environ if name.startswith("RAY_") and name not in before]
        assert not psutil.wait_procs(psutil.Process().children(recursive=True), 10)[1]
        import pytest, socket
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            with pytest.raises(mb.DeviceError, match="nothing answers at 127.0.0.1"):
                mb.Mesh("cpu", address=f"127.0.0.1:{unused.getsockname()[1]}")
        with mb.Mesh("auto") as again:
            use(again)
    """)
    assert done.stdout + done.stderr == ""


def test_a_mesh_joins_the_users_ray_and_leaves_it_running():
    passes("""
        import pytest, ray
        from meta_backend.runtime.ray import session
        with session._quiet_environment():
            session._start_on_loopback(2)
            job = ray.get_runtime_context().get_job_id()
            with mb.Mesh("3xcpu") as mesh:
                use(mesh)
                assert [len(group["bundles"]) for group in ray.util.placement_group_table().values()] == [3]
            assert ray.get_runtime_context().get_job_id() == job
            assert ray.get(ray.remote(num_cpus=2)(lambda: 7).remote(), timeout=60) == 7
            # The first task with a runtime environment is what starts Ray's agent for them.
            colour = ray.remote(runtime_env={"env_vars": {"FOX": "red"}})(lambda: os.environ["FOX"])
            assert ray.get(colour.remote(), timeout=60) == "red"
            with mb.Mesh("1xcpu") as orphan:
                run = use(orphan)
                ray.shutdown()
                with pytest.raises(mb.DeviceError, match="Ray was shut down"):
                    run(np.ones(4))
            assert not ray.is_initialized()
    """)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_a_driver_listens_on_loopback_only_and_leaves_nothing_behind(ending):
    script = """
        import ray
        signal.signal(signal.SIGINT, signal.default_int_handler)
        mesh = mb.Mesh("2xcpu")
        run = use(mesh)
        print(flush=True)
        while True:
            run(np.ones((50000, 4)))
    """
    shared_before = set(os.listdir("/dev/shm"))
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as driver:
        try:
            assert driver.stdout.readline() == b"\n"
            family = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(recursive=True)]
            sockets = [socket for process in family if is_alive(process) for socket in process.net_connections()]
            addresses = {
                ipaddress.ip_address(end.ip) for socket in sockets for end in (socket.laddr, socket.raddr) if end
            }
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if ending == signal.SIGINT else os.kill)(driver.pid, ending)
            driver.wait(30)
        finally:
            driver.kill()
    assert len(family) > 4
    assert addresses
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses), addresses
    assert eventually(lambda: not any(map(is_alive, family))), [p.cmdline() for p in family if is_alive(p)]
    assert set(os.listdir("/dev/shm")) <= shared_before


def test_after_ctrl_c_the_mesh_still_works():
    passes("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with mb.Mesh("2xcpu") as mesh:
            run = use(mesh)
            os.kill(mesh._pids()[0], signal.SIGSTOP)
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                run(np.ones(4))
                raise SystemExit("not interrupted")
            except KeyboardInterrupt:
                assert run(np.full(4, 2.0)).tolist() == [8, 8]
    """)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_meshes_share_out_the_allowed_cores(tmp_path_factory):
    passes(
        """
        both = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, both)
        cores = lambda mesh: [psutil.Process(pid).cpu_affinity() for pid in mesh._pids()]
        with mb.Mesh("1xcpu", threads=1) as first:
            with mb.Mesh("1xcpu", threads=1) as second, mb.Mesh("1xcpu", threads=1) as third:
                assert cores(first) + cores(second) + cores(third) == [both[:1], both[1:], both]
            first.close()
            with mb.Mesh("2xcpu") as pair:
                assert cores(pair) == [both[:1], both[1:]] and pair._threads == 1
        """,
        # The locks are in the temporary folder, and this process's meshes hold some.
        env=os.environ | {"TMPDIR": str(tmp_path_factory.mktemp("locks")), "RAY_TMPDIR": "/tmp"},
    )
