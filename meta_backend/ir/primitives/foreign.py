"""An op of another library, which we run but cannot look into."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.rule import Rule, free


@dataclass(frozen=True)
class GgmlOp(Op):
    """A node of a user's ggml graph that has no translation. Its operands and result have four dimensions."""

    NAME = "ggml"
    name: str
    code: int
    parameters: bytes
    slots: tuple[int, ...]
    """The place of each operand among the node's sources."""
    operand_types: tuple[int, ...]
    result_type: int
    """These are ggml's type numbers, to and from which the float32 tensors of the graph are cast."""
    result: TensorType
    free_dims: tuple[int, ...]
    """The dimensions along which it treats each slice of its first operand alike."""
    description: str

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        shape = [operands[0].shape[dim] if dim in self.free_dims else n for dim, n in enumerate(self.result.shape)]
        return [TensorType(tuple(shape), self.result.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError(f"only ggml can compute {self.name}")

    def rule(self, node: Node) -> Rule:
        rank = len(self.result.shape)
        dims = tuple(factor if dim in self.free_dims else None for dim, factor in enumerate(free(rank)))
        return Rule(tuple((None,) * rank if index else dims for index in range(len(node.inputs))), dims)
