"""Starts or joins Ray for a mesh, and starts its executors there."""

import contextlib
import time
from collections.abc import Callable

import ray

from meta_backend.backends.gpus import require_devices
from meta_backend.errors import DeviceError
from meta_backend.runtime.cluster.membership import read_membership, running_membership
from meta_backend.runtime.devices import DeviceSpec, is_all, parse_device_specs
from meta_backend.runtime.executor import Executor, MeshOptions
from meta_backend.runtime.ray.history import History
from meta_backend.runtime.ray.ray_executor import RayExecutor, TransportFailed
from meta_backend.runtime.ray.reservation import CHOSEN_CARDS
from meta_backend.runtime.ray.scheduler import Scheduler
from meta_backend.runtime.ray.session import ray_session, refuse_forked_child, uses_users_ray

REGROW_SECONDS = 10.0


def _own_cluster_for(devices: str, specs: list[DeviceSpec]) -> str | None:
    """The address of the cluster that this host is in, if the devices speak of hosts."""
    if is_all(devices) or (any(spec.host for spec in specs) and read_membership()):
        return running_membership().address
    return None


class RayLauncher:
    def __init__(self, options: MeshOptions, is_abandoned: Callable[[], bool]) -> None:
        refuse_forked_child()
        self._options, self._is_abandoned = options, is_abandoned
        # Only the thread that makes the mesh knows these.
        self._borrowed = ray.util.get_current_placement_group() if ray.is_initialized() else None
        self._cards = CHOSEN_CARDS.get()
        self._resources = contextlib.ExitStack()
        self._scheduler: Scheduler | None = None
        self._history = History()
        self._next_look = 0.0

    def specs(self) -> list[DeviceSpec]:
        return self._connected().specs

    def launch(self) -> Executor:
        options = self._options
        while True:
            # Each transport fails only once, because the history then rules it out.
            with contextlib.suppress(TransportFailed):
                return RayExecutor(
                    self._connected(), options.threads, options.timeout, self._is_abandoned, self._history
                )

    def retire_if_outgrown(self, executor: Executor) -> None:
        scheduler = self._connected()
        if len(executor.members) < len(scheduler.specs) and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + REGROW_SECONDS
            if scheduler.could_grow(executor.members):
                executor.collective_rpc("locate")  # after any requests that are under way
                executor.kill("more devices are available again")

    def close(self) -> None:
        self._resources.close()

    def _connected(self) -> Scheduler:
        """The scheduler. The first call starts or joins Ray."""
        if self._scheduler is None:
            options = self._options
            specs = parse_device_specs(options.devices)
            address = options.address or (None if uses_users_ray() else _own_cluster_for(options.devices, specs))
            if not (address or uses_users_ray()):  # whose GPUs may be on other hosts
                require_devices(spec.name for spec in specs)
            self._resources.enter_context(ray_session(len(specs), address))
            self._scheduler = Scheduler(
                options.devices, options.threads, options.wait, self._borrowed, self._cards, self._is_abandoned
            )
            self._resources.callback(self._scheduler.agents.close)
        elif not ray.is_initialized():  # any call would start one, with Ray's own defaults
            raise DeviceError("Ray was shut down under this mesh; make a new mesh")
        return self._scheduler
