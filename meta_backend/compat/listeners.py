"""Keeps the listening sockets of Ray, Serve and collectives to the interface and the ports of our own cluster.

Ray's servers listen on every interface unless the node is on loopback, and no setting changes that.
So each of their sockets is tied to the interface as soon as it exists.
"""

import ctypes
import os
import socket

import psutil

INTERFACE_VARIABLE = "META_BACKEND_NODE_INTERFACE"
PORTS_VARIABLE = "META_BACKEND_NODE_PORTS"
"""A node sets both for its workers. The second is FIRST-LAST."""
_PIDFD_GETFD = 438  # the system call has this number on x86-64 and on AArch64


def assigned_ports() -> range:
    """Those on which this worker may listen, besides Ray's own. On any other Ray the range is empty."""
    if not (text := os.environ.get(PORTS_VARIABLE)):
        return range(0)
    first, last = map(int, text.split("-"))
    return range(first, last + 1)


def confine(pid: int, interface: str, ports: range | None = None) -> None:
    """Make a process's listeners on every interface, or those of them on `ports`, answer only on `interface`.

    The process is this one or a descendant. Raises OSError if the kernel or a container forbids it.
    """
    for each in psutil.Process(pid).net_connections("tcp"):
        if each.status != psutil.CONN_LISTEN or each.laddr.ip not in ("0.0.0.0", "::"):
            continue
        if ports is None or each.laddr.port in ports:
            with socket.socket(fileno=_duplicate(pid, each.fd)) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(interface))


def confine_worker() -> None:
    """Ray calls this in each new worker."""
    confine(os.getpid(), os.environ[INTERFACE_VARIABLE])


def _duplicate(pid: int, descriptor: int) -> int:
    if pid == os.getpid():
        return os.dup(descriptor)
    process = os.pidfd_open(pid)
    try:
        copy = int(ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, process, descriptor, 0))
        if copy < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return copy
    finally:
        os.close(process)
