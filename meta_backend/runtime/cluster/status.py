"""Asks every host of the cluster what it has, and tries the links between them."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from meta_backend.errors import DeviceError
from meta_backend.runtime.cluster.control_client import ControlClient
from meta_backend.runtime.cluster.membership import Membership
from meta_backend.runtime.cluster.network import blocked_message
from meta_backend.runtime.cluster.versions import mismatches

_REPORT_VERSION = 1
# With more hosts, only the links to the head are tried.
_MOST_HOSTS_IN_PAIRS = 5


def cluster_status(membership: Membership) -> dict[str, Any]:
    """The report that `cluster status --json` prints. Each of its `problems` comes with the fix."""
    known = ControlClient.of(membership, membership.head).call("hosts")
    addresses = sorted(known, key=lambda address: (address != membership.head, address))
    hosts, links, problems = [], [], []

    def describe(address: str) -> dict[str, Any]:
        if not known[address]:
            raise DeviceError(f"{address} was lost; run `meta-backend cluster join {membership.address}` there")
        return {"address": address, **ControlClient.of(membership, address).call("describe")}

    with ThreadPoolExecutor(16) as pool:
        for answer in [pool.submit(describe, address) for address in addresses]:
            try:
                hosts.append(answer.result())
            except DeviceError as error:
                problems.append(str(error))
    for host in hosts[1:]:
        problems += mismatches(host["versions"], hosts[0]["versions"], host["address"], hosts[0]["address"])

    # One pair at a time, because links may share a wire.
    for first, second in itertools.combinations([host["address"] for host in hosts], 2):
        if first == membership.head or len(hosts) <= _MOST_HOSTS_IN_PAIRS:
            try:
                links.append(_try_link(membership, first, second))
            except DeviceError as error:
                problems.append(str(error))
    return {
        "version": _REPORT_VERSION,
        "address": membership.address,
        "ports": str(membership.ports),
        "hosts": hosts,
        "links": links,
        "problems": problems,
    }


def _try_link(membership: Membership, first: str, second: str) -> dict[str, Any]:
    for source, target in ((first, second), (second, first)):
        if blocked := ControlClient.of(membership, source).call("blocked_ports", address=target):
            raise DeviceError(blocked_message(source, target, blocked, membership.ports))
    link = ControlClient.of(membership, second).call("time_link", address=first)
    return {
        "hosts": [first, second],
        "round_trip_seconds": link["seconds"],
        "bytes_per_second": link["bytes_per_second"],
    }
