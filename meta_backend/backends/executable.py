"""A program lowered for one device. Python runs between its steps, never between its ops."""

import contextlib
import dataclasses
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.backends.across_steps import across_steps
from meta_backend.backends.backend import Backend, Context, Work
from meta_backend.backends.builder import Builder
from meta_backend.backends.ggml.common import tensors_needed
from meta_backend.backends.host_fallback import on_host
from meta_backend.backends.lifetimes import shared_homes
from meta_backend.backends.lowering import Kernels, Lowering
from meta_backend.backends.transfers import Destinations
from meta_backend.backends.weights import Stored
from meta_backend.collectives.interface import AsyncCollective
from meta_backend.collectives.router import Router
from meta_backend.compat import ggml
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.ir.blocks import Block, Substitution, as_blocks
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Graph, Node, Role, Value
from meta_backend.ir.primitives.fused import MixedPrecision
from meta_backend.sharding.overlap import Scheduled, Start, Wait, overlapped
from meta_backend.sharding.program import Collective, Compute, Program, WeightKey

# Each call of ggml's releases the GIL, so devices that are threads of one process lower faster in turn than together.
_ONE_AT_A_TIME = threading.Lock()
# A child must not inherit the lock from a thread that it lacks.
os.register_at_fork(
    before=_ONE_AT_A_TIME.acquire, after_in_parent=_ONE_AT_A_TIME.release, after_in_child=_ONE_AT_A_TIME.release
)

Inputs = Mapping[str, np.ndarray | Stored | DeviceArray]
"""Each is in host memory, or on the device already."""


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


class _Span(NamedTuple):
    """One op, as ggml nodes and then kernel launches, or one collective, or either half of one."""

    step: Node | Collective | Start | Wait
    nodes: Sequence[Pointer] = ()
    launches: Sequence[Callable[[], None]] = ()
    on_host: Callable[[], None] | None = None

    @property
    def is_idle(self) -> bool:
        return isinstance(self.step, Node) and not (self.nodes or self.launches or self.on_host)


class Executable:
    """Lowers its program on first use, and again whenever the activations' memory has moved."""

    def __init__(
        self, backend: Backend, program: Program, weights: Mapping[WeightKey, Stored], peers: Router | None
    ) -> None:
        stored = {value: weights[key] for key, value in program.weights.items() if value.nbytes}
        kernels = {value: weight.kernel for value, weight in stored.items() if weight.kernel}
        self._backend = backend
        program = prepared(program, backend.lowering, kernels)
        backend.lay_out(program, stored)
        self._lower = functools.partial(_Lowered, backend, program, stored, peers)
        self._lowered: _Lowered | None = None
        self.comm_groups, self.outputs = program.comm_groups, program.outputs

    def run(self, inputs: Inputs, profile: bool = False, outbox: np.ndarray | Destinations | None = None) -> Reply:
        """Given an `outbox`, the results go there and not into the reply."""
        if self._lowered is None or self._lowered.arena_version != self._backend.arena_version:
            self._lowered = self._lower()
        return self._lowered.run(inputs, profile, outbox)


def prepared(program: Program, lowering: Lowering, kernels: Kernels) -> Program:
    """The program after a backend's passes. Each compute step is a graph whose outputs are what later steps read.

    The passes see one step of each kind, and the others get copies.
    """
    program = functools.reduce(across_steps, lowering.program_passes, program)
    runs = [step.nodes for step in program.steps if isinstance(step, Compute)]
    moved = [step.source for step in program.steps if isinstance(step, Collective)]
    known: dict[Hashable, tuple[Block, list[Node]]] = {}

    def after_passes(block: Block) -> Compute:
        key = block.kind, tuple(map(kernels.get, block.inputs))
        if key in known:
            example, nodes = known[key]
            return Compute(Substitution(zip(example.edges, block.edges, strict=True)).nodes(nodes))
        nodes = lowering.prepare(Graph(nodes=list(block.nodes), outputs=list(block.outputs)), kernels).nodes
        known[key] = block, nodes
        return Compute(nodes)

    computes = map(after_passes, as_blocks(runs, [*moved, *program.outputs.values()]))
    steps = [next(computes) if isinstance(step, Compute) else step for step in program.steps]
    return dataclasses.replace(program, steps=steps)


