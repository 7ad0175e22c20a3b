"""Collectives for a GPU, through host memory. This is how it meets CPUs, or GPUs without NCCL."""

from collections.abc import Callable

import numpy as np

from meta_backend.collectives.interface import HostCommunicator
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.sharding.program import Collective


class StagedCommunicator:
    def __init__(
        self, host: HostCommunicator, host_buffer: Callable[[int], np.ndarray], synchronize: Callable[[], None]
    ) -> None:
        self._host, self._host_buffer, self._synchronize = host, host_buffer, synchronize

    def begin(self, epoch: int) -> None:
        self._host.begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        # One buffer serves both ways: the source has been published before the result is collected.
        buffer = self._host_buffer(step.whole.nbytes)
        exchange = self._host.prepare_at(step, buffer.ctypes.data, buffer.ctypes.data)

        def run() -> None:
            self._synchronize()
            if step.source.nbytes:
                gg.backend_tensor_get(source, buffer.ctypes.data, 0, step.source.nbytes)
            exchange()
            if step.result.nbytes:
                gg.backend_tensor_set(result, buffer.ctypes.data, 0, step.result.nbytes)

        return run
