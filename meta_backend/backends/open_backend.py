"""The backend for a device's name."""

from meta_backend.backends.backend import Backend
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.ggml.ggml_gpu_backend import GgmlGpuBackend


def open_backend(name: str, host: CpuBackend) -> Backend:
    if name == "cpu":
        return host
    return CudaBackend(host) if name.startswith("cuda:") else GgmlGpuBackend(name, host)
