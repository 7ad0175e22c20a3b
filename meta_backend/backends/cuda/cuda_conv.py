"""Lays filters out for cusrc/conv.cu, and launches it."""

import ctypes
import math
from ctypes import c_float, c_int, c_void_p

import numpy as np

from meta_backend.backends.cuda import cuda_kernels
from meta_backend.backends.cuda.cuda import multiprocessors

_DEPTH, _FILTER_STEP, _THREADS = 16, 32, 128
TILES = {(128, 64): 1.0, (128, 32): 0.95, (32, 32): 0.55}
"""Rows by filters, with the relative speed of each on a busy card."""
_POINTERS = ("weights", "x", "frequency", "gain", "bias", "first_term", "second_term", "out")
_SIZES = ("length", "rows", "channels", "filters", "taps", "dilation", "padding", "activation")


class Job(ctypes.Structure):
    _fields_ = (*((name, c_void_p) for name in _POINTERS), *((name, c_int) for name in _SIZES), ("slope", c_float))


def arrange(filters: np.ndarray) -> np.ndarray:
    """From [out, taps, in]."""
    out, taps, channels = filters.shape
    padded = np.pad(filters, ((0, -out % _FILTER_STEP), (0, 0), (0, -channels % _DEPTH)))
    return np.ascontiguousarray(padded.reshape(len(padded), taps, -1, _DEPTH).transpose(2, 1, 3, 0))


def _blocks(job: Job, tile: tuple[int, int]) -> int:
    return int(-(-job.rows // tile[0]) * -(-job.filters // tile[1]))


def best_tile(job: Job) -> tuple[int, int]:
    """The one that is done first. A multiprocessor that is running out of blocks loses the time of about 1.5."""
    return min(TILES, key=lambda tile: (_blocks(job, tile) / multiprocessors() + 1.5) * math.prod(tile) / TILES[tile])


def launch(job: Job, tile: tuple[int, int], stream: int) -> None:
    name = f"conv_{tile[0]}x{tile[1]}"
    cuda_kernels.launch(name, [_blocks(job, tile)], _THREADS, stream, job, module=cuda_kernels.CONV)
