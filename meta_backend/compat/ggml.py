"""The ggml functions that we call, from the library that ggml-python installs.

Every workaround for that binding is here. Its signatures are not used, because some are wrong
(`ggml_backend_cpu_buffer_type` truncates its pointer). Ours are separate function objects, so a
program that also uses ggml-python is not affected. Pointers are plain integers.
"""

import ctypes
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from meta_backend.compat import cuda_libraries
from meta_backend.compat.patching import patched
from meta_backend.errors import DeviceError

Pointer = int
DEVICE_CPU = 0
PRECISION_F32 = 10


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", c_void_p),
    )


_CODES: dict[str, Any] = {
    "v": None,
    "p": c_void_p,
    "s": c_char_p,
    "b": c_bool,
    "i": c_int,
    "l": c_int64,
    "z": c_size_t,
    "f": c_float,
    "P": InitParams,
}

# The result, then the arguments, as in ggml.h, ggml-alloc.h, ggml-backend.h and ggml-cpu.h.
_SIGNATURES = {
    "init": "pP",
    "free": "vp",
    "tensor_overhead": "z",
    "graph_overhead_custom": "zzb",
    "get_type_traits": "pi",
    "nbytes": "zp",
    "get_data": "pp",
    "quantize_chunk": "zipplllp",
    "bf16_to_fp32_row": "vppl",
    "quantize_requires_imatrix": "bi",
    "op_desc": "sp",
    "row_size": "zil",
    "set_input": "vp",
    "set_output": "vp",
    "new_graph_custom": "ppzb",
    "build_forward_expand": "vpp",
    "graph_n_nodes": "ip",
    "graph_node": "ppi",
    "graph_add_node": "vpp",
    "new_tensor_4d": "ppillll",
    "reshape_4d": "pppllll",
    "repeat_4d": "pppllll",
    "view_1d": "ppplz",
    "view_2d": "pppllzz",
    "view_4d": "pppllllzzzz",
    "custom_4d": "ppillllpipip",
    "custom_inplace": "ppppipip",
    "cont": "ppp",
    "transpose": "ppp",
    "concat": "ppppi",
    "cast": "pppi",
    "add": "pppp",
    "mul": "pppp",
    "mul_mat": "pppp",
    "mul_mat_set_prec": "vpi",
    "get_rows": "pppp",
    "relu": "ppp",
    "gelu_erf": "ppp",
    "silu": "ppp",
    "tanh": "ppp",
    "sigmoid": "ppp",
    "elu": "ppp",
    **dict.fromkeys(("abs", "sqrt", "exp", "log", "sin", "cos"), "ppp"),
    "div": "pppp",
    "leaky_relu": "pppfb",
    "norm": "pppf",
    "sub": "pppp",
    "soft_max": "ppp",
    "rms_norm": "pppf",
    "permute": "pppiiii",
    "step": "ppp",
    "sum_rows": "ppp",
    "clamp": "pppff",
    "scale_bias": "pppff",
    "gallocr_new": "pp",
    "gallocr_reserve": "bpp",
    "gallocr_alloc_graph": "bpp",
    "gallocr_get_buffer_size": "zpi",
    "gallocr_free": "vp",
    "backend_dev_by_type": "pi",
    "backend_dev_description": "sp",
    "backend_dev_init": "pps",
    "backend_dev_backend_reg": "pp",
    "backend_dev_supports_op": "bpp",
    "backend_reg_get_proc_address": "pps",
    "backend_get_default_buffer_type": "pp",
    "backend_buft_name": "sp",
    "backend_buft_alloc_buffer": "ppz",
    "backend_alloc_ctx_tensors_from_buft": "ppp",
    "backend_cpu_buffer_from_ptr": "ppz",
    "backend_tensor_alloc": "ippp",
    "backend_buffer_get_base": "pp",
    "backend_buffer_get_size": "zp",
    "backend_buffer_free": "vp",
    "backend_tensor_set": "vppzz",
    "backend_tensor_get": "vppzz",
    "backend_tensor_copy": "vpp",
    "backend_graph_compute": "ipp",
    "backend_cpu_set_n_threads": "vpi",
    "backend_cpu_set_abort_callback": "vppp",
    "backend_free": "vp",
    "backend_event_free": "vp",
    "backend_graph_compute_async": "ipp",
    "backend_reg_by_name": "ps",
    "backend_reg_dev_count": "zp",
    "backend_reg_dev_get": "ppz",
    "backend_dev_memory": "vppp",
    "backend_event_new": "pp",
    "backend_event_record": "vpp",
    "backend_event_wait": "vpp",
    "log_set": "vpp",
}


