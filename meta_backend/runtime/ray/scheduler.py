"""Finds room for a mesh's devices: on one machine, in a placement group that the caller is in, or on a cluster."""

import contextlib
import re
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from meta_backend.backends.kinds import HOST_KIND, RAY_GPU_KIND
from meta_backend.errors import DeviceError
from meta_backend.runtime.devices import EACH, DeviceSpec, is_all, is_auto, on_each, parse_device_specs
from meta_backend.runtime.ray.hosts import Host, NodeAgents, free_resources, live_hosts
from meta_backend.runtime.ray.reservation import Bundle, Claim, Reservation, claims_in, pack, reserve
from meta_backend.runtime.ray.session import is_a_cluster, uses_users_ray

_NODE_ID = "ray.io/node-id"
_LOOKS_LIKE_AN_ID = re.compile("[0-9a-f]{56}")
_POLL_SECONDS = 0.2
# Ray's count of what is free lags, so the autoscaler is not asked at once.
_PATIENCE_SECONDS, _CONFIRM_SECONDS = 2.0, 5.0


class Lease(NamedTuple):
    placement: Any
    is_ours: bool
    members: tuple[int, ...]
    """Which of the mesh's devices it has room for."""
    claims: Sequence[Claim]

    def release(self) -> None:
        if self.is_ours:
            _remove(self.placement)


def _remove(placement: Any) -> None:
    if placement and ray.is_initialized():
        with contextlib.suppress(RayError, ValueError):
            ray.util.remove_placement_group(placement)


def hosts_with_devices() -> dict[str, Host]:
    return {id: host for id, host in live_hosts().items() if all_devices({id: host})}


def all_devices(hosts: dict[str, Host]) -> list[DeviceSpec]:
    """Every GPU that Ray knows, and a CPU device on each host that has none, host by host."""
    specs = []
    for id, host in hosts.items():
        gpus = [RAY_GPU_KIND.device_name(ordinal) for ordinal in range(int(host.resources.get("GPU", 0)))]
        if gpus or "CPU" in host.resources:
            specs += [DeviceSpec(name, id) for name in gpus or [HOST_KIND.name]]
    return specs


