"""Any GPU in ggml's registry other than a CUDA one. All of its arithmetic is ggml's."""

import os

from meta_backend.backends import gpus
from meta_backend.backends.backend import Backend, ggml_supports
from meta_backend.backends.matmul_kernels import ON_CPU, Kernel
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role

# With these, ggml's Vulkan matmuls round through F16, which T5's activations overflow.
_VULKAN_SHORTCUTS = ("F16", "COOPMAT", "COOPMAT2", "BFLOAT16", "INTEGER_DOT_PRODUCT")


class GgmlGpuBackend(Backend):
    def __init__(self, name: str, host: Backend) -> None:
        for shortcut in _VULKAN_SHORTCUTS:
            os.environ.setdefault(f"GGML_VK_DISABLE_{shortcut}", "1")
        super().__init__(gpus.require_gpu(name).handle, name, host)

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        on_gpu = kernel.name in ("ggml", "ggml-f32") and ggml_supports(self.device, weight, Role.MATMUL)
        return on_gpu or kernel.name == ON_CPU
