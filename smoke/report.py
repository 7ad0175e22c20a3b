"""What the smoke programs print."""

import time

import numpy as np

TOLERANCE = 1e-4


def timed(call, repeats=5):
    """The result, and the seconds of the fastest call after the first."""
    result, best = call(), np.inf
    for _ in range(repeats):
        start = time.perf_counter()
        result, best = call(), min(best, time.perf_counter() - start)
    return result, best


def compare(label, flops, ours, numpys):
    """Run both calls. True if no element is off by more than TOLERANCE times the largest."""
    (found, seconds), (expected, numpy_seconds) = timed(ours), timed(numpys)
    print(f"{label}\n  GFLOPS: {flops / seconds / 1e9:.3g}, numpy {flops / numpy_seconds / 1e9:.3g}")
    if found.shape != expected.shape:
        print(f"  MISMATCH: shape {found.shape}, numpy {expected.shape}")
        return False
    error = np.abs(found - expected)
    relative = error / np.maximum(np.abs(expected), np.finfo(np.float32).tiny)
    print(f"  absolute error: {error.min():.3g} to {error.max():.3g}")
    print(f"  relative error: {relative.min():.3g} to {relative.max():.3g}")
    passed = bool(error.max() <= TOLERANCE * np.abs(expected).max())
    if not passed:
        print("  MISMATCH")
    return passed


def exit_status(outcomes):
    print("RESULT: PASS" if all(outcomes) else "RESULT: FAIL")
    return 0 if all(outcomes) else 1