class _Lowered:
    def __init__(
        self, backend: Backend, program: Program, stored: Mapping[Value, Stored], peers: Router | None
    ) -> None:
        self._program, self._peers = program, peers
        nodes = [node for step in program.steps if isinstance(step, Compute) for node in step.nodes]
        steps: Sequence[Scheduled] = overlapped(program, peers.can_overlap) if peers else program.steps
        capacity = sum(map(tensors_needed, nodes)) + len(steps) + len(program.inputs) + len(program.weights)
        self._builder = b = Builder(backend, stored, capacity + 1)
        self._graph_contexts: list[Context] = []
        self._halves: dict[Value, AsyncCollective] = {}
        """The collectives that overlap with compute, by their results."""

        for value in program.inputs.values():
            if value.nbytes:
                b.define(value, b.input(value.shape, value.dtype))
        # A GPU's lowering may wait for its device, which may in turn wait for another.
        with _ONE_AT_A_TIME if backend.host is backend else contextlib.nullcontext():
            self._spans = [
                list(map(self._lower, step.nodes)) if isinstance(step, Compute) else [self._reserve(step)]
                for step in steps
            ]
        for value in program.outputs.values():
            gg.set_output(ggml.view_source(b.tensors[value]) or b.tensors[value])
        b.upload_constants()
        if peers:
            for value, address in shared_homes(program, peers):
                b.pin(value, address)
        b.place()
        self.arena_version = backend.arena_version
        # A GPU records its work for replay, which cannot take in the host's.
        runs = [list(run) for spans in self._spans for _, run in itertools.groupby(spans, lambda span: span.on_host)]
        self._steps = [(self._runner(run), not isinstance(run[0].step, Node)) for run in runs]

    def run(self, inputs: Inputs, profile: bool, outbox: np.ndarray | Destinations | None) -> Reply:
        b, timings, began = self._builder, [], time.perf_counter()
        fed = [(b.tensors[value], inputs[name]) for name, value in self._program.inputs.items() if value.nbytes]
        b.backend.transfers.feed(fed)
        fed_at, waited = time.perf_counter(), 0.0
        if profile:
            for span, step in self._timed_steps:
                start = time.perf_counter()
                step()
                b.backend.synchronize()
                seconds = time.perf_counter() - start
                timings.append(self._timing(span, start, seconds))
        else:
            for step, is_collective in self._steps:
                start = time.perf_counter()
                step()
                waited += (time.perf_counter() - start) * is_collective
        b.backend.synchronize()
        ended = time.perf_counter()

        results = b.backend.transfers.collect(self._program, b.tensors, outbox)
        return Reply(results, fed_at - began, ended - fed_at, timings, waited, b.backend.arena_bytes())

    def _lower(self, node: Node) -> _Span:
        b, lowering = self._builder, self._builder.backend.lowering
        op = node.op.op if isinstance(node.op, MixedPrecision) else node.op
        is_weight_on_host = any(b.weights[x].backend is not b.backend for x in node.inputs if x in b.weights)
        if is_weight_on_host or not lowering.supports(node):
            readable = [x for x in node.inputs if x not in b.weights]
            b.define(node.output, b.placeholder(node.output.shape, node.output.dtype, b.operands(readable)))
            return _Span(node, on_host=on_host(b, node, Executable))

        first, b.launches = b.node_count(), []
        if result := lowering.ops[type(op)](b, node, op):
            b.define(node.output, result)
        added = [gg.graph_node(b.graph, index) for index in range(first, b.node_count())]
        added = [each for each in added if each not in b.idle_nodes]
        if b.backend.host is not b.backend and not all(map(b.backend.supports, added)):
            return _Span(node, on_host=on_host(b, node, Executable))
        return _Span(node, tuple(added), tuple(b.launches))

    def _timing(self, span: _Span, start: float, seconds: float) -> Timing:
        node, weights = span.step, self._builder.weights
        if isinstance(node, Collective):
            return Timing(node.kind, node.label, start, seconds, 0)
        assert isinstance(node, Node)
        label = node.label
        for matrix in node.inputs[1:2]:
            if matrix.role is Role.MATMUL and (kernel := weights[matrix].kernel):
                label = f"{label} {matrix.dtype} ({kernel.name})"
        names = " + ".join(value.name for value in node.inputs if value in weights)
        return Timing(f"{label} on the CPU" if span.on_host else label, names, start, seconds, node.flops)

    def _reserve(self, step: Collective | Start | Wait) -> _Span:
        collective = step if isinstance(step, Collective) else step.collective
        b, result = self._builder, collective.result
        sources = [b.tensors[collective.source]] if collective.source.nbytes else []
        if isinstance(step, Wait):
            # A view of the result that reads the source. It takes no memory, and the allocator keeps both until here.
            tensor = b.context.custom_in_place(None, None, b.tensors[result], sources)
            b.idle_nodes.add(tensor)
        else:
            tensor = b.placeholder(result.shape if result.nbytes else (1,), result.dtype, sources)
        b.define(result, tensor)
        return _Span(step)

    def _collective_runner(self, step: Collective | Start | Wait) -> Callable[[], None]:
        assert self._peers
        if isinstance(step, Wait):
            return self._halves[step.collective.result].wait
        collective = step if isinstance(step, Collective) else step.collective
        tensors = self._builder.tensors
        ends = tensors[collective.source] if collective.source.nbytes else None, tensors[collective.result]
        if isinstance(step, Collective):
            return self._peers.prepare(step, *ends)
        self._halves[collective.result] = self._peers.prepare_async(collective, *ends)
        return self._halves[collective.result].start

    def _runner(self, spans: list[_Span]) -> Callable[[], None]:
        b = self._builder
        if not isinstance(step := spans[0].step, Node):
            return self._collective_runner(step)
        if spans[0].on_host:
            return spans[0].on_host
        work: list[Work] = []
        pending: list[Pointer] = []
        for span in spans:
            pending += span.nodes
            if pending and (span.launches or span is spans[-1]):
                self._graph_contexts.append(context := Context(0, [len(pending)]))
                work.append(context.graph(pending))
                pending = []
            work += span.launches
        return b.backend.runner(work)

    @functools.cached_property
    def _timed_steps(self) -> list[tuple[_Span, Callable[[], None]]]:
        """Nothing overlaps here: a collective runs whole where it would start."""
        spans = [
            _Span(span.step.collective) if isinstance(span.step, Start) else span
            for span in itertools.chain(*self._spans)
            if not (span.is_idle or isinstance(span.step, Wait))
        ]
        return [(span, self._runner([span])) for span in spans]
