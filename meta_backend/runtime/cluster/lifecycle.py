"""Starts this host's node, as a cluster's head or as a further host, and stops it."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil

from meta_backend.errors import DeviceError, InputError
from meta_backend.runtime.cluster import network
from meta_backend.runtime.cluster.control_client import ControlClient, Unreachable
from meta_backend.runtime.cluster.membership import (
    Membership,
    ProcessId,
    changing_membership,
    forget_membership,
    log_path,
    read_membership,
)
from meta_backend.runtime.cluster.versions import mismatches, versions

TOKEN_VARIABLE = "META_BACKEND_TOKEN"
WARNING_PREFIX = "meta-backend warns: "
"""A line of the node's log that starts with this is shown to the user."""
_NODE_MODULE = "meta_backend.runtime.ray.node"
_START_SECONDS, _STOP_SECONDS, _KILL_SECONDS = 120.0, 15.0, 5.0


def start(interface: str | None, port: int | None, token: str | None, cache_bytes: int) -> Membership:
    """Make this host a head, unless it is one. A head that ended without `stop` keeps its token."""
    with changing_membership():
        before = read_membership()
        if before and before.is_running:
            is_same = (
                before.is_head
                and interface in (None, *before.interface)
                and port in (None, before.ports.first)
                and token in (None, before.token)
            )
            return _unchanged(before, is_same)
        found = network.find_interface(interface)
        ports = network.checked_ports(network.DEFAULT_PORT if port is None else port)
        with network.holding(found, ports):
            pass
        token = token or (before.token if before and before.is_head else secrets.token_hex(32))
        return _launch(
            Membership(head=found.address, ports=ports, interface=found, token=token, cache_bytes=cache_bytes)
        )


def join(address: str, interface: str | None, token: str | None, cache_bytes: int) -> Membership:
    """Add this host to a cluster. Whatever would make that fail later, and slowly, is tried first."""
    head, ports = network.resolve_head(address)
    with changing_membership():
        before = read_membership()
        is_same_cluster = before is not None and (before.head, before.ports) == (head, ports)
        if before and before.is_running:
            return _unchanged(before, is_same_cluster and not before.is_head and token in (None, before.token))
        token = token or (before.token if before and is_same_cluster else None)
        if not token:
            raise InputError(
                f"joining needs the cluster's token; paste the whole command that `cluster start` printed, "
                f"which sets {TOKEN_VARIABLE}, or give --token-file"
            )
        named = network.find_interface(interface) if interface else None
        theirs = ControlClient(head, ports, token).call("versions")
        if different := mismatches(versions(), theirs, "this host", "the head"):
            raise DeviceError(". And ".join(different))
        found = named or network.find_interface(network.own_address_towards(head))
        membership = Membership(head=head, ports=ports, interface=found, token=token, cache_bytes=cache_bytes)
        _check_ports(membership)
        return _launch(membership)


def stop() -> list[str]:
    """Stop this host's node, and on the head every other one too. Returns the addresses of those that were running."""
    with changing_membership():
        membership = read_membership()
        stopped = []
        if membership and membership.process and membership.is_running:
            stopped = [membership.interface.address, *(_stop_others(membership) if membership.is_head else ())]
            _end(membership.process)
        forget_membership()
        return stopped


def _unchanged(running: Membership, is_same: bool) -> Membership:
    if not is_same:
        role = "the head of" if running.is_head else "in"
        raise InputError(f"this host is {role} the cluster at {running.address}; run `meta-backend cluster stop` first")
    return running


def _other_hosts(membership: Membership) -> list[str]:
    hosts = ControlClient.of(membership, membership.head).call("hosts")
    return [address for address, is_alive in hosts.items() if is_alive and address != membership.interface.address]


def _check_ports(membership: Membership) -> None:
    """Both ways, with every host."""
    ours, ports = membership.interface.address, membership.ports

    def problem_with(other: str) -> str | None:
        try:
            inward = ControlClient.of(membership, other).call("blocked_ports", address=ours, all_listen=True)
        except Unreachable as error:
            # Ray takes a minute to notice a lost host, and that host is no reason to keep this one out.
            warnings.warn(str(error), stacklevel=1)
            return None
        if inward:
            return network.blocked_message(other, ours, inward, ports)
        if outward := network.blocked_ports(other, ports):
            return network.blocked_message(ours, other, outward, ports)
        return None

    with network.holding(membership.interface, ports), ThreadPoolExecutor(4) as pool:
        if problem := next(filter(None, pool.map(problem_with, _other_hosts(membership))), None):
            raise DeviceError(problem)


def _launch(membership: Membership) -> Membership:
    environment = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLE}
    with open(log_path(), "wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _NODE_MODULE],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd="/",
            env=environment,
            start_new_session=True,  # it outlives the terminal
        )
    membership = membership.model_copy(update={"process": ProcessId.of(process.pid)})
    try:
        assert process.stdin
        with process.stdin:  # the node waits for this to close, so it never runs unrecorded
            membership.save()
        _await_node(membership, process)
    except BaseException:
        if membership.process:
            _end(membership.process)
        forget_membership()
        raise
    for line in _log_lines():
        if line.startswith(WARNING_PREFIX):
            warnings.warn(line.removeprefix(WARNING_PREFIX), stacklevel=1)
    return membership


def _await_node(membership: Membership, process: subprocess.Popen[bytes]) -> None:
    """Its control port opens once Ray is up."""
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Unreachable):
            ControlClient.of(membership, membership.interface.address).call("hosts")
            return
        time.sleep(0.1)
    reason = f"it took over {_START_SECONDS:g} s" if process.poll() is None else "".join(_log_lines()[-1:])
    raise DeviceError(f"Ray did not start ({reason}); see {log_path()}")


def _log_lines() -> list[str]:
    return log_path().read_text(errors="replace").strip().splitlines()


def _stop_others(membership: Membership) -> list[str]:
    def stopped(address: str) -> bool:
        try:
            ControlClient.of(membership, address).call("stop")
        except DeviceError:
            warnings.warn(f"{address} does not answer; its node ends once it misses the head", stacklevel=1)
            return False
        return True

    try:
        others = _other_hosts(membership)
    except DeviceError:
        warnings.warn("the head does not answer; the other hosts' nodes end once they miss it", stacklevel=1)
        return []
    with ThreadPoolExecutor(16) as pool:
        return [address for address, is_stopped in zip(others, pool.map(stopped, others), strict=True) if is_stopped]


def _end(node: ProcessId) -> None:
    """End that process and its descendants. Each is known by its pid and its start, so no other is ever hit."""
    family: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(node.pid)
        if not node.is_running:
            return
        family = [process, *process.children(recursive=True)]
        process.terminate()
    identities = list(filter(None, (ProcessId.of(each.pid) for each in family)))
    _wait_until_ended([node], _STOP_SECONDS)
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()  # psutil compares the start first
    if left := _wait_until_ended(identities, _KILL_SECONDS):
        raise DeviceError(f"process {left[0].pid} does not end, as when a driver or a disk hangs; run this again later")


def _wait_until_ended(processes: list[ProcessId], seconds: float) -> list[ProcessId]:
    deadline = time.monotonic() + seconds
    while (left := [each for each in processes if each.is_running]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left
