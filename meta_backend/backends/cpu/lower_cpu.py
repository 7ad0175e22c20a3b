"""Ops for a CPU device. Ours are ggml custom ops, so a whole step is one ggml graph."""

import ctypes
import math
from collections.abc import Iterator

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu import blas
from meta_backend.backends.cpu.cpu_backend import CpuBackend, engine_of
from meta_backend.backends.cpu.kernels import (
    ACTIVATIONS,
    RELUS,
    ActivationJob,
    AttentionJob,
    BlasJob,
    KeepNanJob,
    LookupJob,
    MatmulJob,
    NormJob,
    PackJob,
    RopeJob,
    library,
)
from meta_backend.backends.cpu.lower_conv import Convolution, fuse_convolutions, lower_convolution
from meta_backend.backends.cpu.lower_tensors import TENSOR_OPS
from meta_backend.backends.fusion import Projections, count_uses, fuse
from meta_backend.backends.ggml.lower_ops import GGML_OPS, NORMS, loses_nan
from meta_backend.backends.matmul_kernels import ON_CPU
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.head_ops import head_sizes
from meta_backend.sharding.program import Program

_BLAS_PANEL_ROWS = 512
_FLOAT_BYTES = 4
_ACTIVATIONS = ACTIVATIONS | RELUS


class CpuLowering:
    def __init__(self, builder: Builder, backend: CpuBackend, program: Program) -> None:
        self._b, self._backend, self._uses = builder, backend, count_uses(program)
        self._engines = {value: w.kernel.engine for value, w in builder.weights.items() if w.kernel and w.kernel.engine}

    def lower(self, nodes: list[Node]) -> Iterator[tuple[Node, ...]]:
        """Yields the nodes of each op after adding it."""
        for item in fuse_convolutions(fuse(nodes, self._engines, self._uses), self._uses):
            if isinstance(item, Convolution):
                lower_convolution(self._b, self._backend, item)
                yield (item.node,)
            elif isinstance(item, Projections):
                _projections(self._b, self._backend, item)
                yield item.linears
            else:
                self._b.define(item.output, self._single(item))
                yield (item,)

    def _single(self, node: Node) -> Pointer:
        if node.op == "attention":
            return _attention(self._b, self._backend, node)
        if node.op == "linear":
            stored = self._b.weights.get(node.inputs[1])
            # A weight that was computed, not stored, has no kernel chosen for it.
            if not (stored and stored.kernel) or stored.kernel.name in ("blas", ON_CPU):
                return _blas_linear(self._b, self._backend, node)
        return _OPS[node.op](self._b, node)


def _ggml_linear(b: Builder, node: Node) -> Pointer:
    product, (x, weight) = GGML_OPS["linear"](b, node), node.inputs
    if not loses_nan(b, node):
        return product
    job = KeepNanJob(tokens=math.prod(x.shape[:-1]), depth=x.shape[-1], rows=weight.shape[0])
    return b.native_in_place("keep_nan", job, product, x=b.tensors[x])


def _blas_linear(b: Builder, backend: CpuBackend, node: Node) -> Pointer:
    x, weight = node.inputs
    tokens, (rows, depth) = math.prod(x.shape[:-1]), weight.shape
    panel_rows = min(_BLAS_PANEL_ROWS, rows)
    job = BlasJob(blas.sgemm_address(), tokens=tokens, depth=depth, rows=rows, panel_rows=panel_rows)
    job.row_bytes = weight.dtype.nbytes((depth,))
    if weight.dtype != F32:
        job.to_float = ggml.to_float_function(weight.dtype.ggml_type)
    job.scratch = backend.scratch(panel_rows * depth * _FLOAT_BYTES if job.to_float else 0)
    return b.native("blas_matmul", job, node.output.shape, weight=b.tensors[weight], x=b.tensors[x])


