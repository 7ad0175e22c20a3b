"""One generation of a mesh's actors. After any failure it is killed whole, never repaired."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meta_backend.cluster.actor import HEALTH, DeviceActor
from meta_backend.cluster.local_ray import uses_users_ray
from meta_backend.cluster.reservation import CPU_SHARE, reserve
from meta_backend.collectives.grid import groups_of
from meta_backend.collectives.segment import Segment
from meta_backend.device.cores import allowed_cores
from meta_backend.errors import DeviceError, MetaBackendError

_POLL_SECONDS = 0.25
_STALL_SECONDS = 10.0
_PLACEMENT_SECONDS = 30.0
_START_SECONDS = 120.0
_EXIT_SECONDS = 5.0
_TIMEOUT_NOTE = "(raise the mesh's timeout to allow more)"
_RESTART_NOTE = "the next call starts the devices again"

_ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": CPU_SHARE,
    "concurrency_groups": {HEALTH: 1},
    "enable_task_events": False,
}
_Actor: Any = ray.remote(**_ACTOR_OPTIONS)(DeviceActor)


class ActorGroup:
    def __init__(
        self,
        names: Sequence[str],
        grid: tuple[int, ...],
        threads: int | None,
        timeout: float,
        abandoned: Callable[[], bool],
    ) -> None:
        self.grid = grid
        self.names, self._timeout, self._abandoned = names, timeout, abandoned
        self._killed = False
        self.actors: list[Any] = []
        self.pids: list[int] = []
        self._processes: list[psutil.Process] = []
        self.held: dict[int, list[int]] = {}
        """For each model that is loaded, the bytes of its weights on each device."""
        self.segment: Segment | None = None
        """If the actors are on this host, and this process may share their memory."""
        self._epoch = 0
        self.transport = "shared memory"
        self._reservation = reserve(names, not uses_users_ray())
        self._placement = ray.util.placement_group(self._reservation.bundles, strategy="STRICT_PACK")
        try:
            self._start(threads)
        except BaseException:
            self.kill()
            raise

    def _start(self, threads: int | None) -> None:
        count, deadline = len(self.names), time.monotonic() + _PLACEMENT_SECONDS
        while not self._placement.wait(1):
            if time.monotonic() > deadline or self._abandoned():
                free = ray.available_resources()
                gpus = sum(bundle.get("GPU", 0) for bundle in self._reservation.bundles)
                raise DeviceError(
                    f"Ray found no node with room for {count} devices on {gpus:g} GPUs; {free.get('CPU', 0):g} CPUs "
                    f"and {free.get('GPU', 0):g} GPUs are free"
                )
        self.actors = [
            _Actor.options(
                num_gpus=claim.gpus, scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, claim.bundle)
            ).remote()
            for claim in self._reservation.claims
        ]
        # A process that is still starting cannot answer a ping.
        places = self.wait([actor.locate.remote() for actor in self.actors], starting=True)
        self.pids = [pid for _, pid in places]
        is_here = places[0][0] == ray.get_runtime_context().get_node_id() and not ray.util.client.ray.is_connected()
        with contextlib.suppress(psutil.Error):
            self._processes = [psutil.Process(pid) for pid in self.pids if is_here]

        first = self.actors[0]
        (seats,) = self.wait([first.prepare_host.remote(self.names, threads, allowed_cores() if is_here else None)])
        self.threads: int = max(seat.threads for seat in seats)
        starts = zip(self.actors, seats, self._reservation.claims, strict=True)
        calls = [actor.start.remote(seat, self.grid, self._timeout, claim.card) for actor, seat, claim in starts]
        self.hardware: list[str] = self.wait(calls, starting=True)
        with contextlib.suppress(OSError):
            self.segment = Segment(seats[0].segment, count) if is_here else None
        self.wait([first.finish_host.remote()])
        if count > 1 and all(name.startswith("cuda:") for name in self.names):
            self._join_nccl()

    def _join_nccl(self) -> None:
        groups = dict.fromkeys(group for rank in range(len(self.names)) for group in groups_of(rank, self.grid))
        ids = {group: self.wait([self.actors[group[0]].new_nccl_group.remote()], first=group[0])[0] for group in groups}
        if all(ids.values()):
            self.wait([actor.join_nccl_groups.remote(ids) for actor in self.actors], collective=True, starting=True)
            self.transport = "NCCL"

    @property
    def alive(self) -> bool:
        return not self._killed and ray.is_initialized()

    def next_epoch(self) -> int:
        self._epoch += 1
        return self._epoch

    def ask(self, name: str, method: str, *arguments: Any) -> Any:
        """Call the first device of that name, on behalf of all like it."""
        rank = self.names.index(name)
        return self.wait([getattr(self.actors[rank], method).remote(*arguments)], first=rank)[0]

    def wait(self, calls: list[Any], collective: bool = False, starting: bool = False, first: int = 0) -> list[Any]:
        """The results of one call on each actor, from rank `first` on.

        If `collective`, the others may be waiting for an actor that fails, so any error ends the group.
        """
        limit = _START_SECONDS + 5 * len(calls) if starting else self._timeout
        deadline = time.monotonic() + limit
        pings: list[Any] = []
        unanswered_polls = 0
        while True:
            try:
                return ray.get(calls, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                pass
            except RayError as error:
                raise self._explain(calls, first, error, collective) from error

            if self._abandoned():
                raise self._fail("the call was interrupted, or the mesh was closed")
            if time.monotonic() > deadline:
                raise self._fail(
                    f"{self._pending(calls, first)} took over {limit:g} s {'to start' if starting else _TIMEOUT_NOTE}"
                )
            # Counted in polls, not by the clock: a driver that was suspended must not blame its devices.
            unanswered_polls += 1
            if not starting and not self._pending(pings):
                pings, unanswered_polls = [actor.ping.remote() for actor in self.actors], 0
            elif not starting and unanswered_polls * _POLL_SECONDS > _STALL_SECONDS:
                raise self._fail(f"{self._pending(pings)} stopped answering for {_STALL_SECONDS:g} s")

    def _pending(self, calls: list[Any], first: int = 0) -> str:
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=0) if calls else ((), ())
        return " and ".join(self._label(first + calls.index(call)) for call in pending)

    def _label(self, rank: int) -> str:
        return f"device {rank} ({self.names[rank]}{f', pid {self.pids[rank]}' if self.pids else ''})"

    def _explain(self, calls: list[Any], first: int, error: RayError, collective: bool) -> MetaBackendError:
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        for call in done:
            label = self._label(first + calls.index(call))
            try:
                ray.get(call, timeout=_EXIT_SECONDS)
            except RayTaskError as failure:
                cause = failure.cause
                if collective or not isinstance(cause, MetaBackendError):
                    return self._fail(f"{label} failed: {cause}")
                return DeviceError(f"{label}: {cause}") if isinstance(cause, DeviceError) else cause
            except RayError:
                return self._fail(f"{label} died: it was killed, ran out of memory or crashed")
        return self._fail(f"Ray failed: {error}")

    def _fail(self, what: str) -> DeviceError:
        self.kill()
        return DeviceError(f"{what}; {_RESTART_NOTE}")

    def kill(self) -> None:
        if self._killed:
            return
        self._killed, self.segment = True, None
        # Ray asks an actor to exit, which a stopped process never hears.
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        if ray.is_initialized():
            with contextlib.suppress(RayError, ValueError):
                for actor in self.actors:
                    ray.kill(actor)
                ray.util.remove_placement_group(self._placement)
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_holds_resources, self._processes)) and time.monotonic() < deadline:
            time.sleep(0.005)


def _holds_resources(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
