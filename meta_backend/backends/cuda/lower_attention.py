"""A CUDA device's attention. cuDNN does the long and plain kind, and our flash kernels all others."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import numpy as np

from meta_backend.backends import jobs
from meta_backend.backends.cuda import cuda_kernels
from meta_backend.backends.cuda.attention_tiles import Tiles, choose_tiles
from meta_backend.backends.cuda.launching import CudaBuilder, launch, link, run_plan
from meta_backend.ir.dtypes import BF16
from meta_backend.ir.graph import Node
from meta_backend.ir.primitives import Attention

_TILE_QUERIES, _THREADS = 64, 128
# cuDNN compiles a kernel for each new length, which a short attention would never earn back.
_FEWEST_CUDNN_SCORES = 1 << 20
_FILES = ("ptx", "common", "attention")


class AttentionJob(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("query", "key", "value", "mask", "relative_bias")),
        *((name, c_void_p) for name in ("relative_keys", "relative_values", "out", "tiles")),
        ("mask_strides", c_int64 * 3),
        *((name, c_int) for name in ("n_tiles", "queries", "keys", "group", "width", "value_width")),
        *((name, c_int) for name in ("bias_reach", "embedding_reach", "before", "after")),
        *((name, c_float) for name in ("scale", "blind")),
    )


def bf16_module(tiles: Tiles, has_row_mask: bool) -> cuda_kernels.Module:
    defines = [f"{name.upper()}={size}" for name, size in tiles._asdict().items()]
    return cuda_kernels.Module((*_FILES, "attention_bf16"), (*defines, f"ROW_MASK={int(has_row_mask)}"))


def f32_module(columns: int, has_embeddings: bool) -> cuda_kernels.Module:
    return cuda_kernels.Module((*_FILES, "attention_f32"), (f"COLUMNS={columns}", f"EMBEDDINGS={int(has_embeddings)}"))


def attention(b: CudaBuilder, node: Node, op: Attention) -> None:
    if b.backend.architecture.has_bf16 and _suits_cudnn(node, op):
        shapes = tuple(value.shape for value in (*node.inputs, node.output))
        if plan := b.backend.cudnn.attention(shapes, op.scale):
            run_plan(b, node, plan)
            return
    batch, _, heads, value_width = node.output.shape
    if (key := ("tiles", op.spans, op.reach)) not in b.shared:
        b.shared[key] = b.constant(np.array(list(jobs.query_blocks(op, _TILE_QUERIES)), np.int32))
    query_tiles = sum(-(-span.queries // _TILE_QUERIES) for span in op.spans)
    job = AttentionJob(n_tiles=query_tiles, **jobs.attention_settings(node, op))
    link(b, job, node, ("query", "key", "value", *op.extras))
    b.link(job, "tiles", b.shared[key])
    if node.output.dtype is BF16:
        tiles = choose_tiles(job.width, value_width, b.backend.architecture.shared_bytes)
        columns, shared, module = tiles.columns, tiles.shared_bytes, bf16_module(tiles, job.mask_strides[2] > 0)
    else:
        columns, shared = 64 if value_width <= 64 else 128, 0
        module = f32_module(columns, "relative_keys" in op.extras)
    grid = batch * query_tiles, heads, -(-value_width // columns)
    launch(b, "attention", grid, [], job, threads=_THREADS, shared=shared, module=module)


def _suits_cudnn(node: Node, op: Attention) -> bool:
    queries, keys = (value.shape[1] for value in node.inputs[:2])
    sees_all = not op.causal and op.window is None and all(span.keys == keys for span in op.spans)
    return node.output.dtype is BF16 and sees_all and not op.extras and queries * keys >= _FEWEST_CUDNN_SCORES
