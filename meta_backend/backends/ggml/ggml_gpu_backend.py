"""Any GPU in ggml's registry other than a CUDA one. All of its arithmetic is ggml's."""

from meta_backend.backends.backend import Backend, ggml_supports
from meta_backend.backends.ggml.lowering import GGML_LOWERING
from meta_backend.backends.matmul_kernels import ON_CPU, Kernel
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role


class GgmlGpuBackend(Backend):
    lowering = GGML_LOWERING

    def can_multiply(self, kernel: Kernel, weight: TensorType) -> bool:
        on_gpu = kernel.name in ("ggml", "ggml-f32") and ggml_supports(self.device, weight, Role.MATMUL)
        return on_gpu or kernel.name == ON_CPU
