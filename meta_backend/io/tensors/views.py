"""Other ways to see a whole weight of a file. None of them reads it."""

import dataclasses

from meta_backend.io.tensors.converted_tensor import ConvertedTensor, Weight, converted
from meta_backend.io.tensors.decoded_tensor import BlockStream, DecodedTensor
from meta_backend.io.tensors.lazy_tensor import FileTensor, JoinedTensor, LazyTensor, SelectedRows
from meta_backend.ir.dtypes import F32, Shape, TensorType
from meta_backend.ir.ranges import Ranges

# Each piece of a JoinedTensor is an object that is pickled, and that opens the file again.
_MOST_JOINED_PIECES = 16


def with_rows(weight: Weight, rows: Ranges) -> Weight:
    """Those rows in that order, as a whole tensor that can be cut again."""
    if isinstance(weight, DecodedTensor):
        return weight.part(0, rows)
    if isinstance(weight, ConvertedTensor):
        return dataclasses.replace(weight, source=_stored_rows(weight.source, rows))
    return _stored_rows(weight, rows)


def reshaped(weight: Weight, shape: Shape) -> Weight:
    """The same elements in the same order. Blocks that would not end with the new rows are decoded."""
    if weight.type.shape == shape:
        return weight
    if shape and shape[-1] % weight.type.dtype.block:
        weight = as_floats(weight)
    if isinstance(weight, DecodedTensor):
        return dataclasses.replace(weight, shape=shape)
    if isinstance(weight, ConvertedTensor):
        return dataclasses.replace(weight, source=_stored_as(weight.source, shape))
    return _stored_as(weight, shape)


def unrounded(weight: Weight) -> Weight:
    """In F32, if the type that the devices would otherwise get cannot hold the file's values exactly."""
    return converted(weight, F32) if isinstance(weight, ConvertedTensor) and weight.is_rounded else weight


def as_floats(weight: Weight) -> Weight:
    """The file's exact values, in a type without blocks."""
    if isinstance(weight, FileTensor) and weight.type.dtype.block > 1:
        return BlockStream.of(weight, weight.type.shape, F32)
    return unrounded(weight)


def _stored_rows(tensor: LazyTensor, rows: Ranges) -> LazyTensor:
    if isinstance(tensor, FileTensor) and len(rows) > _MOST_JOINED_PIECES:
        return SelectedRows(tensor, rows)
    pieces = tuple(tensor.rows(start, stop) for start, stop in rows)
    return pieces[0] if len(pieces) == 1 else JoinedTensor(pieces)


def _stored_as(tensor: LazyTensor, shape: Shape) -> FileTensor:
    assert isinstance(tensor, FileTensor)
    return dataclasses.replace(tensor, whole=TensorType(shape, tensor.type.dtype))
