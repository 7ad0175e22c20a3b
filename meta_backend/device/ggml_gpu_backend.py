"""Any GPU in ggml's registry other than a CUDA one. All of its arithmetic is ggml's."""

import os

from meta_backend.device.backend import Backend
from meta_backend.device.cpu_backend import CpuBackend
from meta_backend.native import gpus

# With these, ggml's Vulkan matmuls round through F16, which T5's activations overflow.
_VULKAN_SHORTCUTS = ("F16", "COOPMAT", "COOPMAT2", "BFLOAT16", "INTEGER_DOT_PRODUCT")


class GgmlGpuBackend(Backend):
    def __init__(self, name: str, host: CpuBackend) -> None:
        for shortcut in _VULKAN_SHORTCUTS:
            os.environ.setdefault(f"GGML_VK_DISABLE_{shortcut}", "1")
        super().__init__(gpus.require_gpu(name).handle, name)
        self.host = host
        """Runs the ops that the GPU lacks."""
