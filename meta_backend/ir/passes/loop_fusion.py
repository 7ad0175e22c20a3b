"""Fuses the ops between matmuls into few passes over memory, for a backend that writes a kernel for each Fusion.

A Fusion is one loop over the elements of its last node, the root. Each other node is computed at the places where
the root needs it, and is stored only if something outside reads it too.
"""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.primitives import Cast, Constant, Elementwise, Norm, Reduce, Reshape, Rope, Slice, Transpose, Zeros
from meta_backend.ir.primitives.fused import Fusion
from meta_backend.ir.primitives.scaling import Quantize
from meta_backend.ir.runs import FILL

LANES = 8
"""How many neighbouring elements a thread takes, where the shapes allow it."""
MOST_ROW_THREADS = 1024

_MOVES = (Reshape, Slice, Transpose)
FUSIBLE = (*_MOVES, Elementwise, Cast, Norm, Rope, Zeros)
"""The ops that can stand anywhere in a Fusion. Reduce and Quantize can only be its root."""
_CHEAP_FUNCTIONS = ("add", "subtract", "multiply")
_MOST_STEPS, _MOST_ROUTES, _MOST_RESULTS, _MOST_REPEATS = 40, 4, 4, 2
# A view must start where vector loads and matmuls can, whatever its type.
_VIEW_ALIGNMENT = 32

Route = tuple[Node, ...]
"""The nodes between a value and the root that read elements at other places than those that they give."""


def lanes_for(count: int) -> int:
    return LANES if count % LANES == 0 else 1


def fits_a_block(width: int) -> bool:
    """Whether the threads of one block can hold a row of that width, as a norm needs."""
    return width // lanes_for(width) <= MOST_ROW_THREADS


def unbroken_run(node: Node) -> int:
    """A move keeps its elements together in aligned runs of this length."""
    op, shape = node.op, node.output.shape
    if isinstance(op, Transpose):
        last_moved = max((at for at, dim in enumerate(op.dims) if dim != at), default=-1)
        return math.prod(shape[last_moved + 1 :])
    assert isinstance(op, Slice)
    rows = 1
    if all(run.step == 1 or run.start == FILL for run in op.runs):
        sizes = [value.shape[op.dim] for value in node.inputs]
        rows = math.gcd(*sizes, *(number for run in op.runs for number in (run.length, max(run.start, 0))))
    return rows * math.prod(shape[op.dim + 1 :])


def is_uniform(op: Constant) -> bool:
    bits = op.data.reshape(-1).view("u4")
    return bool(bits.size and (bits == bits[0]).all())


def is_view(node: Node) -> bool:
    """Whether its result can share its operand's memory."""
    op = node.op
    if isinstance(op, Slice) and op.is_view(node):
        return op.runs[0].start * math.prod(node.output.shape[op.dim + 1 :]) % _VIEW_ALIGNMENT == 0
    return isinstance(op, Reshape)


@dataclass(eq=False)
class _Loop:
    """A Fusion while it grows from its root towards its operands."""

    position: int
    root: Node
    results: list[Value]
    row_width: int | None = None
    """The width of the rows that its threads hold together."""
    nodes: list[Node] = field(default_factory=list)
    """The last first."""
    steps: int = 0
    """A node counts once for each place at which it is computed."""


class _Reads(NamedTuple):
    """Who reads a value."""

    inside: dict[_Loop, set[Route]]
    """The loops that could compute it themselves."""
    stored_for: list[int]
    """The positions of the readers that need it in memory."""


def fuse_loops(graph: Graph) -> Graph:
    """Leave no element-wise op, cast, norm, RoPE, reduction or move outside a Fusion, except those that are views."""
    fuser = _LoopFuser(graph)
    steps = [fuser.visit(position, node) for position, node in reversed(list(enumerate(graph.nodes)))]
    nodes = [_as_node(step) if isinstance(step, _Loop) else step for step in reversed(steps) if step]
    return dataclasses.replace(graph, nodes=nodes)


def _as_node(loop: _Loop) -> Node:
    op = Fusion.of(loop.nodes[::-1], loop.results)
    return Node(op, op.parameters, op.results)


