"""Joins a cluster, or starts a quiet, loopback-only Ray, and leaves it after its last user."""

import contextlib
import ipaddress
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import Future

import psutil
import ray

from meta_backend.compat import listeners
from meta_backend.compat import ray as ray_compat
from meta_backend.compat.patching import variables
from meta_backend.errors import DeviceError, InputError, MetaBackendError
from meta_backend.runtime import forks
from meta_backend.runtime.cluster.control_client import ControlClient
from meta_backend.runtime.cluster.membership import Membership, membership_at
from meta_backend.runtime.cluster.versions import engine_versions, mismatches
from meta_backend.runtime.ray import environment

_START_SECONDS = 120
_STOP_SECONDS = 30
_CONNECT_SECONDS = 5

_lock = threading.Lock()
_users = 0
_owner: "_Owner | None" = None
_has_run = False
"""Ray has run in this process, or in one that it was forked from."""
_is_forked = False
"""It was in one that it was forked from. gRPC's threads outlive Ray, so even a stopped Ray cannot start again here."""


def _after_fork() -> None:
    global _is_forked
    _is_forked = _has_run or ray.is_initialized()
    if _owner:
        _owner.disown()


os.register_at_fork(after_in_child=_after_fork)


def refuse_forked_child() -> None:
    if _is_forked:
        raise forks.forked_error("a mesh cannot be opened in the forked child of a process that has opened one")


@contextlib.contextmanager
def ray_session(devices: int, address: str | None = None) -> Iterator[None]:
    global _users, _owner, _has_run
    refuse_forked_child()
    with _lock:
        _has_run = True
        if not ray.is_initialized():
            if _owner:  # someone else shut our Ray down
                _owner.stop(shut_down=False)
            _owner = None
            _owner = _Owner(devices, address)
        elif address:
            _check_same_cluster(address)
        _users += 1
    try:
        yield
    finally:
        if not _is_forked:
            _leave()


def _leave() -> None:
    global _users, _owner
    with _lock:
        _users -= 1
        if _owner and not _users:
            _owner.stop()
            _owner = None


def uses_users_ray() -> bool:
    """Whether a mesh joins a Ray that the user started or named, rather than one of our own."""
    return is_a_cluster() or (ray.is_initialized() and _owner is None)


def is_a_cluster() -> bool:
    """Whether Ray was reached by an address."""
    return _user_named_a_cluster() or bool(_owner and _owner.address)


def is_our_cluster() -> bool:
    """Whether this process has joined the cluster that `meta-backend cluster` started."""
    return bool(_owner and _owner.membership)


def _endpoint(address: str) -> tuple[str, int] | None:
    """Its IP address and port, unless it is left to Ray to find."""
    if address == "auto":
        return None
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it lacks a host or a port")
        return str(socket.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)[0][4][0]), parts.port
    except (OSError, ValueError) as error:
        raise InputError(f"cannot use the address {address!r} ({error}); give the Ray head's HOST:PORT") from None


def _check_same_cluster(address: str) -> None:
    if _owner and _owner.address == address:
        return
    current = None if ray.util.client.ray.is_connected() else ray.get_runtime_context().gcs_address
    if (_owner and not is_a_cluster()) or (current and _endpoint(address) not in (None, _endpoint(current))):
        raise DeviceError(f"this process already uses the Ray at {current}; close its meshes before joining {address}")


def _join(address: str, own_address: str | None = None) -> None:
    if endpoint := _endpoint(address):
        try:  # Ray would keep trying for minutes
            with socket.create_connection(endpoint, _CONNECT_SECONDS) as connection:
                ours = connection.getsockname()[0]
        except OSError as error:
            raise DeviceError(f"nothing answers at {address} ({error}); start the head, or check its port") from None
        if not (own_address or ipaddress.ip_address(ours).is_loopback):
            own_address = ours
    try:
        with ray_compat.quiet_driver(own_address):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        advice = "if it has token auth, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN as on its nodes"
        raise DeviceError(f"cannot join the Ray cluster at {address} ({first_line}); {advice}") from None


