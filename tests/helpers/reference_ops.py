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
conv2d, max_pool2d, avg_pool2d = map(_from_torch, (F.conv2d, F.max_pool2d, F.avg_pool2d))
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
def attention(query, key, value, mask=None, causal=False, scale=None):
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=key.ndim > 2
    )


def quick_gelu(x):
    return x / (1 + np.exp(-1.702 * x))


def embedding(ids, table):
    return table[ids]
