"""How fast a device and its links are right now, with whatever else is running. The probe only ranks kernels."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from meta_backend.backends.autotune.probe import Case, Probe
from meta_backend.backends.autotune.probe_trials import TOKENS
from meta_backend.backends.autotune.workloads import (
    BLOCK_MATMULS,
    mlp_blocks,
    multiplier,
    noise,
    random_weight,
)
from meta_backend.backends.backend import Backend
from meta_backend.backends.executable import Executable, Reply
from meta_backend.backends.matmul_kernels import KERNELS, Kernel, KernelOptions
from meta_backend.backends.weights import keep
from meta_backend.collectives.router import Router
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import F32, WEIGHT_TYPES
from meta_backend.ir.graph import Value, make_node
from meta_backend.ir.primitives import Elementwise, Reduce
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.placement import Group
from meta_backend.sharding.program import Collective, Compute, Program

# A window spans many of a scheduler's time slices, so that a busy neighbour shows. The best one counts, so that a
# passing one does not.
_WINDOW_SECONDS, _MAIN_WINDOWS = 0.06, 5
_F32_CASE, _F32_KERNELS = Case("F32", "medium"), ("tile-f32", "cublas-f32", "ggml")
_ADDED_FLOATS = 1 << 18
# A GPU that is done with one matmul this soon has mostly shown its launch time, so it is timed on a chain of them.
_TOO_SHORT_SECONDS = 1e-3
_FEW_TOKENS, _MANY_TOKENS, _GPU_ACTIVATION = 64, 2048, (8192, 4096)


def _mean_seconds(run: Callable[[], Reply], windows: int, with_feed: bool = False) -> float:
    def once() -> float:
        reply = run()
        return reply.compute_seconds + (reply.feed_seconds if with_feed else 0)

    def window() -> float:
        end, samples = time.monotonic() + _WINDOW_SECONDS, [once()]
        while time.monotonic() < end:
            samples.append(once())
        return statistics.mean(samples)

    run(), run()  # a GPU records its second run
    return min(window() for _ in range(windows))


def _chained_rates(backend: Backend, kernel: Kernel, up: ArrayTensor) -> tuple[float, float]:
    """Two weights take turns, so that large ones do not stay in the cache."""
    blocks = mlp_blocks(backend, kernel, up, random_weight(up.type.dtype, up.type.shape[::-1]))
    many, few = (_mean_seconds(blocks(tokens), 1) / BLOCK_MATMULS for tokens in (_MANY_TOKENS, _FEW_TOKENS))
    return 2 * _MANY_TOKENS * math.prod(up.type.shape) / many, up.type.dtype.nbytes(up.type.shape) / few


def _matmul_rates(
    backend: Backend, probe: Probe, case: Case, kernels: Sequence[str], windows: int
) -> tuple[float, float | None]:
    """Flops per second; and on a fast GPU, bytes of weights per second."""
    weight = random_weight(WEIGHT_TYPES[case.type], shape := probe.shape_of(case))
    kernel = next(KERNELS[name] for name in kernels if backend.can_multiply(KERNELS[name], weight.type))
    seconds = _mean_seconds(multiplier(backend, kernel, weight, noise(TOKENS, shape[1])), windows)
    if backend.host is not backend and seconds < _TOO_SHORT_SECONDS:
        # On the many tokens of real work, it is about as fast with a smaller weight.
        large = random_weight(weight.type.dtype, probe.shape_of(case._replace(size="large")))
        return _chained_rates(backend, kernel, large)
    return 2 * TOKENS * math.prod(shape) / seconds, None


def _bandwidth(backend: Backend) -> float:
    if backend.host is backend:
        x = Value((_ADDED_FLOATS,), F32)
        program = Program({"x": x}, {}, [Compute([make_node(Elementwise("add"), x, x)])], {})
        run = functools.partial(Executable(backend, program, {}, None).run, {"x": np.ones(x.shape, np.float32)})
        return 2 * x.nbytes / _mean_seconds(run, 1)

    # The call copies its input within the device, and then reads it. No fusion can spare any of that.
    x = Value(_GPU_ACTIVATION, F32)
    sums = make_node(Reduce("sum", 1), x)
    executable = Executable(backend, Program({"x": x}, {}, [Compute([sums])], {0: sums.output}), {}, None)
    run = functools.partial(executable.run, {"x": keep(backend, np.ones(x.shape, np.float32), F32)})
    return 3 * x.nbytes / _mean_seconds(run, 1, with_feed=True)


def time_work(backend: Backend, probe: Probe, work: Mapping[Case, float], options: KernelOptions) -> Speed:
    """`work` has the weights' elements by case. The main one is timed, and the probe's figures scale the others."""
    main = max(work, key=work.__getitem__, default=_F32_CASE)
    flops, streaming = _matmul_rates(backend, probe, main, probe.rankings([main], options)[main], _MAIN_WINDOWS)
    f32 = flops if main.type == "F32" else _matmul_rates(backend, probe, _F32_CASE, _F32_KERNELS, 1)[0]
    others = {case: amount for case, amount in work.items() if not streaming or case.size == main.size}
    flops *= probe.speed(others, options) / probe.speed({main: 1}, options) if work else 1
    bandwidth = _bandwidth(backend)
    backend.release_arena()
    return Speed(flops, f32, bandwidth, streaming or bandwidth)


def time_exchange(backend: Backend, peers: Router, pair: Group, nbytes: int, epoch: int) -> list[float]:
    """The seconds that some all-reduces take, once both ends are under way."""
    x, total = (Value((nbytes // 4,), F32) for _ in range(2))
    program = Program({"x": x}, {}, [Collective("all_reduce", pair, x, total, None, "")])
    executable, inputs, samples = Executable(backend, program, {}, peers), {"x": np.zeros(x.shape, np.float32)}, []
    for _ in range(4):
        peers.begin(epoch, executable.comm_groups)
        samples.append(executable.run(inputs).compute_seconds)
    return samples[1:]
