"""Makes glibc give freed memory back to the system. Elsewhere these do nothing."""

import ctypes

_MMAP_THRESHOLD, _LARGE_BYTES = -3, 4 << 20


def map_large_blocks() -> None:
    """Left alone, it learns to keep blocks of up to 32 MB, such as each arena that was outgrown."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_MMAP_THRESHOLD, _LARGE_BYTES)


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
