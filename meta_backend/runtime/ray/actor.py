"""The Ray actor that owns one device."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import psutil
import ray

from meta_backend.backends.autotune import timing
from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.shared_memory import SharedMemoryCommunicator
from meta_backend.backends.cuda import nccl
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.executable import Reply
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.backends.open_backend import open_backend
from meta_backend.collectives.across_hosts import AcrossHosts
from meta_backend.collectives.gloo import GlooGroup
from meta_backend.collectives.interface import Communicator, HostCommunicator
from meta_backend.collectives.router import Router
from meta_backend.collectives.segment import Segment, new_segment
from meta_backend.collectives.staged import StagedCommunicator
from meta_backend.compat.ggml import gg
from meta_backend.io.tensors.file_copies import Copy, Original, find_copy
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.runtime import cores
from meta_backend.runtime.device_runtime import Borrowed, Request, Runtime
from meta_backend.runtime.messages import received, unwrap, wrap
from meta_backend.runtime.ray.node_agent import Process
from meta_backend.runtime.ray.rendezvous import RayStore
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import CommGroup, WeightKey

HEALTH = "health"
"""A thread of its own, which answers while the device is busy."""


class WorkerConfig(NamedTuple):
    rank: int
    name: str
    threads: int
    cores: list[int]
    segment: str
    shares_a_card: bool


class CommSetup(NamedTuple):
    comm_group: CommGroup
    number: int
    nccl_id: bytes | None


class DeviceActor:
    @ray.method(concurrency_group=HEALTH)
    def ping(self) -> None:
        pass

    def locate(self) -> Process:
        return os.getpid(), psutil.Process().create_time()

    def prepare_host(
        self, names: Mapping[int, str], threads: int | None, allowed: list[int] | None, ray_cpus: float | None
    ) -> list[WorkerConfig]:
        """Called on each host's first actor, with the devices there by rank."""
        allowed, cpus = allowed or cores.allowed_cores(), list(names.values()).count("cpu")
        if cpus and ray_cpus and not threads:
            threads = max(1, int(min(ray_cpus, cores.usable_cores(allowed)) // cpus))
        self._shares = cores.share_cores(allowed, cpus, threads) if cpus else cores.CoreShares(1, [])
        self._invitation, own_cores = contextlib.ExitStack(), iter(self._shares.cores)
        cards = [name for name in names.values() if name != "cpu"]
        path, is_shared = self._invitation.enter_context(new_segment()), len(set(cards)) < len(cards)
        return [
            WorkerConfig(
                rank,
                name,
                *((self._shares.threads, next(own_cores)) if name == "cpu" else (1, allowed)),
                path,
                is_shared,
            )
            for rank, name in names.items()
        ]

    def start(self, config: WorkerConfig, hosts: Sequence[int], address: str, timeout: float, card: str | None) -> str:
        """Returns the hardware's name. `card` is the CUDA GPU to see, if Ray did not assign one."""
        cores.run_on(config.cores)
        if card is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = card
        self._config, self._hosts, self._address, self._timeout = config, hosts, address, timeout
        self._cpu, self._segment, self._router = (
            CpuBackend(config.threads),
            Segment(config.segment, len(hosts)),
            Router(),
        )
        self._backend = backend = open_backend(config.name, self._cpu)
        self._probe, self._runtime = Probe(config.threads, backend.name), Runtime(backend, self._router)
        nccl.configure(config.rank, config.shares_a_card, address if any(hosts) else None)
        return gg.backend_dev_description(backend.device).decode()

    def finish_host(self) -> None:
        self._invitation.close()

    def new_nccl_group(self) -> bytes | None:
        return nccl.new_group_id()

    def connect(self, setups: Sequence[CommSetup], store: str, silence: float) -> None:
        rank, backend = self._config.rank, self._backend
        for setup in (setup for setup in setups if rank in setup.comm_group[0]):
            group, only_sends = setup.comm_group
            host = self._between_hosts(setup, RayStore(f"{store}/{setup.number}"), silence)
            peers: Communicator = host if backend is self._cpu else StagedCommunicator(host, backend)
            if setup.nccl_id and isinstance(backend, CudaBackend):
                place = (group.index(rank), len(group), backend.stream)
                peers = nccl.NcclCommunicator(setup.nccl_id, *place, host, peers, only_sends)
            self._router.by_group[setup.comm_group] = peers

    def _between_hosts(self, setup: CommSetup, store: RayStore, silence: float) -> HostCommunicator:
        (group, only_sends), rank, by_host = setup.comm_group, self._config.rank, dict[int, Group]()
        for member in group:
            by_host[self._hosts[member]] = (*by_host.get(self._hosts[member], ()), member)
        here, combiner = by_host[self._hosts[rank]], self._cpu.combiner
        local = SharedMemoryCommunicator(self._segment, rank, self._timeout, combiner, here, setup.number, only_sends)
        if len(by_host) == 1:
            return local
        place = list(by_host).index(self._hosts[rank]), len(by_host)
        gloo = GlooGroup(*place, self._address, store, self._timeout, silence) if rank == here[0] else None
        return AcrossHosts(rank, list(by_host.values()), local, gloo)

    def free_bytes(self) -> int:
        return self._backend.free_bytes()

    def time_work(self, work: Mapping[Case, float], options: KernelOptions) -> Speed:
        return timing.time_work(self._backend, self._probe, work, options)

    def time_exchange(self, pair: Group, nbytes: int, epoch: int) -> list[float]:
        return timing.time_exchange(self._backend, self._router, pair, nbytes, epoch)

    def blank(self, nbytes: int) -> np.ndarray:
        return np.zeros(nbytes, np.uint8)

    def rank_kernels(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        return self._probe.rankings(cases, options)

    def find_files(self, originals: Sequence[Original]) -> list[Copy | None]:
        return list(map(find_copy, originals))

    def load(
        self, model: int, parts: Mapping[WeightKey, Loadable | Borrowed], rankings: Mapping[WeightKey, Sequence[str]]
    ) -> None:
        self._runtime.load(model, parts, rankings)

    def unload(self, model: int) -> None:
        self._runtime.unload(model)

    def run(self, request: Request | bytes) -> Reply | bytes:
        request = unwrap(request)
        outbox = self._segment.outbox(self._config.rank, request.outbox_bytes) if request.outbox_bytes else None
        request.inputs = {name: received(self._segment, x) for name, x in request.inputs.items()}
        reply = self._runtime.run(request, outbox)
        return wrap(reply, reply.results.values())
