"""The Ray actor that owns one device."""

import contextlib
import os
import pickle
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import ray

from meta_backend.collectives import nccl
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
from meta_backend.device.runtime import Request, Runtime
from meta_backend.formats.lazy_tensor import Loadable
from meta_backend.native.ggml import gg
from meta_backend.sharding.program import WeightKey

HEALTH = "health"
"""A thread of its own, which answers while the device is busy."""


_SMALL_BYTES = 64 << 10
Message = TypeVar("Message")


def wrap(message: Message, arrays: Iterable[np.ndarray]) -> Message | bytes:
    """Ray passes bytes straight through. Its serialiser spares large arrays a copy, but is slow for small ones."""
    return pickle.dumps(message) if sum(array.nbytes for array in arrays) < _SMALL_BYTES else message


def unwrap(message: Message | bytes) -> Message:
    return pickle.loads(message) if isinstance(message, bytes) else message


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

    def start(self, seat: Seat, timeout: float, card: str | None) -> str:
        """Returns the hardware's name. `card` is the CUDA GPU to see, if Ray did not assign one."""
        cores.run_on(seat.cores)
        if card is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = card
        self._seat, host = seat, CpuBackend(seat.threads)
        self._backend = backend = open_backend(seat.names[seat.rank], host)
        self._segment = Segment(seat.segment, len(seat.names))
        self._host_peers = SharedMemoryCommunicator(self._segment, seat.rank, timeout, host.combiner)
        self._peers = self._host_peers if backend is host else StagedCommunicator(self._host_peers, backend)
        self._probe, self._runtime = Probe(seat.threads, backend.name), Runtime(backend, self._peers)
        nccl.configure(seat.rank, shares_a_card=len(set(seat.names)) < len(seat.names))
        return gg.backend_dev_description(backend.device).decode()

    def new_nccl_group(self) -> bytes | None:
        return nccl.new_group_id()

    def join_nccl_group(self, group_id: bytes) -> None:
        assert isinstance(self._backend, CudaBackend)
        place = (self._seat.rank, len(self._seat.names), self._backend.stream)
        self._runtime = Runtime(self._backend, nccl.NcclCommunicator(group_id, *place, self._host_peers, self._peers))

    def free_bytes(self) -> int:
        return self._backend.free_bytes()

    def speed(self, work: Mapping[Case, float], options: KernelOptions) -> float:
        return self._probe.speed(work, options)

    def finish_host(self) -> None:
        self._invitation.close()

    def rank_kernels(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        return self._probe.rankings(cases, options)

    def load(
        self, model: int, parts: Mapping[WeightKey, Loadable], rankings: Mapping[WeightKey, Sequence[str]]
    ) -> None:
        self._runtime.load(model, parts, rankings)

    def unload(self, model: int) -> None:
        self._runtime.unload(model)

    def run(self, request: Request | bytes) -> Reply | bytes:
        request = unwrap(request)
        outbox = self._segment.outbox(self._seat.rank, request.outbox_bytes) if request.outbox_bytes else None
        reply = self._runtime.run(request, outbox)
        return wrap(reply, reply.results.values())
