"""Finds NVIDIA's libraries, including those that pip put under site-packages/nvidia."""

import contextlib
import ctypes
import functools
import importlib.util
import mmap
import os
import re
import sys
from pathlib import Path

from meta_backend.errors import DeviceError

# Each comes after those that it needs.
_PRELOAD_ORDER = ("cudart", "nvJitLink", "nvrtc-builtins", "nvrtc", "cublasLt", "cublas")
_TOOLKITS = (13, 12)
# The other libraries are numbered as their toolkit is.
_OWN_VERSIONS = {"cuda": 1, "nccl": 2}
_PACKAGES = {"cublas": "nvidia-cublas", "cublasLt": "nvidia-cublas", "nvrtc": "nvidia-cuda-nvrtc"}
_LINKED_LIBRARY = re.compile(rb"\0libcu(?:dart|blas)\.so\.(\d+)\0")


@functools.cache
def linked_toolkit() -> int | None:
    """The major version of CUDA that ggml was built with, read without loading ggml. None if that is not known."""
    spec = importlib.util.find_spec("ggml")
    for path in Path(spec.origin).parent.glob("lib/libggml-cuda.so*") if spec and spec.origin else ():
        with (
            contextlib.suppress(OSError, ValueError),
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
        ):
            if found := _LINKED_LIBRARY.search(contents):
                return int(found[1])
    return None


def preload() -> None:
    """Load pip's copies of the version that ggml links, so that the system's loader finds them by name. Never fails."""
    _preload(linked_toolkit())
    _load_from_pip("libnccl.so.*")  # which ggml may link too


@functools.cache
def _preload(toolkit: int | None) -> None:
    if sys.platform == "win32":
        for folder in {dll.parent for entry in sys.path for dll in Path(entry).glob("nvidia/*/bin/**/*.dll")}:
            os.add_dll_directory(str(folder))
    for name in _PRELOAD_ORDER:
        _load_from_pip(f"lib{name}.so.{toolkit or ''}*")


def _load_from_pip(pattern: str) -> None:
    # CUDA 12 has a folder for each library, and CUDA 13 has one for all.
    for path in (path for entry in sys.path for path in sorted(Path(entry).glob(f"nvidia/*/lib/{pattern}"))):
        if not _already_loaded(path.name):
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(path))


def _already_loaded(soname: str) -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL(soname, os.RTLD_NOLOAD)
    return None


def how_to_install(name: str) -> str:
    """The way to get the library that suits ggml's build."""
    toolkit = linked_toolkit() or _TOOLKITS[0]
    if name == "cuda":
        return "install NVIDIA's driver"
    if name == "nccl":
        return f"run `pip install nvidia-nccl-cu{toolkit}`"
    suffix = f"-cu{toolkit}" if toolkit < 13 else ""
    return f"install the CUDA {toolkit} toolkit, or run `pip install {_PACKAGES[name]}{suffix}`"


@functools.cache
def open_library(name: str) -> ctypes.CDLL:
    """The version that ggml links. Failing that, one that is already in the process, or else the newest."""
    if name in _OWN_VERSIONS:
        versions = [_OWN_VERSIONS[name]]
    else:
        loaded = [version for version in _TOOLKITS if _already_loaded(f"lib{name}.so.{version}")]
        versions = [version for version in (linked_toolkit(), *loaded, *_TOOLKITS) if version]
    for version in versions:
        soname = f"lib{name}.so.{version}"
        if name in _OWN_VERSIONS:
            _load_from_pip(soname)
        else:
            _preload(version)
        with contextlib.suppress(OSError):
            return ctypes.CDLL(soname)
    raise DeviceError(f"lib{name}.so.{versions[0]} was not found; {how_to_install(name)}")
