"""Our CUDA kernels, compiled for the card on first use. That takes a second or two, and spares users a build."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import NamedTuple

from meta_backend.backends.cuda.cuda import compute_capability, driver, make, multiprocessors, nvrtc
from meta_backend.errors import DeviceError
from meta_backend.ir.passes.fusion import MOST_PROJECTIONS

FILES = ("common", "formats", "rows", "quantized_matmul")
"""Those that a matmul's speed can depend on."""
HOPPER = 90
MATMUL_DEPTH_STEP, MATMUL_ROW_ALIGNMENT = 256, 16

_TILE, _MATMUL_THREADS, _MATMUL_SHARED_BYTES = 128, 320, 216 << 10
_MAX_SHARED_BYTES = 8
_MAP_BYTES, _MAP_ALIGNMENT, _UINT16, _UINT32, _SWIZZLE_128, _PROMOTE_128 = 128, 64, 1, 2, 3, 2


class Module(NamedTuple):
    """Kernels that are compiled together, when the first of them is needed."""

    files: tuple[str, ...]
    defines: tuple[str, ...] = ()
    is_for_one_architecture: bool = False
    """It uses instructions that later GPUs lack."""
    generated: str = ""
    """Source that follows the files."""


GENERAL = Module(("common", "formats", "rows", "tensors"))
CONV = Module(("common", "conv"))


def source(*files: str) -> bytes:
    return b"\n".join((Path(__file__).with_name("cusrc") / f"{file}.cu").read_bytes() for file in files)


def compile_image(capability: int, module: Module) -> ctypes.Array[ctypes.c_char]:
    architecture = f"sm_{capability}a" if module.is_for_one_architecture else f"sm_{capability}"
    options = [f"--gpu-architecture={architecture}", *(f"-D{define}" for define in module.defines)]
    text = source(*module.files) + module.generated.encode()
    program, size = make(nvrtc.CreateProgram, text, b"kernels.cu", 0, None, None), c_size_t()
    try:
        nvrtc.CompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options)))
    except DeviceError as error:
        nvrtc.GetProgramLogSize(program, byref(size))
        nvrtc.GetProgramLog(program, log := ctypes.create_string_buffer(size.value))
        raise DeviceError(f"{error}: {log.value.decode()}") from None
    nvrtc.GetCUBINSize(program, byref(size))
    nvrtc.GetCUBIN(program, image := ctypes.create_string_buffer(size.value))
    return image


@functools.cache
def _loaded(module: Module) -> int:
    return make(driver.ModuleLoadData, compile_image(compute_capability(), module))


@functools.cache
def kernel(name: str, shared_bytes: int = 0, module: Module = GENERAL) -> int:
    function = make(driver.ModuleGetFunction, _loaded(module), name.encode())
    if shared_bytes:
        driver.FuncSetAttribute(function, _MAX_SHARED_BYTES, shared_bytes)
    return function


def launch(
    name: str,
    grid: Sequence[int],
    threads: int,
    stream: int,
    *arguments: float | ctypes.Structure,
    shared: int = 0,
    module: Module = GENERAL,
) -> None:
    """Every parameter of these kernels is a pointer, a 64-bit integer, a float or a job."""
    values = [
        a if isinstance(a, ctypes.Structure) else c_float(a) if isinstance(a, float) else c_int64(a) for a in arguments
    ]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    driver.LaunchKernel(kernel(name, shared, module), *(*grid, 1, 1)[:3], threads, 1, 1, shared, stream, pointers, None)


class MatmulPart(NamedTuple):
    weight: int
    rows: int
    out: int
    narrow: bool


class _MatmulJob(ctypes.Structure):
    _fields_ = (
        ("maps", ctypes.c_ubyte * _MAP_BYTES * (1 + MOST_PROJECTIONS)),
        ("out", c_void_p * MOST_PROJECTIONS),
        *((name, c_int * MOST_PROJECTIONS) for name in ("rows", "narrow")),
        *((name, c_int) for name in ("gate", "tokens", "depth", "tiles")),
    )


def _describe(into: int, element: int, address: int, row_bytes: int, rows: int, box: tuple[int, int]) -> None:
    """Tell the copy engine of a matrix, and of the (bytes, rows) that one copy takes."""
    width, swizzle = (2, _SWIZZLE_128) if element == _UINT16 else (4, 0)
    sizes, steps = (c_int64 * 2)(row_bytes // width, rows), (c_uint32 * 2)(1, 1)
    strides, boxes = (c_int64 * 1)(row_bytes), (c_uint32 * 2)(box[0] // width, box[1])
    driver.TensorMapEncodeTiled(into, element, 2, address, sizes, strides, boxes, steps, 0, swizzle, _PROMOTE_128, 0)


def quantized_matmul(
    stream: int, type_name: str, row_bytes: int, x: int, tokens: int, depth: int, parts: Sequence[MatmulPart], gate: int
) -> None:
    """See cusrc/quantized_matmul.cu. `x` is BF16."""
    memory = ctypes.create_string_buffer(ctypes.sizeof(_MatmulJob) + 2 * _MAP_ALIGNMENT)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % _MAP_ALIGNMENT
    job, step_bytes = _MatmulJob.from_address(start), row_bytes * MATMUL_DEPTH_STEP // depth
    pitch = (step_bytes + 29) // 16 * 16 | 16 if step_bytes % 16 else step_bytes
    _describe(start, _UINT16, x, 2 * depth, tokens, (128, _TILE))
    for index, part in enumerate(parts):
        _describe(start + (1 + index) * _MAP_BYTES, _UINT32, part.weight, row_bytes, part.rows, (pitch, _TILE // 2))
        job.out[index], job.rows[index], job.narrow[index] = part.out, part.rows, part.narrow
    row_tiles = -(-2 * parts[0].rows // _TILE) if gate else sum(-(-part.rows // _TILE) for part in parts)
    job.gate, job.tokens, job.depth, job.tiles = gate, tokens, depth, row_tiles * -(-tokens // _TILE)

    blocks = min(job.tiles, multiprocessors())
    module = Module(("common", "formats", "quantized_matmul"), (f"TYPE={type_name}",), is_for_one_architecture=True)
    function = kernel("quantized_matmul", _MATMUL_SHARED_BYTES, module)
    launch_sizes = (blocks, 1, 1, _MATMUL_THREADS, 1, 1, _MATMUL_SHARED_BYTES)
    driver.LaunchKernel(function, *launch_sizes, stream, (c_void_p * 1)(start), None)
