"""Writes a CUDA kernel for each chain of element-wise ops. Chains that differ only in their sizes share one."""

import math
from typing import NamedTuple

from meta_backend.backends import jobs
from meta_backend.backends.cuda.cuda_kernels import Module
from meta_backend.ir.dtypes import BF16, F16
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.primitives import Elementwise
from meta_backend.ir.primitives.fused import Chain

_WIDE = 8
# ggml's own ops are built with fast math, which loses the sine of a large angle.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "floor_divide": "float_quotient({0}, {1})",
    "remainder": "float_remainder({0}, {1})",
    "power": "powf({0}, {1})",
    "maximum": "largest_of({0}, {1})",
    "minimum": "-largest_of(-{0}, -{1})",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "where": "{0} != 0 ? {1} : {2}",
    "abs": "fabsf({0})",
    **{name: f"{name}f({{0}})" for name in ("sqrt", "exp", "log", "sin", "cos", "erf")},
    **{name: f"activate({name.upper()}, {{0}})" for name in ("gelu", "gelu_tanh", "quick_gelu", "silu")},
    **{name: f"activate({name.upper()}, {{0}})" for name in ("tanh", "sigmoid", "elu")},
    "relu": "{0} < 0 ? 0.0f : {0}",
    "leaky_relu": "{0} < 0 ? {0} * (float){parameter} : {0}",
    "snake": "{0} + {2} * sinf({0} * {1}) * sinf({0} * {1})",
    "integer_add": "WORD(U({0}) + U({1}))",
    "integer_subtract": "WORD(U({0}) - U({1}))",
    "integer_multiply": "WORD(U({0}) * U({1}))",
    "integer_floor_divide": "WORD((u32)integer_quotient(I({0}), I({1})))",
    "integer_remainder": "WORD((u32)integer_remainder(I({0}), I({1})))",
    "integer_maximum": "I({0}) > I({1}) ? {0} : {1}",
    "integer_minimum": "I({0}) < I({1}) ? {0} : {1}",
    "integer_greater": "I({0}) > I({1})",
    "integer_greater_equal": "I({0}) >= I({1})",
    "integer_equal": "I({0}) == I({1})",
    "integer_not_equal": "I({0}) != I({1})",
    "integer_abs": "I({0}) < 0 ? WORD(-U({0})) : {0}",
    "integer_to_F32": "__int2float_rn(I({0}))",
    "to_F32": "{0}",
    "to_I32": "WORD((u32)__float2int_rz({0}))",
    "to_F16": "rounded_to_f16({0})",
    "to_BF16": "WORD(bf16_pair({0}, 0) << 16)",
}

_KERNEL = """
KERNEL chain({parameters}) {{
    const {index} at = {width} * (({index})blockIdx.x * blockDim.x + threadIdx.x);
    if (at >= count) return;
    const {index} i3 = at % ({index})n3, row = at / ({index})n3;
    const {index} i2 = row % ({index})n2, i1 = row / ({index})n2 % ({index})n1, i0 = row / ({index})n2 / ({index})n1;
    float {arrays};
    {loads}
#pragma unroll
    for (int j = 0; j < {width}; j++) {{
        {steps}
    }}
    store<{width}>(out, {out_type}, at, count - at, v{last});
}}
"""


class ChainKernel(NamedTuple):
    module: Module
    threads: int
    """How many it needs in all."""
    numbers: list[int]
    """Its parameters after the operands and the result."""


def chain_kernel(node: Node, op: Chain) -> ChainKernel:
    count, operands = math.prod(node.output.shape), range(len(node.inputs))
    sizes, strides = jobs.broadcast_strides(node.output.shape, [value.shape for value in node.inputs])
    # A thread takes several elements if those never straddle two rows.
    width = _WIDE if sizes[3] == count or sizes[3] % _WIDE == 0 else 1
    numbers = {"count": count, "n1": sizes[1], "n2": sizes[2], "n3": sizes[3]}
    loads = []
    for at, (value, steps) in enumerate(zip(node.inputs, strides, strict=True)):
        walked = {} if math.prod(value.shape) == count else {dim: step for dim, step in enumerate(steps) if step}
        numbers |= {f"s{at}_{dim}": step for dim, step in walked.items()}
        offset = (
            "at" if math.prod(value.shape) == count else " + ".join(["0", *(f"i{dim} * s{at}_{dim}" for dim in walked)])
        )
        loads.append(f"load<{width}>(x{at}, {_storage(value)}, {int(not steps[3])}, {offset}, count - at, v{at});")

    lines = []
    for at, (step, name) in enumerate(zip(op.steps, op.step_names(node.inputs), strict=True), len(operands)):
        parameter = step.op.parameter if isinstance(step.op, Elementwise) else None
        expression = EXPRESSIONS[name].format(*(f"v{place}[j]" for place in step.operands), parameter=parameter)
        lines.append(f"v{at}[j] = {expression};")
    values = range(len(operands) + len(op.steps))
    source = _KERNEL.format(
        parameters=", ".join([*(f"const void *x{at}" for at in operands), "void *out", *(f"i64 {n}" for n in numbers)]),
        index="u32" if count < 1 << 31 else "i64",
        width=width,
        arrays=", ".join(f"v{at}[8]" for at in values),
        loads="\n    ".join(loads),
        steps="\n        ".join(lines),
        out_type=_storage(node.output),
        last=values[-1],
    )
    return ChainKernel(Module(("common", "chain"), generated=source), -(-count // width), list(numbers.values()))


def _storage(value: Value) -> str:
    return value.dtype.name if value.dtype in (F16, BF16) else "F32"
