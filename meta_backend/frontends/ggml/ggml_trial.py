"""Runs ggml ops once in a child process, because ggml aborts on one that it cannot do."""

import ctypes
import os
import pickle
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.compat import ggml
from meta_backend.compat.child_process import run_child
from meta_backend.compat.ggml import Pointer, gg

_SECONDS = 120
_F32, _F16 = 0, 1
Described = tuple[int, tuple[int, ...]]
"""A type and four sizes."""


class Trial(NamedTuple):
    code: int
    parameters: bytes
    result: Described
    sources: tuple[tuple[int, Described], ...]


_passed: set[Trial] = set()


def first_failure(trials: Sequence[Trial]) -> tuple[Trial, str] | None:
    """The first that does not run, with ggml's complaint."""
    pending = [trial for trial in dict.fromkeys(trials) if trial not in _passed]
    if not pending:
        return None
    command = [sys.executable, "-c", f"import {__name__} as trial; trial.main()"]
    marks, errors = run_child(command, pickle.dumps(pending), _SECONDS)
    complaint = errors.rpartition("\n")[2]
    count = marks.count(b"\0")
    _passed.update(pending[:count])
    return (pending[count], complaint.rpartition("/")[2] or "it crashed") if count < len(pending) else None


def _run(trial: Trial, backend: Pointer) -> None:
    context = gg.init(ggml.InitParams(1 << 20, None, True))
    sources = {slot: gg.new_tensor_4d(context, kind, *ne) for slot, (kind, ne) in trial.sources}
    result = gg.new_tensor_4d(context, trial.result[0], *trial.result[1])
    ggml.make_op(result, trial.code, trial.parameters, sources)
    buffer = gg.backend_alloc_ctx_tensors_from_buft(context, gg.backend_get_default_buffer_type(backend))
    for slot, (kind, ne) in trial.sources:
        ctypes.memset(gg.get_data(sources[slot]), 0, gg.nbytes(sources[slot]))
        if kind in (_F32, _F16):  # some ops refuse zeros
            ones = np.ones(ne, np.float32 if kind == _F32 else np.float16)
            gg.backend_tensor_set(sources[slot], ones.ctypes.data, 0, ones.nbytes)
    graph = gg.new_graph_custom(context, 16, False)
    gg.build_forward_expand(graph, result)
    if gg.backend_graph_compute(backend, graph):
        sys.exit("ggml could not compute it")
    gg.backend_buffer_free(buffer)
    gg.free(context)


def main() -> None:
    backend = gg.backend_dev_init(gg.backend_dev_by_type(ggml.DEVICE_CPU), None)
    gg.backend_cpu_set_n_threads(backend, 1)
    for trial in pickle.load(sys.stdin.buffer):
        _run(trial, backend)
        os.write(1, b"\0")
