"""Lays filters out for csrc/conv.c."""

import ctypes
import math

import numpy as np

_UNIT, _FINITE_POINTS = 4, (0, 1, -1, 2, -2, 0.5)
_TO_POINTS = np.array(
    [[p**i / math.prod(p - q for q in _FINITE_POINTS if q != p) for i in range(_UNIT)] for p in _FINITE_POINTS]
    + [[0, 0, 0, 1]],
    np.float32,
)


def arrange(library: ctypes.CDLL, filters: np.ndarray) -> np.ndarray:
    """From [out, taps, in]."""
    (out, taps, channels), panel = filters.shape, library.mb_panel_rows()
    unit = _UNIT if library.mb_conv_is_fast(taps) else 1
    padded = np.pad(filters, ((0, -out % panel), (0, -taps % unit), (0, -channels % library.mb_conv_channel_step())))
    by_unit = np.ascontiguousarray(
        padded.reshape(-1, panel, padded.shape[1] // unit, unit, padded.shape[2]).transpose(0, 3, 2, 4, 1)
    )
    by_unit = by_unit.reshape(len(by_unit), unit, -1)
    return by_unit if unit == 1 else np.asarray(_TO_POINTS @ by_unit)
