"""The ops for functions given to `Mesh.compile`. Shapes and `dim` are in NumPy order."""

from meta_backend.ir.ops.attention import attention, rope
from meta_backend.ir.ops.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from meta_backend.ir.ops.einsum import einsum
from meta_backend.ir.ops.images import avg_pool2d, max_pool2d, upsample
from meta_backend.ir.ops.indexing import embedding, take
from meta_backend.ir.ops.layout import (
    broadcast_to,
    concatenate,
    expand_dims,
    flatten,
    pad,
    repeat,
    reshape,
    split,
    squeeze,
    stack,
    swapaxes,
    transpose,
)
from meta_backend.ir.ops.math import (
    abs,
    add,
    clip,
    cos,
    divide,
    elu,
    erf,
    exp,
    floor_divide,
    gelu,
    gelu_tanh,
    leaky_relu,
    log,
    maximum,
    minimum,
    multiply,
    negative,
    power,
    quick_gelu,
    relu,
    remainder,
    rsqrt,
    sigmoid,
    silu,
    sin,
    snake,
    softplus,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from meta_backend.ir.ops.norms import group_norm, layer_norm, rms_norm
from meta_backend.ir.ops.products import linear, matmul
from meta_backend.ir.ops.reductions import argmax, cumsum, log_softmax, max, mean, min, softmax, sum, var
from meta_backend.ir.ops.types import asarray, astype

__all__ = [
    "abs", "add", "argmax", "asarray", "astype", "attention", "avg_pool2d", "broadcast_to", "clip", "concatenate",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cos", "cumsum", "divide",
    "einsum", "elu", "embedding", "erf", "exp", "expand_dims", "flatten", "floor_divide", "gelu", "gelu_tanh",
    "group_norm", "layer_norm", "leaky_relu", "linear", "log", "log_softmax", "matmul", "max", "max_pool2d", "maximum",
    "mean", "min", "minimum", "multiply", "negative", "pad", "power", "quick_gelu", "relu", "remainder", "repeat",
    "reshape", "rms_norm", "rope", "rsqrt", "sigmoid", "silu", "sin", "snake", "softmax", "softplus", "split", "sqrt",
    "square", "squeeze", "stack", "subtract", "sum", "swapaxes", "take", "tanh", "transpose", "upsample", "var",
    "where",
]  # fmt: skip
