"""The ops that graphs are made of. Each class is one op's whole definition; see `Op`."""

from meta_backend.ir.primitives.attention import Attention, Rope
from meta_backend.ir.primitives.convolution import Conv, Pool
from meta_backend.ir.primitives.elementwise import Cast, Elementwise
from meta_backend.ir.primitives.foreign import GgmlOp
from meta_backend.ir.primitives.layout import Constant, Reshape, Slice, Transpose, Zeros
from meta_backend.ir.primitives.products import Lookup, Matmul
from meta_backend.ir.primitives.reductions import Norm, Reduce, Scan, Softmax

__all__ = [
    "Attention", "Cast", "Constant", "Conv", "Elementwise", "GgmlOp", "Lookup", "Matmul", "Norm", "Pool", "Reduce",
    "Reshape", "Rope", "Scan", "Slice", "Softmax", "Transpose", "Zeros",
]  # fmt: skip
