"""The ops that can use a weight in its file's type: the matmul, and the lookup."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.graph import Cost, Node, Op, Role, Value
from meta_backend.ir.primitives.checks import require, require_float32
from meta_backend.ir.ranges import Ranges, indices_in, within
from meta_backend.ir.rule import Factor, Rule, broadcast, free


@dataclass(frozen=True)
class Matmul(Op):
    """`a @ b`, or if it is `transposed`, with the last two dimensions of `b` swapped. Leading dimensions broadcast.

    Each operand has at least two dimensions, except that a vector may be multiplied by a plain matrix.
    """

    NAME = "matmul"
    transposed: bool = False

    def is_linear(self, node: Node) -> bool:
        """Whether it is a linear layer: `x @ matrix.T`."""
        return self.transposed and len(node.inputs[1].shape) == 2

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        a, b = operands
        require_float32(*(value for value in operands if value.role is not Role.MATMUL))
        columns, inner = b.shape[-2:] if self.transposed else b.shape[:-3:-1]
        require(a.shape[-1] == inner, "equal inner dimensions")
        if len(b.shape) == 2:
            return [TensorType((*a.shape[:-1], columns), F32)]
        return [TensorType((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        a, b = arrays
        return [a @ (b.swapaxes(-1, -2) if self.transposed else b)]

    def rule(self, node: Node) -> Rule:
        a, b = node.inputs
        inner, columns = Factor("in"), Factor("out")
        matrix = (columns, inner) if self.transposed else (inner, columns)
        if len(b.shape) == 2:
            leading = free(len(a.shape) - 1)
            return Rule(((*leading, inner), matrix), (*leading, columns))
        batch, rows = node.output.shape[:-2], Factor("rows")
        operands = (*broadcast(a.shape[:-2], batch), rows, inner), (*broadcast(b.shape[:-2], batch), *matrix)
        return Rule(operands, (*free(len(batch)), rows, columns))

    def cost(self, node: Node) -> Cost:
        flops = 2 * math.prod(node.output.shape) * node.inputs[0].shape[-1]
        return Cost(flops, weight_bytes=node.inputs[1].nbytes) if self.is_linear(node) else Cost(flops, 0.95)

    def weight_role(self, node: Node) -> Role:
        return Role.MATMUL if self.is_linear(node) else Role.DENSE

    def label(self, node: Node) -> str:
        return "linear" if self.is_linear(node) else "matmul"


@dataclass(frozen=True)
class Lookup(Op):
    """`table[ids]`, from the operands (ids, table). An id whose row is not there gives zeros."""

    NAME = "embedding"
    held: Ranges | None = None
    """The rows of the whole table that the operand has, if it has only some."""

    def rows(self, table: Value | np.ndarray) -> Ranges:
        return ((0, table.shape[0]),) if self.held is None else self.held

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        ids, table = operands
        require(ids.dtype is I32 and len(table.shape) == 2, "integer ids and a matrix")
        require(table.dtype is F32 or table.role is Role.TABLE, "a float32 table or a stored one")
        return [TensorType((*ids.shape, table.shape[1]), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        ids, table = arrays
        held = indices_in(self.rows(table))
        places = np.minimum(np.searchsorted(held, ids), len(held) - 1)
        return [np.where((held[places] == ids)[..., None], table[places], 0)]

    def rule(self, node: Node) -> Rule:
        batch, width = free(len(node.output.shape) - 1), Factor("width")
        return Rule((batch, (Factor("table_rows"), width)), (*batch, width))

    def on_shard(self, factor: str, held: Ranges) -> Op:
        if factor != "table_rows":
            return self
        return Lookup(held if self.held is None else within(self.held, held))

    def cost(self, node: Node) -> Cost:
        return Cost(traffic=2 * node.output.nbytes)

    def weight_role(self, node: Node) -> Role:
        return Role.TABLE
