"""Calls a host's control port.

That port is apart from Ray, because Ray cannot say why it fails to connect, and cannot talk to another version.
"""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from meta_backend.errors import DeviceError
from meta_backend.runtime.cluster.host_devices import GPU_SECONDS
from meta_backend.runtime.cluster.membership import Membership
from meta_backend.runtime.cluster.network import CONNECT_SECONDS, Ports, firewall_fix, own_address_towards
from meta_backend.sharding.hardware import Link

PROTOCOL_VERSION = 1
BLANK_SECONDS = 0.25
"""For how long a host sends zeros to one that is timing their link."""
_ANSWER_SECONDS = GPU_SECONDS + 5
_MOST_ANSWER_BYTES = 1 << 20
_ROUND_TRIPS = 5


class Unreachable(DeviceError):
    """No connection to a host's control port could be made."""


class ControlClient:
    def __init__(self, address: str, ports: Ports, token: str) -> None:
        self.address, self._ports, self._token = address, ports, token

    @classmethod
    def of(cls, membership: Membership, address: str) -> "ControlClient":
        return cls(address, membership.ports, membership.token)

    def call(self, method: str, **arguments: Any) -> Any:
        """The result of that method of the host's `Control`."""
        with self._response(method, arguments) as response:
            answer = json.loads(response.read(_MOST_ANSWER_BYTES))
            if answer["version"] != PROTOCOL_VERSION:
                raise DeviceError(f"{self.address} has another release of meta-backend; install the same on both")
            if "error" in answer:
                raise DeviceError(f"on {self.address}: {answer['error']}")
            return answer["result"]

    def time_link(self) -> Link:
        """The time of a round trip, and the rate at which that host's bytes arrive here."""
        with self._response("blank", {}) as response:
            buffer, received = bytearray(1 << 18), 0
            response.readinto(buffer)  # a link lets a first burst through too fast
            began = time.perf_counter()
            while count := response.readinto(buffer):
                received += count
            rate = received / (time.perf_counter() - began)
            return Link(min(self._round_trip() for _ in range(_ROUND_TRIPS)), rate)

    def _round_trip(self) -> float:
        began = time.perf_counter()
        with self._connect():
            return time.perf_counter() - began

    def _connect(self) -> socket.socket:
        port = self._ports.control
        try:
            return socket.create_connection((self.address, port), CONNECT_SECONDS)
        except ConnectionRefusedError:
            problem = f"{self.address} refuses connections to port {port}; check that its node is running"
        except OSError as error:
            problem = f"{self.address} does not answer on port {port} ({error}); check that it is on this network"
        if (ours := own_address_towards(self.address)) is None:
            raise Unreachable(f"this host has no route to {self.address}; connect both to one network")
        raise Unreachable(f"{problem}, or {firewall_fix(ours, self.address, self._ports)}")

    @contextlib.contextmanager
    def _response(self, method: str, arguments: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.sock = self._connect()
            connection.sock.settimeout(_ANSWER_SECONDS)
            try:
                connection.request(
                    "POST", f"/{method}", json.dumps(arguments), {"Authorization": f"Bearer {self._token}"}
                )
                with connection.getresponse() as response:
                    if response.status == HTTPStatus.UNAUTHORIZED:
                        raise DeviceError(
                            f"the token is wrong for the cluster at {self.address}; "
                            "run `meta-backend cluster start` on its head again, and paste the command that it prints"
                        )
                    yield response
            except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
                raise DeviceError(
                    f"port {self._ports.control} of {self.address} does not answer as a node of meta-backend does "
                    f"({error!r}); check the address. A Ray of your own is used with --address"
                ) from None
