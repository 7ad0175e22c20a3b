"""Graphs in plain ggml-python, which ggml itself computes for reference."""

import ctypes

import numpy as np

from meta_backend.compat.ggml import _binding

ggml = _binding()  # a CUDA build imports only through the package
F32, F16, I32, Q8_0 = ggml.GGML_TYPE_F32, ggml.GGML_TYPE_F16, ggml.GGML_TYPE_I32, ggml.GGML_TYPE_Q8_0
NUMPY_TYPES = {F32: np.float32, F16: np.float16, I32: np.int32}


class Builder:
    """`g.add(a, b)` is `ggml_add(context, a, b)`."""

    def __init__(self, allocate=True):
        self.context = ggml.ggml_init(ggml.ggml_init_params(32 << 20, None, not allocate))
        self.rng, self.data = np.random.default_rng(0), []

    def __getattr__(self, name):
        return lambda *arguments: getattr(ggml, f"ggml_{name}")(self.context, *arguments)

    def __del__(self):
        ggml.ggml_free(self.context)

    def leaf(self, *ne, kind=F32, data=None, scale=1.0):
        """Multiples of 1/16, which rounding to F16 leaves as they are."""
        data = (self.rng.normal(0, 16, ne[::-1]).round() / 16 * scale if data is None else np.array(data)).astype(
            NUMPY_TYPES[kind]
        )
        tensor = self.new_tensor_4d(kind, *[*ne, 1, 1, 1][:4])
        if ggml.ggml_get_data(tensor):
            write(tensor, data)
        self.data.append((tensor, data))
        return tensor

    def graph(self, *results):
        graph = self.new_graph()
        for result in results:
            ggml.ggml_build_forward_expand(graph, result)
        return graph

    def computed(self, graph, result):
        ggml.ggml_graph_compute_with_ctx(self.context, graph, 1)
        return read(result)


def write(tensor, data):
    ctypes.memmove(ggml.ggml_get_data(tensor), data.ctypes.data, data.nbytes)


def read(tensor):
    t, raw = tensor.contents, ctypes.string_at(ggml.ggml_get_data(tensor), ggml.ggml_nbytes(tensor))
    return np.ndarray(t.ne[::-1], NUMPY_TYPES[t.type], raw, strides=t.nb[::-1])


def transformer_layer(g, tokens=10, width=48, heads=6):
    """As vision and speech encoders write it: one matrix for Q, K and V, and views into its result."""
    x = g.get_rows(g.leaf(width, 20), g.leaf(tokens, kind=I32, data=np.arange(tokens) * 7 % 20))
    h = g.add(g.mul(g.norm(x, 1e-5), g.leaf(width)), g.leaf(width))
    qkv, size = g.mul_mat(g.leaf(width, 3 * width, scale=1 / 8), h), width // heads
    q, k, v = (g.view_3d(qkv, size, heads, tokens, 4 * size, 12 * width, 4 * width * part) for part in range(3))
    positions = g.leaf(tokens, kind=I32, data=np.arange(tokens))
    q, k = (g.permute(g.rope(each, positions, size, 2), 0, 2, 1, 3) for each in (q, k))
    weights = g.soft_max_inplace(g.diag_mask_inf_inplace(g.scale_inplace(g.mul_mat(k, q), size**-0.5), 0))
    mixed = g.permute(g.mul_mat(g.cont(g.permute(v, 1, 2, 0, 3)), weights), 0, 2, 1, 3)
    x = g.add(x, g.mul_mat(g.leaf(width, width, scale=1 / 8), g.cpy(mixed, g.new_tensor_2d(F32, width, tokens))))
    h = g.gelu_erf(g.mul_mat(g.leaf(width, 64, scale=1 / 8), g.rms_norm(x, 1e-6)))
    return g.add_inplace(x, g.mul_mat(g.leaf(64, width, scale=1 / 8), h))


def convolutional_encoder(g):
    x = g.relu(
        g.add(g.conv_2d(g.leaf(3, 3, 3, 8, scale=1 / 4), g.leaf(20, 24, 3, 2), 1, 2, 1, 1, 1, 1), g.leaf(1, 1, 8))
    )
    x = g.silu(g.group_norm(g.pool_2d(x, ggml.GGML_OP_POOL_MAX, 2, 2, 2, 2, 0, 0), 4, 1e-5))
    return g.conv_2d_direct(g.leaf(3, 3, 8, 4, scale=1 / 8), g.upscale(x, 2, 0), 1, 1, 1, 1, 1, 1)


def overwritten_in_part(g):
    whole = g.scale(g.leaf(6, 4), 2.0)
    part = g.cpy(g.leaf(2, 3), g.view_2d(whole, 2, 3, 24, 28))
    return g.add(whole, g.sqr(g.view_2d(part, 2, 1, 24, 0)))


def _unary(name):
    return lambda g: getattr(g, name)(g.leaf(6, 5, 2))


