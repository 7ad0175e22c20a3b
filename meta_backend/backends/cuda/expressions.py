"""The CUDA source of each element-wise function and cast."""

from meta_backend.ir.dtypes import I32
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import Cast, Elementwise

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


def expression_of(node: Node, operands: list[str]) -> str:
    op = node.op
    assert isinstance(op, Elementwise | Cast)
    name = op.function if isinstance(op, Elementwise) else f"to_{op.dtype.ggml_type.name}"
    if node.inputs[0].dtype is I32:
        name = f"integer_{name}"
    return EXPRESSIONS[name].format(*operands, parameter=op.parameter if isinstance(op, Elementwise) else None)
