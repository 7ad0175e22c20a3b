"""The ops that combine the elements along one dimension."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from meta_backend.ir.dtypes import F32, I32, TensorType, is_float32, resized
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.primitives.checks import require, require_float32
from meta_backend.ir.rule import Rule, free, free_but

Reduction = Literal["sum", "max"]
UFUNCS = {"sum": np.add, "max": np.maximum}


@dataclass(frozen=True)
class Reduce(Op):
    """The sum or the largest along `dim`, which stays with a size of 1."""

    NAME = "reduce"
    function: Reduction
    dim: int

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require_float32(x)
        return [TensorType(resized(x.shape, self.dim, 1), F32 if self.function == "sum" else x.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [UFUNCS[self.function].reduce(arrays[0], self.dim, keepdims=True)]

    def rule(self, node: Node) -> Rule:
        rank = len(node.output.shape)
        if self.function == "sum":
            return Rule((free(rank),), free_but(rank, self.dim), additive=True)
        return Rule((free_but(rank, self.dim),), free_but(rank, self.dim))

    def label(self, node: Node) -> str:
        return self.function


@dataclass(frozen=True)
class Scan(Op):
    """The running sum or the running largest along `dim`, of floats or integers."""

    NAME = "scan"
    function: Reduction
    dim: int

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require(x.dtype is I32 or is_float32(x.dtype), "float32 or int32")
        return [TensorType(x.shape, I32 if x.dtype is I32 else F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [UFUNCS[self.function].accumulate(arrays[0], self.dim, arrays[0].dtype)]

    def rule(self, node: Node) -> Rule:
        dims = free_but(len(node.output.shape), self.dim)
        return Rule((dims,), dims, additive=self.function == "sum")


def _along_the_last(node: Node) -> Rule:
    rank = len(node.output.shape)
    dims = free_but(rank, rank - 1)
    return Rule((dims, *[(None,)] * len(node.inputs[1:])), dims)


@dataclass(frozen=True)
class Softmax(Op):
    """Along the last dimension."""

    NAME = "softmax"

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require_float32(x)
        return [TensorType(x.shape, F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        powers = np.exp(arrays[0] - arrays[0].max(-1, keepdims=True, initial=-np.inf))
        return [powers / powers.sum(-1, keepdims=True)]

    def rule(self, node: Node) -> Rule:
        return _along_the_last(node)


@dataclass(frozen=True)
class Norm(Op):
    """RMS norm of (x, gain), or if it is `centred`, layer norm of (x, gain, bias), along the last dimension."""

    NAME = "norm"
    eps: float
    centred: bool = False

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, *factors = operands
        require_float32(*operands)
        require(
            [each.shape for each in factors] == [x.shape[-1:]] * (2 if self.centred else 1), "a factor for each column"
        )
        return [TensorType(x.shape, F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, gain, *bias = arrays
        width = x.shape[-1]
        if self.centred:
            x = x - x.sum(-1, keepdims=True) / width
        return [x / np.sqrt((x * x).sum(-1, keepdims=True) / width + self.eps) * gain + sum(bias)]

    def rule(self, node: Node) -> Rule:
        return _along_the_last(node)

    def label(self, node: Node) -> str:
        return "layer_norm" if self.centred else "rms_norm"