_UNARY = "abs neg step sgn tanh elu relu sigmoid silu gelu_erf hardswish hardsigmoid exp softplus floor sqr sin cos"
_UNARY += " sum sum_rows mean soft_max cumsum dup reglu swiglu geglu_erf swiglu_swapped"
GRAPHS = {name: _unary(name) for name in _UNARY.split()}
GRAPHS |= {
    "transformer": transformer_layer,
    "convolutional": convolutional_encoder,
    "copy into a view": overwritten_in_part,
    "repeating operands": lambda g: g.div(g.sub(g.leaf(6, 4, 2), g.leaf(3, 2)), g.exp(g.leaf(1, 4))),
    "sqrt and log": lambda g: g.log(g.sqrt(g.scale_bias(g.sqr(g.leaf(6, 5)), 2.0, 1.0))),
    "clamp changes its operand": lambda g: g.add(g.clamp(x := g.neg(g.leaf(6, 5)), -0.5, 0.25), x),
    "leaky_relu": lambda g: g.leaky_relu(g.leaky_relu(g.leaf(6, 5), 0.1, False), 3.0, True),
    "repeat": lambda g: g.repeat(g.leaf(3, 2), g.leaf(6, 4, 2)),
    "concat": lambda g: g.concat(g.leaf(6, 5, 2), g.leaf(6, 1, 2), 1),
    "swiglu_split": lambda g: g.swiglu_split(g.leaf(6, 5), g.leaf(6, 5)),
    "grouped matmul": lambda g: g.mul_mat(g.leaf(6, 5, 2), g.leaf(6, 3, 4, 2)),
    "F16 weight": lambda g: g.mul_mat(g.leaf(32, 5, kind=F16), g.leaf(32, 3)),
    "view of a weight": lambda g: g.mul_mat(g.view_2d(g.leaf(8, 6), 8, 3, 32, 64), g.leaf(8, 3)),
    "overlapping view": lambda g: g.neg(g.view_2d(g.leaf(23), 5, 4, 12, 8)),
    "a view as the result": lambda g: g.transpose(g.view_2d(g.neg(g.leaf(6, 5)), 4, 3, 24, 28)),
    "masked soft_max": lambda g: g.soft_max_ext(g.leaf(6, 5, 4), g.leaf(6, 8, 2, kind=F16), 0.5, 0.0),
    "ALiBi": lambda g: g.soft_max_ext(g.leaf(6, 5, 4), g.leaf(6, 5), 0.5, 8.0),
    "flash attention": lambda g: g.flash_attn_ext(
        g.leaf(64, 3, 4), g.leaf(64, 5, 2), g.leaf(64, 5, 2), g.leaf(5, 8, kind=F16), 0.125, 0.0, 0.0
    ),
    "conv_1d": lambda g: g.conv_1d(g.leaf(3, 4, 5, kind=F16), g.leaf(17, 4), 2, 1, 2),
    "conv_2d_dw": lambda g: g.conv_2d_dw(g.leaf(3, 3, 1, 4, kind=F16), g.leaf(7, 6, 4), 1, 1, 1, 1, 1, 1),
    "conv_2d_dw_direct": lambda g: g.conv_2d_dw_direct(g.leaf(3, 3, 1, 4), g.leaf(7, 6, 4, 2), 2, 1, 1, 1, 1, 1),
    "conv_transpose_1d": lambda g: g.conv_transpose_1d(g.leaf(4, 3, 2), g.leaf(7, 2), 2, 0, 1),
    "im2col alone": lambda g: g.im2col(g.leaf(2, 2, 3, 1, kind=F16), g.leaf(5, 4, 3), 1, 1, 0, 0, 1, 1, True, F16),
    "average pool": lambda g: g.pool_2d(g.leaf(7, 6, 2), ggml.GGML_OP_POOL_AVG, 3, 2, 2, 1, 1, 0),
    "bilinear": lambda g: g.upscale(g.leaf(5, 4, 2), 3, 1),
    "pad": lambda g: g.pad_reflect_1d(g.pad(g.leaf(5, 4), 1, 2, 1, 0), 2, 1),
    "uneven group_norm": lambda g: g.group_norm(g.leaf(3, 4, 5), 2, 1e-5),
    "acc in place": lambda g: g.acc_inplace(g.neg(g.leaf(6, 5)), g.leaf(2, 3), 24, 120, 120, 28),
    "sorted rows": lambda g: g.get_rows(g.leaf(4, 6), g.argsort(g.leaf(6, data=[3, 1, 2, 0, 5, 4]), 0)),
    "casts": lambda g: g.cast(g.scale(g.cast(g.leaf(6, kind=I32, data=np.arange(6)), F32), 3.0), I32),
}


def any_split(seed):
    rng = np.random.default_rng(seed)

    def split_fn(info, devices):
        axis = int(rng.choice([10, *(axis for axis, size in enumerate(info.ne) if size > 1)]))
        return {"axis": axis, "ne": rng.multinomial(info.ne[axis % 10], np.ones(devices) / devices).tolist()}

    return split_fn


def check_graph(mesh, name, policy):
    g = Builder()
    result = GRAPHS[name](g)
    graph = g.graph(result)
    run = mesh.compile_ggml(graph, policy, precision="exact")
    run.compute()
    for tensor, data in g.data:
        write(tensor, data)
    expected, found = g.computed(graph, result), run.get(result)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=2e-5, atol=2e-5, err_msg=name)
    return run
