"""A host's control port, which answers the `cluster` commands of those who have the token."""

import contextlib
import hmac
import http.server
import json
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from meta_backend.errors import MetaBackendError
from meta_backend.runtime.cluster.control_client import BLANK_SECONDS, PROTOCOL_VERSION, ControlClient
from meta_backend.runtime.cluster.host_devices import cpu_device, gpu_devices
from meta_backend.runtime.cluster.membership import Membership
from meta_backend.runtime.cluster.network import blocked_ports
from meta_backend.runtime.cluster.versions import engine_versions, versions

_METHODS = ("versions", "hosts", "describe", "blocked_ports", "time_link", "stop")
_MOST_REQUEST_BYTES = 4096
_LEAST_BLANK_BYTES = 1 << 20


class Control:
    """What a host does when it is asked. `hosts` gives whether each address of the cluster is alive."""

    def __init__(self, membership: Membership, has_gpus: bool, hosts: Callable[[], dict[str, bool]]) -> None:
        self.membership, self.hosts = membership, hosts
        self.asked_to_stop = threading.Event()
        self._has_gpus = has_gpus
        self._engine_versions = engine_versions()

    def versions(self) -> dict[str, str]:
        """New workers import the packages as they are now, but Ray stays as it was started."""
        return versions() | self._engine_versions

    def describe(self) -> dict[str, Any]:
        gpus = gpu_devices() if self._has_gpus else []
        return {"name": socket.gethostname(), "devices": [cpu_device(), *gpus], "versions": self.versions()}

    def blocked_ports(self, address: str, all_listen: bool = False) -> list[int]:
        return blocked_ports(address, self.membership.ports, all_listen)

    def time_link(self, address: str) -> dict[str, float]:
        return ControlClient.of(self.membership, address).time_link()._asdict()

    def stop(self) -> None:
        self.asked_to_stop.set()


class _Server(socketserver.ThreadingTCPServer):
    """Python's HTTPServer would look up this host's name, which can take long."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64
    control: Control


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_POST(self) -> None:
        control, method = self.server.control, self.path.removeprefix("/")
        length = self.headers.get("Content-Length", "")
        if not (length.isdecimal() and int(length) <= _MOST_REQUEST_BYTES):
            return self._answer(HTTPStatus.BAD_REQUEST, error=f"a request has at most {_MOST_REQUEST_BYTES} bytes")
        body = self.rfile.read(int(length))  # closing with bytes unread would reset the connection, and lose the answer
        expected = f"Bearer {control.membership.token}"
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected.encode()):
            return self._answer(HTTPStatus.UNAUTHORIZED, error="the token is wrong")
        if method == "blank":
            return self._send_zeros()
        if method not in _METHODS:
            return self._answer(HTTPStatus.NOT_FOUND, error="its meta-backend is another release; install the same")
        try:
            self._answer(HTTPStatus.OK, result=getattr(control, method)(**json.loads(body)))
        except MetaBackendError as error:
            self._answer(HTTPStatus.INTERNAL_SERVER_ERROR, error=str(error))

    def _answer(self, status: HTTPStatus, **fields: Any) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"version": PROTOCOL_VERSION, **fields}).encode())

    def _send_zeros(self) -> None:
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        zeros, sent, end = bytes(1 << 16), 0, time.monotonic() + BLANK_SECONDS
        while time.monotonic() < end or sent < _LEAST_BLANK_BYTES:
            sent += self.wfile.write(zeros)

    def log_message(self, format: str, *arguments: Any) -> None:
        """The node's log is for failures."""


@contextlib.contextmanager
def serving(control: Control) -> Iterator[None]:
    membership = control.membership
    with _Server((membership.interface.address, membership.ports.control), _Handler) as server:
        server.control = control
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
