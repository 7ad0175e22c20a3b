"""Lays filters out for csrc/conv.c and csrc/image_conv.c."""

import ctypes
import math

import numpy as np

from meta_backend.ir.dtypes import Shape

_UNIT, _FINITE_POINTS = 4, (0, 1, -1, 2, -2, 0.5, -0.5)


def _to_points(count: int) -> np.ndarray:
    """[points, taps of a group]. The last point is infinity."""
    finite, taps = _FINITE_POINTS[: count - 1], range(count - _UNIT + 1)
    rows = [[p**i / math.prod(p - q for q in finite if q != p) for i in taps] for p in finite]
    return np.array([*rows, [i == taps[-1] for i in taps]], np.float32)


def arrange(library: ctypes.CDLL, filters: np.ndarray) -> np.ndarray:
    """From [out, taps, in]."""
    (out, taps, channels), panel = filters.shape, library.mb_panel_rows()
    points = library.mb_conv_points(taps)
    group = max(points - _UNIT + 1, 1)
    padded = np.pad(filters, ((0, -out % panel), (0, -taps % group), (0, -channels % library.mb_conv_channel_step())))
    by_group = np.ascontiguousarray(
        padded.reshape(-1, panel, padded.shape[1] // group, group, padded.shape[2]).transpose(0, 3, 2, 4, 1)
    )
    by_group = by_group.reshape(len(by_group), group, -1)
    return by_group if points == 1 else np.asarray(_to_points(points) @ by_group)


def image_panels_shape(library: ctypes.CDLL, filters: Shape) -> Shape:
    (out, channels, *taps), panel = filters, library.mb_panel_rows()
    return math.ceil(out / panel), *taps, channels, panel


def arrange_for_images(filters: np.ndarray, panels: np.ndarray) -> None:
    """From [out, in, height, width], into zeros of the shape that `image_panels_shape` gives."""
    for panel, first in zip(panels, range(0, len(filters), panels.shape[-1]), strict=True):
        own = filters[first : first + panels.shape[-1]]
        panel[..., : len(own)] = own.transpose(2, 3, 1, 0)


def restore_from_panels(panels: np.ndarray, filters: np.ndarray) -> None:
    """The inverse of `arrange_for_images`."""
    for panel, first in zip(panels, range(0, len(filters), panels.shape[-1]), strict=True):
        own = filters[first : first + panels.shape[-1]]
        own[...] = panel[..., : len(own)].transpose(3, 2, 0, 1)
