"""Notices, while a call is pending, that a device has stopped or that its host has gone silent."""

from collections import Counter
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from meta_backend.runtime.ray import node_agent
from meta_backend.runtime.ray.hosts import NodeAgents

POLL_SECONDS = 0.25
SILENCE_SECONDS = 10.0
STOP_SECONDS = 2.0


class Watched(Protocol):
    actors: list[Any]
    processes: list[node_agent.Process]
    nodes: list[str]
    here: str | None

    def label(self, rank: int) -> str: ...


class HealthMonitor:
    """Time is counted in polls, not by the clock: a driver that was suspended must not blame its devices."""

    def __init__(self, group: Watched, agents: NodeAgents, pings: bool) -> None:
        self._group, self._agents, self._pings = group, agents, pings
        self._asked: dict[int | str, Any] = {}
        self._unanswered, self._stopped = Counter[int | str](), Counter[int]()

    def trouble(self) -> str | None:
        """Call it once for each poll."""
        group, nodes = self._group, dict.fromkeys(self._group.nodes)
        for node in nodes:
            ranks = [rank for rank, each in enumerate(group.nodes) if each == node]
            processes = [group.processes[rank] for rank in ranks if group.processes]
            if node == group.here:
                stopped = node_agent.stopped(processes)
            else:
                stopped = self._poll(node, lambda: self._agents.on(node).stopped.remote(processes))  # noqa: B023
            if self._unanswered[node] * POLL_SECONDS > SILENCE_SECONDS:
                self._agents.suspect(node)
                return f"the host of {group.label(ranks[0])} stopped answering"
            for rank, (pid, _) in zip(ranks, processes, strict=False) if stopped is not None else ():
                self._stopped[rank] = self._stopped[rank] + 1 if pid in stopped else 0
                if self._stopped[rank] * POLL_SECONDS > STOP_SECONDS:
                    return f"{group.label(rank)} stopped answering: its process is suspended"
        for rank, actor in enumerate(group.actors) if self._pings and len(nodes) == 1 else ():
            self._poll(rank, actor.ping.remote)
            if self._unanswered[rank] * POLL_SECONDS > SILENCE_SECONDS:
                return f"{group.label(rank)} stopped answering for {SILENCE_SECONDS:g} s"
        return None

    def _poll(self, key: int | str, ask: Any) -> Any:
        """The answer to the last question if it has come, in which case another is asked."""
        call, answer = self._asked.get(key), None
        if call and not ray.wait([call], timeout=0)[0]:
            self._unanswered[key] += 1
            return None
        try:
            answer, self._unanswered[key] = call and ray.get(call, timeout=SILENCE_SECONDS), 0
        except RayError:
            self._unanswered[key] += 1
            if isinstance(key, str):
                self._agents.forget(key)
        self._asked[key] = ask()
        return answer
