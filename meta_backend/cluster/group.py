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
from meta_backend.device.cores import allowed_cores
from meta_backend.errors import DeviceError, MetaBackendError

# A token share: devices may outnumber cores, and meshes divide the real ones among themselves.
_CPU_SHARE = 0.001
_POLL_SECONDS = 0.25
_STALL_SECONDS = 10.0
_PLACEMENT_SECONDS = 60.0
_EXIT_SECONDS = 5.0
_RESTART_NOTE = "the next call starts the devices again"

_ACTOR_OPTIONS: dict[str, Any] = {
    "num_cpus": _CPU_SHARE,
    "concurrency_groups": {HEALTH: 1},
    "enable_task_events": False,
}
_Actor: Any = ray.remote(**_ACTOR_OPTIONS)(DeviceActor)


class ActorGroup:
    def __init__(
        self, names: Sequence[str], threads: int | None, timeout: float, abandoned: Callable[[], bool]
    ) -> None:
        self.names, self._timeout, self._abandoned = names, timeout, abandoned
        self.alive = True
        self.actors: list[Any] = []
        self.pids: list[int] = []
        self._processes: list[psutil.Process] = []
        self._epoch = 0
        self._placement = ray.util.placement_group([{"CPU": _CPU_SHARE}] * len(names), strategy="STRICT_PACK")
        try:
            self._start(threads)
        except BaseException:
            self.kill()
            raise

    def _start(self, threads: int | None) -> None:
        count, deadline = len(self.names), time.monotonic() + _PLACEMENT_SECONDS
        while not self._placement.wait(1):
            if time.monotonic() > deadline or self._abandoned():
                free = ray.available_resources().get("CPU", 0)
                raise DeviceError(f"Ray found no node with room for {count} devices ({free:g} CPUs are free); free one")
        self.actors = [
            _Actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank)).remote()
            for rank in range(count)
        ]
        # A process that is still starting cannot answer a ping.
        places = self.wait([actor.locate.remote() for actor in self.actors], starting=True)
        self.pids = [pid for _, pid in places]
        is_here = places[0][0] == ray.get_runtime_context().get_node_id() and not ray.util.client.ray.is_connected()
        with contextlib.suppress(psutil.Error):
            self._processes = [psutil.Process(pid) for pid in self.pids if is_here]

        first = self.actors[0]
        ((self.threads, cores, segment),) = self.wait(
            [first.prepare_host.remote(count, threads, allowed_cores() if is_here else None)]
        )
        self.wait(
            [
                actor.start.remote(rank, count, self.threads, cores[rank], segment, self._timeout)
                for rank, actor in enumerate(self.actors)
            ]
        )
        self.wait([first.finish_host.remote()])

    def next_epoch(self) -> int:
        self._epoch += 1
        return self._epoch

    def wait(self, calls: list[Any], collective: bool = False, starting: bool = False) -> list[Any]:
        """The results of one call on each of the first actors.

        If `collective`, the others may be waiting for an actor that fails, so any error ends the group.
        """
        deadline = time.monotonic() + (max(self._timeout, 60 + 5 * len(calls)) if starting else self._timeout)
        pings: list[Any] = []
        unanswered_polls = 0
        while True:
            try:
                return ray.get(calls, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                pass
            except RayError as error:
                raise self._explain(calls, error, collective) from error

            if self._abandoned():
                raise self._fail("the call was interrupted, or the mesh was closed")
            if time.monotonic() > deadline:
                raise self._fail(f"{self._pending(calls)} took over {self._timeout:g} s; raise the mesh's timeout")
            # Counted in polls, not by the clock: a driver that was suspended must not blame its devices.
            unanswered_polls += 1
            if not starting and not self._pending(pings):
                pings, unanswered_polls = [actor.ping.remote() for actor in self.actors], 0
            elif not starting and unanswered_polls * _POLL_SECONDS > _STALL_SECONDS:
                raise self._fail(f"{self._pending(pings)} stopped answering for {_STALL_SECONDS:g} s")

    def _pending(self, calls: list[Any]) -> str:
        _, pending = ray.wait(calls, num_returns=len(calls), timeout=0) if calls else ((), ())
        return " and ".join(self._label(calls.index(call)) for call in pending)

    def _label(self, rank: int) -> str:
        return f"device {rank} ({self.names[rank]}{f', pid {self.pids[rank]}' if self.pids else ''})"

    def _explain(self, calls: list[Any], error: RayError, collective: bool) -> MetaBackendError:
        done, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        for call in done:
            label = self._label(calls.index(call))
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
        if not self.alive:
            return
        self.alive = False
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
