"""How much of the host's memory is left, and making glibc give freed memory back. Other C libraries are left alone."""

import ctypes

import psutil

from meta_backend.runtime import cgroups

_MMAP_THRESHOLD, _LARGE_BYTES = -3, 4 << 20


def available_bytes() -> int:
    """What this process can still take, within its container's limit if it has one."""
    return int(min(psutil.virtual_memory().available, cgroups.memory_left())) + psutil.swap_memory().free


def map_large_blocks() -> None:
    """Left alone, it learns to keep blocks of up to 32 MB, such as each arena that was outgrown."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_MMAP_THRESHOLD, _LARGE_BYTES)


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
