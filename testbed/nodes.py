"""Real Ray nodes on one machine, each in namespaces of its own with no route outside. It needs root.

The program that uses `Network` runs under `ISOLATED`, where it is the head. Ending it ends every node.
Run as a program, this module is one node.
"""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

ISOLATED = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
HEAD, PORT = "10.77.0.1", 6379
ADDRESS = f"{HEAD}:{PORT}"
_START_SECONDS = 90
_ROOT = Path(__file__).parents[1]


def sh(script):
    subprocess.run(["sh", "-ec", script], check=True, timeout=30)


def can_isolate():
    return subprocess.run([*ISOLATED, "true"], capture_output=True, timeout=30, check=False).returncode == 0


def isolate():
    """Start this program again under ISOLATED, unless that is where it is."""
    if [name for name in psutil.net_if_stats() if name != "lo"] or os.getpid() != 1:
        os.execvp(ISOLATED[0], [*ISOLATED, *sys.orig_argv])


class Node:
    def __init__(self, number, process):
        self.number, self.address, self.process = number, f"10.77.0.{number + 1}", process

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def actors(self):
        found = []
        for process in self.processes() if self.process.poll() is None else ():
            with contextlib.suppress(psutil.Error):
                found += [process] * "".join(process.cmdline()[:1]).startswith("ray::DeviceActor")
        return found

    def inside(self, *command):
        """The command line that runs a program on this node."""
        first = psutil.Process(self.process.pid).children()[0].pid if self.number else os.getpid()
        return ["nsenter", f"--target={first}", "--net", "--mount", "--pid", *map(str, command)]

    def shape(self, megabits=None):
        """Both ways."""
        how = f"tbf rate {megabits}mbit burst {max(32, megabits // 4)}kb latency 50ms" if megabits else "pfifo"
        sh(f"tc qdisc replace dev to{self.number} root {how}")
        subprocess.run(self.inside(*f"tc qdisc replace dev eth0 root {how}".split()), check=True, timeout=30)

    def cut(self):
        """Packets vanish, as when a switch fails. Neither end sees its interface go down."""
        sh(f"ip link set to{self.number} nomaster")

    def repair(self):
        sh(f"ip link set to{self.number} master switch")

    def keep_apart(self, apart=True):
        """Nodes that are both kept apart cannot reach each other, but still reach the head."""
        sh(f"bridge link set dev to{self.number} isolated {'on' if apart else 'off'}")

    def kill(self):
        self.process.kill()
        self.process.wait(30)


class Network:
    def __init__(self, head_cpus=1, agents=True, cores_each=1):
        """Without `agents`, the head lacks the dashboard's agent, whose polling costs CPU time."""
        assert list(psutil.net_if_stats()) == ["lo"], "not under ISOLATED"
        sh("mount -t tmpfs shm /dev/shm; ip link set lo up; ip link add switch address 02:00:00:00:00:01 type bridge")
        sh(f"ip address add {HEAD}/24 dev switch; ip link set switch up")
        self._folder = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        os.environ.update(
            RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32), RAY_USAGE_STATS_ENABLED="0",
            RAY_TMPDIR=self._folder.name, HF_HUB_OFFLINE="1",
        )  # fmt: skip
        os.environ.setdefault("RAY_worker_niceness", "0")  # as `cluster start` has it
        self.cores, self.nodes = sorted(os.sched_getaffinity(0)), []
        self.cores_each = cores_each
        head = subprocess.Popen(self._command(0, head_cpus, agents), stdout=subprocess.PIPE, cwd=_ROOT)
        self._start(Node(0, head))

    def add(self, cpus=1, hidden=(), environment=None, wait=True, agents=True):
        """A node on cores of its own, while they last. It sees empty folders in place of the `hidden` ones."""
        number = len(self.nodes)
        mounts = "".join(f"mount -t tmpfs none {folder}; " for folder in ("/dev/shm", *hidden))
        script = f"{mounts}echo; read wired; ip address add 10.77.0.{number + 1}/24 dev eth0; ip link set eth0 up; "
        command = [
            *ISOLATED,
            "sh",
            "-ec",
            script + 'ip link set lo up; exec "$@"',
            "node",
            *self._command(number, cpus, agents),
        ]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=_ROOT, env=os.environ | (environment or {})
        )
        process.stdout.readline()
        sh(f"ip link add to{number} type veth peer name eth0 netns {process.pid}")
        sh(f"ip link set to{number} master switch up")
        process.stdin.write(b"\n")
        process.stdin.flush()
        return self._start(Node(number, process), wait)

    def cores_of(self, number):
        first = number * self.cores_each
        return [self.cores[at % len(self.cores)] for at in range(first, first + self.cores_each)]

    def pinned(self, number, *command):
        """The command line that runs a program on the cores of that node."""
        return ["taskset", "-c", ",".join(map(str, self.cores_of(number))), *command]

    def _command(self, number, cpus, agents):
        arguments = [f"10.77.0.{number + 1}", str(cpus), "agents" if agents else "idle"]
        return self.pinned(number, sys.executable, "-m", __name__, *arguments)

    def _start(self, node, wait=True):
        self.nodes.append(node)
        if wait and not node.process.stdout.readline():
            raise RuntimeError(f"node {node.address} did not start")
        return node

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in psutil.Process(self.nodes[0].process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
        for node in self.nodes:
            node.kill()
        self._folder.cleanup()


def _idle_agents():
    from meta_backend.compat.ray import idle_agents  # only now, because a node may have a broken package

    return idle_agents()


def _be_a_node(address, cpus, agents):
    from ray._private import node, parameter, services

    signal.alarm(_START_SECONDS)
    options = {"gcs_server_port": PORT, "no_monitor": True} if address == HEAD else {"gcs_address": ADDRESS}
    params = parameter.RayParams(
        node_ip_address=address, num_cpus=cpus, object_store_memory=1 << 30, include_dashboard=False,
        include_log_monitor=False, **options,
    )  # fmt: skip
    # Even when it is off, the dashboard's process would start and look for cloud metadata addresses.
    with (
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        mock.patch.object(services, "node_ip_address_from_perspective", lambda *args: address),
        contextlib.nullcontext() if agents else _idle_agents(),
    ):
        started = node.Node(params, head=address == HEAD, shutdown_at_exit=False, spawn_reaper=False)
    signal.alarm(0)
    print(flush=True)
    while started.remaining_processes_alive():
        time.sleep(0.5)
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)


if __name__ == "__main__":
    _be_a_node(sys.argv[1], int(sys.argv[2]), sys.argv[3] == "agents")
