"""Three layers of matmul and GELU in plain ggml-python, split by a function that sees only shapes, against numpy."""

import argparse
import sys

import numpy as np
from report import compare, exit_status

import meta_backend as mb

LAYERS, WIDTH, HIDDEN, TOKENS = 3, 256, 1000, 128


def split_fn(tensor_info, n_devs):
    """Whichever axis has the hidden units."""
    if HIDDEN not in tensor_info.ne:
        return mb.SplitState(axis=10)
    sizes = [HIDDEN // n_devs + (device < HIDDEN % n_devs) for device in range(n_devs)]
    return mb.SplitState(axis=tensor_info.ne.index(HIDDEN), ne=sizes)


def build():
    """Nameless tensors with no memory."""
    import ggml  # only now: a CUDA build imports only after the package has loaded it

    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=1 << 20, mem_buffer=None, no_alloc=True))
    x = first = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, WIDTH, TOKENS)
    weights = []
    for _ in range(LAYERS):
        up = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, WIDTH, HIDDEN)
        down = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, HIDDEN, WIDTH)
        hidden = ggml.ggml_gelu(context, ggml.ggml_mul_mat(context, up, x))
        x = ggml.ggml_add(context, x, ggml.ggml_mul_mat(context, down, hidden))
        weights += [up, down]
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, x)
    return graph, weights, first, x


def in_numpy(weights, x):
    for up, down in zip(weights[::2], weights[1::2], strict=True):
        h = x @ up.T
        x = x + (h / 2 * (1 + np.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))) @ down.T
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="?", default="2xcpu", help="such as 8xcpu")
    rng = np.random.default_rng(0)
    data = [rng.standard_normal(shape, np.float32) / 20 for shape in [(HIDDEN, WIDTH), (WIDTH, HIDDEN)] * LAYERS]
    x = rng.standard_normal((TOKENS, WIDTH), np.float32)
    with mb.Mesh(parser.parse_args().devices) as mesh:
        graph, weights, first, last = build()
        run = mesh.compile_ggml(graph, split_fn)
        for weight, array in zip(weights, data, strict=True):
            run.set(weight, array)

        def sharded():
            run.set(first, x)
            run.compute()
            return run.get(last)

        label, flops = f"{LAYERS} layers on {len(mesh.devices)} devices", 4 * LAYERS * TOKENS * WIDTH * HIDDEN
        return exit_status([compare(label, flops, sharded, lambda: in_numpy(data, x))])


if __name__ == "__main__":
    sys.exit(main())