def _projections(b: Builder, backend: CpuBackend, fused: Projections) -> None:
    """For weights in panels."""
    x, first_weight = fused.linears[0].inputs
    kernel = b.weights[first_weight].kernel
    engine = kernel and engine_of(kernel)
    assert engine
    job = MatmulJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1], n_parts=len(fused.linears))
    job.gate, job.scratch = fused.activation, backend.scratch(library().mb_matmul_scratch(engine))
    for part, node in zip(job.parts, fused.linears, strict=False):
        weight = node.inputs[1]
        part.panels, part.type, part.rows = b.weights[weight].address, weight.dtype.ggml_type, weight.shape[0]

    outputs = [fused.gated] if fused.gated else [node.output for node in fused.linears]
    sizes = [math.prod(output.shape) for output in outputs]
    joined = b.native("matmul", job, (sum(sizes),), packed=_packed(b, x, engine))
    for index, output in enumerate(outputs):
        piece = gg.view_1d(b.ctx, joined, sizes[index], sum(sizes[:index]) * _FLOAT_BYTES) if sizes[1:] else joined
        b.define(output, b.reshape(piece, output.shape))
        b.link(job.parts[index], "out", piece)


def _packed(b: Builder, x: Value, engine: Pointer) -> Pointer:
    """`x` in an engine's format, made once for all its users."""
    if (x, engine) not in b.shared:
        job = PackJob(engine, tokens=math.prod(x.shape[:-1]), depth=x.shape[-1])
        words = library().mb_packed_bytes(engine, job.tokens, job.depth) // _FLOAT_BYTES
        b.shared[x, engine] = b.native("pack", job, (words,), x=b.tensors[x])
    return b.shared[x, engine]


def _native(b: Builder, op: str, job: ctypes.Structure, node: Node, fields: str) -> Pointer:
    """`fields` names the job's field for each of the node's operands."""
    operands = {field: b.tensors[value] for field, value in zip(fields.split(), node.inputs, strict=False)}
    return b.native(op, job, node.output.shape, **operands)


def _embedding(b: Builder, node: Node) -> Pointer:
    (ids, table), (rows, width) = node.inputs, node.inputs[1].shape
    held = [edge for run in node.attrs.get("rows", [(0, rows)]) for edge in run]
    job = LookupJob(held=(ctypes.c_int64 * len(held))(*held), runs=len(held) // 2, count=math.prod(ids.shape))
    job.width, job.row_bytes = width, table.dtype.nbytes((width,))
    job.to_float = None if table.dtype == F32 else ggml.to_float_function(table.dtype.ggml_type)
    return _native(b, "lookup", job, node, "ids table")


def _rows(b: Builder, node: Node) -> Pointer:
    """A view, unless it is padded."""
    (x,), start, shape = node.inputs, node.attrs["start"], node.output.shape
    if start < 0 or node.attrs["stop"] > x.shape[0]:
        return GGML_OPS["rows"](b, node)
    return b.reshape(gg.view_1d(b.ctx, b.tensors[x], math.prod(shape), x.dtype.nbytes((start, *shape[1:]))), shape)


def _norm(b: Builder, node: Node) -> Pointer:
    (width,) = node.inputs[1].shape
    job = NormJob(rows=math.prod(node.output.shape) // width, width=width, eps=node.attrs["eps"])
    return _native(b, "norm", job, node, "x gain bias")


def _activation(b: Builder, node: Node) -> Pointer:
    job = ActivationJob(count=math.prod(node.output.shape), kind=_ACTIVATIONS[node.op])
    job.slope = node.attrs.get("slope", 0)
    return _native(b, "activation", job, node, "x")


def _rope(b: Builder, node: Node) -> Pointer:
    (rows, width), head_dim = node.output.shape, node.inputs[1].shape[1]
    job = RopeJob(rows=rows, width=width, head_dim=head_dim, adjacent=node.attrs["adjacent"])
    return _native(b, "rope", job, node, "x turns")


def _attention(b: Builder, backend: CpuBackend, node: Node) -> Pointer:
    lengths, reach = node.attrs["lengths"], node.inputs[3].shape[0] // 2
    job = AttentionJob(sequences=len(lengths), reach=reach, causal=node.attrs["causal"], scale=node.attrs["scale"])
    job.heads, job.head_dim, job.group = head_sizes(node)
    job.lengths, job.near = (ctypes.c_int64 * len(lengths))(*lengths), node.inputs[-1].shape[0] // 2
    job.scratch = backend.scratch(library().mb_attention_scratch(reach + 1, job.head_dim))
    return _native(b, "attention", job, node, "query key value bias key_mask near_keys near_values")


_OPS = GGML_OPS | TENSOR_OPS | dict.fromkeys(_ACTIVATIONS, _activation) | dict.fromkeys(NORMS, _norm)
_OPS |= {"embedding": _embedding, "linear": _ggml_linear, "rope": _rope, "rows": _rows}
