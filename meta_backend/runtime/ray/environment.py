"""Fits a Ray that we start to the host's proxy, temporary folder and limits."""

import contextlib
import os
import re
import resource
import tempfile
from collections.abc import Iterator

from meta_backend.compat.ray import default_temporary_folder
from meta_backend.errors import DeviceError

_LOOPBACK = "127.0.0.1,localhost,::1"
# Ray puts sockets 64 characters below its folder, a socket's path has at most 107, and Ray takes only ASCII.
_USABLE_FOLDER = re.compile(r"/[A-Za-z0-9_./-]{1,40}")
# Results pass through the store one call at a time. Ray's default would set aside 30% of memory.
_STORE_BYTES = 1 << 30
_LEAST_STORE_BYTES = 80 << 20
FULL_PRIORITY = {"RAY_worker_niceness": "0"}
"""At Ray's default of 15, one busy program leaves a device 3% of its core, and a recovery takes half a minute."""


def cluster_variables(token: str) -> dict[str, str]:
    """For the nodes and the drivers of a cluster that we started."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}


def proxy_exemption() -> dict[str, str]:
    """The variable that keeps Ray's metrics, which go to loopback over gRPC, away from a proxy. Only gRPC reads it."""
    if not any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        return {}
    exempt = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy"))  # noqa: SIM112
    return {"no_grpc_proxy": f"{exempt},{_LOOPBACK}" if exempt else _LOOPBACK}


@contextlib.contextmanager
def temporary_folder() -> Iterator[str | None]:
    """Another path to Ray's temporary folder if Ray cannot use its real one, and otherwise None."""
    if _USABLE_FOLDER.fullmatch(default_temporary_folder()) or not os.path.isdir("/proc/self/fd"):
        yield None
        return
    folder = os.path.join(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/{os.getpid()}/fd/{descriptor}"
    finally:
        os.close(descriptor)


def object_store_bytes() -> int:
    """The store is one file, which each of Ray's processes maps."""
    size = _STORE_BYTES
    for kind, flag, share in ((resource.RLIMIT_FSIZE, "-f", 2), (resource.RLIMIT_AS, "-v", 16)):
        limit = resource.getrlimit(kind)[0]
        if limit == resource.RLIM_INFINITY:
            continue
        if limit < share * _LEAST_STORE_BYTES:
            needed = share * _LEAST_STORE_BYTES
            raise DeviceError(f"`ulimit {flag}` allows {limit >> 20:,} MiB, but Ray needs {needed >> 20:,}; raise it")
        size = min(size, limit // share)
    return size
