"""ggml's CUDA backend, with a stream of our own for NVIDIA's libraries and our kernels."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from meta_backend.backends import gpus
from meta_backend.backends.backend import Backend, Work
from meta_backend.backends.cuda import architecture, cuda_conv
from meta_backend.backends.cuda.blas import Blas
from meta_backend.backends.cuda.connected import ConnectedGpu
from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.backends.cuda.cudnn import Cudnn
from meta_backend.backends.cuda.kernel_choice import can_multiply, filter_kernel
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.cuda.matrices import Prefetcher, store_matrix
from meta_backend.backends.cuda.prefetch import NON_BLOCKING
from meta_backend.backends.cuda.transfers import CudaTransfers
from meta_backend.backends.matmul_kernels import Kernel
from meta_backend.backends.weights import Stored
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.dtypes import DType, TensorType

_HIGH_PRIORITY, _RELAXED_CAPTURE, _KEEP_PRIORITIES = -5, 2, 8


class CudaBackend(ConnectedGpu):
    """Runs on the first visible GPU. Work is queued, and done only after `synchronize`."""

    lowering = CUDA_LOWERING

    def __init__(self, host: Backend) -> None:
        os.environ["GGML_CUDA_DISABLE_GRAPHS"] = "1"  # ours take in ggml's nodes too
        super().__init__(gpus.require_gpu("cuda:0").handle, "cuda:0", host)
        driver.CtxSetCurrent(make(driver.DevicePrimaryCtxRetain, 0))
        self.architecture = architecture.current()
        self.stream = make(driver.StreamCreateWithPriority, NON_BLOCKING, _HIGH_PRIORITY)
        self.transfers = CudaTransfers(self.stream)
        self.blas = Blas(self.stream)
        self.prefetcher = Prefetcher(self.stream)
        self.cudnn = Cudnn(self.stream)
        self._handover = gg.backend_event_new(self.device)

    def close(self) -> None:
        if self.handle:
            driver.CtxSynchronize()
            for owner in (*self.prefetcher.rings, self.cudnn, self.blas):
                owner.close()
            gg.backend_event_free(self._handover)
            super().close()
            driver.StreamDestroy_v2(self.stream)

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        return can_multiply(self.architecture, kernel, weight)

    def filter_kernel(self, dtype: DType, precision: str) -> Kernel | None:
        return filter_kernel(self.architecture, dtype, precision)

    def store_matrix(self, source: Loadable, kernel: Kernel, is_streamed: bool) -> Stored:
        return store_matrix(self, source, kernel, is_streamed)

    def arrange_filters(self, filters: np.ndarray) -> np.ndarray:
        return cuda_conv.arrange(filters)

    def can_look_up(self, table: TensorType) -> bool:
        return True

    def release_arena(self) -> None:
        super().release_arena()
        for ring in self.prefetcher.rings:
            ring.release()

    def synchronize(self) -> None:
        driver.StreamSynchronize(self.stream)

    def runner(self, work: Sequence[Work]) -> Callable[[], None]:
        """The first run launches piece by piece, which also warms the libraries. Later ones replay a CUDA graph."""
        graph, runs = ctypes.c_void_p(), itertools.count()

        def queue() -> None:
            for ring in self.prefetcher.rings:
                ring.begin(self.stream)
            for piece in work:
                piece() if callable(piece) else self._queue_ggml(piece)

        def run() -> None:
            if next(runs) == 0:
                return queue()
            if not graph:
                driver.StreamBeginCapture_v2(self.stream, _RELAXED_CAPTURE)
                queue()
                driver.StreamEndCapture(self.stream, ctypes.byref(captured := ctypes.c_void_p()))
                driver.GraphInstantiateWithFlags(ctypes.byref(graph), captured, _KEEP_PRIORITIES)
                driver.GraphDestroy(captured)
            driver.GraphLaunch(graph, self.stream)

        weakref.finalize(run, lambda: graph and driver.GraphExecDestroy(graph)).atexit = False
        return run

    def _queue_ggml(self, graph: Pointer) -> None:
        """ggml does not reveal its stream, so an event hands the order over to it and back."""
        event = ggml.native_event(self._handover)
        driver.EventRecord(event, self.stream)
        gg.backend_event_wait(self.handle, self._handover)
        if status := gg.backend_graph_compute_async(self.handle, graph):
            raise DeviceError(f"ggml could not compute a graph (status {status})")
        gg.backend_event_record(self._handover, self.handle)
        driver.StreamWaitEvent(self.stream, event, 0)
