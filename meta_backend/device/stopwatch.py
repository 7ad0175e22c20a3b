"""How fast a device and its links are right now, with whatever else is running. The probe only ranks kernels."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np

from meta_backend.collectives.router import Router
from meta_backend.device.backend import Backend
from meta_backend.device.executable import Executable, Reply
from meta_backend.device.matmul_kernels import KERNELS, KernelOptions
from meta_backend.device.probe import Case, Probe
from meta_backend.device.probe_trials import TOKENS, multiplier, weight_rows
from meta_backend.formats.lazy_tensor import ArrayTensor
from meta_backend.graph.dtypes import F32, WEIGHT_TYPES, TensorType
from meta_backend.graph.ir import Node, Value
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Compute, Program

# A window spans many of a scheduler's time slices, so that a busy neighbour shows. The best one counts, so that a
# passing one does not.
_WINDOW_SECONDS, _MAIN_WINDOWS = 0.06, 5
_F32_CASE, _F32_KERNELS = Case("F32", "medium"), ("tile-f32", "cublas-f32", "ggml")
_ADDED_FLOATS, _GPU_FACTOR = 1 << 18, 32


def _mean_seconds(run: Callable[[], Reply], windows: int) -> float:
    def window() -> float:
        end, samples = time.monotonic() + _WINDOW_SECONDS, [run().compute_seconds]
        while time.monotonic() < end:
            samples.append(run().compute_seconds)
        return statistics.mean(samples)

    run(), run()  # a GPU records its second run
    return min(window() for _ in range(windows))


def _matmul_flops(backend: Backend, probe: Probe, case: Case, kernels: list[str], windows: int) -> float:
    rng, dtype, shape = np.random.default_rng(0), WEIGHT_TYPES[case.type], probe.shape_of(case)
    rows = weight_rows(rng, dtype, shape[1])
    weight = ArrayTensor.from_bytes(rows[np.arange(shape[0]) % len(rows)], shape, dtype)
    kernel = next(KERNELS[name] for name in kernels if backend.can_multiply(KERNELS[name], TensorType(shape, dtype)))
    run = multiplier(backend, kernel, weight, rng.standard_normal((TOKENS, shape[1]), np.float32))
    return 2 * TOKENS * math.prod(shape) / _mean_seconds(run, windows)


def time_work(backend: Backend, probe: Probe, work: Mapping[Case, float], options: KernelOptions) -> Speed:
    """`work` has the weights' elements by case. The main one is timed, and the probe's figures scale the others."""
    main, is_cpu = max(work, key=work.__getitem__, default=_F32_CASE), backend.host is backend
    flops = _matmul_flops(backend, probe, main, probe.rankings([main], options)[main], _MAIN_WINDOWS)
    f32 = flops if main.type == "F32" else _matmul_flops(backend, probe, _F32_CASE, list(_F32_KERNELS), 1)
    flops *= probe.speed(work, options) / probe.speed({main: 1}, options) if work else 1

    x, total = (Value((_ADDED_FLOATS * (1 if is_cpu else _GPU_FACTOR),), F32) for _ in range(2))
    program = Program({"x": x}, {}, [Compute([Node("add", (x, x), total)])])
    executable, inputs = Executable(backend, program, {}, None), {"x": np.ones(x.shape, np.float32)}
    bandwidth = 2 * x.nbytes / _mean_seconds(lambda: executable.run(inputs), 1)
    backend.release_arena()
    # A GPU's attention runs on the same units as its 16-bit matmuls.
    return Speed(flops, f32 if is_cpu else max(f32, flops / 4), bandwidth)


def time_exchange(backend: Backend, peers: Router, pair: Group, nbytes: int, epoch: int) -> list[float]:
    """The seconds that some all-reduces take, once both ends are under way."""
    x, total = (Value((nbytes // 4,), F32) for _ in range(2))
    program = Program({"x": x}, {}, [Collective("all_reduce", pair, x, total, None, "")])
    executable, inputs, samples = Executable(backend, program, {}, peers), {"x": np.zeros(x.shape, np.float32)}, []
    for _ in range(4):
        peers.begin(epoch, executable.lanes)
        samples.append(executable.run(inputs).compute_seconds)
    return samples[1:]
