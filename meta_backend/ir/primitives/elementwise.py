"""The ops that treat each element alike, with NumPy's broadcasting."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meta_backend.ir.dtypes import (
    BF16,
    BOOL,
    COUNT,
    F16,
    F32,
    I32,
    TRUTHS,
    DType,
    Shape,
    TensorType,
    common_type,
    is_float32,
)
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.primitives.checks import require
from meta_backend.ir.rule import Rule, broadcast, free
from meta_backend.ir.tensor import Tensor, apply


class Kind(enum.Enum):
    """Which types a function takes, and which it gives."""

    FLOAT = "floats to floats"
    NUMBER = "floats to floats, and integers to integers"
    CHOICE = "as NUMBER, and booleans to booleans"
    COMPARISON = "floats or integers to booleans"


class Function(NamedTuple):
    kind: Kind
    numpy: Callable[..., np.ndarray]
    operands: int = 1


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 * (1 + np.tanh(0.5 * x))


_GELU_SLOPE = math.sqrt(8 / math.pi)
_erf = np.vectorize(math.erf, otypes=[float])

FUNCTIONS = {
    "add": Function(Kind.NUMBER, np.add, 2),
    "subtract": Function(Kind.NUMBER, np.subtract, 2),
    "multiply": Function(Kind.CHOICE, np.multiply, 2),
    "divide": Function(Kind.FLOAT, np.divide, 2),
    "floor_divide": Function(Kind.NUMBER, np.floor_divide, 2),
    "remainder": Function(Kind.NUMBER, np.remainder, 2),
    "power": Function(Kind.FLOAT, np.power, 2),
    "maximum": Function(Kind.CHOICE, np.maximum, 2),
    "minimum": Function(Kind.CHOICE, np.minimum, 2),
    "greater": Function(Kind.COMPARISON, np.greater, 2),
    "greater_equal": Function(Kind.COMPARISON, np.greater_equal, 2),
    "equal": Function(Kind.COMPARISON, np.equal, 2),
    "not_equal": Function(Kind.COMPARISON, np.not_equal, 2),
    "where": Function(Kind.CHOICE, np.where, 3),
    "abs": Function(Kind.CHOICE, np.abs),
    "sqrt": Function(Kind.FLOAT, np.sqrt),
    "exp": Function(Kind.FLOAT, np.exp),
    "log": Function(Kind.FLOAT, np.log),
    "sin": Function(Kind.FLOAT, np.sin),
    "cos": Function(Kind.FLOAT, np.cos),
    "erf": Function(Kind.FLOAT, _erf),
    "tanh": Function(Kind.FLOAT, np.tanh),
    "sigmoid": Function(Kind.FLOAT, _sigmoid),
    "relu": Function(Kind.FLOAT, lambda x: np.maximum(x, 0)),
    "leaky_relu": Function(Kind.FLOAT, lambda x, slope: np.where(x < 0, x * slope, x)),
    "elu": Function(Kind.FLOAT, lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0))),
    "gelu": Function(Kind.FLOAT, lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2)))),
    "gelu_tanh": Function(Kind.FLOAT, lambda x: x * _sigmoid(_GELU_SLOPE * (x + 0.044715 * x**3))),
    "quick_gelu": Function(Kind.FLOAT, lambda x: x * _sigmoid(1.702 * x)),
    "silu": Function(Kind.FLOAT, lambda x: x * _sigmoid(x)),
    "snake": Function(Kind.FLOAT, lambda x, frequency, gain: x + gain * np.sin(frequency * x) ** 2, 3),
}


def broadcast_shape(operands: Sequence[Value]) -> Shape:
    return _broadcast_shapes(*[value.shape for value in operands])


_broadcast_shapes = functools.lru_cache(1024)(np.broadcast_shapes)


@functools.cache
def _result_type(function: str, *dtypes: DType) -> DType:
    kind, _, operands = FUNCTIONS[function]
    require(len(dtypes) == operands, f"{operands} operands")
    if function == "where":
        require(is_float32(dtypes[0]), "a condition that is stored as float32")
        dtypes = dtypes[1:]
    common = common_type(dtypes)
    require(is_float32(common) or (common is I32 and kind is not Kind.FLOAT), f"operands of another type than {common}")
    if kind is Kind.COMPARISON:
        return BOOL
    if common in TRUTHS and kind is not Kind.CHOICE:
        return COUNT if function == "add" else F32
    return common


@dataclass(frozen=True)
class Elementwise(Op):
    """One of `FUNCTIONS`. Its operands are all integers, or all stored as float32. So is the condition of `where`."""

    NAME = "elementwise"
    function: str
    parameter: float | None = None
    """The slope of `leaky_relu`."""

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        dtype = _result_type(self.function, *[value.dtype for value in operands])
        return [TensorType(broadcast_shape(operands), dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        parameters = () if self.parameter is None else (self.parameter,)
        result = np.asarray(FUNCTIONS[self.function].numpy(*arrays, *parameters))
        return [result.astype(np.float32) if result.dtype == bool else result]

    def rule(self, node: Node) -> Rule:
        shape = node.output.shape
        operands = tuple([broadcast(value.shape, shape) for value in node.inputs])
        return Rule(operands, free(len(shape)), additive=self.function in ("add", "subtract"))

    def decompose(self, operands: Sequence[Tensor]) -> Tensor | None:
        x, *others = operands
        if self.function == "snake":
            frequency, gain = others
            return x + apply(Elementwise("sin"), x * frequency) ** 2 * gain
        if self.function == "gelu_tanh":
            return x * apply(Elementwise("sigmoid"), x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE))
        if self.function == "quick_gelu":
            return x * apply(Elementwise("sigmoid"), x * 1.702)
        return None

    def label(self, node: Node) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Op):
    """Floats round to the nearest even. As integers they lose their fraction and saturate, and NaN becomes 0."""

    NAME = "cast"
    dtype: DType

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require(is_float32(x.dtype) or is_float32(self.dtype), "float32 on one side")
        return [TensorType(x.shape, self.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x = np.asarray(arrays[0])
        if self.dtype is I32:
            limits = np.iinfo(np.int32)
            return [np.clip(np.nan_to_num(x.astype(np.float64)), limits.min, limits.max).astype(np.int32)]
        if self.dtype is BF16:
            bits = x.astype(np.float32).view(np.uint32)
            rounded = np.asarray((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) & np.uint32(0xFFFF0000))
            return [np.where(np.isnan(x), np.float32("nan"), rounded.view(np.float32))]
        return [x.astype(np.float16 if self.dtype is F16 else np.float32)]

    def rule(self, node: Node) -> Rule:
        dims = free(len(node.output.shape))
        return Rule((dims,), dims)
