"""Complex tensors, as pairs of real ones. There is enough here for rotary positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import TABLE, Site, Unsupported, full_name
from meta_backend.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Complex:
    real: Any
    imag: Any


def _parts(z: Any) -> tuple[Any, Any]:
    """Of a complex or real tensor, or of a number."""
    if isinstance(z, Tensor):
        return z, ops.broadcast_to(ops.asarray(np.zeros(()), z), z.shape)
    return z.real, z.imag


def _multiply(first: Any, second: Any) -> Complex:
    (a, b), (c, d) = _parts(first), _parts(second)
    return Complex(a * c - b * d, b * c + a * d)


def _add(first: Any, second: Any, alpha: complex) -> Complex:
    (a, b), (c, d) = _parts(first), _parts(second if alpha == 1 else _multiply(second, alpha))
    return Complex(a + c, b + d)


def _magnitude(z: Complex) -> Tensor:
    """The squares themselves could overflow."""
    large, small = ops.maximum(abs(z.real), abs(z.imag)), ops.minimum(abs(z.real), abs(z.imag))
    return large * ops.sqrt(1 + ops.square(ops.where(small == large, 1, small / large)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda x: Complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda z: ops.stack([z.real, z.imag], -1),
    "complex": lambda real, imag: Complex(real + 0 * imag, imag + 0 * real),
    "polar": lambda size, angle: Complex(size * ops.cos(angle), size * ops.sin(angle)),
    "_conj": lambda z: Complex(z.real, -z.imag),
    "mul.Tensor": _multiply,
    "add.Tensor": _add,
    "sub.Tensor": lambda first, second, alpha: _add(first, second, -alpha),
    "abs": _magnitude,
}
COMPLEX_TABLE = {full_name(name): function for name, function in _FUNCTIONS.items()}


def _one_part(argument: Any, index: int) -> Any:
    """Tensors of integers or booleans are positions, which both parts share."""
    if isinstance(argument, list):
        return [_one_part(each, index) for each in argument]
    is_data = isinstance(argument, Complex) or (isinstance(argument, Tensor) and argument.dtype == "float32")
    return _parts(argument)[index] if is_data else argument


def translate_complex(name: str, site: Site, arguments: Sequence[Any]) -> Any:
    """For an op with a complex operand or result."""
    if name in COMPLEX_TABLE:
        return COMPLEX_TABLE[name](*arguments)
    is_integer = isinstance(arguments[0], Tensor) and arguments[0].dtype != "float32"
    if not (TABLE[name].only_moves and site.dtype.is_complex) or is_integer:
        raise Unsupported("for complex numbers")
    real, imag = (TABLE[name].translate(site, *_one_part(list(arguments), index)) for index in range(2))
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)
