"""One matmul through two real actors, under four splits, against plain ggml on one CPU.

It takes two GPUs if there are two. An argument such as cuda:0,cpu names other devices.
"""

import ctypes
import sys

import numpy as np

import meta_backend as mb
from meta_backend.backends.gpus import usable_gpus

# A weight of ne [32, 64] and an input of ne [32, 8]. NumPy lists the same sizes outermost first.
WEIGHT_SHAPE, INPUT_SHAPE = (64, 32), (8, 32)
MIRRORED = {"axis": 10, "ne": [], "n_segments": 1}
SPLITS = {
    "MIRRORED": MIRRORED,
    "split on axis 1": {"axis": 1, "ne": [32, 32], "n_segments": 1},
    "split on axis 0": {"axis": 0, "ne": [16, 16], "n_segments": 1},
    "uneven split on axis 1": {"axis": 1, "ne": [41, 23], "n_segments": 1},
}


def reference(weight, x):
    import ggml  # only now: a CUDA build imports only after the package has loaded it

    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=16 << 20, mem_buffer=None, no_alloc=False))
    operands = [ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, *array.shape[::-1]) for array in (weight, x)]
    for tensor, array in zip(operands, (weight, x), strict=True):
        ctypes.memmove(ggml.ggml_get_data(tensor), array.ctypes.data, array.nbytes)
    product = ggml.ggml_mul_mat(context, *operands)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, product)
    ggml.ggml_graph_compute_with_ctx(context, graph, 1)
    result = np.frombuffer(ctypes.string_at(ggml.ggml_get_data(product), ggml.ggml_nbytes(product)), np.float32)
    ggml.ggml_free(context)
    return result


def matmul(w, x):
    return mb.ops.linear(x, w["weight"])


def split_weight(state):
    return lambda tensor_info, n_devs: state if tensor_info.name == "weight" else MIRRORED


def main():
    rng = np.random.default_rng(42)
    weight, x = (rng.normal(0, 0.1, shape).astype(np.float32) for shape in (WEIGHT_SHAPE, INPUT_SHAPE))
    gpus = [gpu.name for gpu in usable_gpus()][:2]
    devices = sys.argv[1] if sys.argv[1:] else ",".join(gpus) if len(gpus) == 2 else None
    cpu, passed = reference(weight, x), True

    print(f"Meta devices: {devices or '2x CPU (degenerate, no 2nd GPU)'}")
    with mb.Mesh(devices or "2xcpu") as mesh:
        for label, state in SPLITS.items():
            meta = mesh.compile(matmul, {"weight": weight}, policy=split_weight(state))(x).ravel()
            print(f"{label}\n  out length: cpu={cpu.size} meta={meta.size}")
            if meta.size != cpu.size:
                passed = False
                continue
            correlation, difference = np.corrcoef(cpu, meta)[0, 1], np.abs(cpu - meta).max()
            print(f"  cor(cpu, meta) = {correlation:.6f} max|diff| = {difference:.3g}")
            passed = passed and correlation > 0.999 and difference < 1e-3
    print("RESULT: PASS" if passed else "RESULT: FAIL")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
