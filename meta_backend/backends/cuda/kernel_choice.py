"""Which arithmetic a generation of cards has for a weight."""

from meta_backend.backends.cuda.architecture import Architecture
from meta_backend.backends.cuda.precision import can_quantize_rows
from meta_backend.backends.matmul_kernels import KERNELS, ON_CPU, Kernel
from meta_backend.ir.dtypes import F16, F32, QUANT_TYPES, DType, TensorType, has_decoder

_8_BIT_ALIGNMENT = 16
# A thinner matrix, such as a denoiser's first or last, would lose accuracy in 8 bits and gain no time.
_LEAST_8_BIT_SIDE = 512


def can_multiply(card: Architecture, kernel: Kernel, weight: TensorType) -> bool:
    dtype, depth = weight.dtype, weight.shape[1]
    if not kernel.cublas:
        # On floats, ggml would only call cuBLAS with less care.
        return (kernel.name == "ggml" and dtype.block > 1) or (kernel.name == ON_CPU and not has_decoder(dtype))
    if kernel.fused:
        return card.has_wgmma and dtype.name in QUANT_TYPES
    if kernel.is_8_bit:
        suits = all(side % _8_BIT_ALIGNMENT == 0 and side >= _LEAST_8_BIT_SIDE for side in weight.shape)
        return (kernel.cublas == "fp8") == card.has_fp8 and suits and can_quantize_rows(depth)
    if kernel.cublas == "f32" or dtype is F32:
        return kernel.cublas == "f32"
    if kernel.cublas == "tf32":
        return card.has_bf16
    return kernel.cublas == _half_for(card, dtype) and (kernel.cublas == "bf16" or can_quantize_rows(depth))


def filter_kernel(card: Architecture, dtype: DType, precision: str) -> Kernel | None:
    """For the filters of images that a file has in `dtype`. None stands for F32."""
    if precision == "exact" or (dtype is F32 and precision != "fast"):
        return None
    return KERNELS[f"cublas-{_half_for(card, dtype)}"]


def _half_for(card: Architecture, dtype: DType) -> str:
    """BF16 would drop three of an F16 weight's bits."""
    return "bf16" if card.has_bf16 and dtype is not F16 else "f16"
