"""The Ray actor that owns one device."""

import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import ray

from meta_backend.cluster.messages import received, unwrap, wrap
from meta_backend.collectives import nccl
from meta_backend.collectives.grid import GridCommunicator, groups_of
from meta_backend.collectives.interface import Communicator
from meta_backend.collectives.segment import Segment, new_segment
from meta_backend.collectives.shared_memory import SharedMemoryCommunicator
from meta_backend.collectives.staged import StagedCommunicator
from meta_backend.device import cores
from meta_backend.device.cpu_backend import CpuBackend
from meta_backend.device.cuda_backend import CudaBackend
from meta_backend.device.executable import Reply
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.open_backend import open_backend
from meta_backend.device.probe import Case, Probe
from meta_backend.device.runtime import Borrowed, Request, Runtime
from meta_backend.formats.lazy_tensor import Loadable
from meta_backend.native.ggml import gg
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import WeightKey

HEALTH = "health"
"""A thread of its own, which answers while the device is busy."""


class Seat(NamedTuple):
    rank: int
    names: Sequence[str]
    threads: int
    cores: list[int]
    segment: str


class DeviceActor:
    @ray.method(concurrency_group=HEALTH)
    def ping(self) -> None:
        pass

    def locate(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def prepare_host(self, names: Sequence[str], threads: int | None, allowed: list[int] | None) -> list[Seat]:
        """Called on rank 0 alone."""
        allowed, cpus = allowed or cores.allowed_cores(), names.count("cpu")
        self._shares = cores.share_cores(allowed, cpus, threads) if cpus else cores.CoreShares(1, [])
        self._invitation, own_cores = contextlib.ExitStack(), iter(self._shares.cores)
        path = self._invitation.enter_context(new_segment(len(names)))
        return [
            Seat(
                rank,
                names,
                *((self._shares.threads, next(own_cores)) if name == "cpu" else (1, allowed)),
                path,
            )
            for rank, name in enumerate(names)
        ]

    def start(self, seat: Seat, grid: tuple[int, ...], timeout: float, card: str | None) -> str:
        """Returns the hardware's name. `card` is the CUDA GPU to see, if Ray did not assign one."""
        cores.run_on(seat.cores)
        if card is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = card
        self._seat, host = seat, CpuBackend(seat.threads)
        self._backend = backend = open_backend(seat.names[seat.rank], host)
        self._segment = Segment(seat.segment, len(seat.names))
        self._host_peers = {
            group: SharedMemoryCommunicator(self._segment, seat.rank, timeout, host.combiner, group, lane)
            for lane, group in enumerate(groups_of(seat.rank, grid))
        }
        self._peers: dict[Group, Communicator] = {
            group: peers if backend is host else StagedCommunicator(peers, backend)
            for group, peers in self._host_peers.items()
        }
        self._probe, self._runtime = Probe(seat.threads, backend.name), Runtime(backend, GridCommunicator(self._peers))
        nccl.configure(seat.rank, shares_a_card=len(set(seat.names)) < len(seat.names))
        return gg.backend_dev_description(backend.device).decode()

    def new_nccl_group(self) -> bytes | None:
        return nccl.new_group_id()

    def join_nccl_groups(self, ids: Mapping[Group, bytes]) -> None:
        assert isinstance(self._backend, CudaBackend)
        for group, host in self._host_peers.items():
            place = (group.index(self._seat.rank), len(group), self._backend.stream)
            self._peers[group] = nccl.NcclCommunicator(ids[group], *place, host, self._peers[group])

    def free_bytes(self) -> int:
        return self._backend.free_bytes()

    def speed(self, work: Mapping[Case, float], options: KernelOptions) -> float:
        return self._probe.speed(work, options)

    def finish_host(self) -> None:
        self._invitation.close()

    def rank_kernels(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        return self._probe.rankings(cases, options)

    def load(
        self, model: int, parts: Mapping[WeightKey, Loadable | Borrowed], rankings: Mapping[WeightKey, Sequence[str]]
    ) -> None:
        self._runtime.load(model, parts, rankings)

    def unload(self, model: int) -> None:
        self._runtime.unload(model)

    def run(self, request: Request | bytes) -> Reply | bytes:
        request = unwrap(request)
        outbox = self._segment.outbox(self._seat.rank, request.outbox_bytes) if request.outbox_bytes else None
        request.inputs = {name: received(self._segment, x) for name, x in request.inputs.items()}
        reply = self._runtime.run(request, outbox)
        return wrap(reply, reply.results.values())
