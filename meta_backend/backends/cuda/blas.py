"""Matmuls of plain matrices, by cuBLASLt and cuBLAS."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_float, c_int8, c_int32, c_uint32, c_uint64
from typing import NamedTuple

from meta_backend.backends.cuda.cuda import cublas, cublas_lt, driver, make
from meta_backend.backends.matmul_kernels import CUBLAS_OPERANDS
from meta_backend.compat.ggml import Pointer
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import BF16, F8, F16, F32, I8, I32, DType
from meta_backend.ir.primitives.fused import Epilogue

_TYPES = {F32: 0, F16: 2, I8: 3, I32: 10, BF16: 14, F8: 28}
_COMPUTE_F32, _COMPUTE = 68, {"tf32": 77, "int8": 72}
_AS_IS, _TRANSPOSED, _ANY_ALGORITHM = 0, 1, -1
_TRANSPOSE_A, _EPILOGUE, _BIAS_ADDRESS, _FAST_ACCUMULATION = 3, 7, 8, 25
_BIAS, _GELU = 4, 32
_MOST_WORKSPACE, _REDUCTION_SCHEMES, _IN_COMPUTE_TYPE, _LEAST_ALIGNMENTS = 1, 3, 2, (5, 6, 7, 8)
_WORKSPACE_BYTES, _ALIGNMENT, _HEURISTIC_WORDS, _CACHED_PLANS = 32 << 20, 16, 12, 1024


class Product(NamedTuple):
    """The shape of `out[tokens, rows] = x[tokens, depth] @ matrix[rows, depth].T`."""

    mode: str
    """One of CUBLAS_OPERANDS."""
    result: DType
    tokens: int
    rows: int
    depth: int
    out_pitch: int
    matrix_pitch: int
    """The elements from one row to the next."""
    epilogue: Epilogue = Epilogue()
    """At most a bias, in the type of the result, and then a GELU."""
    accumulates: bool = False
    """The product is added to what `out` holds."""
    alpha: float = 1
    """The sums are multiplied by this before they are rounded."""


class _Plan:
    """cuBLASLt's descriptions of a product, and the algorithm that it expects to be the fastest."""

    def __init__(self, handle: int, preference: int, product: Product) -> None:
        mode, result, tokens, rows, depth, out_pitch, matrix_pitch, epilogue, accumulates, alpha = product
        factors = _TYPES[CUBLAS_OPERANDS[mode]]
        self.alpha = c_int32(int(alpha)) if result is I32 else c_float(alpha)
        self.beta = c_int32(accumulates) if result is I32 else c_float(accumulates)
        scales = _TYPES[I32 if result is I32 else F32]
        self.operation = make(cublas_lt.MatmulDescCreate, _COMPUTE.get(mode, _COMPUTE_F32), scales)
        weakref.finalize(self, cublas_lt.MatmulDescDestroy, self.operation).atexit = False
        self.set(_TRANSPOSE_A, c_int32(_TRANSPOSED))
        if mode == "fp8":
            self.set(_FAST_ACCUMULATION, c_int8(1))
        if epilogue.extras:
            self.set(_EPILOGUE, c_uint32(_BIAS | (_GELU if epilogue.activation else 0)))
            self.set(_BIAS_ADDRESS, c_uint64(_ALIGNMENT))  # the choice of an algorithm looks only at its alignment
        # cuBLAS counts by columns, so to it every matrix is transposed.
        self.matrix = self._layout(factors, depth, rows, matrix_pitch)
        self.x = self._layout(factors, depth, tokens, depth)
        self.out = self._layout(_TYPES[result], rows, tokens, out_pitch)
        self.algorithm, found = (c_uint64 * _HEURISTIC_WORDS)(), c_int32()
        layouts = self.matrix, self.x, self.out, self.out
        cublas_lt.MatmulAlgoGetHeuristic(handle, self.operation, *layouts, preference, 1, self.algorithm, byref(found))
        if not found.value:
            raise DeviceError(f"cuBLAS has no algorithm for {product}; pin another kernel")

    def set(self, attribute: int, value: "ctypes._SimpleCData[int]") -> None:
        cublas_lt.MatmulDescSetAttribute(self.operation, attribute, byref(value), ctypes.sizeof(value))

    def _layout(self, *description: int) -> int:
        layout = make(cublas_lt.MatrixLayoutCreate, *description)
        weakref.finalize(self, cublas_lt.MatrixLayoutDestroy, layout).atexit = False
        return layout


class Blas:
    """Queues its products on one stream."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._handle = make(cublas.Create_v2)  # it is a handle of cuBLASLt's too
        cublas.SetStream_v2(self._handle, stream)
        self._workspace = make(driver.MemAlloc_v2, _WORKSPACE_BYTES)
        cublas.SetWorkspace_v2(self._handle, self._workspace, _WORKSPACE_BYTES)
        self._preference = make(cublas_lt.MatmulPreferenceCreate)
        wishes = {_MOST_WORKSPACE: c_uint64(_WORKSPACE_BYTES), _REDUCTION_SCHEMES: c_uint32(_IN_COMPUTE_TYPE)}
        for attribute, value in (wishes | dict.fromkeys(_LEAST_ALIGNMENTS, c_uint32(_ALIGNMENT))).items():
            cublas_lt.MatmulPreferenceSetAttribute(self._preference, attribute, byref(value), ctypes.sizeof(value))
        self._plan = functools.lru_cache(_CACHED_PLANS)(functools.partial(_Plan, self._handle, self._preference))

    def close(self) -> None:
        self._plan.cache_clear()
        cublas_lt.MatmulPreferenceDestroy(self._preference)
        cublas.Destroy_v2(self._handle)
        driver.MemFree_v2(self._workspace)

    def multiply(self, product: Product, x: Pointer, matrix: Pointer, out: Pointer, bias: Pointer = 0) -> None:
        plan = self._plan(product)
        if product.epilogue.extras:
            plan.set(_BIAS_ADDRESS, c_uint64(bias))
        factors = byref(plan.alpha), matrix, plan.matrix, x, plan.x
        result = byref(plan.beta), out, plan.out, out, plan.out
        means = plan.algorithm, self._workspace, _WORKSPACE_BYTES, self._stream
        cublas_lt.Matmul(self._handle, plan.operation, *factors, *result, *means)

    def multiply_batches(self, tensors: Sequence[tuple[Pointer, int]], sizes: Sequence[int], transposed: bool) -> None:
        """`out = a @ b`, or `a @ b.T`, in F32. Each of a, b and out comes with the elements between its matrices."""
        ((a, a_step), (b, b_step), (out, out_step)), (count, rows, columns, depth) = tensors, sizes
        kind = _TYPES[F32]
        shape = _TRANSPOSED if transposed else _AS_IS, _AS_IS, columns, rows, depth
        factors = byref(c_float(1)), b, kind, depth if transposed else columns, b_step, a, kind, depth, a_step
        result = byref(c_float(0)), out, kind, columns, out_step
        cublas.GemmStridedBatchedEx(self._handle, *shape, *factors, *result, count, _COMPUTE_F32, _ANY_ALGORITHM)
