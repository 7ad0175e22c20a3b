"""The inverse of VITS's rational-quadratic spline. It is a few numbers for each phoneme, so it runs in numpy."""

import numpy as np

_BOUND, _LEAST = 5.0, 1e-3


def _knots(raw: np.ndarray) -> np.ndarray:
    shares = np.exp(raw - raw.max(1, keepdims=True))
    shares = _LEAST + (1 - _LEAST * raw.shape[1]) * shares / shares.sum(1, keepdims=True)
    return np.asarray(np.pad(np.cumsum(shares, 1), ((0, 0), (1, 0))) * 2 * _BOUND - _BOUND)


def invert(y: np.ndarray, parameters: np.ndarray, network_width: int) -> np.ndarray:
    """A row of `parameters` has the bins' widths, their heights, and the slopes between them. Outside, it is y."""
    bins = (parameters.shape[1] + 1) // 3
    widths, heights, raw_slopes = np.split(parameters.astype(np.float64), [bins, 2 * bins], 1)
    xs, ys = _knots(widths / network_width**0.5), _knots(heights / network_width**0.5)
    slopes = np.pad(_LEAST + np.logaddexp(0, raw_slopes), ((0, 0), (1, 1)), constant_values=1)

    inside, rows = np.clip(y, -_BOUND, _BOUND), np.arange(len(y))
    found = (inside[:, None] >= ys[:, 1:-1]).sum(1)
    (x0, x1), (y0, y1), (left, right) = ((each[rows, found], each[rows, found + 1]) for each in (xs, ys, slopes))
    rise, chord = inside - y0, (y1 - y0) / (x1 - x0)
    bend = rise * (left + right - 2 * chord)
    a, b, c = bend + (y1 - y0) * (chord - left), (y1 - y0) * left - bend, -chord * rise
    fraction = 2 * c / (-b - np.sqrt(np.maximum(b * b - 4 * a * c, 0)))
    return np.where(inside == y, x0 + fraction * (x1 - x0), y)
