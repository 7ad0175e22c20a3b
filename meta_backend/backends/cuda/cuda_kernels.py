"""Our CUDA kernels, compiled for the card on first use. That takes a second or two, and spares users a build."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import gguf

from meta_backend.backends.cuda import architecture
from meta_backend.backends.cuda.architecture import Architecture
from meta_backend.backends.cuda.cuda import driver, make, nvrtc
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import DType, has_decoder

FOLDER = Path(__file__).with_name("cusrc")
FILES = ("ptx", "common", "loops", "formats", "codebooks", "weights", "quantized_matmul")
"""Those that a matmul's speed can depend on."""
_MAX_SHARED_BYTES = 8


class Module(NamedTuple):
    """Kernels that are compiled together, when the first of them is needed."""

    files: tuple[str, ...]
    defines: tuple[str, ...] = ()
    is_for_one_architecture: bool = False
    """It uses instructions that later GPUs lack."""
    generated: str = ""
    """Source that follows the files."""


GENERAL = Module(("ptx", "common", "tensors"))
CONV = Module(("ptx", "common", "conv"))


@functools.cache
def weight_kernels(stored: DType, into: DType) -> Module:
    types = f"FROM={stored}", f"INTO={into}"
    if has_decoder(stored):
        return Module(("ptx", "common", "formats", "weights"), types)
    if stored.name.startswith("IQ4"):
        entries = gguf.quants.IQ4_NL.kvalues
    else:
        (kind := getattr(gguf.quants, stored.name)).init_grid()
        entries = kind.grid.astype(int).ravel().tolist()
    layout = f"BLOCK_BYTES={stored.block_bytes}", f"CODEBOOK={','.join(map(str, entries))}"
    return Module(("ptx", "common", "codebooks", "weights"), (*types, *layout))


def source(*files: str) -> bytes:
    return b"\n".join((FOLDER / f"{file}.cu").read_bytes() for file in files)


def text_of(module: Module) -> str:
    macros = "".join(f"#define {define.replace('=', ' ')}\n" for define in module.defines)
    return macros + source(*module.files).decode() + module.generated


def compile_image(target: Architecture, module: Module) -> ctypes.Array[ctypes.c_char]:
    """Machine code, or for a forced architecture PTX, which the driver translates for the card that there is."""
    kind, form = ("compute", "PTX") if target.is_forced else ("sm", "CUBIN")
    name = f"{kind}_{target.capability}{'a' if module.is_for_one_architecture else ''}"
    options = [
        f"--gpu-architecture={name}",
        "--std=c++17",
    ]
    program, size = make(nvrtc.CreateProgram, text_of(module).encode(), b"kernels.cu", 0, None, None), c_size_t()
    try:
        nvrtc.CompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options)))
    except DeviceError as error:
        nvrtc.GetProgramLogSize(program, byref(size))
        nvrtc.GetProgramLog(program, log := ctypes.create_string_buffer(size.value))
        raise DeviceError(f"{error}: {log.value.decode()}") from None
    getattr(nvrtc, f"Get{form}Size")(program, byref(size))
    getattr(nvrtc, f"Get{form}")(program, image := ctypes.create_string_buffer(size.value))
    nvrtc.DestroyProgram(byref(c_void_p(program)))
    return image


@functools.cache
def _loaded(module: Module) -> int:
    return make(driver.ModuleLoadData, compile_image(architecture.current(), module))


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
    """Every parameter of these kernels is a pointer, an integer of up to 64 bits, a float or a job."""
    values = [
        a if isinstance(a, ctypes.Structure) else c_float(a) if isinstance(a, float) else c_int64(a) for a in arguments
    ]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    driver.LaunchKernel(kernel(name, shared, module), *(*grid, 1, 1)[:3], threads, 1, 1, shared, stream, pointers, None)
