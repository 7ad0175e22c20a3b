"""A program lowered for one device. Python runs between its steps, never between its ops."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meta_backend.backends.backend import Backend, Context, Work
from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.lower_cpu import CpuLowering
from meta_backend.backends.cuda.cuda_backend import CudaBackend
from meta_backend.backends.cuda.lower_cuda import CudaLowering
from meta_backend.backends.ggml.lower_ggml_gpu import GgmlGpuLowering
from meta_backend.backends.ggml.lower_ops import tensors_needed
from meta_backend.backends.host_fallback import on_host
from meta_backend.backends.lifetimes import shared_homes
from meta_backend.backends.weights import Stored
from meta_backend.collectives.router import Router
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.flops import flops_of
from meta_backend.ir.graph import Node
from meta_backend.sharding.program import Collective, Compute, Program, WeightKey


class Timing(NamedTuple):
    op: str
    detail: str
    start: float
    seconds: float
    flops: int


class Reply(NamedTuple):
    results: dict[int, np.ndarray]
    """They lie in the backend's own memory: copy them before it runs again."""
    feed_seconds: float
    compute_seconds: float
    timings: list[Timing]
    """For each op, if the run was profiled."""
    waiting_seconds: float = 0.0
    """The part of `compute_seconds` that went on collectives."""
    arena_bytes: int = 0


@dataclass(frozen=True)
class _Span:
    """One op, as ggml nodes or as kernel launches, or one collective."""

    op: str
    detail: str
    nodes: Sequence[Pointer] = ()
    launches: Sequence[Callable[[], None]] = ()
    flops: int = 0
    collective: Collective | None = None
    on_host: Callable[[], None] | None = None


class Executable:
    """Lowers its program on first use, and again whenever the activations' memory has moved."""

    def __init__(
        self, backend: Backend, program: Program, weights: Mapping[WeightKey, Stored], peers: Router | None
    ) -> None:
        self._backend, self._lower = backend, functools.partial(_Lowered, backend, program, weights, peers)
        self._lowered: _Lowered | None = None
        self.comm_groups = program.comm_groups

    def run(self, inputs: Mapping[str, np.ndarray], profile: bool = False, outbox: np.ndarray | None = None) -> Reply:
        """Given an `outbox`, the results go there and not into the reply."""
        if self._lowered is None or self._lowered.arena_version != self._backend.arena_version:
            self._lowered = self._lower()
        return self._lowered.run(inputs, profile, outbox)


class _Lowered:
    def __init__(
        self, backend: Backend, program: Program, weights: Mapping[WeightKey, Stored], peers: Router | None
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
        lowering = _lowering(b, program)
        self._spans = [
            list(self._lower(lowering.lower(step.nodes))) if isinstance(step, Compute) else [self._reserve(step)]
            for step in program.steps
        ]
        for value in program.outputs.values():
            gg.set_output(ggml.view_source(b.tensors[value]) or b.tensors[value])
        for value, address in shared_homes(program, peers) if peers else ():
            b.pin(value, address)
        b.place()
        self.arena_version = backend.arena_version
        # A GPU records its work for replay, which cannot take in the host's.
        runs = [list(run) for spans in self._spans for _, run in itertools.groupby(spans, lambda span: span.on_host)]
        self._steps = [(self._runner(run), bool(run[0].collective)) for run in runs]

    def run(self, inputs: Mapping[str, np.ndarray], profile: bool, outbox: np.ndarray | None) -> Reply:
        b, timings, began = self._builder, [], time.perf_counter()
        fed = [(b.tensors[value], inputs[name]) for name, value in self._program.inputs.items() if value.nbytes]
        for tensor, data in fed + b.constants:
            data = np.ascontiguousarray(data)
            gg.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        fed_at, waited = time.perf_counter(), 0.0
        if profile:
            for span, step in self._timed_steps:
                start = time.perf_counter()
                step()
                b.backend.synchronize()
                timings.append(Timing(span.op, span.detail, start, time.perf_counter() - start, span.flops))
        else:
            for step, is_collective in self._steps:
                start = time.perf_counter()
                step()
                waited += (time.perf_counter() - start) * is_collective
        b.backend.synchronize()
        ended = time.perf_counter()

        if outbox is not None:
            b.backend.lock_pages(outbox)
        memory = b.backend.host_buffer(self._program.output_bytes) if outbox is None else outbox
        results = self._program.view_outputs(memory)
        for index, value in self._program.outputs.items():
            b.backend.read(b.tensors[value], results[index])
        return Reply(
            results if outbox is None else {}, fed_at - began, ended - fed_at, timings, waited, b.backend.arena_bytes()
        )

    def _lower(self, ops: Iterator[tuple[Node, ...]]) -> Iterator[_Span]:
        b, first = self._builder, self._builder.node_count()
        for nodes in ops:
            op = nodes[0].op
            if (weight := b.weights.get(nodes[0].inputs[1]) if op == "linear" else None) and weight.kernel:
                op = f"linear {nodes[0].inputs[1].dtype} ({weight.kernel.name})"
            names = " + ".join(value.name for node in nodes for value in node.inputs if value in b.weights)
            added = [] if b.launches else [gg.graph_node(b.graph, index) for index in range(first, b.node_count())]
            flops = sum(map(flops_of, nodes))
            if self._gpu_lacks(nodes[0], added):
                yield _Span(f"{op} on the CPU", names, flops=flops, on_host=on_host(b, nodes[0], Executable))
            else:
                yield _Span(op, names, added, b.launches, flops)
            first, b.launches = b.node_count(), []

    def _gpu_lacks(self, node: Node, ggml_nodes: Sequence[Pointer]) -> bool:
        b = self._builder
        weight_is_on_host = any(b.weights[v].backend is not b.backend for v in node.inputs if v in b.weights)
        return b.backend.host is not b.backend and (weight_is_on_host or not all(map(b.backend.supports, ggml_nodes)))

    def _reserve(self, step: Collective) -> _Span:
        b, result = self._builder, step.result
        sources = [b.tensors[step.source]] if step.source.nbytes else []
        b.define(result, b.placeholder(result.shape if result.nbytes else (1,), result.dtype, sources))
        return _Span(step.kind, step.label, collective=step)

    def _runner(self, spans: list[_Span]) -> Callable[[], None]:
        b = self._builder
        if step := spans[0].collective:
            assert self._peers
            return self._peers.prepare(
                step, b.tensors[step.source] if step.source.nbytes else None, b.tensors[step.result]
            )
        if spans[0].on_host:
            return spans[0].on_host
        work: list[Work] = []
        for outside_ggml, run in itertools.groupby(spans, lambda span: bool(span.launches)):
            if outside_ggml:
                work += [launch for span in run for launch in span.launches]
            elif nodes := [node for span in run for node in span.nodes]:
                self._graph_contexts.append(context := Context(0, [len(nodes)]))
                work.append(context.graph(nodes))
        return b.backend.runner(work)

    @functools.cached_property
    def _timed_steps(self) -> list[tuple[_Span, Callable[[], None]]]:
        return [(span, self._runner([span])) for spans in self._spans for span in spans]


def _lowering(builder: Builder, program: Program) -> CpuLowering | CudaLowering | GgmlGpuLowering:
    if isinstance(builder.backend, CudaBackend):
        return CudaLowering(builder, builder.backend, program)
    if isinstance(builder.backend, CpuBackend):
        return CpuLowering(builder, builder.backend, program)
    return GgmlGpuLowering(builder)
