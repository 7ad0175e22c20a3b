"""The graph as plain, picklable data."""

import enum
from dataclasses import dataclass, field
from typing import Any

from meta_backend.ir.dtypes import DType, Shape

MAX_DIMS = 4


class Meaning(enum.Enum):
    """What the floats of a tensor stand for, which decides how it acts as a mask."""

    NUMBER = "number"
    BOOLEAN = "boolean"
    """0 is false and 1 is true."""
    COUNT = "count"
    """A sum of booleans. In arithmetic it is their number, and as a mask it is their `or`, as in NumPy."""


# Values and nodes are never changed, but not frozen: that would triple the time to make and send a plan.
@dataclass(eq=False, slots=True)
class Value:
    """One tensor of a graph. Values compare by identity."""

    shape: Shape
    dtype: DType
    name: str = ""
    meaning: Meaning = Meaning.NUMBER
    """It matters only while tracing, so it is not pickled."""

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return Value, (self.shape, self.dtype, self.name)


@dataclass(eq=False, slots=True)
class Node:
    op: str
    inputs: tuple[Value, ...]
    output: Value
    attrs: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Node, (self.op, self.inputs, self.output, self.attrs)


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


@dataclass
class Graph:
    inputs: dict[str, Value] = field(default_factory=dict)
    weights: dict[tuple[str, Role], Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