class Scheduler:
    """`wait` is the seconds that room may take to appear.

    `borrowed` is the caller's placement group, and `cards` are any that the caller has chosen in place of that group's.
    """

    def __init__(
        self,
        devices: str,
        threads: int | None,
        wait: float,
        borrowed: Any,
        cards: Sequence[str],
        abandoned: Callable[[], bool],
    ) -> None:
        self.agents, self._borrowed, self._wait, self._abandoned = NodeAgents(), borrowed, wait, abandoned
        self._cards = cards
        self._cpus, hosts = threads or 1, live_hosts()
        self.specs = parse_device_specs(devices)
        self.is_shared = not borrowed and (is_a_cluster() or len(hosts) > 1)
        """Others use these hosts too, so the devices reserve real CPUs."""
        if self.is_shared and is_auto(devices):
            gpus = [spec for spec in all_devices(hosts) if spec.kind.is_accelerator]
            self.specs = gpus or [DeviceSpec(HOST_KIND.name, EACH)]
        elif is_all(devices):
            self.specs = all_devices(self.agents.answering(hosts_with_devices(), abandoned)) or self.specs
        needed = {spec.kind.ray_resource for spec in self.specs if spec.host == EACH}
        self.specs = on_each(self.specs, [id for id, host in hosts.items() if needed <= host.resources.keys()])
        if not self.specs:
            raise DeviceError(f"no host of the cluster has the {' and '.join(needed)} that {devices!r} asks for")
        self._short_since: float | None = None
        self._has_started = False
        self.start_seconds: float | None = None
        """How long the last actors took to start."""

    def acquire(self) -> Lease:
        """Once the mesh has run, it makes do with fewer devices when the wait is over."""
        everyone = tuple(range(len(self.specs)))
        if self._borrowed:
            return Lease(
                self._borrowed, False, everyone, claims_in(self._borrowed.bundle_specs, self.specs, self._cards)
            )
        # The wait goes on across calls that give up sooner.
        began = time.monotonic()
        self._short_since = self._short_since or began
        reservation = reserve(self.specs, not uses_users_ray(), *[self._cpus] * self.is_shared)
        end = max(self._short_since + self._wait, began + _PATIENCE_SECONDS)
        lease = (self._on_the_cluster if self.is_shared else self._on_one_machine)(reservation, end)
        if not lease:
            if self._abandoned():
                raise DeviceError("the call was interrupted, or the mesh was closed")
            raise self._no_room(reservation.bundles)
        self._has_started = True
        self._short_since = None if lease.members == everyone else self._short_since
        return lease

    def could_grow(self, members: Sequence[int]) -> bool:
        """Whether there is room again for the devices that were left out."""
        specs = [spec for at, spec in enumerate(self.specs) if at not in members]
        missing = reserve(specs, False, self._cpus)
        return len(self._pack(missing, specs)[0]) == len(missing.bundles)

    def _on_one_machine(self, reservation: Reservation, end: float) -> Lease | None:
        self._check_hosts_exist(live_hosts())
        with contextlib.ExitStack() as undo:
            undo.callback(_remove, asked := ray.util.placement_group(reservation.bundles, "STRICT_PACK"))
            while not self._abandoned() and time.monotonic() < end:
                if asked.wait(_POLL_SECONDS):
                    undo.pop_all()
                    return Lease(asked, True, tuple(range(len(self.specs))), reservation.claims)
        return None

    def _on_the_cluster(self, reservation: Reservation, end: float) -> Lease | None:
        patient_until, asked = time.monotonic() + _PATIENCE_SECONDS, None
        try:
            while not self._abandoned():
                is_over = (now := time.monotonic()) > end
                if asked and not is_over and asked.wait(_POLL_SECONDS):
                    lease, asked = self._in_order(asked, reservation), None
                else:
                    lease = self._packed(reservation, partly=is_over and self._has_started)
                if lease or is_over:
                    return lease
                if not asked and now > patient_until and not self.agents.silent():
                    asked = self._ask_for_nodes(reservation)
                time.sleep(_POLL_SECONDS * (not asked))
            return None
        finally:
            _remove(asked)

    def _pack(self, reservation: Reservation, specs: Sequence[DeviceSpec]) -> tuple[dict[int, str], dict[str, Host]]:
        silent = self.agents.silent()
        hosts = {id: host for id, host in live_hosts().items() if id not in silent}
        return pack(reservation.bundles, self._allowed(reservation, specs, hosts), free_resources(hosts)), hosts

    def _allowed(
        self, reservation: Reservation, specs: Sequence[DeviceSpec], hosts: dict[str, Host]
    ) -> list[list[str]]:
        named = {claim.bundle: spec.host for claim, spec in zip(reservation.claims, specs, strict=True)}
        taken = {name for name in named.values() if name in hosts}

        def allowed(name: str | None) -> list[str]:
            matches = [id for id, host in hosts.items() if name is None or host.is_called(name)]
            # A node's id changes when it is replaced, so one that was picked by `each` may be any new one.
            return matches or [id for id in hosts if id not in taken and name and _LOOKS_LIKE_AN_ID.fullmatch(name)]

        return [allowed(named[at]) for at in range(len(reservation.bundles))]

    def _packed(self, reservation: Reservation, partly: bool) -> Lease | None:
        placed, hosts = self._pack(reservation, self.specs)
        if len(placed) < (1 if partly else len(reservation.bundles)):
            return None
        if not self.agents.all_answer([hosts[id] for id in set(placed.values())], self._abandoned):
            return self._packed(reservation, partly) if partly and not self._abandoned() else None
        kept = sorted(placed)
        selectors = [{_NODE_ID: placed[at]} for at in kept]
        placement = ray.util.placement_group([reservation.bundles[at] for at in kept], bundle_label_selector=selectors)
        if not placement.wait(_CONFIRM_SECONDS):
            _remove(placement)
            return None
        members = tuple(at for at, claim in enumerate(reservation.claims) if claim.bundle in placed)
        claims = [
            claim._replace(bundle=kept.index(claim.bundle)) for claim in reservation.claims if claim.bundle in placed
        ]
        return Lease(placement, True, members, claims)

    def _ask_for_nodes(self, reservation: Reservation) -> Any:
        """A placement group that has to wait is what makes an autoscaler add nodes."""
        if any(spec.host for spec in self.specs):
            return None
        return ray.util.placement_group(reservation.bundles, "PACK")

    def _in_order(self, placement: Any, reservation: Reservation) -> Lease | None:
        """Ray chose the hosts. Like devices are renumbered, so that those of a host follow each other."""
        hosts, node_of = live_hosts(), ray.util.placement_group_table(placement)["bundles_to_node_id"]
        if not self.agents.all_answer([hosts[id] for id in set(node_of.values())], self._abandoned):
            _remove(placement)
            return None
        claims = list(reservation.claims)
        cpus = [at for at, spec in enumerate(self.specs) if spec.kind is HOST_KIND]
        by_host = sorted((claims[at] for at in cpus), key=lambda claim: list(hosts).index(node_of[claim.bundle]))
        for at, claim in zip(cpus, by_host, strict=True):
            claims[at] = claim
        return Lease(placement, True, tuple(range(len(claims))), claims)

    def _check_hosts_exist(self, hosts: dict[str, Host]) -> None:
        for name in {spec.host for spec in self.specs}:
            if name and not any(host.is_called(name) for host in hosts.values()):
                known = ", ".join(f"{host} ({host.name})" for host in hosts.values())
                raise DeviceError(f"Ray has no host {name!r}; it has {known}. To use a cluster, give its address")

    def _no_room(self, bundles: Sequence[Bundle]) -> DeviceError:
        hosts, silent = live_hosts(), self.agents.silent()
        if not self._has_started:
            self._check_hosts_exist(hosts)
        cpus, gpus = (sum(bundle.get(kind, 0) for bundle in bundles) for kind in ("CPU", "GPU"))
        state = "; ".join(
            f"{hosts[id]} "
            + (
                "does not answer"
                if id in silent
                else f"has {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs free"
            )
            for id, free in free_resources(hosts).items()
        )
        return DeviceError(
            f"Ray found no room for {len(self.specs)} devices on {round(cpus)} CPUs and {gpus:g} GPUs within "
            f"{self._wait:g} s: {state}. Ask for fewer, add nodes, or raise `wait` (--wait)"
        )
