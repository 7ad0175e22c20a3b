"""The executor whose workers are Ray actors. It notices an actor that dies, stops or is cut off."""

import contextlib
import functools
import itertools
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meta_backend.backends.device_kind import GroupTransport
from meta_backend.collectives.segment import Segment
from meta_backend.collectives.tcp import PeerLost
from meta_backend.compat.ray import is_known_dead
from meta_backend.errors import DeviceError, MetaBackendError
from meta_backend.runtime.cores import allowed_cores
from meta_backend.runtime.executor import (
    INTERRUPTED,
    MISSED_DEADLINE,
    START_SECONDS,
    Awaited,
    Calls,
    Executor,
    WorkersLost,
)
from meta_backend.runtime.ray import health_monitor, node_agent
from meta_backend.runtime.ray.actor import HEALTH, DeviceActor, Meeting
from meta_backend.runtime.ray.history import History
from meta_backend.runtime.ray.hosts import drivers_host, live_hosts
from meta_backend.runtime.ray.rendezvous import RayStore
from meta_backend.runtime.ray.scheduler import Scheduler
from meta_backend.runtime.worker import CommSetup
from meta_backend.sharding.program import CommGroup

DEVICE_GROUP_SECONDS = 45.0
"""How long a group may take to connect through its devices' own transport, and to prove it."""
_EXIT_SECONDS = 5.0
_SLOWER_START = 1.5

_ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": 0,
    "concurrency_groups": {HEALTH: 1},
    "enable_task_events": False,
    "allow_out_of_order_execution": False,
}
_Actor: Any = ray.remote(**_ACTOR_OPTIONS)(DeviceActor)


class TransportFailed(WorkersLost):
    """The devices' own transport failed. The mesh's next executor goes through host memory."""


