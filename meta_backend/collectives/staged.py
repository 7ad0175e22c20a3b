"""Collectives for a GPU, through host memory. This is how it meets CPUs, or GPUs without NCCL."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from meta_backend.collectives.interface import HostCommunicator
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.sharding.program import Collective


class Stage(Protocol):
    def host_buffer(self, nbytes: int) -> np.ndarray: ...
    def synchronize(self) -> None: ...


class StagedCommunicator:
    def __init__(self, host: HostCommunicator, device: Stage) -> None:
        self._host, self._device = host, device

    def begin(self, epoch: int) -> None:
        self._host.begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        # One buffer serves both ways: the source has been published before the result is collected.
        buffer = self._device.host_buffer(step.whole.nbytes)
        exchange = self._host.prepare_at(step, buffer.ctypes.data, buffer.ctypes.data)

        def run() -> None:
            self._device.synchronize()
            if step.source.nbytes:
                gg.backend_tensor_get(source, buffer.ctypes.data, 0, step.source.nbytes)
            exchange()
            if step.result.nbytes:
                gg.backend_tensor_set(result, buffer.ctypes.data, 0, step.result.nbytes)

        return run
