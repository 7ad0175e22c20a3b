"""Finds NVIDIA's libraries, including those that pip put under site-packages/nvidia."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

from meta_backend.errors import DeviceError

# Each comes after those that it needs.
_PRELOAD_ORDER = ("cudart", "nvJitLink", "nvrtc-builtins", "nvrtc", "cublasLt", "cublas", "nccl")
_VERSIONS = {"cuda": (1,), "nccl": (2,), "cublas": (13, 12), "cublasLt": (13, 12), "nvrtc": (13, 12)}
_SOURCES = {
    "cuda": "install NVIDIA's driver",
    "nccl": "run `pip install nvidia-nccl-cu13` (or -cu12)",
    "cublas": "install the CUDA toolkit, or run `pip install nvidia-cublas`",
    "cublasLt": "install the CUDA toolkit, or run `pip install nvidia-cublas`",
    "nvrtc": "install the CUDA toolkit, or run `pip install nvidia-cuda-nvrtc`",
}


@functools.cache
def preload() -> list[Path]:
    """Load pip's copies, so that the system's loader finds them by name. Never fails."""
    loaded: list[Path] = []
    if sys.platform == "win32":
        for folder in {dll.parent for entry in sys.path for dll in Path(entry).glob("nvidia/*/bin/**/*.dll")}:
            os.add_dll_directory(str(folder))
    for name in _PRELOAD_ORDER:
        # CUDA 12 has a folder for each library, and CUDA 13 has one for all.
        for path in (path for entry in sys.path for path in sorted(Path(entry).glob(f"nvidia/*/lib/lib{name}.so.*"))):
            if not _already_loaded(path.name):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(path))
                    loaded.append(path)
    return loaded


def _already_loaded(soname: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    return None


@functools.cache
def open_library(name: str) -> ctypes.CDLL:
    """The version that is already in the process, or else the newest."""
    preload()
    sonames = [f"lib{name}.so.{version}" for version in _VERSIONS[name]]
    for opener in (_already_loaded, ctypes.CDLL):
        for soname in sonames:
            with contextlib.suppress(OSError):
                if library := opener(soname):
                    return library
    raise DeviceError(f"{sonames[0]} was not found; {_SOURCES[name]}")
