"""The Ray actor that owns one device."""

import os
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import ray

from meta_backend.collectives.shared_memory import Segment, SharedMemoryCommunicator
from meta_backend.device import cores
from meta_backend.device.backend import Backend
from meta_backend.device.executable import Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.probe import Case, Probe
from meta_backend.device.runtime import Request, Runtime
from meta_backend.formats.lazy_tensor import LazyTensor
from meta_backend.sharding.program import WeightKey

HEALTH = "health"
"""A thread of its own, which answers while the device is busy."""


class DeviceActor:
    @ray.method(concurrency_group=HEALTH)
    def ping(self) -> None:
        pass

    def locate(self) -> tuple[str, int]:
        return ray.get_runtime_context().get_node_id(), os.getpid()

    def prepare_host(
        self, devices: int, threads: int | None, allowed: list[int] | None
    ) -> tuple[int, list[list[int]], str]:
        """Called on rank 0 alone. Returns the threads and cores of each device, and the shared memory's path."""
        self._shares = cores.share_cores(allowed or cores.allowed_cores(), devices, threads)
        self._segment = Segment(devices)
        return self._shares.threads, self._shares.cores, self._segment.path

    def start(self, rank: int, devices: int, threads: int, allowed: list[int], segment: str, timeout: float) -> None:
        cores.run_on(allowed)
        backend = Backend(threads)
        self._probe = Probe(threads)
        self._runtime = Runtime(backend, SharedMemoryCommunicator(segment, rank, devices, timeout, backend.combiner))

    def finish_host(self) -> None:
        self._segment.release()

    def rank_kernels(self, cases: Collection[Case], options: KernelOptions) -> dict[Case, list[str]]:
        return self._probe.rankings(cases, options)

    def load(
        self, model: int, parts: Mapping[WeightKey, LazyTensor], rankings: Mapping[WeightKey, Sequence[str]]
    ) -> None:
        self._runtime.load(model, parts, rankings)

    def unload(self, model: int) -> None:
        self._runtime.unload(model)

    def run(self, request: Request) -> tuple[dict[int, np.ndarray], list[Timing] | None]:
        return self._runtime.run(request)
