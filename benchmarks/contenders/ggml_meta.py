"""T5 on ggml's own meta backend, in one of two builds.

ggml-python's can split only the FFN. llama.cpp's is newer, has faster F32 kernels, and splits the heads
too. The shards of a CPU meta device run in turn, so each gets all the threads.
"""

import contextlib
import ctypes
import functools
from ctypes import c_bool, c_int64, c_void_p

import gguf
import numpy as np

from testbed.ggml_meta_backend import g, meta_backend_of

_MIRRORED, _NODES = 10, 8192
_AXES = {"attn_q": 1, "attn_k": 1, "attn_v": 1, "attn_o": 0, "ffn_gate": 1, "ffn_up": 1, "ffn_down": 0, "bias": 2}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_int64), ("buffer", c_void_p), ("no_alloc", c_bool))


def _context():
    return g("init", _InitParams(_NODES * 1024, None, True))


def _buckets(tokens):
    offset = np.arange(tokens) - np.arange(tokens)[:, None]
    far = np.minimum(8 + np.log2(np.maximum(abs(offset), 8) / 8) * 2 + 1e-9, 15).astype(int)
    return (offset > 0) * 16 + np.where(abs(offset) < 8, abs(offset), far)


class _Model:
    def __init__(self, path, backend, devices, axes, splits):
        self.backend, self.devices, self.axes, self.splits = backend, devices, axes, splits
        tensors = {t.name.removesuffix(".weight"): t for t in gguf.GGUFReader(path).tensors if t.name[:4] != "dec."}
        table = tensors.pop("enc.blk.0.attn_rel_b")
        self.table = gguf.dequantize(table.data, table.tensor_type)
        self.layers = sum(name.endswith("attn_q") for name in tensors)
        self.w = self._upload({name: (int(t.tensor_type), t.shape.tolist(), t.data) for name, t in tensors.items()})
        self.width = int(tensors["token_embd"].shape[0])

    def _upload(self, described):
        context, made = _context(), {}
        for name, (kind, ne, _) in described.items():
            made[name] = g("new_tensor_4d", context, kind, *[*ne, 1, 1, 1][:4])
            if (axis := self.axes.get(name.split(".")[-1])) is not None:
                self.splits[made[name]] = (axis, [ne[axis] // self.devices] * self.devices)
        g("backend_alloc_ctx_tensors", context, self.backend)
        for name, (_, _, data) in described.items():
            g("backend_tensor_set", made[name], data.ctypes.data, 0, data.nbytes)
        return made

    def build(self, tokens):
        heads, context = self.table.shape[1], _context()
        bias = np.ascontiguousarray(self.table[_buckets(tokens)].transpose(2, 0, 1), np.float32)
        fed = self._upload({"ids": (26, [tokens], np.zeros(tokens, np.int32)), "bias": (0, bias.shape[::-1], bias)})

        def op(name, *arguments):
            return g(name, context, *arguments)

        def by_head(weight, x):
            return op("permute", op("reshape_3d", op("mul_mat", weight, x), 64, heads, tokens), 0, 2, 1, 3)

        x = op("get_rows", self.w["token_embd"], fed["ids"])
        for layer in range(self.layers):
            w = {name.split(".")[-1]: t for name, t in self.w.items() if name.startswith(f"enc.blk.{layer}.")}
            h = op("mul", op("rms_norm", x, 1e-6), w["attn_norm"])
            q, k, v = (by_head(w[f"attn_{part}"], h) for part in "qkv")
            weights = op("soft_max", op("add", op("mul_mat", k, q), fed["bias"]))
            h = op("cont", op("permute", op("mul_mat", op("cont", op("transpose", v)), weights), 0, 2, 1, 3))
            x = op("add", x, op("mul_mat", w["attn_o"], op("reshape_2d", h, 64 * heads, tokens)))
            h = op("mul", op("rms_norm", x, 1e-6), w["ffn_norm"])
            h = op("geglu_split", op("mul_mat", w["ffn_gate"], h), op("mul_mat", w["ffn_up"], h))
            x = op("add", x, op("mul_mat", w["ffn_down"], h))
        x = op("mul", op("rms_norm", x, 1e-6), self.w["enc.output_norm"])
        graph = op("new_graph_custom", _NODES, 0)
        g("build_forward_expand", graph, x)
        g("gallocr_alloc_graph", g("gallocr_new", g("backend_get_default_buffer_type", self.backend)), graph)
        return fed["ids"], graph, x


@contextlib.contextmanager
def load(path, threads, devices, package):
    axes = {name: axis for name, axis in _AXES.items() if package == "llama_cpp" or name.startswith("ffn")}
    splits = {}

    def encode(batch):
        (ids, graph, result), states = built(batch.shape[1]), np.empty((*batch.shape, model.width), np.float32)
        for row, into in zip(batch.astype(np.int32), states, strict=True):
            g("backend_tensor_set", ids, row.ctypes.data, 0, row.nbytes)
            g("backend_graph_compute", model.backend, graph)
            g("backend_tensor_get", result, into.ctypes.data, 0, into.nbytes)
        return states

    with meta_backend_of(package, devices, threads, lambda tensor: splits.get(tensor, (_MIRRORED, []))) as (_, backend):
        model = _Model(path, backend, devices, axes, splits)
        built = functools.cache(model.build)
        yield encode
