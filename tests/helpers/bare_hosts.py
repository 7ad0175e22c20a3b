"""Hosts with nothing running on them, each in namespaces of its own with no route outside. It needs root.

The program that makes them runs under `nodes.ISOLATED`, and is the switch between them.
"""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from testbed.nodes import ISOLATED, sh


def make_switch():
    assert list(psutil.net_if_stats()) == ["lo"], "not under ISOLATED"
    sh("ip link add switch type bridge; ip link set switch up")


class BareHost:
    """Its `eth0` is on the switch, and its `other0` leads nowhere. It sees the `hidden` folders empty."""

    def __init__(self, number, folder, hidden=()):
        self.number, self.address, self.other_address = number, f"10.0.0.{number}", f"10.0.9.{number}"
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_STATE_HOME": str(folder / "state"),
            "HF_HUB_OFFLINE": "1",
        }
        mounts = "".join(f"mount -t tmpfs none {each}; " for each in ("/dev/shm", *hidden))
        # As the first process, the shell reaps orphans while it waits.
        script = f"{mounts}echo; sleep infinity & wait"
        self._process = subprocess.Popen([*ISOLATED, "sh", "-ec", script], stdout=subprocess.PIPE)
        self._process.stdout.readline()
        (self._first,) = psutil.Process(self._process.pid).children()
        sh(f"ip link add to{number} type veth peer name eth0 netns {self._first.pid}")
        sh(f"ip link set to{number} master switch up")
        self.check(
            f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up; "
            f"ip link add other0 type bridge; ip address add {self.other_address}/24 dev other0; ip link set other0 up"
        )

    def spawn(self, line, **variables):
        """Start a line of shell there, in the host's folder."""
        enter = ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--pid", f"--wd={self.folder}"]
        process = subprocess.Popen(
            [*enter, "sh", "-e"],
            env=self.environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        process.stdin.write(f"{line}\n")  # as it would be typed, and so not in the shell's own arguments
        process.stdin.close()
        process.stdin = None
        return process

    def run(self, line, **variables):
        process = self.spawn(line, **variables)
        output, errors = process.communicate(timeout=180)
        return subprocess.CompletedProcess(line, process.returncode, output, errors)

    def check(self, line, **variables):
        done = self.run(line, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def command_lines(self):
        """Of what was left running there."""
        lines = []
        for process in self._first.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()))
        return [line for line in lines if line not in ("", "sleep infinity")]

    def listeners(self):
        """Each as `ss` shows it, such as ("*%eth0", 7400)."""
        places = [line.split()[3].rpartition(":") for line in self.check("ss -Hltn").splitlines()]
        return [(where, int(port)) for where, _, port in places]

    def received_bytes(self):
        return psutil.net_io_counters(pernic=True)[f"to{self.number}"].bytes_sent

    @contextlib.contextmanager
    def firewall(self, ports):
        """Connections to these ports get no answer, because it goes to a gateway that does not exist."""
        rule = f"ipproto tcp sport {ports} table 9"
        self.check(f"ip route replace default via 10.0.0.254 dev eth0 table 9; ip rule add {rule}")
        try:
            yield
        finally:
            self.check(f"ip rule del {rule}")

    def close(self):
        self._process.kill()
        self._process.communicate(timeout=30)
