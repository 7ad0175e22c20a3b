"""Puts one device's part of a weight into memory, in the layout that its kernel wants."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gguf
import numpy as np

from meta_backend.backends.backend import Backend, Context
from meta_backend.backends.matmul_kernels import ON_CPU, Kernel
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, Loadable
from meta_backend.ir.dtypes import F32, DType, Shape, TensorType
from meta_backend.ir.graph import Role

_CHUNK_BYTES = 1 << 20
_IMAGE_FILTER_RANK = 4


@dataclass(frozen=True)
class Stored:
    address: Pointer
    """Of the panels if the kernel has an engine, and otherwise of a ggml tensor."""
    kernel: Kernel | None
    backend: Backend
    owner: object
    """The memory lives as long as this does."""
    layouts: dict[str, np.ndarray] = field(default_factory=dict, compare=False)
    """A dense weight in the layouts that programs have asked for, by the layout's name."""
    details: Any = None
    """What a backend that has stored it in its own way needs to know of it."""


def store(
    backend: Backend,
    source: Loadable,
    role: Role,
    ranking: Sequence[Kernel] = (),
    precision: str = "default",
    is_streamed: bool = False,
) -> Stored:
    """Load `source`. A matmul weight gets the first kernel of `ranking` that takes its shape.

    One that `is_streamed` stays in host memory, and is copied to the device for each use.
    """
    if role is Role.FILTER:
        arranged = backend.arrange_filters(read_floats(source))
        source = ArrayTensor.from_bytes(arranged, arranged.shape, F32)
    if is_streamed:
        ranking = [kernel for kernel in ranking if kernel.cublas]
    kernel = next((kernel for kernel in ranking if backend.can_multiply(kernel, source.type)), None)
    if role is Role.MATMUL and kernel is None:
        raise DeviceError(f"no kernel can multiply by a {source.type.dtype} weight of shape {source.type.shape}")
    if kernel.name == ON_CPU if kernel else role is Role.TABLE and not backend.can_look_up(source.type):
        backend = backend.host
    if kernel and kernel.engine:
        panels = backend.repack(source)
        return Stored(panels.ctypes.data, kernel, backend, panels)
    if kernel and kernel.cublas:
        return backend.store_matrix(source, kernel, is_streamed)

    shape, dtype = source.type.shape, source.type.dtype
    repacking = backend.extra_buffer_types[kernel.buffer_type] if kernel and kernel.buffer_type else None
    tensor, owner = allocate(backend, shape, F32 if role is Role.DENSE else dtype, repacking)
    upload(source, tensor, decodes=role is Role.DENSE, in_one_piece=bool(repacking))
    if role is Role.DENSE and len(shape) >= _IMAGE_FILTER_RANK:
        kernel = backend.filter_kernel(dtype, precision)
    return Stored(tensor, kernel, backend, owner)


def upload(source: Loadable, tensor: Pointer, decodes: bool = False, in_one_piece: bool = False) -> None:
    """Copy a weight into a ggml tensor, which is F32 if it `decodes`. A repacking buffer takes it `in_one_piece`."""
    dtype, offset = source.type.dtype, 0
    for chunk in source.chunks(
        dtype.nbytes(source.type.shape) if in_one_piece else rounded_chunk(4 * dtype.block_bytes)
    ):
        if decodes:
            chunk = np.ascontiguousarray(gguf.dequantize(chunk, dtype.ggml_type))
        gg.backend_tensor_set(tensor, chunk.ctypes.data, offset, chunk.nbytes)
        offset += chunk.nbytes


def keep(backend: Backend, array: np.ndarray, dtype: DType) -> Stored:
    """A copy of `array` on the device, which later calls can take as an input."""
    tensor, owner = allocate(backend, array.shape, dtype)
    gg.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
    return Stored(tensor, None, backend, owner)


def allocate(
    backend: Backend, shape: Shape, dtype: DType, buffer_type: Pointer | None = None
) -> tuple[Pointer, object]:
    """A ggml tensor, and the object whose life its memory shares."""
    context = Context(1)
    tensor = context.tensor(shape, dtype)
    buffer, memory = backend.allocate(context.handle, tensor, buffer_type)
    if not buffer:
        raise DeviceError(f"out of memory for {dtype.nbytes(shape):,} more bytes of weights; use a quantized file")
    weakref.finalize(context, gg.backend_buffer_free, buffer).atexit = False
    return tensor, (context, memory)


def view_of_host_memory(memory: np.ndarray, found: TensorType) -> tuple[Pointer, object]:
    """As `allocate`, for a tensor that lies in `memory`."""
    context = Context(1)
    tensor = context.tensor(found.shape, found.dtype)
    buffer = gg.backend_cpu_buffer_from_ptr(memory.ctypes.data, memory.nbytes)
    gg.backend_tensor_alloc(buffer, tensor, memory.ctypes.data)
    weakref.finalize(context, gg.backend_buffer_free, buffer).atexit = False
    return tensor, (context, memory)


def rounded_chunk(unit: int) -> int:
    return max(1, _CHUNK_BYTES // unit) * unit
