"""A program lowered for one device. Python runs between its steps, never between its ops."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meta_backend.collectives.interface import Communicator
from meta_backend.device.backend import Backend, Context
from meta_backend.device.builder import Builder
from meta_backend.device.fusion import Projections, count_uses, fuse
from meta_backend.device.lower_matmul import lower_projections
from meta_backend.device.lower_ops import LOWERINGS, tensors_needed
from meta_backend.device.weights import Stored
from meta_backend.graph.dtypes import I32
from meta_backend.graph.ir import Node
from meta_backend.native import ggml
from meta_backend.native.ggml import gg
from meta_backend.sharding.program import Collective, Compute, Program, WeightKey


class Timing(NamedTuple):
    op: str
    detail: str
    start: float
    seconds: float
    flops: int


@dataclass(frozen=True)
class _Span:
    """The ggml nodes of one op, or one collective."""

    op: str
    detail: str
    nodes: range
    flops: int = 0
    collective: Collective | None = None


class Executable:
    def __init__(
        self, backend: Backend, program: Program, weights: Mapping[WeightKey, Stored], peers: Communicator | None
    ) -> None:
        self._program, self._peers = program, peers
        nodes = [node for step in program.steps if isinstance(step, Compute) for node in step.nodes]
        capacity = sum(map(tensors_needed, nodes)) + len(program.steps) + len(program.inputs) + len(program.weights)
        stored = {value: weights[key] for key, value in program.weights.items() if value.nbytes}
        self._builder = b = Builder(backend, stored, capacity + 1)
        self._graph_contexts: list[Context] = []

        for value in program.inputs.values():
            if value.nbytes:
                b.define(value, b.input(value.shape, value.dtype))
        kinds = {value: w.kernel.engine for value, w in stored.items() if w.kernel and w.kernel.engine}
        uses = count_uses(program)
        self._spans = [
            [self._lower(item) for item in fuse(step.nodes, kinds, uses)]
            if isinstance(step, Compute)
            else [self._reserve(step)]
            for step in program.steps
        ]
        for value in program.outputs.values():
            gg.set_output(ggml.view_source(b.tensors[value]) or b.tensors[value])
        b.place()
        self._arena_version = backend.arena_version
        self._steps = [self._runner(spans) for spans in self._spans]

    @property
    def is_stale(self) -> bool:
        return self._arena_version != self._builder.backend.arena_version

    def run(self, inputs: Mapping[str, np.ndarray], timings: list[Timing] | None = None) -> dict[int, np.ndarray]:
        """Given a list for `timings`, runs op by op and adds an entry for each."""
        b = self._builder
        fed = [(b.tensors[value], inputs[name]) for name, value in self._program.inputs.items() if value.nbytes]
        for tensor, data in fed + b.constants:
            data = np.ascontiguousarray(data)
            gg.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        if timings is None:
            for step in self._steps:
                step()
        else:
            for span, step in self._timed_steps:
                start = time.perf_counter()
                step()
                timings.append(Timing(span.op, span.detail, start, time.perf_counter() - start, span.flops))

        results = {}
        for index, value in self._program.outputs.items():
            results[index] = np.empty(value.shape, np.int32 if value.dtype == I32 else np.float32)
            gg.backend_tensor_get(b.tensors[value], results[index].ctypes.data, 0, value.nbytes)
        return results

    def _lower(self, item: Node | Projections) -> _Span:
        b, first = self._builder, self._builder.node_count()
        if isinstance(item, Projections):
            lower_projections(b, item)
        else:
            b.define(item.output, LOWERINGS[item.op](b, item))
        nodes = item.linears if isinstance(item, Projections) else (item,)
        op = nodes[0].op
        if (weight := b.weights.get(nodes[0].inputs[1]) if op == "linear" else None) and weight.kernel:
            op = f"linear {nodes[0].inputs[1].dtype} ({weight.kernel.name})"
        names = " + ".join(value.name for node in nodes for value in node.inputs if value in b.weights)
        return _Span(op, names, range(first, b.node_count()), sum(map(_flops, nodes)))

    def _reserve(self, step: Collective) -> _Span:
        b, result = self._builder, step.result
        sources = [b.tensors[step.source]] if step.source.nbytes else []
        b.define(result, b.placeholder(result.shape if result.nbytes else (1,), result.dtype, sources))
        return _Span(step.kind, step.label, range(0), collective=step)

    def _runner(self, spans: list[_Span]) -> Callable[[], None]:
        b = self._builder
        if step := spans[0].collective:
            assert self._peers
            source = gg.get_data(b.tensors[step.source]) if step.source.nbytes else 0
            return self._peers.prepare(step, source, gg.get_data(b.tensors[step.result]))
        nodes = [gg.graph_node(b.graph, index) for span in spans for index in span.nodes]
        self._graph_contexts.append(context := Context(0, [len(nodes)]))
        return functools.partial(b.backend.compute, context.graph(nodes))

    @functools.cached_property
    def _timed_steps(self) -> list[tuple[_Span, Callable[[], None]]]:
        return [(span, self._runner([span])) for spans in self._spans for span in spans]


def _flops(node: Node) -> int:
    if node.op == "linear":
        return 2 * math.prod(node.output.shape) * node.inputs[0].shape[-1]
    if node.op == "attention":
        return 4 * node.output.shape[1] * sum(length**2 for length in node.attrs["lengths"])
    return 0
