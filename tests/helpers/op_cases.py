"""For each op: the shapes of its operands, and a call that works on `mb.ops` and on the reference alike."""

import itertools

import numpy as np
import reference_ops

import meta_backend as mb

IMAGE, IDS = (2, 4, 7, 6), np.array([[4, 0, 6], [6, 2, 1]])
SMOOTH = "abs cos elu erf exp gelu gelu_tanh leaky_relu negative quick_gelu relu sigmoid silu sin softplus square tanh"
CASES = {name: ([(3, 5)], lambda o, x, name=name: getattr(o, name)(x * 2)) for name in SMOOTH.split()}
CASES |= {name: ([(3, 5)], lambda o, x, name=name: getattr(o, name)(abs(x) + 0.1)) for name in ("log", "sqrt")}
CASES |= {
    name: ([(3, 1, 5), (4, 1)], lambda o, a, b, name=name: getattr(o, name)(a, b))
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")
}
CASES |= {
    f"{name} {dim}": ([(3, 4, 5)], lambda o, x, name=name, dim=dim: getattr(o, name)(x, axis=dim, keepdims=dim == 1))
    for name in ("sum", "mean", "max", "min", "var")
    for dim in (1, -1, (0, 2), None)
}
CASES |= {
    f"pad {mode}": ([(3, 5)], lambda o, x, mode=mode: o.pad(x, ((1, 0), (4, 2)), mode))
    for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
}
CASES |= {
    "power": ([(3, 5), (5,)], lambda o, a, b: o.power(abs(a) + 0.5, b) + 2**b + a**3 + abs(a) ** 0.5),
    "operators": ([(3, 5), (5,)], lambda o, a, b: (1 - a) / (2 + b * b) - 3 / (1 + abs(-b)) + np.ones(5) * a),
    "comparisons": ([(3, 5), (5,)], lambda o, a, b: (a > b) * 1 + (a <= 0) * 2 + (o.relu(b) == 0) * 4 + (a != a) * 8),
    "where": ([(3, 5), (5,), (3, 1)], lambda o, c, a, b: o.exp(o.where(c >= 0, a, o.where(b < 0, -np.inf, b)))),
    "clip": ([(3, 5), (5,)], lambda o, x, high: o.clip(x, -0.5, abs(high))),
    "softmax last": ([(3, 4, 5)], lambda o, x: o.softmax(x * 50)),
    "softmax first": ([(3, 4, 5)], lambda o, x: o.softmax(x * 50, 0)),
    "rms_norm": ([(3, 6), (6,)], lambda o, x, w: o.rms_norm(x, w) + o.rms_norm(x)),
    "layer_norm": ([(3, 6), (6,), (6,)], lambda o, x, w, b: o.layer_norm(x, w, b) + o.layer_norm(x)),
    "group_norm": ([IMAGE, (4,), (4,)], lambda o, x, w, b: o.group_norm(x + 3, 2, w, b)),
    "linear": ([(2, 3, 5), (4, 5), (4,)], lambda o, x, w, b: o.linear(x, w, b)),
    "matmul": ([(4, 5), (5, 3)], lambda o, a, b: o.matmul(a, b)),
    "matmul batched": ([(2, 1, 4, 5), (3, 5, 3)], lambda o, a, b: a @ b),
    "matmul transposed": ([(3, 4, 5), (3, 2, 5), (4, 2)], lambda o, a, b, c: a @ b.swapaxes(1, 2) @ c.T),
    "matmul vectors": ([(4,), (3, 4, 5), (5,)], lambda o, a, b, c: a @ b @ c + c @ c),
    "attention": ([(4, 3, 6), (2, 5, 6), (2, 5, 2)], lambda o, q, k, v: o.attention(q, k, v, causal=True)),
    "attention masked": ([(2, 2, 3, 4), (3, 3)], lambda o, x, mask: o.attention(x, x, x, mask, scale=0.3)),
    "embedding": ([(7, 4)], lambda o, table: o.embedding(IDS, table)),
    "reshape": ([(4, 6, 2)], lambda o, x: o.reshape(x, (2, 2, -1))),
    "transpose": ([IMAGE], lambda o, x: o.transpose(x, (2, 0, 3, 1))),
    "transpose wide": ([(35, 18)], lambda o, x: x.T),
    "swapaxes": ([(3, 4, 5)], lambda o, x: o.swapaxes(x, 0, 1)),
    "concatenate": ([(3, 2), (3, 5), (3, 1)], lambda o, *parts: o.concatenate(parts, axis=1)),
    "stack": ([(3, 2), (3, 2)], lambda o, a, b: o.stack([a, b, np.ones((3, 2))], -1)),
    "split": ([(3, 6)], lambda o, x: o.split(x, 3, 1)[2] * o.split(x, [1, 3], 1)[1]),
    "take": ([(3, 7)], lambda o, x: o.take(x, IDS - 3, 1)),
    "slices": ([(5, 4, 7)], lambda o, x: x[1:-1, None, ::-1, 1::3]),
    "indices": ([(5, 4, 7)], lambda o, x: x[-2, ..., 3] + x[[0, 4]][1, :, 0]),
    "pad value": ([(3, 5)], lambda o, x: o.pad(x, 2, constant_values=7)),
    "repeat": ([(3, 5)], lambda o, x: o.repeat(x, 2, 1)),
    "broadcast_to": ([(3, 1)], lambda o, x: o.broadcast_to(x, (2, 3, 4))),
    "conv2d": ([IMAGE, (5, 4, 3, 3), (5,)], lambda o, x, w, b: o.conv2d(x, w, b, padding=1)),
    "conv2d pointwise": ([IMAGE, (5, 4, 1, 1)], lambda o, x, w: o.conv2d(x, w, padding=(1, 0))),
    "conv2d strided": ([IMAGE, (4, 2, 3, 2)], lambda o, x, w: o.conv2d(x, w, None, (2, 3), (3, 1), (2, 1), 2)),
    "conv2d depthwise": ([IMAGE, (4, 1, 5, 5)], lambda o, x, w: o.conv2d(x, w, padding=2, groups=4)),
    "max_pool2d": ([IMAGE], lambda o, x: o.max_pool2d(x - 9, 3, 2, 1, ceil_mode=True)),
    "avg_pool2d": ([IMAGE], lambda o, x: o.avg_pool2d(x, (2, 3))),
    "avg_pool2d padded": ([IMAGE], lambda o, x: o.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    "upsample": ([IMAGE], lambda o, x: o.upsample(x, (2, 3))),
    "upsample bilinear": ([IMAGE], lambda o, x: o.upsample(x, size=(12, 11), mode="bilinear")),
}


def integers(o, x):
    """From about -10 to 10."""
    return o.astype(x * 4, "int32")


def in_halves(o, a, b, dtype):
    """Each op that moves 16-bit tensors, between two that round."""
    a, b = o.astype(a, dtype), o.astype(b, dtype)
    return o.astype(o.pad(o.concatenate([a.T, b.T]), 1)[1:6] * 3, dtype)


def packed(o, x, kv, **options):
    return o.attention(x, kv, kv * 0.5, lengths=[3, 1, 5], **options)


HEADS, SIX_DIMS = [(4, 9, 4), (2, 9, 4)], (2, 3, 2, 2, 3, 2)
CASES |= {
    "rsqrt": ([(3, 5)], lambda o, x: o.rsqrt(abs(x) + 0.1)),
    "snake": ([(3, 5), (5,), (5,)], lambda o, x, frequency, gain: o.snake(x, frequency, gain)),
    "floor_divide": ([(3, 5), (5,)], lambda o, a, b: o.floor_divide(a * 8, b) + 7 // b),
    "remainder": ([(3, 5), (5,)], lambda o, a, b: o.remainder(a * 8, b) + 7 % b),
    "astype integers": (
        [(3, 5), (5,)],
        lambda o, a, b: (integers(o, a) + 3) * -integers(o, b) - abs(integers(o, a)) ** 3,
    ),
    "astype division": ([(3, 5), (5,)], lambda o, a, b: integers(o, a) // integers(o, b) * 99 + integers(o, a) % -4),
    "astype choices": ([(3, 5), (5,)], lambda o, a, b: o.where(integers(o, a) >= 1, o.clip(integers(o, a), -2, 3), b)),
    "astype comparisons": (
        [(3, 5)],
        lambda o, x: o.where((integers(o, x) == 0) | (integers(o, x) > 2), 7, integers(o, x)),
    ),
    "astype reductions": ([(3, 5)], lambda o, x: integers(o, x).sum(0) * integers(o, x).max(0) + integers(o, x).min()),
    "astype bool": ([(3, 5)], lambda o, x: o.astype(o.astype(integers(o, x), "bool") ^ (integers(o, x) != 2), "int32")),
    "astype float16": ([(3, 5), (3, 2)], lambda o, a, b: in_halves(o, a, b, "float16")),
    "astype bfloat16": ([(3, 5), (3, 2)], lambda o, a, b: in_halves(o, a, b, "bfloat16")),
    "asarray": ([(3, 5)], lambda o, x: x * o.asarray(np.arange(5), x) + o.asarray([[0.5]], x)),
    "squeeze": ([(3, 1, 5, 1)], lambda o, x: o.squeeze(x, 1)[..., 0] * o.squeeze(x)),
    "expand_dims": ([(3, 5)], lambda o, x: o.expand_dims(x, (0, -1))),
    "flatten": ([IMAGE], lambda o, x: o.flatten(x, 1, 2)),
    "argmax": ([(3, 4, 5)], lambda o, x: o.argmax(x, 1) * 100 + o.argmax(o.relu(-x), axis=0, keepdims=True)[0, 0]),
    "argmax flat": ([(3, 5)], lambda o, x: o.argmax(x) * 100 + o.argmax(integers(o, x))),
    "take traced": ([(3, 6, 2), (4, 6)], lambda o, x, scores: o.take(x, o.argmax(scores, 1), 1)),
    "cumsum": ([(3, 4, 5)], lambda o, x: o.cumsum(x, 1) + o.cumsum(x > 0, -1) + o.cumsum(x)[-5:]),
    "log_softmax": ([(3, 4, 5)], lambda o, x: o.log_softmax(x * 9) + o.log_softmax(x, 0)),
    "einsum": ([(2, 3, 4), (2, 5, 4)], lambda o, a, b: o.einsum("bqd,bkd->kbq", a, b)),
    "einsum three": ([(3, 4), (4, 2, 2), (3,)], lambda o, a, b, c: o.einsum("ij,jkk,l", a, b, c)),
    "einsum ellipsis": ([(2, 1, 3, 4), (5, 4, 3)], lambda o, a, b: o.einsum("...ij,...ji->...", a, b)),
    "rope": ([(2, 3, 8), (3, 4), (3, 4)], lambda o, x, cos, sin: o.rope(x, cos, sin)),
    "rope interleaved": ([(2, 3, 2, 6), (3, 1, 3)], lambda o, x, t: o.rope(x, o.cos(t), o.sin(t), interleaved=True)),
    "rope wide": ([(2, 3, 6), (3, 6)], lambda o, x, t: o.rope(x, t, t * t) + o.rope(x, t, t * t, interleaved=True)),
    "attention window": (HEADS, lambda o, x, kv: o.attention(x, kv, kv[..., 1:], window=3)),
    "attention packed": ([*HEADS, (9,)], lambda o, x, kv, mask: packed(o, x, kv, mask=mask, causal=True, window=3)),
    "attention packed rows": ([*HEADS, (9, 9)], lambda o, x, kv, mask: packed(o, x, kv, mask=mask)),
    "attention one key head": ([(2, 3, 5, 4), (2, 1, 7, 4)], lambda o, x, kv: o.attention(x, kv, kv)),
    "attention relative bias": ([*HEADS, (5, 4)], lambda o, x, kv, table: packed(o, x, kv, relative_bias=table)),
    "attention relative embeddings": (
        [(2, 7, 4), (3, 4), (3, 4)],
        lambda o, x, a, b: o.attention(x, x, x, relative_embeddings=(a, b)),
    ),
    "conv1d": ([(2, 4, 9), (6, 2, 3), (6,)], lambda o, x, w, b: o.conv1d(x, w, b, 2, [(3, 1)], 2, 2)),
    "conv1d channels last": (
        [(9, 4), (5, 3, 4), (5,)],
        lambda o, x, w, b: o.conv1d(o.elu(x), w, b, padding=[(4, 0)], dilation=2, channels_last=True),
    ),
    "conv1d batch last": ([(2, 9, 4), (5, 2, 4)], lambda o, x, w: o.conv1d(x, w, padding=3, channels_last=True)),
    "conv1d strided last": ([(9, 4), (4, 3, 2)], lambda o, x, w: o.conv1d(x, w, None, 2, 1, 1, 2, channels_last=True)),
    "conv3d": ([(2, 2, 5, 4, 3), (3, 2, 3, 2, 1)], lambda o, x, w: o.conv3d(x, w, None, (2, 1, 1), (1, 1, 0))),
    "conv_transpose1d": ([(2, 4, 5), (4, 3, 4), (6,)], lambda o, x, w, b: o.conv_transpose1d(x, w, b, 3, 1, 2, 2, 2)),
    "conv_transpose2d": ([(1, 3, 4, 5), (3, 2, 4, 3)], lambda o, x, w: o.conv_transpose2d(x, w, None, 2, 1, (0, 1))),
    "conv_transpose3d": (
        [(1, 2, 3, 2, 3), (2, 2, 2, 3, 1)],
        lambda o, x, w: o.conv_transpose3d(x, w, stride=(2, 1, 2)),
    ),
    "six dims": ([SIX_DIMS, (3, 1, 2, 1, 2)], lambda o, x, y: o.softmax((x * y).transpose(4, 2, 0, 5, 3, 1)).max(1)),
    "six dims matmul": ([SIX_DIMS, (2, 1, 2, 1, 2, 2)], lambda o, x, y: o.rope(x @ y @ y[0, 0, 0, 0], x, x)),
    "six dims attention": ([SIX_DIMS, (3, 1, 1, 1, 3)], lambda o, x, mask: o.attention(x, x, x, mask)),
}
OWED = "owed"
"""A placement that no policy can give: the operand is a sum that is still owed."""


class Case:
    """The operands are weights, each of which may lie any way on three devices."""

    def __init__(self, name):
        self.shapes, self.call = CASES[name]
        rng = np.random.default_rng(list(CASES).index(name))
        self.operands = [rng.standard_normal(shape, np.float32) for shape in self.shapes]
        with np.errstate(divide="ignore"):
            self.expected = self.call(reference_ops, *(operand.astype(np.float64) for operand in self.operands))
        self._taps = 1 if name in ("conv1d channels last", "conv1d batch last") else None

    def placements(self, operand):
        """Mirrored, owed, and along each dimension with uneven shards and with an empty one."""
        shape, found = self.shapes[operand], [mb.MIRRORED]
        for dim, size in enumerate(shape):
            if (operand, dim) == (1, self._taps):  # stored filters cannot be split there
                continue
            found += [mb.split(dim, [size // 2, size - size // 2 - (size > 2), int(size > 2)])]
            found += [mb.split(dim, [1, 0, size - 1])]
        return [*found, OWED]

    def every_policy(self):
        return itertools.product(*map(self.placements, range(len(self.shapes))))

    def program(self, placements):
        """The function, its weights and its policy."""
        weights, policy = {}, {}
        for index, (operand, placement) in enumerate(zip(self.operands, placements, strict=True)):
            weights[str(index)] = np.stack([operand / 2] * 2) if placement is OWED else operand
            policy[str(index)] = mb.split(0) if placement is OWED else placement

        def function(w):
            operands = (w[str(i)].sum(0) if placement is OWED else w[str(i)] for i, placement in enumerate(placements))
            return self.call(mb.ops, *operands)

        return function, weights, policy

    def check(self, found, placements):
        assert found.shape == np.shape(self.expected), placements
        np.testing.assert_allclose(found, self.expected, rtol=2e-5, atol=2e-5, err_msg=str(placements))
