"""The ops for functions given to `Mesh.compile`. Shapes and `dim` are in NumPy order."""

from meta_backend.ir.attention_op import attention
from meta_backend.ir.image_ops import avg_pool2d, conv2d, group_norm, max_pool2d, upsample
from meta_backend.ir.layout_ops import (
    broadcast_to,
    concatenate,
    pad,
    repeat,
    split,
    stack,
    swapaxes,
    take,
    transpose,
)
from meta_backend.ir.math_ops import (
    abs,
    clip,
    cos,
    divide,
    erf,
    exp,
    log,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    negative,
    power,
    sin,
    softmax,
    softplus,
    sqrt,
    square,
    subtract,
    sum,
    var,
    where,
)  # fmt: skip
from meta_backend.ir.ops import (
    add,
    embedding,
    gelu,
    gelu_tanh,
    layer_norm,
    linear,
    multiply,
    quick_gelu,
    relu,
    reshape,
    rms_norm,
    silu,
)  # fmt: skip
from meta_backend.ir.signal_ops import elu, leaky_relu, sigmoid, tanh

__all__ = [
    "abs", "add", "attention", "avg_pool2d", "broadcast_to", "clip", "concatenate", "conv2d", "cos", "divide", "elu",
    "embedding", "erf", "exp", "gelu", "gelu_tanh", "group_norm", "layer_norm", "leaky_relu", "linear", "log", "matmul",
    "max", "max_pool2d", "maximum", "mean", "min", "minimum", "multiply", "negative", "pad", "power", "quick_gelu",
    "relu", "repeat", "reshape", "rms_norm", "sigmoid", "silu", "sin", "softmax", "softplus", "split", "sqrt", "square",
    "stack", "subtract", "sum", "swapaxes", "take", "tanh", "transpose", "upsample", "var", "where",
]  # fmt: skip
