"""FLUX.1's single-stream block, written with the public ops and in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from meta_backend import ops

HEAD_DIM = 128


def seeded_weights(heads):
    """FLUX.1 has 24 heads."""
    width, rng = heads * HEAD_DIM, np.random.default_rng(0)
    shapes = dict.fromkeys("qkv", (width, width)) | {"up": (4 * width, width), "out": (width, 5 * width)}
    weights = {name: rng.standard_normal(shape, np.float32) * shape[1] ** -0.5 for name, shape in shapes.items()}
    weights |= {f"{name}.bias": rng.standard_normal(shape[0], np.float32) / 4 for name, shape in shapes.items()}
    return weights | {name: 1 + rng.standard_normal(HEAD_DIM, np.float32) / 4 for name in ("q_norm", "k_norm")}


def seeded_inputs(heads, tokens):
    width, rng = heads * HEAD_DIM, np.random.default_rng(1)
    angles = rng.uniform(0, 2 * np.pi, (tokens, HEAD_DIM // 2)).astype(np.float32)
    modulation = {name: rng.standard_normal(width, np.float32) / 4 for name in ("scale", "shift", "gate")}
    return {
        "x": rng.standard_normal((tokens, width), np.float32),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        **modulation,
    }


def single_stream_block(w, x, scale, shift, gate, cos, sin):
    tokens, width = x.shape

    def linear(h, name):
        return ops.linear(h, w[name], w[f"{name}.bias"])

    def by_head(h):
        return h.reshape(tokens, -1, HEAD_DIM).transpose(1, 0, 2)

    def rotated(h):
        pairs = h.reshape(-1, tokens, HEAD_DIM // 2, 2)
        first, second = pairs[..., 0], pairs[..., 1]
        return ops.stack([first * cos - second * sin, first * sin + second * cos], -1).reshape(h.shape)

    h = ops.layer_norm(x, 1 + scale, shift, 1e-6)
    q, k = (rotated(ops.rms_norm(by_head(linear(h, name)), w[f"{name}_norm"], 1e-6)) for name in "qk")
    attended = ops.attention(q, k, by_head(linear(h, "v"))).transpose(1, 0, 2).reshape(tokens, width)
    return x + gate * linear(ops.concatenate([attended, ops.gelu_tanh(linear(h, "up"))], -1), "out")


def pytorch_block(weights, inputs):
    """In float32, from arrays to an array."""
    w = {name: torch.as_tensor(array).float() for name, array in weights.items()}
    return _block_in_pytorch(w, *map(torch.as_tensor, inputs.values())).numpy()


@torch.inference_mode()
def _block_in_pytorch(w, x, cos, sin, scale, shift, gate):
    """On the device and in the type of its tensors. As in diffusers, the rotation is in float32."""
    h = F.layer_norm(x, x.shape[1:], eps=1e-6) * (1 + scale) + shift
    q, k, v, up = (F.linear(h, w[name], w[f"{name}.bias"]) for name in ("q", "k", "v", "up"))
    q, k, v = (each.unflatten(1, (-1, HEAD_DIM)).transpose(0, 1) for each in (q, k, v))

    def rotated(each, gain):
        pairs = torch.view_as_complex(
            F.rms_norm(each, [HEAD_DIM], gain, 1e-6).float().unflatten(2, (-1, 2)).contiguous()
        )
        return torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(2).to(x.dtype)

    attended = F.scaled_dot_product_attention(rotated(q, w["q_norm"])[None], rotated(k, w["k_norm"])[None], v[None])[0]
    joined = torch.cat([attended.transpose(0, 1).flatten(1), F.gelu(up, approximate="tanh")], 1)
    return x + gate * F.linear(joined, w["out"], w["out.bias"])