# Seeing this function, the binding would ask for another that the library lacks, and fail to import.
_HIDDEN = {"ggml_backend_cuda_init": "no_such_function"}


def was_built_with(backend: str) -> bool:
    spec = importlib.util.find_spec("ggml")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob(f"lib/libggml-{backend}.*")))


@functools.cache
def _binding() -> ModuleType:
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or an abort would start gdb
    if was_built_with("cuda"):
        cuda_libraries.preload()
    find = ctypes.CDLL.__getitem__
    with patched(ctypes.CDLL, "__getitem__", lambda lib, name: find(lib, _HIDDEN.get(name) or name)):
        try:
            import ggml.ggml
        except (OSError, RuntimeError) as error:
            raise DeviceError(f"ggml cannot be loaded ({error}); install what it lacks, or reinstall it") from None
    return ggml.ggml


class _Functions:
    """`gg.add(...)` calls `ggml_add`. The library loads on first use."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        prototype = ctypes.CFUNCTYPE(*(_CODES[code] for code in _SIGNATURES[name]))
        function = ctypes.cast(getattr(_binding().lib, f"ggml_{name}"), prototype)
        setattr(self, name, function)
        return function


gg = _Functions()


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _log_problems(level: int, text: bytes, _: Pointer) -> None:
    warning, error = 3, 4
    if level in (warning, error):
        os.write(2, text)


def quieten() -> None:
    """By default ggml prints a line for each tensor that it repacks."""
    gg.log_set(_log_problems, None)


def fields(tensor: Pointer) -> Any:
    return _binding().ggml_tensor.from_address(tensor)


def view_source(tensor: Pointer) -> Pointer | None:
    return ctypes.cast(fields(tensor).view_src, c_void_p).value


def make_op(tensor: Pointer, code: int, parameters: bytes, sources: Mapping[int, Pointer]) -> None:
    """Turn a new tensor into the result of an op."""
    described = fields(tensor)
    described.op = code
    ctypes.memmove(described.op_params, parameters, len(parameters))
    for slot, source in sources.items():
        c_void_p.from_buffer(described.src, slot * ctypes.sizeof(c_void_p)).value = source


def native_event(event: Pointer) -> Pointer:
    """The backend's own event inside a ggml_backend_event, which is {device, context}."""
    return (c_size_t * 2).from_address(event)[1]


def device_memory(device: Pointer) -> tuple[int, int]:
    """Free and total bytes."""
    free, total = c_size_t(), c_size_t()
    gg.backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def to_float_function(ggml_type: int) -> Pointer | None:
    return TypeTraits.from_address(gg.get_type_traits(ggml_type)).to_float


def quantize(rows: np.ndarray, ggml_type: int) -> np.ndarray:
    """The bytes of a matrix in one of ggml's types. Other threads may run meanwhile.

    A quantized block cannot hold NaN or infinity beside numbers, so all of such a block becomes NaN.
    """
    source, (count, depth) = np.ascontiguousarray(rows, np.float32), rows.shape
    block = TypeTraits.from_address(gg.get_type_traits(ggml_type)).blck_size
    spoiled = None
    if block > 1 and not (is_finite := np.isfinite(source)).all():
        spoiled = ~is_finite.reshape(-1, block).all(1)
        source = np.where(is_finite, source, np.float32(0))
    data = np.empty((count, gg.row_size(ggml_type, depth)), np.uint8)
    gg.quantize_chunk(ggml_type, source.ctypes.data, data.ctypes.data, 0, count, depth, None)
    if spoiled is not None:
        data.reshape(spoiled.size, -1)[spoiled] = 0xFF  # in every format, this makes the F16 scale NaN
    return data


def extra_buffer_types(device: Pointer) -> Iterator[tuple[str, Pointer]]:
    """The repacking buffer types of a device, such as CPU_REPACK and AMX."""
    registry = gg.backend_dev_backend_reg(device)
    if address := gg.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts"):
        entries = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        for buffer_type in entries:
            if not buffer_type:
                return
            yield gg.backend_buft_name(buffer_type).decode(), buffer_type


def cpu_name() -> str:
    return gg.backend_dev_description(gg.backend_dev_by_type(DEVICE_CPU)).decode().strip()


def cpu_features() -> str:
    """The instruction sets and options that ggml's CPU backend was built with."""
    registry = gg.backend_dev_backend_reg(gg.backend_dev_by_type(DEVICE_CPU))
    address = gg.backend_reg_get_proc_address(registry, b"ggml_backend_get_features")
    names_and_values = ctypes.CFUNCTYPE(ctypes.POINTER(c_char_p), c_void_p)(address)(registry)
    return b" ".join(itertools.takewhile(bool, (names_and_values[i] for i in itertools.count(0, 2)))).decode()
