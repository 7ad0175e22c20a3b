"""A worker in a Ray actor, which has its process to itself and may be on any host."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil
import ray

from meta_backend.backends.kinds import RAY_GPU_KIND, kind_of
from meta_backend.collectives import tcp
from meta_backend.collectives.across_hosts import AcrossHosts
from meta_backend.collectives.interface import HostCommunicator
from meta_backend.io.tensors.lazy_tensor import FileTensor
from meta_backend.ir.dtypes import TensorType
from meta_backend.runtime import cores, slice_cache
from meta_backend.runtime.host_memory import map_large_blocks
from meta_backend.runtime.ray.node_agent import Process
from meta_backend.runtime.ray.rendezvous import RayStore
from meta_backend.runtime.slice_cache import SentSlice
from meta_backend.runtime.worker import CommSetup, HostShares, Opened, Worker, WorkerConfig
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import WeightKey

HEALTH = "health"
"""A thread of its own, which answers while the device is busy."""


class Meeting(NamedTuple):
    """How the hosts of one executor find each other."""

    store: str
    """The prefix of their keys in Ray's store."""
    silence: float
    """The seconds after which a link that carries nothing counts as broken."""


class DeviceActor(Worker):
    @ray.method(concurrency_group=HEALTH)
    def ping(self) -> None:
        pass

    def locate(self) -> Process:
        return os.getpid(), psutil.Process().create_time()

    def prepare_host(
        self, names: Mapping[int, str], threads: int | None, allowed: list[int] | None, ray_cpus: float | None
    ) -> list[WorkerConfig]:
        """Called on each host's first actor, with the devices there by rank."""
        allowed = allowed or cores.allowed_cores()
        cpus = sum(not kind_of(name).is_accelerator for name in names.values())
        if cpus and ray_cpus and not threads:
            threads = max(1, int(min(ray_cpus, cores.usable_cores(allowed)) // cpus))
        self._shares = HostShares(names, threads, allowed)
        return self._shares.configs

    def start(
        self,
        config: WorkerConfig,
        hosts: Sequence[int],
        address: str,
        timeout: float,
        card: str | None,
        meeting: Meeting,
    ) -> Opened:
        """Set the process up, and `open` the device.

        `card` is the GPU to see, if Ray did not assign one. An empty one hides them all.
        """
        cores.run_on(config.cores)
        map_large_blocks()
        if card is not None and RAY_GPU_KIND.visibility_variable:
            os.environ[RAY_GPU_KIND.visibility_variable] = card
        self._hosts, self._address, self._meeting = hosts, address, meeting
        return self.open(config, len(hosts), timeout)

    def set_up_transport(self, shares_a_card: bool) -> None:
        address = self._address if any(self._hosts) else None
        kind_of(self._config.name).set_up_transport(self._config.rank, shares_a_card, address)

    def call_with_warnings(self, method: str, *arguments: Any) -> tuple[Any, list[str]]:
        """A method's result and its warnings, which nobody would read in an actor's log."""
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            result = getattr(self, method)(*arguments)
        return result, [str(each.message) for each in caught if each.category is UserWarning]

    def caches_slices(self) -> bool:
        return slice_cache.limit_bytes() > 0

    def find_slice(self, key: str, type: TensorType) -> FileTensor | None:
        return slice_cache.find(key, type)

    def load(self, model: int, parts: Mapping[WeightKey, Any], *arguments: Any, **options: Any) -> None:
        if sent := [part for part in parts.values() if isinstance(part, SentSlice)]:
            slice_cache.keep(sent)
        super().load(model, parts, *arguments, **options)

    def finish_host(self) -> None:
        self._shares.close_segment_path()

    def _host_communicator(self, setup: CommSetup) -> HostCommunicator:
        """Shared memory within each host, and TCP between the first members of the hosts."""
        rank = self._config.rank
        by_host: dict[int, Group] = {}
        for member in setup.comm_group[0]:
            by_host[self._hosts[member]] = (*by_host.get(self._hosts[member], ()), member)
        here = by_host[self._hosts[rank]]
        local = self._shared_memory(setup, here)
        if len(by_host) == 1:
            return local

        group = None
        if rank == here[0]:
            store = RayStore(f"{self._meeting.store}/{setup.number}")
            place = list(by_host).index(self._hosts[rank])
            connections = tcp.connect(place, len(by_host), self._address, store)
            group = tcp.TcpGroup(connections, self._timeout, self._meeting.silence)
        return AcrossHosts(rank, list(by_host.values()), local, group)
