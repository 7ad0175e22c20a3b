"""The candidate ways to multiply by a weight. Importing this loads no native code."""

from dataclasses import dataclass

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import BF16, F8, F16, F32, I8, QUANT_TYPES, WEIGHT_TYPES, DType

PRECISIONS = ("default", "exact", "fast")
CUBLAS_OPERANDS = {"f32": F32, "tf32": F32, "bf16": BF16, "f16": F16, "fp8": F8, "int8": I8}
"""The type in which each of cuBLAS's kinds of arithmetic takes both factors."""
ON_CPU = "on-cpu"
"""The last resort of a GPU that cannot do a matmul right: BLAS on the host."""
USUALLY_ROUNDED = frozenset(WEIGHT_TYPES[name] for name in QUANT_TYPES if name != "Q8_0")
"""The types whose fastest kernel is `is_coarse` on nearly every device. It stands in where nothing has been probed."""


@dataclass(frozen=True)
class Kernel:
    name: str
    always_f32: bool = False
    """It never narrows the activations, whatever the weights' type."""
    engine: str | None = None
    """The engine of our C library that it uses, on weights repacked into panels."""
    buffer_type: str | None = None
    """The repacking buffer type of ggml that it uses."""
    cublas: str | None = None
    """The arithmetic that it asks of cuBLAS, after decoding the weight if need be."""
    fused: bool = False
    """Where the shape suits, our own GPU kernel decodes and multiplies in one go instead."""

    def is_exact(self, dtype: DType) -> bool:
        return self.always_f32 or (self.name == "ggml" and dtype == F32)

    @property
    def is_8_bit(self) -> bool:
        """Whether it rounds whole rows of both factors to 8 bits, each with one scale."""
        return self.cublas in ("fp8", "int8")

    @property
    def is_coarse(self) -> bool:
        """Whether it keeps no more bits of the activations than BF16 does."""
        is_coarse_engine = self.engine in ("int8", "int8-halves", "bf16", "amx")
        return is_coarse_engine or self.cublas == "bf16" or self.is_8_bit or self.buffer_type == "CPU_REPACK"

    def suits(self, precision: str, dtype: DType) -> bool:
        """Whether that precision allows it for weights of that type."""
        return self.is_exact(dtype) if precision == "exact" else precision == "fast" or not self.is_8_bit


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("tile-f32", always_f32=True, engine="f32"),
        Kernel("tile-int8", engine="int8"),
        Kernel("tile-int8-halves", engine="int8-halves"),
        Kernel("tile-int16", engine="int16"),
        Kernel("tile-bf16", engine="bf16"),
        Kernel("tile-amx", engine="amx"),
        Kernel("tile-amx-split", engine="amx-split"),
        Kernel("blas", always_f32=True),
        Kernel("ggml"),
        Kernel("ggml-repack", buffer_type="CPU_REPACK"),
        Kernel("ggml-amx", buffer_type="AMX"),
        Kernel("ggml-f32", always_f32=True),
        Kernel(ON_CPU, always_f32=True),
        Kernel("cublas-f32", always_f32=True, cublas="f32"),
        Kernel("cublas-tf32", cublas="tf32"),
        Kernel("cublas-bf16", cublas="bf16"),
        Kernel("cublas-f16", cublas="f16"),
        Kernel("cublas-fp8", cublas="fp8"),
        Kernel("cublas-int8", cublas="int8"),
        Kernel("wgmma-bf16", cublas="bf16", fused=True),
    )
}


@dataclass(frozen=True)
class KernelOptions:
    precision: str = "default"
    pinned: str | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}; it must be 'default', 'exact' or 'fast'")
        if self.pinned is not None and self.pinned not in KERNELS:
            raise InputError(f"there is no kernel {self.pinned!r}; the kernels are {', '.join(KERNELS)}")
