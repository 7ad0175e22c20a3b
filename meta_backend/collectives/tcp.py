"""TCP connections between every two members of a group. A thread that waits on them does not hold the GIL."""

import contextlib
import json
import math
import secrets
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from meta_backend.compat.listeners import assigned_ports
from meta_backend.errors import DeviceError

CONNECT_SECONDS = 30.0
_GREETING_SECONDS = 2.0
_GREETING = struct.Struct("!32sI")
"""The secret of the member that listens, and the number of the one that calls."""
_HEADER = struct.Struct("!4q")
"""The request, the exchange within it, and the bytes that its sender will send and receive."""
# A reader is woken only for this much, because each wake-up takes a core from the device.
_BYTES_PER_WAKE_UP = 1 << 19
_LONGEST_POLL_SECONDS = 1e6


class Store(Protocol):
    """Where the members leave their addresses and secrets for each other."""

    def put(self, key: str, value: bytes) -> None: ...
    def wait_for(self, key: str) -> bytes: ...


class PeerLost(DeviceError):
    """The fault lies with another device, or with the way to it."""


@contextlib.contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PeerLost(f"another host stopped or cannot be reached ({error.strerror or error})") from None


def _listen(address: str) -> socket.socket:
    """On a cluster that we started, it takes one of the cluster's ports."""
    family, ports = socket.AF_INET6 if ":" in address else socket.AF_INET, assigned_ports()
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), family=family)
    if ports:
        raise DeviceError(f"the ports {ports[0]}-{ports[-1]} of {address} are all taken; stop a service on that host")
    return socket.create_server((address, 0), family=family)


def _accept(listener: socket.socket, secret: bytes, deadline: float) -> tuple[int, socket.socket]:
    """The next member that calls. A caller who lacks the secret is dropped."""
    while (left := deadline - time.monotonic()) > 0:
        listener.settimeout(left)
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        with contextlib.suppress(OSError, struct.error):
            offered, member = _GREETING.unpack(connection.recv(_GREETING.size))
            if secrets.compare_digest(offered, secret):
                return member, connection
        connection.close()
    raise TimeoutError("timed out")


def connect(member: int, members: int, address: str, store: Store) -> dict[int, socket.socket]:
    """A connection to each other member. Each calls those before it, and listens only until the later ones have."""
    secret, deadline, connections = secrets.token_hex(16), time.monotonic() + CONNECT_SECONDS, {}
    with _listen(address) as listener, _reaching_peers():
        store.put(str(member), json.dumps([address, listener.getsockname()[1], secret]).encode())
        for peer in range(member):
            host, port, theirs = json.loads(store.wait_for(str(peer)))
            connections[peer] = socket.create_connection((host, port), CONNECT_SECONDS, (address, 0))
            connections[peer].sendall(_GREETING.pack(theirs.encode(), member))
        connections.update(_accept(listener, secret.encode(), deadline) for _ in range(member + 1, members))
    return connections


def _fail_after_silence(connection: socket.socket, seconds: float) -> None:
    """The peer's kernel answers these probes however busy the peer is."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them all
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, math.ceil(seconds / 5))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(seconds * 1e3))


def _bytes_of(arrays: Mapping[int, np.ndarray]) -> dict[int, memoryview]:
    return {peer: array.data.cast("B") for peer, array in arrays.items() if array.size}


def _advance(views: dict[int, memoryview], move: Callable[[int, memoryview], int]) -> None:
    """Move as much of each as can be moved without waiting, and keep the rest."""
    for peer, view in list(views.items()):
        with contextlib.suppress(BlockingIOError):
            if not (count := move(peer, view)):
                raise ConnectionError("it closed the connection")
            views[peer] = view[count:]
            if count == len(view):
                del views[peer]


class TcpGroup:
    """One thread at a time may use it.

    A peer may be `timeout` seconds late for an exchange. A link that carries nothing for `silence` seconds is lost.
    """

    def __init__(self, connections: Mapping[int, socket.socket], timeout: float, silence: float) -> None:
        self._connections, self._timeout = connections, timeout
        self._epoch = self._sequence = 0
        for connection in connections.values():
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            _fail_after_silence(connection, silence)

    def begin(self, epoch: int) -> None:
        self._epoch, self._sequence = epoch, 0

    def exchange(self, outgoing: Mapping[int, np.ndarray], incoming: Mapping[int, np.ndarray]) -> None:
        """Send some peers an array each, and fill one from each of some, all at once. The arrays are contiguous.

        Every member calls this equally often. Nothing is sent before its receiver has come, because the kernel would
        take a peer that computes for long, with its buffer full, for a dead link.
        """
        self._sequence += 1
        unsent, unread = _bytes_of(outgoing), _bytes_of(incoming)
        sizes = {peer: (len(unsent.get(peer, b"")), len(unread.get(peer, b""))) for peer in unsent | unread}
        ours = {peer: memoryview(_HEADER.pack(self._epoch, self._sequence, *sizes[peer])) for peer in sizes}
        theirs = {peer: memoryview(bytearray(_HEADER.size)) for peer in sizes}
        self._transfer(ours, dict(theirs))
        for peer, (sent, received) in sizes.items():
            found, expected = _HEADER.unpack(theirs[peer]), (self._epoch, self._sequence, received, sent)
            if found != expected:
                raise DeviceError(f"another host is out of step: at (request, step, bytes) {found}, not {expected}")
        self._transfer(unsent, unread)

    def _transfer(self, unsent: dict[int, memoryview], unread: dict[int, memoryview]) -> None:
        with _reaching_peers():
            while True:
                _advance(unsent, lambda peer, view: self._connections[peer].send(view))
                _advance(unread, lambda peer, view: self._connections[peer].recv_into(view))
                if not (unsent or unread):
                    return
                self._wait_until_ready(unsent, unread)

    def _wait_until_ready(self, unsent: Mapping[int, memoryview], unread: Mapping[int, memoryview]) -> None:
        events, poll = Counter(dict.fromkeys(unsent, select.POLLOUT)), select.poll()
        for peer, view in unread.items():
            events[peer] |= select.POLLIN
            self._connections[peer].setsockopt(
                socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(len(view), _BYTES_PER_WAKE_UP)
            )
        for peer, wanted in events.items():
            poll.register(self._connections[peer], wanted)
        if not poll.poll(min(self._timeout, _LONGEST_POLL_SECONDS) * 1e3):
            raise DeviceError(f"another host did not join a collective within {self._timeout:g} s")
