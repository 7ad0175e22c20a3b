"""Constants, casts, and the rules by which operands of different types meet."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_ids, as_numpy, is_real
from meta_backend.ir.dtypes import BF16, BOOL, F16, F32, HALVES, I32, TRUTHS, DType, is_float32
from meta_backend.ir.graph import Graph
from meta_backend.ir.ops.arguments import Function
from meta_backend.ir.primitives import Cast, Constant, Elementwise
from meta_backend.ir.tensor import NONE_IS_NO_NUMBER, Tensor, apply, graph_of, value_of

Operand = Tensor | ArrayLike
# As in JAX, 64-bit types are taken for their 32-bit forms.
_TYPES = {"float32": F32, "float64": F32, "float16": F16, "bfloat16": BF16, "int32": I32, "int64": I32, "bool": BOOL}


def dtype_of(x: Tensor) -> DType:
    return x._value.dtype


def constant_array(data: object) -> np.ndarray:
    """An operand that is not traced, as an array of booleans, integers or floats."""
    if data is None:
        raise InputError(NONE_IS_NO_NUMBER)
    if isinstance(data, numbers.Real) and not isinstance(data, numbers.Integral):
        return np.asarray(float(data))
    array = as_numpy(data, "an operand")
    if array.dtype == object and all(isinstance(element, numbers.Real) for element in array.flat):
        return array.astype(np.float64)  # such as integers of over 64 bits
    if not is_real(array):
        found = f"an array of {array.dtype}" if array.ndim else type(data).__name__
        raise InputError(f"expected a tensor, an array or a number, not {found}")
    return array


def as_tensor(operand: Operand, graph: Graph) -> Tensor:
    """A traced tensor as it is. Anything else becomes a constant of booleans or floats."""
    if isinstance(operand, Tensor):
        return operand
    array = constant_array(operand)
    return apply(Constant(np.array(array, np.float32, order="C"), BOOL if array.dtype == bool else F32), graph=graph)


def as_integers(operand: Operand, graph: Graph) -> Tensor:
    if isinstance(operand, Tensor):
        return converted(operand, I32)
    return apply(Constant(np.array(as_ids(constant_array(operand), "an operand"), order="C"), I32), graph=graph)


def asarray(data: Operand, like: Tensor) -> Tensor:
    """`data` as a constant of the same trace as `like`, so that several ops can share one copy.

    Booleans stay booleans, integers become int32, and floats become float32.
    """
    graph = graph_of(like)
    is_integer = not isinstance(data, Tensor) and constant_array(data).dtype.kind in "iu"
    return as_integers(data, graph) if is_integer else as_tensor(data, graph)


def converted(x: Tensor, dtype: DType) -> Tensor:
    """`x` in another type. Every cast goes through float32."""
    if dtype_of(x) is dtype:
        return x
    if not is_float32(dtype_of(x)):
        x = apply(Cast(F32), x)
    if dtype is BOOL:
        return apply(Elementwise("not_equal"), x, as_tensor(0, graph_of(x)))
    return x if dtype_of(x) is dtype else apply(Cast(dtype), x)


def astype(x: Tensor, dtype: Any) -> Tensor:
    """`x` as "float32", "float16", "bfloat16", "int32" or "bool". NumPy's, PyTorch's and Python's types work too.

    Floats lose their fractions as integers, and NaN becomes 0. float64 and int64 stand for float32 and int32.
    """
    graph_of(x)
    name = str(dtype).removeprefix("torch.")
    if isinstance(dtype, type) or name in ("float", "int"):
        name = np.dtype(dtype).name
    if name not in _TYPES:
        raise InputError(f"astype: the type is {dtype!r}; choose float32, float16, bfloat16, int32 or bool")
    return converted(x, _TYPES[name])


def widened(operand: Operand, graph: Graph) -> Tensor:
    """`operand` in a type that is stored as float32. Booleans stay booleans."""
    tensor = as_tensor(operand, graph)
    return tensor if is_float32(dtype_of(tensor)) else converted(tensor, F32)


def floats(op: str, graph: Graph, operand: Operand) -> Tensor:
    """The same, for an op that takes no integers."""
    if isinstance(operand, Tensor) and dtype_of(operand) is F32:
        return operand
    if isinstance(operand, Tensor) and dtype_of(operand) is I32:
        raise InputError(
            f"{op} needs floats, but {value_of(operand).name or 'an operand'!r} holds integers; pass it as float32, "
            "or convert it with `astype`"
        )
    return widened(operand, graph)


def are_integers(operands: Sequence[Operand]) -> bool:
    """Whether a traced operand holds integers, and no operand holds floats."""
    traced = [dtype_of(operand) for operand in operands if isinstance(operand, Tensor)]
    if I32 not in traced or not all(dtype is I32 or dtype in TRUTHS for dtype in traced):
        return False
    arrays = [constant_array(operand) for operand in operands if not isinstance(operand, Tensor)]
    return all(array.dtype.kind in "biu" and np.array_equal(array.astype(np.int32), array) for array in arrays)


def shared_half(operands: Sequence[object]) -> DType | None:
    """The 16-bit type of all the traced floats among `operands`, if they have one. Constants do not count."""
    found = {dtype_of(each) for each in operands if isinstance(each, Tensor)} - {I32, *TRUTHS}
    return found.pop() if len(found) == 1 and found.issubset(HALVES) else None


def computes_in_float32(op: Function) -> Function:
    """Widens an op's 16-bit operands. If all its traced floats had one such type, its result is rounded to that."""

    def wide(argument: Any) -> Any:
        return converted(argument, F32) if isinstance(argument, Tensor) and dtype_of(argument) in HALVES else argument

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        given = (*args, *kwargs.values())
        for each in given:
            if isinstance(each, Tensor) and dtype_of(each) in HALVES:
                result = op(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})
                half = shared_half(given)
                return converted(result, half) if half and dtype_of(result) is F32 else result
        return op(*args, **kwargs)

    return cast(Function, call)
