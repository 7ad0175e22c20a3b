"""Element-wise arithmetic, comparisons, logic and activations, with NumPy's broadcasting."""

import numbers

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import BOOL, F32, I32, TRUTHS
from meta_backend.ir.ops.types import (
    Operand,
    are_integers,
    as_integers,
    as_tensor,
    computes_in_float32,
    dtype_of,
    widened,
)
from meta_backend.ir.primitives import Elementwise
from meta_backend.ir.primitives.elementwise import FUNCTIONS, Kind
from meta_backend.ir.tensor import Tensor, apply, graph_of


def _elementwise(function: str, *operands: Operand, parameter: float | None = None) -> Tensor:
    graph_of(*operands)
    plain = [each for each in operands if isinstance(each, Tensor) and dtype_of(each) is F32]
    if len(plain) < len(operands):
        return _with_promotion(function, *operands, parameter=parameter)
    return _applied(Elementwise(function, parameter), plain)


@computes_in_float32
def _with_promotion(function: str, *operands: Operand, parameter: float | None) -> Tensor:
    graph = graph_of(*operands)
    conditions, data = (operands[:1], operands[1:]) if function == "where" else ((), operands)
    convert = as_integers if FUNCTIONS[function].kind is not Kind.FLOAT and are_integers(data) else widened
    tensors = [widened(each, graph) for each in conditions] + [convert(each, graph) for each in data]
    return _applied(Elementwise(function, parameter), tensors)


def _applied(op: Elementwise, tensors: list[Tensor]) -> Tensor:
    try:
        return apply(op, *tensors)
    except ValueError:
        shapes = " and ".join(str(each.shape) for each in tensors)
        raise InputError(f"{op.function}: shapes {shapes} do not broadcast") from None


def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return _elementwise("add", a, b)


def subtract(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    if isinstance(a, int) and a == 1 and isinstance(b, Tensor) and dtype_of(b) is BOOL:
        return logical_not(b)  # `1 - mask` is a common way to write `~mask`
    return _elementwise("subtract", a, b)


def multiply(a: Operand, b: Operand) -> Tensor:
    """`a * b`."""
    return _elementwise("multiply", a, b)


def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`. Integers give floats."""
    return _elementwise("divide", a, b)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`, which rounds down. An integer divided by zero gives 0."""
    return _elementwise("floor_divide", a, b)


def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, which has the sign of `b`. An integer divided by zero leaves 0."""
    return _elementwise("remainder", a, b)


@computes_in_float32
def power(a: Operand, b: Operand) -> Tensor:
    """`a ** b`. Integers stay integers only if `b` is a Python integer of at least 1."""
    if isinstance(a, Tensor) and isinstance(b, numbers.Real):
        if dtype_of(a) is I32 and isinstance(b, int) and b >= 1:
            half = a if b == 1 else square(power(a, b // 2))
            return half * a if b % 2 and b > 1 else half
        if dtype_of(a) is not I32 and b in (0.5, 2, 3):
            return sqrt(a) if b == 0.5 else a * a if b == 2 else a * a * a
    return _elementwise("power", a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair."""
    return _elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair."""
    return _elementwise("minimum", a, b)


def greater(a: Operand, b: Operand) -> Tensor:
    return _elementwise("greater", a, b)


def greater_equal(a: Operand, b: Operand) -> Tensor:
    return _elementwise("greater_equal", a, b)


def equal(a: Operand, b: Operand) -> Tensor:
    return _elementwise("equal", a, b)


def not_equal(a: Operand, b: Operand) -> Tensor:
    return _elementwise("not_equal", a, b)


def _booleans(symbol: str, operand: Operand, beside: Tensor) -> Tensor:
    tensor = as_tensor(operand, graph_of(beside))
    if dtype_of(tensor) not in TRUTHS:
        raise InputError(f"`{symbol}` needs booleans, but an operand holds numbers; compare it first, as in `x != 0`")
    return tensor if dtype_of(tensor) is BOOL else greater(tensor, 0)


def logical_not(x: Tensor) -> Tensor:
    return equal(_booleans("~", x, x), 0)


def logical_and(a: Tensor, b: Operand) -> Tensor:
    return _booleans("&", a, a) * _booleans("&", b, a)


def logical_or(a: Tensor, b: Operand) -> Tensor:
    return maximum(_booleans("|", a, a), _booleans("|", b, a))


def logical_xor(a: Tensor, b: Operand) -> Tensor:
    return not_equal(_booleans("^", a, a), _booleans("^", b, a))


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` is true or not zero, and elsewhere `b`."""
    return _elementwise("where", condition, a, b)


def clip(x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    """`x`, but at least `low` and at most `high`."""
    graph_of(x)
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def negative(x: Tensor) -> Tensor:
    """`-x`."""
    return multiply(x, -1)


def square(x: Tensor) -> Tensor:
    """`x * x`."""
    return multiply(x, x)


@computes_in_float32
def rsqrt(x: Tensor) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@computes_in_float32
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return relu(x) + log(1 + exp(-abs(x)))


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """`x` where it is positive, and elsewhere `slope * x`."""
    if not (isinstance(slope, numbers.Real) and 0 <= slope <= 1):
        raise InputError(f"leaky_relu: the slope must be from 0 to 1, not {slope}")
    return _elementwise("leaky_relu", x, parameter=float(slope))


def snake(x: Tensor, frequency: Operand, gain: Operand) -> Tensor:
    """`x + gain * sin(frequency * x) ** 2`, the activation of BigVGAN and of audio codecs."""
    return _elementwise("snake", x, frequency, gain)


def abs(x: Tensor) -> Tensor:
    """The magnitude."""
    return _elementwise("abs", x)


def sqrt(x: Tensor) -> Tensor:
    """The square root."""
    return _elementwise("sqrt", x)


def exp(x: Tensor) -> Tensor:
    """e to the power of `x`."""
    return _elementwise("exp", x)


def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return _elementwise("log", x)


def sin(x: Tensor) -> Tensor:
    """The sine."""
    return _elementwise("sin", x)


def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return _elementwise("cos", x)


def erf(x: Tensor) -> Tensor:
    """The error function."""
    return _elementwise("erf", x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _elementwise("tanh", x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _elementwise("sigmoid", x)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`."""
    return _elementwise("relu", x)


def elu(x: Tensor) -> Tensor:
    """`x` where it is positive, and elsewhere `exp(x) - 1`."""
    return _elementwise("elu", x)


def gelu(x: Tensor) -> Tensor:
    """GELU in its exact form."""
    return _elementwise("gelu", x)


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU in its tanh form, which T5 1.1 was trained with."""
    return _elementwise("gelu_tanh", x)


def quick_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`."""
    return _elementwise("quick_gelu", x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return _elementwise("silu", x)
