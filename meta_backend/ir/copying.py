"""Copies of large arrays. One core cannot keep memory busy, least of all while it faults in new pages."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_BYTES_PER_THREAD, _MOST_THREADS = 2 << 20, 8


def copy_into(target: np.ndarray, source: np.ndarray) -> None:
    threads = min(target.nbytes // _BYTES_PER_THREAD, _MOST_THREADS)
    if threads < 2 or (threads := min(threads, _cores())) < 2:
        target[...] = source
        return
    axis = next((axis for axis, size in enumerate(target.shape) if size >= threads), 0)
    first, *others = zip(*(np.array_split(each, threads, axis) for each in (target, source)), strict=True)
    with ThreadPoolExecutor(len(others), "meta-backend-copy") as pool:
        copies = [pool.submit(np.copyto, *pair) for pair in others]
        np.copyto(*first)
    for copy in copies:
        copy.result()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
