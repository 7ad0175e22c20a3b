"""ggml's CUDA backend, with a stream of our own for cuBLAS, our kernels and NCCL."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from meta_backend.backends import gpus
from meta_backend.backends.backend import Backend, Work
from meta_backend.backends.cuda import cuda, cuda_conv, cuda_kernels
from meta_backend.backends.cuda.connected import ConnectedGpu
from meta_backend.backends.cuda.cuda import cublas, driver, make
from meta_backend.backends.cuda.lowering import CUDA_LOWERING
from meta_backend.backends.cuda.transfers import CudaTransfers
from meta_backend.backends.matmul_kernels import ON_CPU, Kernel
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import BF16, F16, F32, QUANT_TYPES, DType, TensorType, has_decoder

_NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE, _KEEP_PRIORITIES = 1, 2, 2, 8
_AS_IS, _TRANSPOSED, _ANY_ALGORITHM, _SUMS_IN_F32 = 0, 1, -1, 16
_CUBLAS_TYPES = {"F32": 0, "BF16": 14}
_CUBLAS_COMPUTE = {"f32": 68, "bf16": 68, "tf32": 77}
_CUBLAS_WORKSPACE_BYTES = 32 << 20
_CONVERTED_PER_BLOCK = 256 * 8 * 4
_AMPERE = 80


class CudaBackend(ConnectedGpu):
    """Runs on the first visible GPU. Work is queued, and done only after `synchronize`."""

    lowering = CUDA_LOWERING

    def __init__(self, host: Backend) -> None:
        os.environ["GGML_CUDA_DISABLE_GRAPHS"] = "1"  # ours take in ggml's nodes too
        super().__init__(gpus.require_gpu("cuda:0").handle, "cuda:0", host)
        driver.CtxSetCurrent(make(driver.DevicePrimaryCtxRetain, 0))
        self._capability = cuda.compute_capability()
        # Weights are decoded at low priority, in what the matmuls leave idle.
        self.stream, self._side_stream = (make(driver.StreamCreateWithPriority, _NON_BLOCKING, p) for p in (-5, 0))
        self.transfers = CudaTransfers(self.stream)
        self._cublas = make(cublas.Create_v2)
        cublas.SetStream_v2(self._cublas, self.stream)
        cublas.SetMathMode(self._cublas, _SUMS_IN_F32)
        self._workspace = make(driver.MemAlloc_v2, _CUBLAS_WORKSPACE_BYTES)
        cublas.SetWorkspace_v2(self._cublas, self._workspace, _CUBLAS_WORKSPACE_BYTES)
        self._handover = gg.backend_event_new(self.device)
        self._decoded, *self._slot_free = (make(driver.EventCreate, _NO_TIMING) for _ in range(3))
        self._slots = self._slot_bytes = 0
        self._turns = itertools.cycle(range(2))

    def close(self) -> None:
        if self.handle:
            driver.CtxSynchronize()
            self._resize_slots(0)
            cublas.Destroy_v2(self._cublas)
            driver.MemFree_v2(self._workspace)
            for event in (self._decoded, *self._slot_free):
                driver.EventDestroy_v2(event)
            for stream in (self.stream, self._side_stream):
                driver.StreamDestroy_v2(stream)
            gg.backend_event_free(self._handover)
        super().close()

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        dtype = weight.dtype
        if not kernel.cublas:
            # On floats, ggml would only call cuBLAS with less care.
            return (kernel.name == "ggml" and dtype.block > 1) or (kernel.name == ON_CPU and not has_decoder(dtype))
        if kernel.fused:
            return self._capability == cuda_kernels.HOPPER and dtype.name in QUANT_TYPES
        if kernel.cublas != "f32" and (self._capability < _AMPERE or dtype == F32):
            return False
        return has_decoder(dtype) and (kernel.cublas, dtype) != ("bf16", F16)

    def arrange_filters(self, filters: np.ndarray) -> np.ndarray:
        return cuda_conv.arrange(filters)

    def can_look_up(self, table: TensorType) -> bool:
        return has_decoder(table.dtype)

    def release_arena(self) -> None:
        super().release_arena()
        self._resize_slots(0)

    def synchronize(self) -> None:
        driver.StreamSynchronize(self.stream)

    def runner(self, work: Sequence[Work]) -> Callable[[], None]:
        """The first run launches piece by piece, which also warms the libraries. Later ones replay a CUDA graph."""
        graph, runs = ctypes.c_void_p(), itertools.count()

        def queue() -> None:
            for event in self._slot_free:
                driver.EventRecord(event, self.stream)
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

    def convert(self, source: Pointer, dtype: DType, target: Pointer, into: DType, count: int, stream: int = 0) -> None:
        grid = (-(-count // _CONVERTED_PER_BLOCK), 1)
        cuda_kernels.launch(f"convert_{dtype}", grid, 256, stream or self.stream, source, target, into == BF16, count)

    def reserve_decoding(self, nbytes: int) -> None:
        if nbytes > self._slot_bytes:
            self._resize_slots(-(-nbytes // 1024) * 1024)

    def _resize_slots(self, nbytes: int) -> None:
        if self._slots:
            driver.MemFree_v2(self._slots)
        self._slots = self._slot_bytes = 0
        self.arena_version += 1
        if nbytes:
            self._slots, self._slot_bytes = make(driver.MemAlloc_v2, 2 * nbytes), nbytes

    def matmul(
        self, mode: str, weight: Pointer, stored: DType, x: Pointer, operands: DType, out: Pointer, result: DType,
        tokens: int, rows: int, depth: int,
    ) -> None:  # fmt: skip
        """`out = x @ weight.T`. A weight of another type is decoded on a second stream, beside the matmul before."""
        if stored != operands:
            turn = next(self._turns)
            decoded = self._slots + turn * self._slot_bytes
            driver.StreamWaitEvent(self._side_stream, self._slot_free[turn], 0)
            self.convert(weight, stored, decoded, operands, rows * depth, self._side_stream)
            driver.EventRecord(self._decoded, self._side_stream)
            driver.StreamWaitEvent(self.stream, self._decoded, 0)
            weight = decoded
        kind, one, zero = _CUBLAS_TYPES[operands.name], ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
        product = (one, weight, kind, depth, x, kind, depth, zero, out, _CUBLAS_TYPES[result.name], rows)
        cublas.GemmEx(
            self._cublas, _TRANSPOSED, _AS_IS, rows, tokens, depth, *product, _CUBLAS_COMPUTE[mode], _ANY_ALGORITHM
        )
        if stored != operands:
            driver.EventRecord(self._slot_free[turn], self.stream)

    def batched_matmul(self, tensors: Sequence[tuple[Pointer, int]], sizes: Sequence[int], transposed: bool) -> None:
        """`out = a @ b`, or `a @ b.T`, in F32. Each of a, b and out comes with the elements between its matrices."""
        ((a, a_step), (b, b_step), (out, out_step)), (count, rows, columns, depth) = tensors, sizes
        kind, one, zero = _CUBLAS_TYPES["F32"], ctypes.byref(ctypes.c_float(1)), ctypes.byref(ctypes.c_float(0))
        factors = (one, b, kind, depth if transposed else columns, b_step, a, kind, depth, a_step)
        shape, result = (
            (_TRANSPOSED if transposed else _AS_IS, _AS_IS, columns, rows, depth),
            (zero, out, kind, columns, out_step),
        )
        cublas.GemmStridedBatchedEx(
            self._cublas, *shape, *factors, *result, count, _CUBLAS_COMPUTE["f32"], _ANY_ALGORITHM
        )
