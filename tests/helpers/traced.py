"""Graphs for the tests of the IR."""

from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.tracing import trace


def types_of(arrays):
    return {name: TensorType(x.shape, I32 if x.dtype.kind == "i" else F32) for name, x in arrays.items()}


def graph_of(function, weight_shapes, input_shapes):
    weights, inputs = ({name: TensorType(s, F32) for name, s in each.items()} for each in (weight_shapes, input_shapes))
    return trace(function, weights, inputs)[0]
