"""Real servers for the tests and benchmarks, in a network that has only loopback."""

import contextlib
import ctypes
import fcntl
import http.server
import os
import re
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import urllib3

_CLONE_NEWNET, _SET_FLAGS, _UP = 0x40000000, 0x8914, 0x1
QUIET_RAY = """
import sys, ray
from meta_backend.runtime.ray.session import ray_session
with ray_session(2):
    print("Ray is at", ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def loopback_only():
    """Moves this thread, and whatever it starts, into a new network namespace. Needs root: PermissionError."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET):
            raise PermissionError(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0


class Program:
    """Python with these arguments, with the hub offline. Leaving the block ends it and all that it started."""

    def __init__(self, *arguments, **environment):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = self.family()
        self.process.stdin.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    def says(self, pattern, seconds=180):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.output)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.05)
        return found[1]

    def family(self, title=""):
        """It and its descendants, or those whose command line has `title`."""
        found = []
        if self.process.poll() is None:
            for process in [own := psutil.Process(self.process.pid), *own.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    found += [process] * (title in " ".join(process.cmdline()))
        return found


def serve(*arguments, **environment):
    return Program("-m", "meta_backend", "serve", "--port", "0", *arguments, **environment)


@contextlib.contextmanager
def hub_of(folder):
    """A hub whose every repository is `folder`. Yields an environment that uses it, and the files that it has sent."""
    fetched = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.file = folder / self.path.split("/", 5)[-1]
            exists = self.file.is_file()
            self.send_response(200 if exists else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header(*("ETag", f'"{hash(self.file):x}"') if exists else ("X-Error-Code", "EntryNotFound"))
            self.send_header("Content-Length", self.file.stat().st_size if exists else 0)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            if self.file.is_file():
                fetched.append(self.file.name)
                self.wfile.write(self.file.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(folder / "cache")}
        try:
            yield os.environ | hub | {"NO_PROXY": "127.0.0.1"}, fetched
        finally:
            server.shutdown()


def fetch(url, json=None, timeout=60, **options):
    """A GET, or a POST of `json`. urllib3's own timeout of 3 s is too short on a busy machine."""
    return urllib3.request("GET" if json is None else "POST", url, json=json, retries=False, timeout=timeout, **options)


def status_of(url, **options):
    try:
        return fetch(url, timeout=30, **options).status
    except urllib3.exceptions.HTTPError:
        return None
