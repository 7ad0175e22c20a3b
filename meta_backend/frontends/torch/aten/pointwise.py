"""Element-wise ops. The importer gives each result the type that PyTorch has inferred for it."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import Site, Unsupported, register_plain, translates
from meta_backend.ir.tensor import Tensor

# From here on, every float32 is a whole number.
_WHOLE = 2.0**23
# From here on, x * x + 1 rounds to x * x.
_HUGE = 2.0**13
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
# atan(x) / x as a polynomial of x * x, for x up to 1, to the precision of float32.
_ATAN = np.polynomial.Chebyshev.interpolate(lambda q: np.arctan(np.sqrt(q)) / np.sqrt(q), 9, (0, 1))
_ATAN_COEFFICIENTS = _ATAN.convert(kind=np.polynomial.Polynomial).coef.tolist()


def as_float(x: Tensor) -> Tensor:
    return x.astype("float32")


def as_truth(x: Any) -> Any:
    return x.astype("bool") if isinstance(x, Tensor) else bool(x)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _sign(x: Tensor) -> Tensor:
    return as_float(x > 0) - as_float(x < 0)


def _with_sign_of(magnitude: Tensor, x: Tensor) -> Tensor:
    return ops.where(x < 0, -magnitude, magnitude)


def _floor(x: Tensor) -> Tensor:
    return ops.where(abs(x) < _WHOLE, x // 1, x) if x.dtype == "float32" else x


def _trunc(x: Tensor) -> Tensor:
    return _with_sign_of(_floor(abs(x)), x)


def _round(x: Tensor) -> Tensor:
    """Halves go to the even neighbour."""
    low = _floor(x)
    goes_up = (x - low > 0.5) | ((x - low == 0.5) & (low % 2 == 1))
    return low + goes_up


def _fmod(x: Tensor, y: Any) -> Tensor:
    return _with_sign_of(abs(x) % abs(y), x)


def _divide(x: Tensor, y: Any, rounding: str | None) -> Tensor:
    if rounding is None:
        return x / y
    if rounding == "floor":
        return x // y
    rest = _fmod(x, y)
    return (x - rest) // y if rest.dtype == "int32" else _trunc(x / y)


def _log1p(x: Tensor) -> Tensor:
    """Dividing by what was really added to 1 cancels the rounding of the sum."""
    total = as_float(x) + 1
    return ops.where((total == 1) | (total == math.inf), x, ops.log(total) * (x / (total - 1)))


def _expm1(x: Tensor) -> Tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x / 120))))
    return ops.where(abs(x) < 0.1, series, ops.exp(x) - 1)


def _atan(x: Tensor) -> Tensor:
    size = abs(as_float(x))
    small = ops.minimum(size, 1 / size)
    series: Any = _ATAN_COEFFICIENTS[-1]
    for coefficient in _ATAN_COEFFICIENTS[-2::-1]:
        series = series * (small * small) + coefficient
    return _with_sign_of(ops.where(size > 1, math.pi / 2 - small * series, small * series), x)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = as_float(y), as_float(x)
    # Two zeros or two infinities have no quotient. A reciprocal shows the sign of a zero.
    slope = ops.where(abs(y) == abs(x), as_float(y != 0), abs(y / x))
    angle = ops.where(x + 1 / x < 0, math.pi - _atan(slope), _atan(slope))
    return _with_sign_of(angle, y + 1 / y)


def _asinh(x: Tensor) -> Tensor:
    size = abs(as_float(x))
    near = _log1p(size + size * size / (1 + ops.sqrt(size * size + 1)))
    return _with_sign_of(ops.where(size > _HUGE, ops.log(size) + math.log(2), near), x)


def _acosh(x: Tensor) -> Tensor:
    near = _log1p(x - 1.0 + ops.sqrt(x - 1.0) * ops.sqrt(x + 1.0))
    return ops.where(x > _HUGE, ops.log(x) + math.log(2), near)


def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    return ops.leaky_relu(x, slope) if 0 <= slope <= 1 else ops.where(x > 0, x, x * slope)


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    if alpha == input_scale == 1:
        return _times(ops.elu(x), scale)
    return _times(ops.where(x > 0, x, _expm1(x * input_scale) * alpha), scale)


def _softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = _times(x, beta)
    return ops.where(scaled > threshold, x, _times(ops.relu(scaled) + _log1p(ops.exp(-abs(scaled))), 1 / beta))


def _power(x: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor):
        return ops.power(x, as_float(exponent))
    return ops.rsqrt(x) if exponent == -0.5 else x**exponent


@translates("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def _pow(site: Site, x: Any, exponent: Any) -> Tensor:
    if not site.dtype.is_floating_point and not (isinstance(exponent, int) and exponent >= 1):
        raise Unsupported("for integers")
    return _power(as_float(x) if site.dtype.is_floating_point and isinstance(x, Tensor) else x, exponent)


def _register_logic(names: str, function: Callable[..., Tensor]) -> None:
    @translates(names)
    def bitwise(site: Site, *operands: Any) -> Tensor:
        if site.dtype is not torch.bool:
            raise Unsupported("for integers")
        return function(*map(as_truth, operands))


_register_logic("logical_and bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor", operator.and_)
_register_logic("logical_or bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor", operator.or_)
_register_logic("logical_xor bitwise_xor.Tensor bitwise_xor.Scalar", operator.xor)
_register_logic("logical_not", operator.invert)

register_plain(
    {
        "add.Tensor add.Scalar": lambda x, y, alpha: x + _times(y, alpha),
        "sub.Tensor sub.Scalar": lambda x, y, alpha: x - _times(y, alpha),
        "rsub.Tensor rsub.Scalar": lambda x, y, alpha: y - _times(x, alpha),
        "mul.Tensor mul.Scalar": operator.mul,
        "div.Tensor div.Scalar": operator.truediv,
        "div.Tensor_mode div.Scalar_mode": _divide,
        "floor_divide": operator.floordiv,
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor": operator.mod,
        "fmod.Tensor fmod.Scalar": _fmod,
        "neg": operator.neg,
        "abs": abs,
        "sign": _sign,
        "reciprocal": lambda x: 1 / x,
        "maximum": ops.maximum,
        "minimum": ops.minimum,
        "clamp clamp.Tensor hardtanh": ops.clip,
        "where.self": ops.where,
        "masked_fill.Scalar masked_fill.Tensor": lambda x, mask, fill: ops.where(mask, fill, x),
        "eq.Tensor eq.Scalar": operator.eq,
        "ne.Tensor ne.Scalar": operator.ne,
        "gt.Tensor gt.Scalar": operator.gt,
        "ge.Tensor ge.Scalar": operator.ge,
        "lt.Tensor lt.Scalar": operator.lt,
        "le.Tensor le.Scalar": operator.le,
        "isnan": lambda x: x != x,
        "isinf": lambda x: abs(as_float(x)) == math.inf,
        "bitwise_not": lambda x: ~x if x.dtype == "bool" else -1 - x,
        "floor": _floor,
        "ceil": lambda x: -_floor(-x),
        "trunc": _trunc,
        "round": _round,
        "square": ops.square,
        "sqrt": ops.sqrt,
        "rsqrt": ops.rsqrt,
        "exp": ops.exp,
        "exp2": lambda x: _power(2.0, x),
        "expm1": lambda x: _expm1(as_float(x)),
        "log": ops.log,
        "log2": lambda x: ops.log(x) / math.log(2),
        "log10": lambda x: ops.log(x) / math.log(10),
        "log1p": _log1p,
        "erf": ops.erf,
        "sin": ops.sin,
        "cos": ops.cos,
        "tan": lambda x: ops.sin(x) / ops.cos(x),
        "asin": lambda x: _atan(x / ops.sqrt((1.0 - as_float(x)) * (1.0 + x))),
        "acos": lambda x: 2 * _atan(ops.sqrt((1.0 - as_float(x)) / (1.0 + x))),
        "atan": _atan,
        "atan2": _atan2,
        "sinh": lambda x: (_expm1(as_float(x)) - _expm1(-as_float(x))) / 2,
        "cosh": lambda x: (ops.exp(x) + ops.exp(-as_float(x))) / 2,
        "tanh": ops.tanh,
        "asinh": _asinh,
        "acosh": _acosh,
        "atanh": lambda x: (_log1p(x) - _log1p(-as_float(x))) / 2,
        "sigmoid": ops.sigmoid,
        "relu": lambda x: ops.relu(x) if x.dtype == "float32" else ops.maximum(x, 0),
        "leaky_relu": _leaky_relu,
        "elu": _elu,
        "selu": lambda x: _elu(x, _SELU_ALPHA, _SELU_SCALE, 1),
        "gelu": lambda x, approximate: ops.gelu_tanh(x) if approximate == "tanh" else ops.gelu(x),
        "silu": ops.silu,
        "softplus": _softplus,
    }
)
