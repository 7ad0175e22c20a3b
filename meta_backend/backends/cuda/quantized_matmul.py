"""Launches cusrc/quantized_matmul.cu."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_int64, c_uint32, c_void_p
from typing import NamedTuple

from meta_backend.backends.cuda.cuda import driver, multiprocessors
from meta_backend.backends.cuda.cuda_kernels import Module, kernel
from meta_backend.ir.dtypes import DType
from meta_backend.ir.passes.fusion import MOST_PROJECTIONS

DEPTH_STEP, ROW_ALIGNMENT = 256, 16

_TILE, _THREADS, _SHARED_BYTES = 128, 320, 216 << 10
_LEAST_FILL, _LONG_DEPTH = 2 / 3, 4096
_MAP_BYTES, _MAP_ALIGNMENT, _UINT16, _UINT32, _SWIZZLE_128, _PROMOTE_128 = 128, 64, 1, 2, 3, 2


def module_for(dtype: DType) -> Module:
    return Module(("ptx", "common", "formats", "quantized_matmul"), (f"TYPE={dtype}",), is_for_one_architecture=True)


class Part(NamedTuple):
    weight: int
    rows: int
    out: int
    narrow: bool


class _Job(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_ubyte * _MAP_BYTES * (1 + MOST_PROJECTIONS)),
        ("out", c_void_p * MOST_PROJECTIONS),
        *((name, c_int * MOST_PROJECTIONS) for name in ("rows", "narrow")),
        *((name, c_int) for name in ("gate", "tokens", "depth", "tiles")),
    )


def _tiles(tokens: int, rows: Sequence[int], is_gated: bool) -> int:
    row_tiles = -(-2 * rows[0] // _TILE) if is_gated else sum(-(-each // _TILE) for each in rows)
    return row_tiles * -(-tokens // _TILE)


def leaves_the_card_idle(tokens: int, depth: int, rows: Sequence[int]) -> bool:
    """Whether a long product has so few tiles that cuBLAS's smaller ones make up for decoding the weights first."""
    is_long = tokens > 2 * _TILE and depth >= _LONG_DEPTH
    return is_long and _tiles(tokens, rows, is_gated=False) < _LEAST_FILL * multiprocessors()


def _describe(into: int, element: int, address: int, row_bytes: int, rows: int, box: tuple[int, int]) -> None:
    """Tell the copy engine of a matrix, and of the (bytes, rows) that one copy takes."""
    width, swizzle = (2, _SWIZZLE_128) if element == _UINT16 else (4, 0)
    sizes, steps = (c_int64 * 2)(row_bytes // width, rows), (c_uint32 * 2)(1, 1)
    strides, boxes = (c_int64 * 1)(row_bytes), (c_uint32 * 2)(box[0] // width, box[1])
    driver.TensorMapEncodeTiled(into, element, 2, address, sizes, strides, boxes, steps, 0, swizzle, _PROMOTE_128, 0)


def launch(stream: int, dtype: DType, x: int, tokens: int, depth: int, parts: Sequence[Part], gate: int) -> None:
    """`x` is BF16."""
    row_bytes = dtype.nbytes((depth,))
    memory = ctypes.create_string_buffer(ctypes.sizeof(_Job) + 2 * _MAP_ALIGNMENT)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _MAP_ALIGNMENT
    job, step_bytes = _Job.from_address(start), row_bytes * DEPTH_STEP // depth
    pitch = (step_bytes + 29) // 16 * 16 | 16 if step_bytes % 16 else step_bytes
    _describe(start, _UINT16, x, 2 * depth, tokens, (128, _TILE))
    for index, part in enumerate(parts):
        _describe(start + (1 + index) * _MAP_BYTES, _UINT32, part.weight, row_bytes, part.rows, (pitch, _TILE // 2))
        job.out[index], job.rows[index], job.narrow[index] = part.out, part.rows, part.narrow
    job.gate, job.tokens, job.depth = gate, tokens, depth
    job.tiles = _tiles(tokens, [part.rows for part in parts], bool(gate))

    blocks = min(job.tiles, multiprocessors())
    function = kernel("quantized_matmul", _SHARED_BYTES, module_for(dtype))
    launch_sizes = (blocks, 1, 1, _THREADS, 1, 1, _SHARED_BYTES)
    driver.LaunchKernel(function, *launch_sizes, stream, (c_void_p * 1)(start), None)