@contextlib.contextmanager
def _joined_as_member(membership: Membership) -> Iterator[None]:
    """The token is the stored one, and the driver's own port is kept to the cluster's interface."""
    theirs = ControlClient.of(membership, membership.interface.address).call("versions")
    if different := mismatches(engine_versions(), theirs, "this program", "the cluster"):
        raise DeviceError(". And ".join(different))
    try:
        with variables(environment.cluster_variables(membership.token)):
            ray_compat.reread_auth_settings()
            with ray_compat.without_uv_packaging():
                _join(membership.address, membership.interface.address)
            listeners.confine(os.getpid(), membership.interface.name, membership.ports.workers)
            yield
    finally:
        ray_compat.reread_auth_settings()


def _user_named_a_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


class _Owner:
    """Runs Ray from a thread of its own: Linux kills Ray's processes when the thread that started them ends."""

    def __init__(self, devices: int, address: str | None) -> None:
        self._devices, self.address = devices, address
        self.membership = membership_at(address)
        self._started: Future[None] = Future()
        self._stopping = threading.Event()
        self._shut_down = True
        self._reaper: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._keep, name="meta-backend-ray", daemon=True)
        self._thread.start()
        try:
            self._started.result(_START_SECONDS)
        except BaseException as error:
            self.stop()
            if isinstance(error, Exception) and not isinstance(error, MetaBackendError):
                raise DeviceError(f"Ray did not start: {error or 'it timed out'}") from error
            raise

    def stop(self, shut_down: bool = True) -> None:
        self._shut_down = shut_down
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)

    def disown(self) -> None:
        """Call this in a forked child."""
        if self._reaper and self._reaper.stdin:
            self._reaper.stdin.close()  # the reaper acts once every copy of this pipe is closed
        ray_compat.disown_ray()

    def _keep(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(variables(environment.proxy_exemption()))
                if self.membership:
                    stack.enter_context(_joined_as_member(self.membership))
                elif self.address:
                    _join(self.address)
                elif not _user_named_a_cluster():
                    stack.enter_context(_quiet_environment())
                    _start_on_loopback(self._devices, stack.enter_context(environment.temporary_folder()))
                    self._reaper = _start_reaper()
                    stack.callback(_dismiss, self._reaper)
                else:
                    ray.init(logging_level=logging.ERROR)
                self._started.set_result(None)
                self._stopping.wait()
            except Exception as error:
                self._started.set_exception(error)
            if self._shut_down:
                ray.shutdown()


@contextlib.contextmanager
def _quiet_environment() -> Iterator[None]:
    """Settings that Ray's processes inherit. The user's own win, and ours do not outlive our Ray."""
    wanted = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this means loopback on Linux too
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        **environment.FULL_PRIORITY,
    }
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        wanted["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    try:
        with variables(added):
            ray_compat.reread_auth_settings()
            yield
    finally:
        ray_compat.reread_auth_settings()


def _start_reaper() -> subprocess.Popen[bytes]:
    pids = [str(child.pid) for child in psutil.Process(ray_compat.raylet_pid()).children()]
    command = [sys.executable, "-P", os.path.join(os.path.dirname(__file__), "reaper.py"), *pids]
    return subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    )


def _dismiss(reaper: subprocess.Popen[bytes]) -> None:
    """By a byte, because a child that native code forked may still hold the pipe open."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        reaper.communicate(b"\n", _CONNECT_SECONDS)


def _start_on_loopback(devices: int, folder: str | None = None) -> None:
    loopback = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    with ray_compat.quiet_local_node(loopback):
        ray.init(
            address="local",
            include_dashboard=False,
            # Ray starts a worker for each CPU ahead of time. Later devices fit too: they reserve a token share.
            num_cpus=devices,
            object_store_memory=environment.object_store_bytes(),
            _temp_dir=folder,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    address = ray.util.get_node_ip_address()
    if loopback and not ipaddress.ip_address(address).is_loopback:
        raise DeviceError(f"it bound {address} instead of loopback; call ray.init yourself before making a Mesh")
