"""A cluster's hosts: which there are, which answer, and whether they run what the driver does."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from meta_backend.compat.ray import free_resources_by_node
from meta_backend.errors import DeviceError
from meta_backend.runtime.ray import node_agent

ray.cloudpickle.register_pickle_by_value(node_agent)
_OPTIONS: dict[str, Any] = {"num_cpus": 0, "enable_task_events": False}
_NodeAgent: Any = ray.remote(**_OPTIONS)(node_agent.NodeAgent)
_ours = functools.cache(node_agent.installed)
_ANSWER_SECONDS, _FIRST_ANSWER_SECONDS = 3.0, 20.0


class Host(NamedTuple):
    id: str
    address: str
    name: str
    resources: dict[str, float]

    def is_called(self, given: str) -> bool:
        return given in (self.id, self.address, self.name.lower())

    def __str__(self) -> str:
        return self.address


def drivers_host() -> str | None:
    return None if ray.util.client.ray.is_connected() else ray.get_runtime_context().get_node_id()


def live_hosts() -> dict[str, Host]:
    """By id, with the driver's first."""
    hosts = [
        Host(n["NodeID"], n["NodeManagerAddress"], n["NodeManagerHostname"], n["Resources"])
        for n in ray.nodes()
        if n["Alive"]
    ]
    here = drivers_host()
    return {host.id: host for host in sorted(hosts, key=lambda host: (host.id != here, host.address))}


def free_resources(hosts: dict[str, Host]) -> dict[str, dict[str, float]]:
    """A Ray client cannot see what is taken."""
    free = free_resources_by_node() if drivers_host() else {id: host.resources for id, host in hosts.items()}
    return {id: free.get(id, {}) for id in hosts}


class NodeAgents:
    """One on each host, other than the driver's, that a mesh has used."""

    def __init__(self) -> None:
        self._actors: dict[str, Any] = {}
        self._started: set[str] = set()
        self._unanswered: dict[str, Any] = {}

    def on(self, host: str) -> Any:
        if host not in self._actors:
            place = NodeAffinitySchedulingStrategy(host, soft=False)
            self._actors[host] = _NodeAgent.options(scheduling_strategy=place).remote()
        return self._actors[host]

    def suspect(self, host: str) -> None:
        """Ray takes a minute to notice a cut link. Until the host answers again, it is not to be used."""
        if host not in self._unanswered:
            self.forget(host)  # after lost calls, an actor can hold back later ones for long
            self._unanswered[host] = self.on(host).installed.remote()

    def silent(self) -> set[str]:
        for host, call in list(self._unanswered.items()):
            if ray.wait([call], timeout=0)[0]:
                del self._unanswered[host]
                self._answer(host, call)
        return set(self._unanswered)

    def all_answer(self, hosts: Collection[Host], abandoned: Callable[[], bool]) -> bool:
        """Raises if one has other versions than the driver."""
        others = [host for host in hosts if host.id != drivers_host()]
        is_first = any(host.id not in self._started for host in others)
        deadline = time.monotonic() + (_FIRST_ANSWER_SECONDS if is_first else _ANSWER_SECONDS)
        calls, answered = [self.on(host.id).installed.remote() for host in others], True
        for host, call in zip(others, calls, strict=True):
            while not (done := ray.wait([call], timeout=0.25)[0]) and time.monotonic() < deadline and not abandoned():
                pass
            if not done:
                self.suspect(host.id)
            if not done or (theirs := self._answer(host.id, call)) is None:
                answered = False
            elif different := [name for name, version in _ours().items() if theirs.get(name) != version]:
                name = different[0]
                raise DeviceError(
                    f"host {host} ({host.name}) has {name} {theirs.get(name, 'missing')}, but the driver has "
                    f"{_ours()[name]}; install the same on every host"
                )
        return answered

    def answering(self, hosts: dict[str, Host], abandoned: Callable[[], bool]) -> dict[str, Host]:
        """Ray lists a lost host for up to a minute. Those that do not answer are left out, with a warning."""
        if self.all_answer(hosts.values(), abandoned) or abandoned():
            return hosts
        kept = {id: host for id, host in hosts.items() if id == drivers_host() or id in self._started}
        # A host that has joined again is listed twice.
        for address in {host.address for host in hosts.values()} - {host.address for host in kept.values()}:
            warnings.warn(f"host {address} does not answer, so it is left out", stacklevel=1)
        return kept

    def _answer(self, host: str, call: Any) -> dict[str, str] | None:
        try:
            answer = ray.get(call, timeout=_ANSWER_SECONDS)
            self._started.add(host)
            return answer
        except RayError:  # the agent died, or its host did
            self.forget(host)
            return None

    def forget(self, host: str) -> None:
        self._started.discard(host)
        if (actor := self._actors.pop(host, None)) and ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):
                ray.kill(actor)

    def close(self) -> None:
        for host in list(self._actors):
            self.forget(host)
