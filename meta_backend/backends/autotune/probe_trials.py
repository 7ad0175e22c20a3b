"""The probe's child process: checks and times kernels where a crash does no harm.

It reads a request from standard input, and writes one JSON line before it touches a kernel and one
after each case.
"""

import json
import math
import sys

import gguf
import numpy as np

from meta_backend.backends.autotune.workloads import (
    BLOCK_MATMULS,
    DISTINCT_ROWS,
    mlp_blocks,
    multiplier,
    random_weight,
    weight_rows,
)
from meta_backend.backends.backend import Backend
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.matmul_kernels import KERNELS, ON_CPU, Kernel
from meta_backend.backends.open_backend import open_backend
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import F32, WEIGHT_TYPES, DType

TOKENS = 256
_BLOCK_TOKENS = 512
_TIMING_ROUNDS = 5
_CONTENDER_RATIO = 1.5


def tolerance(kernel: Kernel, dtype: DType) -> float:
    """For the relative error of one row: about three times what rounding the activations explains."""
    if kernel.is_8_bit:
        return 0.12
    if kernel.is_exact(dtype) or dtype == F32:
        return 1e-5
    return {"F16": 1e-3, "BF16": 6e-3}.get(dtype.name, 2.5e-2)


def _activations(rng: np.random.Generator, depth: int) -> np.ndarray:
    x = rng.standard_normal((TOKENS, depth), np.float32)
    x[1, 5] = 1e5  # past F16's range, as in T5-XXL
    x[2, :32] = 3000  # a block whose sum is past it
    x[3] *= 1e5
    x[4, 32:] = 0
    return x


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _try_case(backend: Backend, dtype: DType, rows: int, depth: int, crashed: list[str]) -> dict[str, object]:
    rng = np.random.default_rng(0)
    distinct = weight_rows(rng, dtype, depth)
    order = rng.integers(DISTINCT_ROWS, size=rows)
    weight, x = ArrayTensor.from_bytes(distinct[order], (rows, depth), dtype), _activations(rng, depth)
    expected = (x.astype(np.float64) @ gguf.dequantize(distinct, dtype.ggml_type).T)[:, order]

    outcomes: dict[str, object] = dict.fromkeys(crashed, "crashed")
    runs, best, tokens = {}, {}, dict.fromkeys(KERNELS, TOKENS)
    # Where there is cuBLAS, a kernel decides the types of its operands, and so it is timed with the ops around it.
    has_cublas = backend.can_multiply(KERNELS["cublas-f32"], weight.type)
    down = random_weight(dtype, (depth, rows)) if has_cublas else None
    for kernel in KERNELS.values():
        if kernel.name in crashed:
            continue
        _say(trying=kernel.name)
        if backend.can_multiply(kernel, weight.type):
            run = multiplier(backend, kernel, weight, x)
            result = run().results[0]
            errors = np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)
            if np.all(errors <= tolerance(kernel, dtype)):
                if down and kernel.name != ON_CPU:
                    tokens[kernel.name] = _BLOCK_TOKENS * BLOCK_MATMULS
                    run = mlp_blocks(backend, kernel, weight, down)(_BLOCK_TOKENS)
                    run()  # the next one is recorded, and those after it are replayed
                    run()
                runs[kernel.name], best[kernel.name] = run, run().compute_seconds
            else:
                outcomes[kernel.name] = "inaccurate" if np.isfinite(result).all() else "overflows"

    # In turns, so that a busy moment does not count against one kernel alone.
    for turn in range(_TIMING_ROUNDS):
        for name, run in runs.items():
            rivals = [other for other in runs if KERNELS[other].is_exact(dtype) or not KERNELS[name].is_exact(dtype)]
            if turn == 0 or best[name] < _CONTENDER_RATIO * min(map(best.__getitem__, rivals)):
                _say(trying=name)
                best[name] = min(best[name], run().compute_seconds)
    return outcomes | {name: round(2e-9 * math.prod((tokens[name], rows, depth)) / best[name], 2) for name in best}


def main() -> None:
    request = json.load(sys.stdin)
    backend = open_backend(request["device"], CpuBackend(request["threads"]))
    for case in request["cases"]:
        with np.errstate(all="ignore"):
            _say(outcomes=_try_case(backend, WEIGHT_TYPES[case["type"]], case["rows"], case["depth"], case["crashed"]))


if __name__ == "__main__":
    main()
