"""`mb.ops` in float64, from NumPy and PyTorch."""

import functools

import numpy as np
import torch
import torch.nn.functional as F


def __getattr__(name):
    return getattr(np, name)


def _from_torch(function):
    def call(*args, **kwargs):
        def convert(x):
            return torch.from_numpy(np.array(x, np.float64)) if isinstance(x, np.ndarray | np.floating) else x

        return function(*map(convert, args), **{key: convert(x) for key, x in kwargs.items()}).numpy()

    return call


relu, silu, elu, gelu, softplus = map(_from_torch, (F.relu, F.silu, F.elu, F.gelu, F.softplus))
sigmoid, erf, leaky_relu, linear = map(_from_torch, (torch.sigmoid, torch.erf, F.leaky_relu, F.linear))
max_pool2d, avg_pool2d, rsqrt, flatten = map(_from_torch, (F.max_pool2d, F.avg_pool2d, torch.rsqrt, torch.flatten))
conv_transpose1d, conv_transpose2d = map(_from_torch, (F.conv_transpose1d, F.conv_transpose2d))
conv_transpose3d = _from_torch(F.conv_transpose3d)
log_softmax = _from_torch(lambda x, dim=-1: F.log_softmax(x, dim))
gelu_tanh = _from_torch(functools.partial(F.gelu, approximate="tanh"))
softmax = _from_torch(lambda x, dim=-1: F.softmax(x, dim))
upsample = _from_torch(
    lambda x, scale_factor=None, size=None, mode="nearest": F.interpolate(x, size, scale_factor, mode)
)
group_norm = _from_torch(
    lambda x, groups, weight=None, bias=None, eps=1e-5: torch.group_norm(x, groups, weight, bias, eps)
)
rms_norm = _from_torch(lambda x, weight=None, eps=1e-6: F.rms_norm(x, x.shape[-1:], weight, eps))
layer_norm = _from_torch(lambda x, weight=None, bias=None, eps=1e-5: F.layer_norm(x, x.shape[-1:], weight, bias, eps))


@_from_torch
def _conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, channels_last=False):
    if channels_last:
        return torch.from_numpy(_conv(x.mT, weight.mT, bias, stride, padding, dilation, groups)).mT
    if np.ndim(padding) == 2:
        x, padding = F.pad(x, np.ravel(padding[::-1]).tolist()), 0
    return getattr(F, f"conv{weight.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


conv1d = conv2d = conv3d = _conv


@_from_torch
def attention(query, key, value, mask=None, causal=False, scale=None, window=None, lengths=None, **relative):
    if lengths:
        results = []
        for own in torch.arange(sum(lengths)).split(lengths):
            rows = None if mask is None else mask.expand(sum(lengths), -1)[own[:, None], own]
            operands = (x[..., own, :] for x in (query, key, value))
            results.append(attention(*operands, rows, causal, scale, window, **relative))
        return torch.from_numpy(np.concatenate(results, -2))
    offsets = torch.arange(key.shape[-2]) - torch.arange(query.shape[-2])[:, None]
    is_seen = (offsets <= 0) | (not causal)
    if window:
        is_seen &= offsets.abs() < window
    bias = torch.where(is_seen, 0, -torch.inf).double() + (0 if mask is None else mask)
    if (table := relative.get("relative_bias")) is not None:
        bias = bias + table[(offsets + len(table) // 2).clamp(0, len(table) - 1)].permute(2, 0, 1)
    if "relative_embeddings" not in relative:
        return F.scaled_dot_product_attention(query, key, value, bias, scale=scale, enable_gqa=key.ndim > 2)

    reach = len(relative["relative_embeddings"][0]) // 2
    is_near, rows = (offsets.abs() <= reach)[..., None], (offsets + reach).clamp(0, 2 * reach)
    near_keys, near_values = (torch.where(is_near, torch.tensor(t)[rows], 0) for t in relative["relative_embeddings"])
    scores = (query[..., None, :] * (key[..., None, :, :] + near_keys)).sum(-1) * query.shape[-1] ** -0.5
    return ((scores + bias).softmax(-1)[..., None] * (value[..., None, :, :] + near_values)).sum(-2)


def rope(x, cos, sin, interleaved=False):
    """As transformers has it, with tables as wide as x."""
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (np.repeat(t, 2, -1) if interleaved else np.tile(t, 2) for t in (cos, sin))
    if interleaved:
        return x * cos + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def astype(x, dtype):
    """Floats stay float64, with their values rounded."""
    if dtype == "int32":
        return np.nan_to_num(x).astype(np.int64)
    rounded = torch.from_numpy(np.array(x)).to(getattr(torch, dtype))
    return rounded.numpy() if dtype == "bool" else rounded.double().numpy()


def asarray(data, like):
    return np.asarray(data)


def snake(x, frequency, gain):
    return x + gain * np.sin(frequency * x) ** 2


def quick_gelu(x):
    return x / (1 + np.exp(-1.702 * x))


def embedding(ids, table):
    return table[ids]
