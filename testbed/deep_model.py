"""A narrow diffusion transformer with FLUX.1's two kinds of block, at any depth, for measuring the planner."""

import numpy as np

from meta_backend import ops

HEADS, HEAD_DIM = 4, 16
WIDTH = HEADS * HEAD_DIM
_DOUBLE = {"modulation": (6, 1), "q": (1, 1), "k": (1, 1), "v": (1, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
_SINGLE = {"modulation": (3, 1), "q": (1, 1), "k": (1, 1), "v": (1, 1), "up": (4, 1), "out": (1, 5)}


def seeded_weights(blocks):
    """As in FLUX.1, whose 57 blocks begin with 19 of them, a third have a stream each for text and image."""
    rng, doubles, weights = np.random.default_rng(0), (blocks + 1) // 3, {}
    streams = [(f"double.{at}.{stream}", _DOUBLE) for at in range(doubles) for stream in ("text", "image")]
    for prefix, parts in [*streams, *((f"single.{at}", _SINGLE) for at in range(blocks - doubles))]:
        for part, (rows, columns) in parts.items():
            weights[f"{prefix}.{part}"] = rng.standard_normal((rows * WIDTH, columns * WIDTH), np.float32) / WIDTH
            weights[f"{prefix}.{part}.bias"] = rng.standard_normal(rows * WIDTH, np.float32) / 4
        weights |= {f"{prefix}.{part}_norm": 1 + rng.standard_normal(HEAD_DIM, np.float32) / 4 for part in "qk"}
    return weights


def seeded_inputs(tokens):
    rng = np.random.default_rng(1)
    shapes = {"text": (1, 8, WIDTH), "image": (1, tokens, WIDTH), "condition": (1, WIDTH)}
    shapes["angles"] = (8 + tokens, HEAD_DIM // 2)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def transformer(w, text, image, condition, angles):
    cos, sin, count = ops.cos(angles), ops.sin(angles), text.shape[1]

    def linear(x, name):
        return ops.linear(x, w[name], w[f"{name}.bias"])

    def modulations(prefix):
        joined = linear(ops.silu(condition), f"{prefix}.modulation")[:, None]
        return ops.split(joined, joined.shape[-1] // WIDTH, -1)

    def modulated(x, shift, scale):
        return ops.layer_norm(x, np.ones(WIDTH), np.zeros(WIDTH), 1e-6) * (1 + scale) + shift

    def projections(x, prefix):
        q, k, v = (linear(x, f"{prefix}.{part}").reshape(1, -1, HEADS, HEAD_DIM).swapaxes(1, 2) for part in "qkv")
        return ops.rms_norm(q, w[f"{prefix}.q_norm"], 1e-6), ops.rms_norm(k, w[f"{prefix}.k_norm"], 1e-6), v

    def attend(q, k, v):
        return ops.attention(ops.rope(q, cos, sin, True), ops.rope(k, cos, sin, True), v).swapaxes(1, 2).flatten(2)

    def after_attention(x, attended, prefix, gate, shift, scale, last_gate):
        x = x + gate * linear(attended, f"{prefix}.out")
        hidden = ops.gelu_tanh(linear(modulated(x, shift, scale), f"{prefix}.up"))
        return x + last_gate * linear(hidden, f"{prefix}.down")

    streams = [text, image]
    for at in range(sum(name.endswith("text.q") for name in w)):
        prefixes = [f"double.{at}.text", f"double.{at}.image"]
        factors = list(map(modulations, prefixes))
        own = [projections(modulated(x, *f[:2]), p) for x, f, p in zip(streams, factors, prefixes, strict=True)]
        attended = ops.split(attend(*(ops.concatenate(pair, 2) for pair in zip(*own, strict=True))), [count], 1)
        streams = [
            after_attention(streams[side], attended[side], prefixes[side], *factors[side][2:]) for side in (0, 1)
        ]

    x = ops.concatenate(streams, 1)
    for prefix in (name.removesuffix(".q") for name in w if name.startswith("single") and name.endswith(".q")):
        shift, scale, gate = modulations(prefix)
        h = modulated(x, shift, scale)
        joined = ops.concatenate([attend(*projections(h, prefix)), ops.gelu_tanh(linear(h, f"{prefix}.up"))], -1)
        x = x + gate * linear(joined, f"{prefix}.out")
    return x[:, count:]