class _LoopFuser:
    """Visits the nodes from the last to the first, so that all readers of a value are known when it is placed."""

    def __init__(self, graph: Graph) -> None:
        self._reads: dict[Value, _Reads] = defaultdict(lambda: _Reads({}, []))
        for value in graph.outputs:
            self._reads[value].stored_for.append(len(graph.nodes))
        self._numbers = {node.output for node in graph.nodes if isinstance(node.op, Constant) and is_uniform(node.op)}

    def visit(self, position: int, node: Node) -> Node | _Loop | None:
        """What runs at this node's position."""
        if isinstance(node.op, Reduce | Quantize):
            return self._start(position, node)
        if not isinstance(node.op, FUSIBLE) and node.outputs[0] not in self._numbers:
            return self._keep(position, node)

        inside, stored_for = self._reads[node.output]
        can_join = all(_can_take(loop, node, routes) for loop, routes in inside.items())
        is_free = is_view(node) or isinstance(node.op, Constant)
        if can_join and (is_free or (not stored_for and (len(inside) <= 1 or _is_cheap(node)))):
            for loop, routes in inside.items():
                self._add(loop, node, routes)
            return self._keep(position, node) if stored_for else None
        if is_free:
            return self._keep(position, node)

        # The first reader can store it for the others, if it visits each element once.
        first = min(inside, key=lambda loop: loop.position, default=None)
        if first and first.position < min(stored_for, default=math.inf) and _can_store(first, node, inside[first]):
            first.results.append(node.output)
            self._add(first, node, inside[first])
            return None
        return self._start(position, node)

    def _keep(self, position: int, node: Node) -> Node:
        for value in node.inputs:
            self._reads[value].stored_for.append(position)
        return node

    def _start(self, position: int, root: Node) -> _Loop:
        loop = _Loop(position, root, list(root.outputs))
        self._add(loop, root, {()})
        return loop

    def _add(self, loop: _Loop, node: Node, routes: set[Route]) -> None:
        loop.nodes.append(node)
        loop.steps += len(routes)
        if isinstance(node.op, Norm | Quantize):
            loop.row_width = node.inputs[0].shape[-1]
        if isinstance(node.op, Slice | Transpose | Rope):
            routes = {(*route, node) for route in routes}
        for value in node.inputs:
            reads = self._reads[value]
            if _is_read_repeatedly(value, node) and value not in self._numbers:
                reads.stored_for.append(loop.position)
            else:
                reads.inside.setdefault(loop, set()).update(routes)


def _is_read_repeatedly(value: Value, node: Node) -> bool:
    """Whether a node reads each element of an operand many times. Computing it each time would be a waste."""
    count = math.prod(node.outputs[0].shape)
    if isinstance(node.op, Slice):
        return _MOST_REPEATS * sum(math.prod(operand.shape) for operand in node.inputs) < count
    return math.prod(value.shape) < count


def _is_cheap(node: Node) -> bool:
    """Whether computing it again for each reader moves no more memory than reading it would."""
    op, count = node.op, math.prod(node.output.shape)
    if isinstance(op, Elementwise):
        return op.function in _CHEAP_FUNCTIONS and sum(math.prod(x.shape) == count for x in node.inputs) == 1
    return isinstance(op, (*_MOVES, Zeros)) or (isinstance(op, Cast) and node.inputs[0].nbytes < node.output.nbytes)


def _can_take(loop: _Loop, node: Node, routes: set[Route]) -> bool:
    if isinstance(node.op, Constant):
        return True
    if len(routes) > _MOST_ROUTES or loop.steps + len(routes) > _MOST_STEPS:
        return False
    if not isinstance(node.op, Norm):
        return True
    width = node.output.shape[-1]
    has_whole_rows = math.prod(loop.root.outputs[0].shape) % width == 0 and loop.row_width in (None, width)
    moves = (move for route in routes for move in route)
    return has_whole_rows and not isinstance(loop.root.op, Reduce) and all(_keeps_rows(move, width) for move in moves)


def _can_store(loop: _Loop, node: Node, routes: set[Route]) -> bool:
    return routes == {()} and len(loop.results) < _MOST_RESULTS and _can_take(loop, node, routes)


def _keeps_rows(move: Node, width: int) -> bool:
    """Whether threads that hold one row of the result also hold one row of the operand."""
    if not isinstance(move.op, Rope):
        return unbroken_run(move) % width == 0
    head = move.output.shape[-1]
    return width % head == 0 and head % (2 * lanes_for(width)) == 0
