"""Ops for a CUDA device.

ggml keeps every activation in F32 and converts around each 16-bit matmul. Here a tensor that only BF16
kernels read is written in BF16 to begin with. The residual stream, norms, softmax and sums stay F32.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu.kernels import ACTIVATIONS, RELUS
from meta_backend.backends.cpu.lower_conv import Convolution, fuse_convolutions
from meta_backend.backends.cuda import cuda_conv, cuda_kernels
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.cuda.lower_cuda_tensors import TENSOR_OPS, lower_tensor_op
from meta_backend.backends.fusion import Projections, count_uses, fuse
from meta_backend.backends.ggml.lower_ops import GGML_OPS, NORMS, loses_nan
from meta_backend.backends.patches import without_conv2d
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import BF16, F32, DType
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.head_ops import head_sizes
from meta_backend.sharding.program import Compute, Program

_THREADS = 256
_ACTIVATIONS = ACTIVATIONS | {"relu": RELUS["relu"]}
_FLASH_HEAD_DIMS, _LARGEST_HEAD_DIM = (64, 128), 256
# Past this many tokens, decoding a weight once for cuBLAS beats decoding it for every 128 tokens.
_MOST_FUSED_TOKENS = 640


class _Tensor(int):
    """Marks a kernel argument as a ggml tensor, whose address is known only once the graph is placed."""


class CudaLowering:
    def __init__(self, builder: Builder, backend: CudaBackend, program: Program) -> None:
        self._b, self._backend, self._uses = builder, backend, count_uses(program)
        self._narrow: dict[Value, Pointer] = {}
        nodes = [node for step in program.steps if isinstance(step, Compute) for node in step.nodes]
        to_bf16 = {node.inputs[0] for node in nodes if self._mode(node) == "bf16"}
        self._flash = {
            node
            for node in nodes
            if node.op == "attention" and head_sizes(node)[1] in _FLASH_HEAD_DIMS and node.output in to_bf16
        }
        self._narrow_uses: dict[Value, int] = defaultdict(int)
        for node in nodes:
            for value in node.inputs[: 3 if node in self._flash else self._mode(node) == "bf16"]:
                self._narrow_uses[value] += 1

    def lower(self, nodes: list[Node]) -> Iterator[tuple[Node, ...]]:
        """Yields the nodes of each op after adding it."""
        nodes = list(without_conv2d(nodes))
        kinds = {node.inputs[1]: mode for node in nodes if (mode := self._mode(node))}
        items = list(fuse_convolutions(fuse(nodes, kinds, self._uses), self._uses))
        for before, item, after in zip([None, *items], items, [*items[1:], None], strict=False):
            if isinstance(item, Projections):
                self._projections(item)
                yield item.linears
                continue
            if isinstance(item, Convolution):
                self._convolution(item)
                yield (item.node,)
                continue
            if _is_residual(item, after):
                continue
            if item.op in NORMS:
                self._norm(item, before if isinstance(before, Node) and _is_residual(before, item) else None)
            elif item.op == "attention":
                self._attention(item)
            elif item.op == "embedding":
                self._embedding(item)
            elif item.op in ("snake", "leaky_relu"):
                self._signal_activation(item)
            elif item.op in TENSOR_OPS:
                lower_tensor_op(self._b, self._backend, item)
            elif item.op == "rope":
                self._rope(item)
            elif item.op in _ACTIVATIONS:
                self._activation(_ACTIVATIONS[item.op], item.output, [self._b.tensors[item.inputs[0]]], F32)
            else:
                self._b.define(item.output, GGML_OPS[item.op](self._b, item))
            yield (item,)
            if item.op == "linear" and loses_nan(self._b, item):
                yield (self._keep_nan(item),)

    def _mode(self, node: Node) -> str | None:
        """How cuBLAS is to do a matmul. None for other ops, and for matmuls that ggml does."""
        if node.op != "linear":
            return None
        stored = self._b.weights.get(node.inputs[1])
        return stored.kernel.cublas if stored and stored.kernel else "f32"

    def _result(self, value: Value, after: list[Pointer], dtype: DType) -> Pointer:
        tensor = self._b.placeholder(value.shape, dtype, after)
        (self._narrow if dtype == BF16 else self._b.tensors)[value] = tensor
        return tensor

    def _best_type(self, value: Value) -> DType:
        return BF16 if self._narrow_uses[value] == self._uses[value] else F32

    def _operand(self, value: Value, dtype: DType) -> Pointer:
        """`value` in `dtype`, converted at most once."""
        forms, other = (self._narrow, self._b.tensors) if dtype == BF16 else (self._b.tensors, self._narrow)
        if value not in forms:
            source, count = other[value], math.prod(value.shape)
            target, stored = self._result(value, [source], dtype), F32 if dtype == BF16 else BF16
            self._b.launches.append(
                lambda: self._backend.convert(gg.get_data(source), stored, gg.get_data(target), dtype, count)
            )
        return forms[value]

    def _launch(self, name: str, grid: tuple[int, int], threads: int, *arguments: float, shared: int = 0) -> None:
        def launch() -> None:
            values = (gg.get_data(int(a)) if isinstance(a, _Tensor) else a for a in arguments)
            cuda_kernels.launch(name, grid, threads, stream, *values, shared=shared)

        stream = self._backend.stream
        self._b.launches.append(launch)

    def _projections(self, fused: Projections) -> None:
        dtype = BF16 if self._mode(fused.linears[0]) == "bf16" else F32
        # The gate's factors are narrowed only if its result is.
        gate_type = fused.gated and (self._best_type(fused.gated) if dtype == BF16 else F32)
        x = self._operand(fused.linears[0].inputs[0], dtype)
        if all(map(self._decodes_on_the_way, fused.linears)):
            if not fused.gated:
                for _, alike in itertools.groupby(fused.linears, lambda node: node.inputs[1].dtype):
                    self._quantized_matmul(Projections(tuple(alike)), x)
                return
            if len({node.inputs[1].dtype for node in fused.linears}) == 1:
                return self._quantized_matmul(fused, x)
        results = [self._matmul(node, x, dtype, gate_type or self._best_type(node.output)) for node in fused.linears]
        if fused.gated and gate_type:
            self._activation(fused.activation, fused.gated, results, gate_type)

    def _decodes_on_the_way(self, linear: Node) -> bool:
        weight, stored = linear.inputs[1], self._b.weights.get(linear.inputs[1])
        return (
            bool(stored and stored.kernel and stored.kernel.fused)
            and math.prod(linear.output.shape[:-1]) <= _MOST_FUSED_TOKENS
            and weight.shape[1] % cuda_kernels.MATMUL_DEPTH_STEP == 0
            and weight.dtype.nbytes(weight.shape[1:]) % cuda_kernels.MATMUL_ROW_ALIGNMENT == 0
        )

    def _quantized_matmul(self, fused: Projections, x: Pointer) -> None:
        (*batch, depth), dtype = fused.linears[0].inputs[0].shape, fused.linears[0].inputs[1].dtype
        weights, stream = [self._b.tensors[node.inputs[1]] for node in fused.linears], self._backend.stream
        values = [fused.gated] if fused.gated else [node.output for node in fused.linears]
        outs: list[Pointer] = []
        for value in values:  # each names those before, which are written at the same time
            outs.append(self._result(value, [x, *outs], self._best_type(value)))
        parts = [
            (weight, value.shape[-1], out, self._best_type(value) == BF16)
            for weight, value, out in zip(weights, itertools.cycle(values), itertools.cycle(outs))
        ]

        def launch() -> None:
            placed = [cuda_kernels.MatmulPart(gg.get_data(w), rows, gg.get_data(out), n) for w, rows, out, n in parts]
            operand = (gg.get_data(x), math.prod(batch), depth)
            cuda_kernels.quantized_matmul(
                stream, dtype.name, dtype.nbytes((depth,)), *operand, placed, fused.activation
            )

        self._b.launches.append(launch)

    def _matmul(self, node: Node, x: Pointer, operands: DType, wanted: DType) -> Pointer:
        backend, mode, stored = self._backend, self._mode(node), node.inputs[1]
        weight, result = self._b.tensors[stored], wanted if operands == BF16 else F32
        out, sizes = self._result(node.output, [x, weight], result), (math.prod(node.output.shape[:-1]), *stored.shape)
        if stored.dtype != operands:
            backend.reserve_decoding(operands.nbytes(stored.shape))
        assert mode
        self._b.launches.append(
            lambda: backend.matmul(
                mode, gg.get_data(weight), stored.dtype, gg.get_data(x), operands, gg.get_data(out), result, *sizes
            )
        )
        return out

    def _keep_nan(self, linear: Node) -> Node:
        """After a matmul of ggml's, and in place. It is an op of its own, because it runs outside ggml."""
        x, weight = linear.inputs
        tensors = [self._b.tensors[x], self._b.tensors[linear.output]]
        self._b.placeholder((1,), F32, tensors)  # keeps both alive until the kernel has run
        grid = (math.prod(x.shape[:-1]), 1)
        self._launch("keep_nan", grid, _THREADS, *map(_Tensor, tensors), x.shape[-1], weight.shape[0])
        return Node("keep_nan", (x,), linear.output)

    def _activation(self, kind: int, value: Value, operands: list[Pointer], given: DType) -> None:
        dtype, count = self._best_type(value), math.prod(value.shape)
        out, up = _Tensor(self._result(value, operands, dtype)), _Tensor(operands[1]) if operands[1:] else 0
        grid = (-(-count // (8 * _THREADS)), 1)
        self._launch(
            "activation", grid, _THREADS, kind, _Tensor(operands[0]), up, given == BF16, out, dtype == BF16, count
        )

    def _norm(self, node: Node, addition: Node | None) -> None:
        tensors, dtype, (width,) = self._b.tensors, self._best_type(node.output), node.inputs[1].shape
        terms = [tensors[value] for value in (addition.inputs if addition else node.inputs[:1])]
        if addition:
            terms.append(self._result(addition.output, terms, F32))
        factors = [tensors[value] for value in node.inputs[1:]]
        out = _Tensor(self._result(node.output, [*terms, *factors], dtype))
        operands = [*[*map(_Tensor, terms), 0, 0][:3], *[*map(_Tensor, factors), 0][:2], out]
        grid, threads = (math.prod(node.output.shape) // width, 1), min(32 * -(-width // (8 * 32)), 512)
        self._launch("normalise", grid, threads, *operands, dtype == BF16, width, node.attrs["eps"])

    def _rope(self, node: Node) -> None:
        operands, dtype = [self._b.tensors[value] for value in node.inputs], self._best_type(node.output)
        operands.append(self._result(node.output, operands, dtype))
        (rows, width), head_dim = node.output.shape, node.inputs[1].shape[1]
        sizes = (dtype == BF16, width, head_dim, node.attrs["adjacent"])
        self._launch("rope", (rows, 1), _THREADS, *map(_Tensor, operands), *sizes)

    def _convolution(self, fused: Convolution) -> None:
        job, operands = cuda_conv.Job(**fused.settings()), {"weights": fused.node.inputs[1], **fused.operands()}
        tensors = {field: self._b.tensors[value] for field, value in operands.items()}
        tensors["out"] = self._result(fused.result, list(tensors.values()), F32)
        for field, tensor in tensors.items():
            self._b.link(job, field, tensor)
        self._b.launches.append(
            functools.partial(cuda_conv.launch, job, cuda_conv.best_tile(job), self._backend.stream)
        )

    def _signal_activation(self, node: Node) -> None:
        operands, count = [self._b.tensors[value] for value in node.inputs], math.prod(node.output.shape)
        tensors = [*[*map(_Tensor, operands), 0, 0][:3], _Tensor(self._result(node.output, operands, F32))]
        sizes = (node.output.shape[-1], count, float(node.attrs.get("slope", 0)))
        self._launch("signal_activation", (-(-count // _THREADS), 1), _THREADS, *tensors, *sizes)

    def _embedding(self, node: Node) -> None:
        (ids, table), stored = (self._b.tensors[value] for value in node.inputs), node.inputs[1]
        out, held = self._result(node.output, [ids, table], F32), 0
        for start, stop in node.attrs.get("rows", [(0, stored.shape[0])]):
            arguments = (_Tensor(ids), _Tensor(table), stored.dtype.ggml_type, _Tensor(out), stored.shape[1])
            self._launch("lookup", (math.prod(node.inputs[0].shape), 1), 128, *arguments, start, stop, held, held == 0)
            held += stop - start

    def _attention(self, node: Node) -> None:
        heads, head_dim, group = head_sizes(node)
        if head_dim > _LARGEST_HEAD_DIM:
            raise DeviceError(f"heads of {head_dim} are wider than the {_LARGEST_HEAD_DIM} that GPUs take; use CPUs")
        dtype, queries, threads = (BF16, 64, 128) if node in self._flash else (F32, 8, 256)
        lengths, reach = node.attrs["lengths"], node.inputs[3].shape[0] // 2
        starts = itertools.accumulate(lengths, initial=0)
        tiles = [
            (at, size, first) for size, at in zip(lengths, starts, strict=False) for first in range(0, size, queries)
        ]
        if (key := ("tiles", lengths, queries)) not in self._b.shared:
            self._b.shared[key] = self._b.constant(np.array(tiles, np.int32))
        operands = [self._operand(value, dtype) for value in node.inputs[:3]]
        operands += [self._b.tensors[value] for value in node.inputs[3:5]]
        near = [_Tensor(self._b.tensors[value]) for value in node.inputs[5:]]
        operands += [self._result(node.output, [*operands, *near, self._b.shared[key]], dtype), self._b.shared[key]]
        sizes = (head_dim, group, node.attrs["causal"], reach, float(node.attrs["scale"]))
        nearby = () if dtype == BF16 else (*near, node.inputs[5].shape[0] // 2) if near else (0, 0, 0)
        # Flash attention holds two tiles of keys and two of values, with padded rows.
        name, shared = (
            (f"flash_{head_dim}", BF16.nbytes((4, 64, head_dim + 8))) if dtype == BF16 else ("attention_f32", 0)
        )
        self._launch(name, (len(tiles), heads), threads, *map(_Tensor, operands), *sizes, *nearby, shared=shared)
        if self._best_type(node.output) == F32:
            self._operand(node.output, F32)


def _is_residual(item: Node, after: object) -> bool:
    """An addition that the norm right after it can do on the way."""
    return (
        item.op == "add"
        and item.inputs[0].shape == item.inputs[1].shape
        and isinstance(after, Node)
        and after.op in NORMS
        and after.inputs[0] is item.output
        and item.output not in after.inputs[1:]
    )
