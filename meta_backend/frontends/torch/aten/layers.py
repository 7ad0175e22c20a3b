"""The ops that stay whole, since each has a kernel of ours: products, convolutions, norms and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meta_backend import ops
from meta_backend.frontends.torch.aten.table import (
    Known,
    Site,
    Unsupported,
    for_each_side,
    register_plain,
    require_floats,
    translates,
)
from meta_backend.ir.tensor import Tensor

_CONVOLUTIONS: dict[int, Callable[..., Tensor]] = {1: ops.conv1d, 2: ops.conv2d, 3: ops.conv3d}
_TRANSPOSED: dict[int, Callable[..., Tensor]] = {
    1: ops.conv_transpose1d,
    2: ops.conv_transpose2d,
    3: ops.conv_transpose3d,
}


@translates("mm bmm matmul mv dot")
def _matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    require_floats(site)
    return a @ b


register_plain({"outer": lambda a, b: a[:, None] * b})


@translates("addmm baddbmm")
def _addmm(site: Site, term: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    product = _matmul(site, a, b) if alpha == 1 else _matmul(site, a, b) * alpha
    if beta == 0:  # PyTorch does not read the term then, so it may hold anything
        return product
    return product + (term if beta == 1 else term * beta)


@translates("linear")
def _linear(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_floats(site)
    product = x @ weight if weight.ndim == 1 else ops.linear(x, weight)
    return product if bias is None else product + bias


@translates("conv1d conv2d conv3d")
def _conv(
    site: Site, x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    require_floats(site)
    sides = filters.ndim - 2
    batch = x if x.ndim == filters.ndim else x[None]
    settings = [for_each_side(each, sides) for each in (stride, padding, dilation)]
    return _CONVOLUTIONS[sides](batch, filters, bias, *settings, groups).reshape(site.shape)


@translates("convolution")
def _convolution(
    site: Site, x: Tensor, filters: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any,
    is_transposed: bool, output_padding: Any, groups: int,
) -> Tensor:  # fmt: skip
    require_floats(site)
    if not is_transposed:
        return _conv(site, x, filters, bias, stride, padding, dilation, groups)
    sides = filters.ndim - 2
    settings = [for_each_side(each, sides) for each in (stride, padding, output_padding)]
    return _TRANSPOSED[sides](x, filters, bias, *settings, groups, for_each_side(dilation, sides))


def _flat(factor: Tensor | None) -> Tensor | None:
    return None if factor is None else factor.flatten()


@translates("layer_norm")
def _layer_norm(
    site: Site, x: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, eps: float, *_: Any
) -> Tensor:
    return ops.layer_norm(x.flatten(-len(shape)), _flat(gain), _flat(bias), eps).reshape(x.shape)


def _statistics(rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """What a norm's native form also returns: the mean of each row, and the reciprocal of its deviation."""
    return ops.mean(rows, -1), ops.rsqrt(ops.var(rows, -1) + eps)


@translates("native_layer_norm")
def _native_layer_norm(site: Site, x: Tensor, shape: Sequence[int], *rest: Any) -> list[Tensor]:
    kept = x.shape[: -len(shape)] + (1,) * len(shape)
    statistics = [each.reshape(kept) for each in _statistics(x.flatten(-len(shape)), rest[-1])]
    return [_layer_norm(site, x, shape, *rest), *statistics]


@translates("native_group_norm")
def _native_group_norm(site: Site, x: Tensor, gain: Tensor | None, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    batch, channels, area, groups, eps = rest
    rows = x.reshape(batch, groups, channels // groups * area)
    return [ops.group_norm(x, groups, gain, bias, eps), *_statistics(rows, eps)]


@translates("rms_norm")
def _rms_norm(site: Site, x: Tensor, shape: Sequence[int], gain: Tensor | None, eps: float | None) -> Tensor:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return ops.rms_norm(x.flatten(-len(shape)), _flat(gain), eps).reshape(x.shape)


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


@translates("batch_norm")
def _batch_norm(
    site: Site, x: Tensor, gain: Tensor | None, bias: Tensor | None, mean: Tensor | None, variance: Tensor | None,
    is_training: bool, momentum: float, eps: float, *_: Any,
) -> Tensor:  # fmt: skip
    if is_training and mean is not None:
        raise Unsupported("in training")
    if mean is None or variance is None:
        others = [0, *range(2, x.ndim)]
        mean, variance = ops.mean(x, others), ops.var(x, others)
    scale = (1 if gain is None else gain) / ops.sqrt(variance + eps)
    shift = (0 if bias is None else bias) - mean * scale
    return x * _by_channel(scale, x) + _by_channel(shift, x)


@translates("_native_batch_norm_legit_no_training")
def _batch_norm_in_inference(site: Site, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *factors, momentum, eps = rest
    nothing = ops.asarray(np.zeros(0), x)
    return _batch_norm(site, x, *factors, False, momentum, eps), nothing, nothing


@translates("_native_batch_norm_legit.no_stats")
def _batch_norm_by_own_statistics(
    site: Site, x: Tensor, gain: Tensor | None, bias: Tensor | None, is_training: bool, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """What instance norm becomes."""
    others = [0, *range(2, x.ndim)]
    mean, variance = ops.mean(x, others), ops.var(x, others)
    return _batch_norm(site, x, gain, bias, mean, variance, False, momentum, eps), mean, ops.rsqrt(variance + eps)


@translates("dropout feature_dropout alpha_dropout")
def _dropout(site: Site, x: Tensor, probability: float, is_training: bool) -> Tensor:
    if is_training and probability:
        raise Unsupported("in training")
    return x


@translates("scaled_dot_product_attention")
def _attention(
    site: Site, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool,
    scale: float | None, *_: Any,
) -> Tensor:  # fmt: skip
    if dropout:
        raise Unsupported("with dropout")
    if isinstance(mask, Known) and not causal:
        # A kernel that is told of these two patterns reads no mask, and skips what is hidden.
        bias = np.where(mask.data, 0, -math.inf) if mask.data.dtype == bool else mask.data
        is_future = np.arange(key.shape[-2]) > np.arange(query.shape[-2])[:, None]
        causal = bool((bias == np.where(is_future, -math.inf, 0)).all())
        if causal or not bias.any():
            mask = None
    return ops.attention(query, key, value, mask, causal=causal, scale=scale)


register_plain({"group_norm": lambda x, groups, gain, bias, eps, _: ops.group_norm(x, groups, gain, bias, eps)})
