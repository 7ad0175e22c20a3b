"""Shapes as the kernels of every device count them, in elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import MAX_DIMS, Node


def around(shape: Shape, dim: int) -> tuple[int, int, int]:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


def strides_of(shape: Shape) -> Shape:
    """0 for a dimension of size 1, which broadcasts it."""
    return tuple(math.prod(shape[dim + 1 :]) * (size > 1) for dim, size in enumerate(shape))


def broadcast_strides(result: Shape, operands: Sequence[Shape]) -> tuple[Shape, Shape]:
    """Four sizes, and four strides for each operand in turn. Dimensions that can be walked as one are."""
    aligned = [strides_of((1,) * (len(result) - len(shape)) + shape) for shape in operands]
    dims: list[tuple[int, ...]] = []
    for size, *strides in zip(result, *aligned, strict=True):
        if dims and list(dims[-1][1:]) == [size * stride for stride in strides]:
            dims[-1] = (dims[-1][0] * size, *strides)
        elif size > 1:
            dims.append((size, *strides))
    sizes, *columns = zip(*[(1, *[0] * len(operands))] * (MAX_DIMS - len(dims)), *dims, strict=True)
    return sizes, sum(columns, ())


class Pooling(NamedTuple):
    outer: int
    length: int
    inner: int
    results: int
    size: int
    stride: int
    before: int
    largest: bool


def pooling_of(node: Node) -> Pooling:
    """For `pool`, and for `max`, whose one window is the whole dimension."""
    attrs, (outer, length, inner) = node.attrs, around(node.inputs[0].shape, node.attrs["dim"])
    if node.op == "max":
        return Pooling(outer, length, inner, 1, length, 1, 0, True)
    window = attrs["size"], attrs["stride"], attrs["padding"][0], attrs["largest"]
    return Pooling(outer, length, inner, node.output.shape[attrs["dim"]], *window)
