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
OWED = "owed"
"""A placement that no policy can give: the operand is a sum that is still owed."""


class Case:
    """The operands are weights, each of which may lie any way on three devices."""

    def __init__(self, name):
        self.shapes, self.call = CASES[name]
        rng = np.random.default_rng(list(CASES).index(name))
        self.operands = [rng.standard_normal(shape, np.float32) for shape in self.shapes]
        self.expected = self.call(reference_ops, *(operand.astype(np.float64) for operand in self.operands))

    def placements(self, operand):
        """Mirrored, owed, and along each dimension with uneven shards and with an empty one."""
        shape, found = self.shapes[operand], [mb.MIRRORED]
        for dim, size in enumerate(shape):
            found += [mb.split(dim, [size // 2, size - size // 2 - (size > 2), int(size > 2)])]
            found += [mb.split(dim, [1, 0, size - 1])]
        return found + [OWED] * (len(shape) < 4)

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
