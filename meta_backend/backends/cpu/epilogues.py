"""Tells a matmul or a convolution what to do to its results as it writes them."""

import math
from collections.abc import Sequence

from meta_backend.backends.cpu import kernels
from meta_backend.backends.cpu.native import CpuBuilder
from meta_backend.backends.jobs import ACTIVATION_CODES
from meta_backend.compat.ggml import Pointer
from meta_backend.ir.graph import Value
from meta_backend.ir.primitives.fused import Epilogue


def set_epilogue(
    b: CpuBuilder, target: kernels.Epilogue, epilogue: Epilogue, operands: Sequence[Value], result: Value
) -> list[Pointer]:
    """Fill in `target`, which is part of a job. Returns the tensors that the kernel will read for it."""
    target.activation = ACTIVATION_CODES[epilogue.activation] if epilogue.activation else 0
    for name, operand in zip(epilogue.extras, operands, strict=True):
        b.link(target, name, b.tensors[operand])
        if name == "shift" and math.prod(operand.shape[:-1]) > 1:
            target.shift_rows = math.prod(result.shape[1:-1])
    return b.operands(operands)
