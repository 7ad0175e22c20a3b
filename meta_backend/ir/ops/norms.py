"""The norms. Arguments mean what they do in PyTorch."""

import numbers

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.ops.arguments import checked_eps
from meta_backend.ir.ops.convolution import by_channel
from meta_backend.ir.ops.layout import repeat
from meta_backend.ir.ops.math import sqrt
from meta_backend.ir.ops.types import Operand, computes_in_float32, floats
from meta_backend.ir.primitives import Norm
from meta_backend.ir.tensor import Tensor, apply, graph_of


@computes_in_float32
def rms_norm(x: Tensor, weight: Operand | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension."""
    graph = graph_of(x, weight)
    x = floats("rms_norm", graph, x)
    gain = floats("rms_norm", graph, np.ones(x.shape[-1:]) if weight is None else weight)
    if not x.shape or gain.shape != x.shape[-1:]:
        raise InputError(f"rms_norm: x has shape {x.shape}, so the weight needs {x.shape[-1:]}, not {gain.shape}")
    return apply(Norm(checked_eps("rms_norm", eps)), x, gain)


@computes_in_float32
def layer_norm(x: Tensor, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, over the last dimension."""
    graph = graph_of(x, weight, bias)
    x = floats("layer_norm", graph, x)
    gain = floats("layer_norm", graph, np.ones(x.shape[-1:]) if weight is None else weight)
    offset = floats("layer_norm", graph, np.zeros(x.shape[-1:]) if bias is None else bias)
    if not x.shape or not gain.shape == offset.shape == x.shape[-1:]:
        raise InputError(f"layer_norm: x has shape {x.shape}, so the weight and bias need {x.shape[-1:]}")
    return apply(Norm(checked_eps("layer_norm", eps), centred=True), x, gain, offset)


@computes_in_float32
def group_norm(
    x: Tensor, groups: int, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5
) -> Tensor:
    """Each group of channels brought to mean 0 and variance 1, for `x` of [batch, channels, ...]."""
    x = floats("group_norm", graph_of(x, weight, bias), x)
    if x.ndim < 2 or not (isinstance(groups, numbers.Integral) and 0 < groups <= x.shape[1]) or x.shape[1] % groups:
        raise InputError(f"group_norm: x of shape {x.shape} must be [batch, channels, ...], in {groups!r} equal groups")
    (batch, channels), members = x.shape[:2], x.shape[1] // groups

    # Never merging the sides keeps a split of them, so that only these small sums are exchanged.
    def group_mean(values: Tensor) -> Tensor:
        means = values.mean(range(2, x.ndim)).reshape(batch, groups, members).mean(2)
        return repeat(means, members, 1).reshape(batch, channels, *[1] * (x.ndim - 2))

    centred = x - group_mean(x)
    gain = 1 if weight is None else by_channel("group_norm", "weight", weight, x)
    result = centred * (gain / sqrt(group_mean(centred * centred) + checked_eps("group_norm", eps)))
    return result if bias is None else result + by_channel("group_norm", "bias", bias, x)
