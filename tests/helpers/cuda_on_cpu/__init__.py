"""A pytest plugin that runs the CUDA backend on the CPU, with our kernels' sources compiled as C++:

    pytest -p cuda_on_cpu --capability 89 tests/gpu/test_gpu_kernels.py

It checks lowering, and the kernels' arithmetic, indices, alignment and barriers. It says nothing of streams, CUDA
graphs, cuBLAS, cuDNN, NCCL or Hopper's matmul, and so does not replace a run on a card. Every mesh is inline.
"""

import functools
import re

import pytest

import meta_backend as mb
from cuda_on_cpu.libraries import Libraries
from meta_backend.backends.autotune import probe, timing
from meta_backend.backends.backend import Backend
from meta_backend.backends.cuda import cuda, cuda_kernels, cudnn
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.cuda.kind import CUDA, CudaKind
from meta_backend.backends.device_kind import Gpu
from meta_backend.compat import ggml

# The probe would take minutes here. These are in the order of a card's speeds.
_KERNELS = "on-cpu ggml cublas-f32 cublas-f16 cublas-bf16 cublas-int8 cublas-fp8".split()  # noqa: SIM905
_NEEDS_A_CARD = re.compile(r"cuda:0,|nccl|cudnn|smoke|ray_|memory_back|holds_less|gpu_(calls|pairs|service)")


def pytest_addoption(parser):
    parser.addoption("--capability", type=int, choices=(75, 86, 89), default=89, help="of the card to play")


def pytest_configure(config):
    capability, patch = config.getoption("--capability"), pytest.MonkeyPatch()
    libraries = Libraries(capability, config.cache.mkdir(f"cuda-on-cpu-{capability}"))
    patch.setattr(cuda, "open_library", lambda name: libraries)
    patch.setattr(cuda_kernels, "kernel", libraries.kernel)
    patch.setattr(cudnn, "_warn", lambda reason: None)
    patch.setattr(cudnn.Cudnn, "_library", None)

    card = Gpu("cuda:0", "a CPU", ggml.gg.backend_dev_by_type(ggml.DEVICE_CPU))
    patch.setattr(CudaKind, "usable_gpus", lambda kind: [card])
    patch.setattr(CudaKind, "open", lambda kind, device, host: CudaBackend(host))
    patch.setattr(CudaKind, "probe_key", lambda kind, device: {})
    patch.setattr(CudaBackend, "runner", Backend.runner)
    outcomes = {name: 1.0 + place for place, name in enumerate(_KERNELS)}
    patch.setattr(probe.Probe, "outcomes", lambda self, cases: dict.fromkeys(cases, outcomes))
    patch.setattr(timing, "time_work", lambda *arguments: CUDA.assumed_speed)
    patch.setattr(mb.Mesh, "__init__", functools.partialmethod(mb.Mesh.__init__, executor="inline"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if _NEEDS_A_CARD.search(item.nodeid)])
    items[:] = [item for item in items if not _NEEDS_A_CARD.search(item.nodeid)]
