"""The graph as plain, picklable data, and what each of its ops must define."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from meta_backend.ir.dtypes import DType, Shape, TensorType
from meta_backend.ir.ranges import Ranges
from meta_backend.ir.rule import Rule


class Role(enum.Enum):
    """What a weight is used for, which decides how a device stores it."""

    MATMUL = "matmul"
    """In the file's type, and in the layout of the kernel that multiplies by it."""
    TABLE = "table"
    """In the file's type; only the rows that are looked up get decoded."""
    FILTER = "filter"
    """In F32, and in the layout of the device's convolution."""
    DENSE = "dense"
    """Decoded to F32, and from there on like any activation."""


# Values and nodes are never changed, but not frozen: that would triple the time to make and send a plan.
@dataclass(eq=False, slots=True)
class Value:
    """One tensor of a graph: an input, a weight or a node's result. Values compare by identity."""

    shape: Shape
    dtype: DType
    name: str = ""
    role: Role | None = None
    """Only a weight has one."""

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether it is a weight in a kernel's own layout, which no other op can read or move."""
        return self.role is not None and self.role is not Role.DENSE

    def __reduce__(self) -> tuple[Any, ...]:
        return Value, (self.shape, self.dtype, self.name, self.role)


class Cost(NamedTuple):
    """The work in one op, counted the plain way whatever the kernel does."""

    flops: int = 0
    efficiency: float = 1.0
    """The speed of those flops, relative to a float32 matmul."""
    traffic: int = 0
    """The bytes that an op without flops reads and writes."""
    weight_bytes: int = 0
    """The size of the matrix that a linear layer multiplies by."""
    gpu_efficiency: float = 0.7
    """As `efficiency`, on a GPU. There it is relative to the model's own matmuls."""


Rows = tuple[int, Ranges]
"""A dimension, and some positions along it."""


class Part(NamedTuple):
    """How to compute only some rows of an op's result."""

    op: "Op"
    rows: Ranges
    """The rows that `op` gives. They include those that were asked for."""
    operands: Sequence[Rows | None]
    """What `op` reads of each operand. None is all of it."""


@dataclass(frozen=True)
class Op:
    """A primitive with its attributes, which are the fields of a subclass. Equal ops compute the same function.

    The subclass is the op's whole definition. Backends add only their lowerings.
    """

    NAME: ClassVar[str]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        """The shapes and types of the results. Raises TypeError for operands that the op does not take."""
        raise NotImplementedError

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The results in NumPy."""
        raise NotImplementedError

    def rule(self, node: "Node") -> Rule:
        raise NotImplementedError

    def part(self, node: "Node", dim: int, rows: Ranges) -> Part:
        """How to compute `rows` along a dimension for which the rule has a window."""
        raise NotImplementedError

    def on_shard(self, factor: str, held: Ranges) -> "Op":
        """The op for a device that holds only these steps of a factor. Most ops need not know which they are."""
        return self

    def for_shape(self, shape: Shape) -> "Op":
        """The op for a device whose part of the result has that shape. Most ops infer it from their operands."""
        return self

    def cost(self, node: "Node") -> Cost:
        return Cost(traffic=sum(value.nbytes for value in (*node.inputs, *node.outputs)))

    def decompose(self, operands: Sequence[Any]) -> Any:
        """The result in simpler ops on traced tensors, for a backend that has no kernel. None if there are none."""
        return None

    def weight_role(self, node: "Node") -> Role:
        """How to store the second operand, if it is a weight."""
        return Role.DENSE

    def label(self, node: "Node") -> str:
        """What plans and profiles call it."""
        return self.NAME


@dataclass(eq=False, slots=True)
class Node:
    """One use of an op. Its results have the types that the op infers from its operands."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def output(self) -> Value:
        """The result of an op that has one."""
        (only,) = self.outputs
        return only

    @property
    def label(self) -> str:
        return self.op.label(self)

    @property
    def flops(self) -> int:
        return self.op.cost(self).flops

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.inputs, self.outputs)


def make_node(op: Op, *inputs: Value) -> Node:
    return Node(op, inputs, tuple([Value(found.shape, found.dtype) for found in op.infer(inputs)]))


@dataclass
class Graph:
    """A function from inputs and weights to outputs. Each node comes after those whose results it reads."""

    inputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[tuple[str, Role], Value] = field(default_factory=dict)
    """A weight has a value for each role that it is used in."""
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    stored_types: dict[str, DType] = field(default_factory=dict)
    """The type of each weight in its file."""

    def count_uses(self) -> Counter[Value]:
        """How often each value is an operand or an output."""
        return Counter([*self.outputs, *(value for node in self.nodes for value in node.inputs)])