class RayExecutor(Executor):
    """`history` is the mesh's, and outlives this executor."""

    def __init__(
        self, scheduler: Scheduler, threads: int | None, timeout: float, abandoned: Callable[[], bool], history: History
    ) -> None:
        self._history = history
        self._scheduler, self._timeout, self._abandoned = scheduler, timeout, abandoned
        self._ending = threading.Lock()
        self.actors: list[Any] = []
        self.processes: list[node_agent.Process] = []
        self.nodes: list[str] = []
        """Each rank's host, by Ray's id. `here` is the driver's."""
        self.here = drivers_host()
        self._addresses: list[str] = []
        self._store = secrets.token_hex(8)
        self._lease = scheduler.acquire()
        members = self._lease.members
        super().__init__(members, [scheduler.specs[member].name for member in members])
        self.warnings = history.warnings
        try:
            self._start(threads)
        except BaseException:
            self.kill()
            raise

    def _start(self, threads: int | None) -> None:
        claims, placement = self._lease.claims, self._lease.placement
        self.actors = [
            _Actor.options(
                num_gpus=claim.gpus, scheduling_strategy=PlacementGroupSchedulingStrategy(placement, claim.bundle)
            ).remote()
            for claim in claims
        ]
        node_of, hosts = ray.util.placement_group_table(placement)["bundles_to_node_id"], live_hosts()
        self.nodes = [node_of[claim.bundle] for claim in claims]
        if gone := [node for node in self.nodes if node not in hosts]:
            raise self._fail(f"the host of device {self.nodes.index(gone[0])} is gone")
        if not self._lease.is_ours and not self._scheduler.agents.all_answer(
            {hosts[n].id: hosts[n] for n in self.nodes}.values(), self._abandoned
        ):
            raise self._fail("a host of the placement group does not answer")
        self.hosts = [list(dict.fromkeys(self.nodes)).index(node) for node in self.nodes]
        self._addresses = [hosts[node].address for node in self.nodes]
        self._locate()

        firsts = {self.nodes.index(node): node for node in self.nodes}
        calls = {
            rank: self.actors[rank].prepare_host.remote(
                {r: name for r, name in enumerate(self.names) if self.nodes[r] == node},
                threads,
                allowed_cores() if node == self.here and not self._scheduler.is_shared else None,
                hosts[node].resources.get("CPU") if self._scheduler.is_shared else None,
            )
            for rank, node in firsts.items()
        }
        configs = sorted(itertools.chain(*self.wait(calls)))
        self.threads = [config.threads for config in configs]
        # Later than the health monitor, which can name the host, if it is the host that went silent.
        meeting = Meeting(self._store, silence=1.5 * health_monitor.SILENCE_SECONDS)
        calls = {
            rank: actor.call_with_warnings.remote(
                "start", configs[rank], self.hosts, self._addresses[rank], self._timeout, claims[rank].card, meeting
            )
            for rank, actor in enumerate(self.actors)
        }
        self._note_devices([self._heed(*answer) for answer in self.wait(calls, starting=True)])
        self._set_up_transports()
        if self.here in self.nodes and node_agent.find(self.processes[rank := self.nodes.index(self.here)]):
            with contextlib.suppress(OSError):
                self.segment = Segment(configs[rank].segment, len(configs))
        self.wait({rank: self.actors[rank].finish_host.remote() for rank in firsts})
        self.connect([(tuple(range(len(configs))), False)] * (len(configs) > 1))

    def _set_up_transports(self) -> None:
        """Only now is it known which devices share a card."""
        uuids = self.card_uuids
        sharers = [rank for rank, uuid in enumerate(uuids) if uuid and uuids.count(uuid) > 1]
        crowded_hosts = {self.hosts[rank] for rank in sharers}
        ranks = [rank for rank, kind in enumerate(self.kinds) if kind.group_transport]
        self.wait({rank: self.submit(rank, "set_up_transport", self.hosts[rank] in crowded_hosts) for rank in ranks})
        for rank, first in enumerate(self.representatives):
            if self.names[rank] != self.names[first]:
                self._history.warn(
                    f"Ray gave {self.names[first]} and {self.names[rank]} the same card, {uuids[rank]}; "
                    "to get a card for each, reserve more than half of a GPU for each (`gpu_share`)"
                )

    def _locate(self) -> None:
        """Nothing can watch a process whose id is not known yet, so a start that is far slower than the last is lost.

        A slow start, such as the first from a cold disk, must not make all later recoveries wait longer.
        """
        began, before = time.monotonic(), self._scheduler.start_seconds
        calls = {rank: actor.locate.remote() for rank, actor in enumerate(self.actors)}
        patience = before and max(health_monitor.SILENCE_SECONDS, _SLOWER_START * before)
        try:
            self.processes = self.wait(calls, starting=True, patience=patience)
        except WorkersLost:
            # The host may have become slow, so the next start gets longer.
            self._scheduler.start_seconds = before and max(before, time.monotonic() - began)
            raise
        self._scheduler.start_seconds = time.monotonic() - began

    def connect(self, comm_groups: Iterable[CommGroup]) -> None:
        """A group whose devices are all of one kind uses that kind's own transport, if that works.

        Raises TransportFailed if it does not, and has spoiled the workers.
        """
        setups = []
        for comm_group in sorted(set(comm_groups) - self.transports.keys()):
            setups.append(CommSetup(comm_group, len(self.transports)))
            spans_hosts = len({self.nodes[rank] for rank in comm_group[0]}) > 1
            self.transports[comm_group] = "TCP" if spans_hosts else "shared memory"
        if setups:
            self.wait(self._submit_to_all("connect", setups), collective=True, starting=True)
            if self.spans_hosts and self.here:
                RayStore(self._store).clear()
        for comm_group, _ in setups:
            kinds = {self.kinds[rank] for rank in comm_group[0]}
            transport = kinds.pop().group_transport if len(kinds) == 1 else None
            if transport and self._history.allows(transport):
                self._try_transport(transport, comm_group)

    def _try_transport(self, transport: GroupTransport, comm_group: CommGroup) -> None:
        try:
            self._join_device_group(comm_group)
        except DeviceError as error:
            if self._abandoned():
                raise
            if self._ended is None:  # nothing was started, as when the library is not installed
                return self._history.give_up(transport, str(error))
            self._history.give_up(transport, f"{self._ended}; {transport.advice}")
            raise TransportFailed(f"{transport.name} failed") from None
        self.transports[comm_group] = transport.name

    def _join_device_group(self, comm_group: CommGroup) -> None:
        """A kernel that hangs or a context that is broken cannot be mended, so a failure ends the workers."""
        ranks, epoch = comm_group[0], self.next_epoch()
        wait = functools.partial(self.wait, starting=True, patience=DEVICE_GROUP_SECONDS, task="finish connecting")
        (group_id,) = wait({ranks[0]: self.submit(ranks[0], "new_device_group")})
        calls = {rank: self.submit(rank, "join_device_group", comm_group, group_id, epoch) for rank in ranks}
        for rank, wrong in zip(ranks, wait(calls, collective=True), strict=True):
            if wrong:
                raise self._fail(f"{self.label(rank)} got wrong results from {', '.join(wrong)}")

    def rpc(self, rank: int, method: str, *arguments: Any) -> Any:
        return self._heed(*super().rpc(rank, "call_with_warnings", method, *arguments))

    def _heed(self, result: Any, messages: Iterable[str]) -> Any:
        for message in messages:
            self._history.warn(message)
        return result

    @property
    def alive(self) -> bool:
        return super().alive and ray.is_initialized()

    @property
    def is_whole(self) -> bool:
        return self.alive and not any(map(is_known_dead, self.actors))

    @property
    def pids(self) -> list[int]:
        return [pid for pid, _ in self.processes]

    def is_local(self, rank: int) -> bool:
        return self.nodes[rank] == self.here

    def label(self, rank: int) -> str:
        pid = f", pid {self.processes[rank][0]}" if self.processes else ""
        host = f" on {self._addresses[rank]}" if self._addresses and self.nodes[rank] != self.here else ""
        return f"device {rank} ({self.names[rank]}{pid}{host})"

    def submit(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self.actors[rank], method).remote(*arguments)

    def wait(
        self,
        calls: Calls,
        collective: bool = False,
        deadline: float | None = None,
        starting: bool = False,
        patience: float | None = None,
        task: str = "start",
    ) -> list[Any]:
        """Actors that are `starting` get longer. After `patience` seconds, it is worth trying on new ones."""
        lost_at = time.monotonic() + (patience or math.inf)
        limit = START_SECONDS + 5 * len(calls) if starting else self._timeout
        lateness = f"took over {limit:g} s to start" if starting else MISSED_DEADLINE
        deadline, references, watch = deadline or time.monotonic() + limit, list(calls.values()), None
        self.awaited = Awaited(deadline, list(calls))
        while True:
            try:
                if self._is_all_here or self._arrived(references):
                    return ray.get(references, timeout=health_monitor.POLL_SECONDS)
            except GetTimeoutError:
                pass
            except RayError as error:
                raise self._explain(calls, error, collective) from error

            if self._abandoned():
                raise self._fail(INTERRUPTED, is_final=True)
            if self._ended:
                raise WorkersLost(self._ended)
            _, pending = ray.wait(references, num_returns=len(references), timeout=0)
            late = [rank for rank, call in calls.items() if call in pending]
            late = late or list(calls)  # the answers exist, but could not be fetched in time
            self.awaited = Awaited(deadline, late)
            if time.monotonic() > min(deadline, lost_at):
                if lost_at < deadline:
                    raise self._fail(f"{self.labels(late)} did not {task} within {patience:.0f} s")
                raise self._fail(f"{self.labels(late)} {lateness}", is_final=True)
            # A process that is still starting cannot answer a ping.
            watch = watch or health_monitor.HealthMonitor(self, self._scheduler.agents, pings=not starting)
            if trouble := watch.trouble():
                raise self._fail(trouble)

    @property
    def _is_all_here(self) -> bool:
        return all(node == self.here for node in self.nodes)

    @staticmethod
    def _arrived(references: list[Any]) -> bool:
        """All of them, or one that failed. Each `ray.get` that timed out would have a large result sent once more."""
        done, pending = ray.wait(references, num_returns=len(references), timeout=health_monitor.POLL_SECONDS)
        if done and pending:
            ray.get(done, timeout=_EXIT_SECONDS)
        return not pending

    def _explain(self, calls: Calls, error: RayError, collective: bool) -> MetaBackendError:
        """A device that lost its peer may say so before Ray knows that the peer died."""
        references, lost = list(calls.values()), None
        is_echo = isinstance(error, RayTaskError) and isinstance(error.cause, PeerLost)
        done, _ = ray.wait(references, num_returns=len(references), timeout=0.5 * is_echo)
        for rank, call in calls.items():
            try:
                ray.get(call, timeout=_EXIT_SECONDS) if call in done else None
            except RayTaskError as failure:
                cause = failure.cause
                if isinstance(cause, PeerLost):
                    lost = f"{self.label(rank)} found that {cause}"
                else:
                    return self._error_for(rank, cause, collective)
            except RayError:
                return self._fail(f"{self.label(rank)} died: it was killed, ran out of memory or crashed")
        return self._fail(lost or f"Ray failed: {error}")

    def kill(self, why: str = "the devices were stopped") -> None:
        with self._ending:
            if self._ended:
                return
            self._ended = why
            by_node: dict[str, list[node_agent.Process]] = {}
            for node, process in zip(self.nodes, self.processes, strict=False):
                by_node.setdefault(node, []).append(process)
            local = list(filter(None, map(node_agent.find, by_node.get(self.here or "", ()))))
            node_agent.kill(by_node.pop(self.here or "", []))
            if ray.is_initialized():
                with contextlib.suppress(RayError, ValueError):
                    for node, processes in by_node.items():
                        self._scheduler.agents.on(node).kill.remote(processes)
                    for actor in self.actors:
                        ray.kill(actor)
            self._lease.release()
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(map(_holds_resources, local)) and time.monotonic() < deadline:
                time.sleep(0.005)
            self.segment = None


def _holds_resources(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
