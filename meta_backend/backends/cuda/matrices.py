"""A CUDA device's matmul weights: how they are stored, and how they reach cuBLAS in the type that it takes.

A weight stays in its file's type, and is decoded for each use beside the matmul before. One that is streamed lies in
host memory, and is copied in some matmuls ahead.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from meta_backend.backends.cuda import cuda_kernels, workspace
from meta_backend.backends.cuda.cuda import driver
from meta_backend.backends.cuda.prefetch import Ring
from meta_backend.backends.cuda.transfers import pinned_memory
from meta_backend.backends.matmul_kernels import CUBLAS_OPERANDS, Kernel
from meta_backend.backends.weights import Stored, allocate, keep, upload, view_of_host_memory
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.dtypes import F16, F32, DType
from meta_backend.ir.primitives.scaling import LEAST_SCALE, PEAKS, product_scale

if TYPE_CHECKING:
    from meta_backend.backends.cuda.cuda_backend import CudaBackend

_CONVERTED_PER_BLOCK = 256 * 8 * 4
_PIECE_ALIGNMENT = 256


class Matrix(NamedTuple):
    """How a weight is stored."""

    tensor: Pointer
    dtype: DType
    rows: int
    depth: int
    scales: Pointer | None = None
    """The tensor of its WeightScales, if its kernel takes it in F16 or in 8 bits."""
    alpha: float = 1
    """What cuBLAS multiplies its sums by. In F16 that is the inverse of its scale."""
    is_streamed: bool = False

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes((self.rows, self.depth))

    def piece_rows(self, operands: DType) -> int:
        """How many rows are decoded at a time."""
        most = workspace.MOST_DECODED_BYTES // operands.nbytes((self.depth,))
        if most >= self.rows:
            return self.rows
        most = max(most // _PIECE_ALIGNMENT, 1) * _PIECE_ALIGNMENT
        pieces = -(-self.rows // most)
        return -(-self.rows // (pieces * _PIECE_ALIGNMENT)) * _PIECE_ALIGNMENT

    def convert(self, source: Pointer, rows: range, into: DType, target: Pointer, stream: int) -> None:
        """Decode some rows, from a copy of the matrix at `source`."""
        source += self.dtype.nbytes((rows.start, self.depth))
        scales = gg.get_data(self.scales) + F32.nbytes((rows.start,)) if self.scales else 0
        count, module = len(rows) * self.depth, cuda_kernels.weight_kernels(self.dtype, into)
        grid = [-(-count // _CONVERTED_PER_BLOCK)]
        cuda_kernels.launch("convert", grid, 256, stream, source, target, scales, count, self.depth, module=module)


def store_matrix(backend: "CudaBackend", source: Loadable, kernel: Kernel, is_streamed: bool) -> Stored:
    """Load a matrix, and work out its WeightScales if its kernel takes it in F16 or in 8 bits.

    A kernel of 8 bits gets the matrix in its own type, unless that would take more memory than the file's.
    """
    (rows, depth), dtype = source.type.shape, source.type.dtype
    owners: dict[str, object] = {}
    if is_streamed:
        tensor, owners["matrix"] = _in_host_memory(source)
    else:
        tensor, owners["matrix"] = allocate(backend, (rows, depth), dtype)
        upload(source, tensor)
    matrix = Matrix(tensor, dtype, rows, depth, is_streamed=is_streamed)
    if kernel.is_8_bit:
        into, address = CUBLAS_OPERANDS[str(kernel.cublas)], gg.get_data(tensor)
        scales, owners["scales"] = allocate(backend, (rows,), F32)
        matrix = matrix._replace(scales=scales)
        arguments = address, gg.get_data(scales), depth, PEAKS[into], LEAST_SCALE
        module = cuda_kernels.weight_kernels(dtype, into)
        cuda_kernels.launch("row_scales", [rows], 128, backend.stream, *arguments, module=module)
        owner = owners["matrix"]
        if not is_streamed and into.nbytes((rows, depth)) <= matrix.nbytes:
            tensor, owner = allocate(backend, (rows, depth), into)
            matrix.convert(address, range(rows), into, gg.get_data(tensor), backend.stream)
            matrix = matrix._replace(tensor=tensor, dtype=into)
        backend.synchronize()
        owners["matrix"] = owner
    elif kernel.cublas == "f16":
        scale = product_scale(_row_sums(backend, matrix))
        owners["scales"] = kept = keep(backend, np.array([scale], np.float32), F32)
        matrix = matrix._replace(scales=kept.address, alpha=1 / scale)
    return Stored(matrix.tensor, kernel, backend, owners, details=matrix)


def _row_sums(backend: "CudaBackend", matrix: Matrix) -> np.ndarray:
    """Sum the magnitudes of each row on the card, which can decode every type."""
    sums = np.empty(matrix.rows, np.float32)
    on_card, _owner = allocate(backend, sums.shape, F32)  # the memory lasts as long as its owner
    arguments = gg.get_data(matrix.tensor), gg.get_data(on_card), matrix.depth
    module = cuda_kernels.weight_kernels(matrix.dtype, F16)
    cuda_kernels.launch("row_sums", [matrix.rows], 128, backend.stream, *arguments, module=module)
    backend.synchronize()
    gg.backend_tensor_get(on_card, sums.ctypes.data, 0, sums.nbytes)
    return sums


def _in_host_memory(source: Loadable) -> tuple[Pointer, object]:
    nbytes = source.type.dtype.nbytes(source.type.shape)
    try:
        memory = pinned_memory(nbytes)
    except DeviceError as error:
        raise DeviceError(f"{nbytes:,} more bytes of weights cannot be pinned ({error}); use a smaller file") from None
    tensor, owner = view_of_host_memory(memory, source.type)
    upload(source, tensor)
    return tensor, owner


class Prefetcher:
    """Brings stored matrices to the matmuls on `stream`."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._decoded, self._staged = Ring(workspace.DECODING_SLOTS), Ring(workspace.STAGING_SLOTS)
        self.rings = self._decoded, self._staged

    def reserve(self, matrix: Matrix, operands: DType | None) -> bool:
        """Make room to read `matrix` in that type, or as it is. Returns whether any buffer has moved."""
        decoded = 0
        if operands and operands is not matrix.dtype:
            decoded = operands.nbytes((matrix.piece_rows(operands), matrix.depth))
        return self._decoded.reserve(decoded) | self._staged.reserve(matrix.nbytes if matrix.is_streamed else 0)

    def pieces(self, matrix: Matrix, operands: DType) -> Iterator[tuple[range, Pointer]]:
        """The rows of a matrix in that type, some at a time. Queue what reads each piece before taking the next."""
        if matrix.dtype is operands:
            with self.on_device(matrix, self._stream) as address:
                yield range(matrix.rows), address
            return
        step = matrix.piece_rows(operands)
        with self.on_device(matrix, self._decoded.stream) as address:
            for first in range(0, matrix.rows, step):
                rows = range(first, min(first + step, matrix.rows))
                decode = functools.partial(matrix.convert, address, rows, operands)
                with self._decoded.filled(decode, self._stream) as piece:
                    yield rows, piece

    def on_device(self, matrix: Matrix, reader: int) -> contextlib.AbstractContextManager[Pointer]:
        """Where the matrix is, for the work that is queued on `reader` meanwhile."""
        address = gg.get_data(matrix.tensor)
        if not matrix.is_streamed:
            return contextlib.nullcontext(address)

        def copy(slot: Pointer, stream: int) -> None:
            driver.MemcpyHtoDAsync_v2(slot, address, matrix.nbytes, stream)

        return self._staged.filled(copy, reader)
