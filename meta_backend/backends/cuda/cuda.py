"""The CUDA driver, NVRTC, cuBLAS and NCCL. Each call raises DeviceError unless it returns zero."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_int64, c_void_p
from typing import Any

from meta_backend.compat.cuda_libraries import open_library
from meta_backend.errors import DeviceError


class _Api:
    """Python integers are passed in 64 bits, which suits pointers, sizes and enums alike."""

    def __init__(self, library: str, prefix: str, describer: str) -> None:
        self._library, self._prefix, self._describer = library, prefix, describer

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = open_library(self._library)[self._prefix + name]

        def call(*arguments: Any) -> None:
            if status := function(*(c_int64(a) if isinstance(a, int) else a for a in arguments)):
                raise DeviceError(f"{self._prefix}{name} failed: {self._describe(status)}")

        setattr(self, name, call)
        return call

    def _describe(self, status: int) -> str:
        describer, text = open_library(self._library)[self._describer], c_char_p()
        if self._library == "cuda":
            describer(status, byref(text))
            return (text.value or b"unknown error").decode()
        describer.restype = c_char_p
        description = describer(status).decode()
        if self._library == "nccl":
            # Its codes say little. The cause is in the last line that it would have logged.
            last_error = open_library("nccl")["ncclGetLastError"]
            last_error.restype = c_char_p
            if cause := (last_error(None) or b"").decode(errors="replace").strip():
                return f"{description.partition(' (')[0]}: {cause}"
        return description


driver = _Api("cuda", "cu", "cuGetErrorString")
nvrtc = _Api("nvrtc", "nvrtc", "nvrtcGetErrorString")
cublas = _Api("cublas", "cublas", "cublasGetStatusString")
cublas_lt = _Api("cublasLt", "cublasLt", "cublasLtGetStatusString")
nccl = _Api("nccl", "nccl", "ncclGetErrorString")


def make(function: Callable[..., None], *arguments: Any) -> int:
    """Call a function whose first argument receives a handle or a number."""
    result = c_void_p()
    function(byref(result), *arguments)
    return result.value or 0


def card_names() -> list[str]:
    """The visible NVIDIA GPUs, whether or not ggml can use them."""
    try:
        driver.Init(0)
        names = [ctypes.create_string_buffer(256) for _ in range(make(driver.DeviceGetCount))]
        for ordinal, name in enumerate(names):
            driver.DeviceGetName(name, len(name), make(driver.DeviceGet, ordinal))
    except DeviceError:
        return []
    return [name.value.decode() for name in names]


def compute_capability() -> int:
    """Of the first visible GPU: 90 for 9.0."""
    major, minor = 75, 76
    return 10 * make(driver.DeviceGetAttribute, major, 0) + make(driver.DeviceGetAttribute, minor, 0)


@functools.cache
def multiprocessors() -> int:
    attribute = 16
    return make(driver.DeviceGetAttribute, attribute, 0)


class NcclId(ctypes.Structure):
    _fields_ = (("internal", c_int * 32),)
