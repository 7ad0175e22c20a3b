"""Gives a Gloo device a fixed port, for which Gloo has no setting. Check it when xoscar's version changes.

A device has one listening socket, on a port of the kernel's choosing, which its thread watches through epoll.
Before anyone knows that port, another socket takes its descriptor and its place in the epoll set.
"""

import contextlib
import ctypes
import os
import platform
import re
import select
import socket
import struct
from pathlib import Path
from typing import NamedTuple

import psutil

from meta_backend.errors import DeviceError

_EPOLL_CTL_ADD = 1
_EPOLL_EVENT = struct.Struct("=IQ" if platform.machine() == "x86_64" else "IQ")  # only there is it packed
_UNKNOWN_GLOO = 'this xoscar cannot be kept to fixed ports; run `pip install "meta-backend[cluster]"`'


class MovedPort(NamedTuple):
    address: str
    old: int
    new: int

    def corrected(self, announcement: bytes) -> bytes:
        """Gloo still tells its peers of the old port, in a `sockaddr_in` for each."""
        old, new = (struct.pack("!H4s", port, socket.inet_aton(self.address)) for port in (self.old, self.new))
        family = struct.pack("=H", socket.AF_INET)
        if family + old not in announcement:
            raise DeviceError(_UNKNOWN_GLOO)
        return announcement.replace(family + old, family + new)


def listening_ports(address: str) -> dict[int, int]:
    """This process's on that address, by descriptor."""
    sockets = psutil.Process().net_connections("tcp4")
    return {
        each.fd: each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr.ip == address
    }


def move_new_listener(address: str, before: dict[int, int], ports: range) -> MovedPort:
    """Move the one that is not among the `listening_ports` from `before` to the first of `ports` that is free."""
    added = listening_ports(address).items() - before.items()
    if len(added) != 1:
        raise DeviceError(_UNKNOWN_GLOO)
    descriptor, old_port = added.pop()
    epoll, handler = _watcher_of(descriptor)
    with _listen(address, ports) as listener:
        listener.setblocking(os.get_blocking(descriptor))
        os.dup2(listener.fileno(), descriptor, inheritable=False)  # the old socket closes, and leaves the epoll set
        event = _EPOLL_EVENT.pack(select.EPOLLIN, handler)
        if ctypes.CDLL(None).epoll_ctl(epoll, _EPOLL_CTL_ADD, descriptor, event):
            raise DeviceError(_UNKNOWN_GLOO)
        return MovedPort(address, old_port, listener.getsockname()[1])


def _listen(address: str, ports: range) -> socket.socket:
    for port in ports:
        with contextlib.suppress(OSError):
            return socket.create_server((address, port), backlog=socket.SOMAXCONN)
    raise DeviceError(f"the ports {ports[0]}-{ports[-1]} of {address} are all taken; close a mesh that uses this host")


def _watcher_of(descriptor: int) -> tuple[int, int]:
    """The epoll set that has it, and the pointer that its events carry."""
    entry = re.compile(rf"^tfd: +{descriptor} events: +\w+ data: +(\w+) .* ino:{os.fstat(descriptor).st_ino:x} ", re.M)
    for path in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            if found := entry.search(path.read_text()):
                return int(path.name), int(found[1], 16)
    raise DeviceError(_UNKNOWN_GLOO)
