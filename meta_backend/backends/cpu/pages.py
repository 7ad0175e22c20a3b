"""Memory that comes straight from the system, in whole pages."""

import contextlib
import ctypes
import mmap

import numpy as np

from meta_backend.errors import DeviceError


def zeroed_pages(nbytes: int) -> np.ndarray:
    """Page-aligned memory that goes back to the system as soon as it is dropped."""
    try:
        mapping = mmap.mmap(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise DeviceError(f"out of memory for {nbytes:,} more bytes; use a quantized file or a smaller batch") from None
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def advise(address: int, nbytes: int, advice: int) -> None:
    """Call madvise, from the start of the page that `address` lies in."""
    ctypes.CDLL(None).madvise(ctypes.c_size_t(address & -mmap.PAGESIZE), ctypes.c_size_t(nbytes), advice)
