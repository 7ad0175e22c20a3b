"""The object that owns one device. An executor calls its methods, in a process or on a thread of its own."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from meta_backend.backends.autotune import timing
from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.shared_memory import SharedMemoryCommunicator
from meta_backend.backends.kinds import kind_of
from meta_backend.backends.known_answers import wrong_collectives
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.backends.open_backend import open_backend
from meta_backend.collectives.interface import HostCommunicator
from meta_backend.collectives.router import Router
from meta_backend.collectives.segment import Segment, new_segment
from meta_backend.compat.ggml import gg
from meta_backend.io.tensors.file_copies import Copy, Original, find_copy
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.runtime import cgroups, cores
from meta_backend.runtime.device_runtime import Borrowed, Request, Runtime
from meta_backend.runtime.host_memory import available_bytes
from meta_backend.runtime.messages import Control
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import CommGroup, WeightKey


class WorkerConfig(NamedTuple):
    """What one worker gets of its host."""

    rank: int
    name: str
    threads: int
    cores: list[int]
    segment: str
    """The path by which to open the host's shared memory."""


class Opened(NamedTuple):
    """What a worker found its device to be."""

    hardware: str
    card_uuid: str | None


class CommSetup(NamedTuple):
    """What the members of a group must agree on to connect."""

    comm_group: CommGroup
    number: int


class DeviceMemory(NamedTuple):
    """What a device has for the activations of a call."""

    free_bytes: int
    arena_bytes: int
    """What it holds already, from earlier calls."""


class AllowedCores(NamedTuple):
    """Where a worker's threads may run."""

    cores: list[int]
    usable: int
    """How many threads are worth running there."""


class HostShares:
    """Shares out a host's cores among the devices there, and makes their shared memory.

    `names` has those devices by rank. Without `threads`, the CPU devices divide the `allowed` cores among them.
    """

    def __init__(self, names: Mapping[int, str], threads: int | None, allowed: list[int]) -> None:
        cards = [name for name in names.values() if kind_of(name).is_accelerator]
        cpus = len(names) - len(cards)
        self._shares = cores.share_cores(allowed, cpus, threads) if cpus else cores.CoreShares(1, [])
        self._segment = contextlib.ExitStack()
        path = self._segment.enter_context(new_segment())

        own_cores = iter(self._shares.cores)
        self.configs = [
            WorkerConfig(rank, name, 1, allowed, path)
            if name in cards
            else WorkerConfig(rank, name, self._shares.threads, next(own_cores), path)
            for rank, name in names.items()
        ]

    def close_segment_path(self) -> None:
        """Call this once every process has opened the shared memory."""
        self._segment.close()

    def release(self) -> None:
        """Let other meshes have the cores. A process that ends does so anyway."""
        self.close_segment_path()
        self._shares.release()


class Worker:
    """Holds a device's weights and programs, runs them, and joins the other workers in collectives."""

    def open(self, config: WorkerConfig, ranks: int, timeout: float) -> Opened:
        """Open the device, as one of `ranks`."""
        self._config, self._timeout = config, timeout
        self._cpu = CpuBackend(config.threads)
        self._backend = open_backend(config.name, self._cpu)
        self._segment = Segment(config.segment, ranks)
        self._router = Router()
        self._host_groups: dict[CommGroup, HostCommunicator] = {}
        self._probe = Probe(config.threads, self._backend.name)
        self._runtime = Runtime(self._backend, self._router)
        return Opened(gg.backend_dev_description(self._backend.device).decode(), self._backend.card_uuid())

    def is_cancelled(self) -> bool:
        """Whether to give up waiting for a peer. A worker in a process of its own is killed instead."""
        return False

    def connect(self, setups: Sequence[CommSetup]) -> None:
        """Join these groups through host memory."""
        for setup in setups:
            if self._config.rank in setup.comm_group[0]:
                self._host_groups[setup.comm_group] = self._host_communicator(setup)
                self._route(setup.comm_group, None)

    def new_device_group(self) -> bytes:
        return self._backend.new_group_id()

    def join_device_group(self, comm_group: CommGroup, group_id: bytes, epoch: int) -> list[str]:
        """Move a connected group to its devices' own transport, and `check_group`."""
        self._route(comm_group, group_id)
        return self.check_group(comm_group, epoch)

    def check_group(self, comm_group: CommGroup, epoch: int) -> list[str]:
        """The kinds of collective that get a known answer wrong."""
        return wrong_collectives(self._backend, self._router, comm_group, self._config.rank, epoch)

    def _route(self, comm_group: CommGroup, group_id: bytes | None) -> None:
        members, only_sends = comm_group
        place = (members.index(self._config.rank), len(members))
        host = self._host_groups[comm_group]
        self._router.by_group[comm_group] = self._backend.communicator(host, group_id, place, only_sends)

    def _host_communicator(self, setup: CommSetup) -> HostCommunicator:
        """Joins the group's members through host memory."""
        return self._shared_memory(setup, setup.comm_group[0])

    def _shared_memory(self, setup: CommSetup, members: Group) -> HostCommunicator:
        return SharedMemoryCommunicator(
            self._segment,
            self._config.rank,
            self._timeout,
            self._cpu.combiner,
            members,
            setup.number,
            only_sends=setup.comm_group[1],
            is_cancelled=self.is_cancelled,
        )

    def free_bytes(self) -> int:
        return self._backend.free_bytes()

    def pinnable_bytes(self) -> int:
        """What this device's host can still pin. Swap space is of no use for that."""
        return int(min(psutil.virtual_memory().available, cgroups.memory_left()))

    def memory_for_calls(self) -> DeviceMemory:
        free = self.free_bytes() if kind_of(self._config.name).is_accelerator else available_bytes()
        return DeviceMemory(free, self._backend.arena_bytes())

    def allowed_cores(self) -> AllowedCores:
        return AllowedCores(self._config.cores, cores.usable_cores(self._config.cores))

    def time_work(self, work: Mapping[Case, float], options: KernelOptions) -> Speed:
        return timing.time_work(self._backend, self._probe, work, options)

    def time_exchange(self, pair: Group, nbytes: int, epoch: int) -> list[float]:
        return timing.time_exchange(self._backend, self._router, pair, nbytes, epoch)

    def blank(self, nbytes: int) -> np.ndarray:
        """A reply of that size, for timing the link to the driver."""
        return np.zeros(nbytes, np.uint8)

    def rank_kernels(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        return self._probe.rankings(cases, options)

    def find_files(self, originals: Sequence[Original]) -> list[Copy | None]:
        return list(map(find_copy, originals))

    def load(
        self,
        model: int,
        parts: Mapping[WeightKey, Loadable | Borrowed],
        rankings: Mapping[WeightKey, Sequence[str]],
        precision: str,
        streamed: Collection[WeightKey] = (),
    ) -> None:
        self._runtime.load(model, parts, rankings, precision, streamed)

    def unload(self, model: int) -> None:
        self._runtime.unload(model)

    def drop(self, model: int, keys: Collection[WeightKey]) -> None:
        self._runtime.drop(model, keys)

    def run(self, request: Request | Control | bytes) -> Any:
        return self._runtime.serve(request, self._segment, self._config.rank)
