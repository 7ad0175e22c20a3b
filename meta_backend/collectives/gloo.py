"""Gloo over TCP, through xoscar's binding, which needs no torch. It holds the GIL while it waits."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import math
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from meta_backend.compat.gloo import MovedPort, listening_ports, move_new_listener
from meta_backend.compat.listeners import assigned_ports
from meta_backend.errors import DeviceError

CONNECT_SECONDS = 30.0


class Store(Protocol):
    """Where the members leave their addresses for each other."""

    def put(self, key: str, value: bytes) -> None: ...
    def wait_for(self, key: str) -> bytes: ...


@functools.cache
def _binding() -> Any:
    """Loaded by itself: its package would bring pandas into every actor."""
    package = importlib.util.find_spec("xoscar")
    folders = [str(Path(package.origin).with_name("collective"))] if package and package.origin else []
    spec = importlib.machinery.PathFinder.find_spec("xoscar_pygloo", folders)
    if not (spec and spec.loader):
        raise DeviceError("devices on several hosts need Gloo; run `pip install meta-backend[cluster]` on every host")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@functools.cache
def _device(address: str) -> tuple[Any, MovedPort | None]:
    """One for all of this process's groups. On a cluster that we started, it listens on one of the cluster's ports."""
    if not (ports := assigned_ports()):
        return _new_device(address), None
    before = listening_ports(address)
    device = _new_device(address)
    return device, move_new_listener(address, before, ports)


def _new_device(address: str) -> Any:
    """Its thread spins while ours holds a lock. On one core it must not preempt ours, so it inherits SCHED_BATCH."""
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(AttributeError, OSError):
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        return _binding().transport.tcp.CreateDevice(_binding().transport.tcp.attr(address))


def _connections() -> set[Any]:
    return {each for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_ESTABLISHED}


def _fail_after_silence(descriptor: int, seconds: float) -> None:
    """Gloo would wait out its timeout on a dead link. The peer's kernel answers these probes however busy it is."""
    with contextlib.suppress(AttributeError, OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, math.ceil(seconds / 5))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(seconds * 1e3))


def _bytes_of(source: np.ndarray, result: np.ndarray) -> tuple[int, int, int]:
    return source.ctypes.data, result.ctypes.data, source.nbytes


class _StoreAdapter:
    def __init__(self, store: Store, moved: MovedPort | None) -> None:
        self._store, self._moved = store, moved
        self.get_tcp = store.wait_for

    def set_tcp(self, key: str, value: bytes) -> None:
        self._store.put(key, self._moved.corrected(value) if self._moved else value)

    def wait(self, keys: list[str]) -> None:
        for key in keys:
            self.get_tcp(key)


@contextlib.contextmanager
def _reaching_peers() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PeerLost(f"another host stopped or cannot be reached ({str(error).rpartition('] ')[2]})") from None


class PeerLost(DeviceError):
    """The fault lies with another device, or with the way to it."""


class GlooGroup:
    """Operations with different tags never meet. A link that carries nothing for `silence` seconds is lost."""

    def __init__(self, member: int, members: int, address: str, store: Store, timeout: float, silence: float) -> None:
        self._gloo = gloo = _binding()
        self._member = member
        self._context = gloo.rendezvous.Context(member, members)
        self._context.setTimeout(timedelta(seconds=CONNECT_SECONDS))
        device, moved = _device(address)
        before = _connections()
        with _reaching_peers():
            self._context.connectFullMesh(gloo.rendezvous.CustomStore(_StoreAdapter(store, moved)), device)
        for connection in _connections() - before:  # the binding does not reveal its sockets
            _fail_after_silence(connection.fd, silence)
        self._context.setTimeout(timedelta(seconds=min(timeout, 1e6)))

    def all_reduce(self, source: int, result: int, floats: int, tag: int) -> None:
        """Each piece is summed by one member and copied to the others, so all get the same bits."""
        with _reaching_peers():
            self._gloo.allreduce(self._context, source, result, floats, self._gloo.glooFloat32, tag=tag)

    def all_gather(self, offered: np.ndarray, arrived: np.ndarray, tag: int) -> None:
        """`arrived` gets a row from each member."""
        if len(arrived) == 2:
            return self._swap(offered, offered, arrived, tag)
        with _reaching_peers():
            self._gloo.allgather(self._context, *_bytes_of(offered, arrived), self._gloo.glooUint8, tag)

    def all_to_all(self, offered: np.ndarray, arrived: np.ndarray, tag: int) -> None:
        """Both have a row for each member."""
        if len(arrived) == 2:
            return self._swap(offered[self._member], offered[1 - self._member], arrived, tag)
        with _reaching_peers():
            self._gloo.all_to_all(self._context, *_bytes_of(offered, arrived), self._gloo.glooUint8, tag)

    def _swap(self, kept: np.ndarray, sent: np.ndarray, arrived: np.ndarray, tag: int) -> None:
        """Two members add their bits as integers, and each takes its own off again.

        Gloo's gathers announce that they are ready to receive only after they have queued their data, so the two
        directions take turns. Its all-reduce fills both at once.
        """
        ours, theirs = sent.view(np.uint32), arrived[1 - self._member].view(np.uint32)
        with _reaching_peers():
            self._gloo.allreduce(
                self._context, ours.ctypes.data, theirs.ctypes.data, ours.size, self._gloo.glooUint32, tag=tag
            )
        theirs -= ours
        arrived[self._member] = kept

    def send(self, source: int, nbytes: int, peer: int, tag: int) -> None:
        with _reaching_peers():
            self._gloo.send(self._context, source, nbytes, self._gloo.glooUint8, peer, tag)

    def receive(self, result: int, nbytes: int, peer: int, tag: int) -> None:
        with _reaching_peers():
            self._gloo.recv(self._context, result, nbytes, self._gloo.glooUint8, peer, tag)
