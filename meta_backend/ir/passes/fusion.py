"""Passes that turn several nodes of one device into one. Each backend runs those that it has kernels for."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping

from meta_backend.ir.graph import Graph, Node, Op, Role, Value
from meta_backend.ir.passes.legalization import KERNEL_RANK
from meta_backend.ir.primitives import Cast, Conv, Elementwise, Matmul, Reduce
from meta_backend.ir.primitives.fused import (
    Chain,
    Epilogue,
    FusedConv,
    ImageConv,
    LinearSum,
    Projections,
    Step,
    Sum,
)

MOST_PROJECTIONS = 4
MOST_CHAIN_OPERANDS, MOST_CHAIN_STEPS = 8, 16
GATES = ("gelu_tanh", "silu")
"""The activations that a matmul's kernel can apply itself."""
CONV_ACTIVATIONS = ("elu", "leaky_relu", "snake")
"""Those that a convolution's kernel can apply to its input."""
EPILOGUE_ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "quick_gelu", "silu")
"""Those that can end an epilogue."""
_EPILOGUE_STEPS = {"bias": "add", "scale": "multiply", "shift": "add", "residual": "add"}
_TERMS = ("first_term", "second_term")


class Fuser:
    """Who makes and who reads each value of a graph, and the nodes that have been replaced so far."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._replaced: dict[Node, Node | None] = {}

    @functools.cached_property
    def makers(self) -> dict[Value, Node]:
        return {value: node for node in self._graph.nodes for value in node.outputs}

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Node | None]]:
        """One entry for each use. None stands for an output of the graph."""
        users: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in self._graph.outputs})
        for node in self._graph.nodes:
            for value in node.inputs:
                users[value].append(node)
        return users

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: at for at, node in enumerate(self._graph.nodes)}

    def only_user(self, value: Value, functions: Collection[str]) -> Node | None:
        """The one node that reads `value`, if it is one of those element-wise functions and not yet replaced."""
        node, *others = self.users[value] or [None]
        fits = node and isinstance(node.op, Elementwise) and node.op.function in functions
        return node if fits and not others and node not in self._replaced else None

    def is_replaced(self, node: Node) -> bool:
        return node in self._replaced

    def replace(self, nodes: Collection[Node], fused: Node, at: Node) -> None:
        self._replaced.update(dict.fromkeys(nodes))
        self._replaced[at] = fused

    def result(self) -> Graph:
        kept = (self._replaced.get(node, node) for node in self._graph.nodes)
        return dataclasses.replace(self._graph, nodes=[node for node in kept if node])


def fuse_linear_sums(graph: Graph, kernel_of: Callable[[Value], Hashable]) -> Graph:
    """Join two linear layers that are only added, if their weights have the same kernel."""
    fuser = Fuser(graph)
    for addition in graph.nodes:
        if addition.op != Elementwise("add"):
            continue
        terms = [term for term in addition.inputs if term.shape == addition.output.shape]
        makers = [fuser.makers.get(term) for term in terms if len(fuser.users[term]) == 1]
        layers = [node for node in makers if node and isinstance(node.op, Matmul) and node.op.is_linear(node)]
        kernels = {kernel_of(layer.inputs[1]) for layer in layers}
        if len(layers) == 2 and len(kernels) == 1 and all(kernels):
            fused = Node(LinearSum(), (*layers[0].inputs, *layers[1].inputs), addition.outputs)
            fuser.replace([*layers, addition], fused, at=addition)
    return fuser.result()


def fuse_projections(
    graph: Graph, kernel_of: Callable[[Value], Hashable], can_gate: Callable[[Node], bool] = lambda linear: True
) -> Graph:
    """Group the linear layers of one input whose weights have the same kernel. Those with none are left alone."""
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    fuser = Fuser(graph)
    for node in graph.nodes:
        if isinstance(node.op, Matmul) and node.op.is_linear(node) and (kernel := kernel_of(node.inputs[1])):
            # A computed matrix may not exist yet where the first of a group runs.
            siblings[(node.inputs[0], kernel) if node.inputs[1].role else node].append(node)
    for linears in siblings.values():
        for start in range(0, len(linears), MOST_PROJECTIONS):
            group = linears[start : start + MOST_PROJECTIONS]
            if not (all(map(can_gate, group)) and _fuse_gate(fuser, group)):
                inputs = (group[0].inputs[0], *(node.inputs[1] for node in group))
                fuser.replace(group, Node(Projections(), inputs, tuple(node.output for node in group)), at=group[0])
    return fuser.result()


def _fuse_gate(fuser: Fuser, linears: list[Node]) -> bool:
    """Fuse two linear layers into `activation(one) * other`, if that is all that is done with them."""
    if len(linears) != 2 or linears[0].output.shape != linears[1].output.shape:
        return False
    for gate, up in (linears, linears[::-1]):
        activation, product = fuser.only_user(gate.output, GATES), fuser.only_user(up.output, ["multiply"])
        if activation and product and fuser.only_user(activation.output, ["multiply"]) is product:
            fused = Node(Projections(activation.label), (*gate.inputs, up.inputs[1]), product.outputs)
            fuser.replace([gate, up, activation, product], fused, at=linears[0])
            return True
    return False


def fuse_convolutions(graph: Graph) -> Graph:
    """Give each convolution by stored filters the activation before it and the sums after it."""
    fuser = Fuser(graph)
    # The last first: of two convolutions that are added, the later one does the adding.
    for node in reversed(graph.nodes):
        if not isinstance(node.op, Conv) or node.inputs[1].role is not Role.FILTER:
            continue
        (x, filters), members = node.inputs, [node]
        extras: dict[str, Value] = {}
        activation, before = None, fuser.makers.get(x)
        if before and isinstance(before.op, Elementwise) and _can_activate(before, fuser):
            activation, (x, *factors) = before.op, before.inputs
            extras.update(zip(("frequency", "gain"), factors, strict=False))
            members.insert(0, before)
        while addition := fuser.only_user(members[-1].output, ["add"]):
            (other,) = (value for value in addition.inputs if value is not members[-1].output)
            places = {node.output.shape: _TERMS, node.output.shape[1:]: ("bias",)}.get(other.shape, ())
            if not (place := next((name for name in places if name not in extras), None)):
                break
            extras[place] = other
            members.append(addition)
        fused = Node(FusedConv(node.op, activation, tuple(extras)), (x, filters, *extras.values()), members[-1].outputs)
        fuser.replace(members, fused, at=members[-1])  # by then, everything that it adds exists
    return fuser.result()


def _can_activate(node: Node, fuser: Fuser) -> bool:
    x, *factors = node.inputs
    is_by_channel = x.shape == node.output.shape and all(factor.shape == x.shape[-1:] for factor in factors)
    return node.label in CONV_ACTIVATIONS and is_by_channel and len(fuser.users[node.output]) == 1


def fuse_epilogues(graph: Graph) -> Graph:
    """Let linear layers and convolutions of images apply the element-wise ops that follow them."""
    fuser = Fuser(graph)
    # The last first: of two products that are added, the later one does the adding.
    for node in reversed(graph.nodes):
        if isinstance(node.op, ImageConv | LinearSum) or (isinstance(node.op, Projections) and not node.op.gate):
            _fuse_epilogues_of(node, fuser)
    return fuser.result()


def _fuse_epilogues_of(node: Node, fuser: Fuser) -> None:
    is_alone = len(node.outputs) == 1
    members, inputs, outputs, epilogues = [node], [*node.inputs], [], []
    for output in node.outputs:
        epilogue, operands, followers = _epilogue_after(output, fuser, only_stored_bias=not is_alone)
        epilogues.append(epilogue)
        inputs += operands
        members += followers
        outputs.append(followers[-1].output if followers else output)
    op: Op = Projections(None, tuple(epilogues))
    if isinstance(node.op, ImageConv | LinearSum):
        op = dataclasses.replace(node.op, epilogue=epilogues[0])
    # One product waits until all that it adds exists. Several cannot, since the first may be read before then.
    fuser.replace(members, Node(op, tuple(inputs), tuple(outputs)), at=members[-1] if is_alone else node)


def _epilogue_after(y: Value, fuser: Fuser, only_stored_bias: bool) -> tuple[Epilogue, list[Value], list[Node]]:
    """The longest epilogue that `y` goes through, its operands, and the nodes that it stands for."""
    extras: dict[str, Value] = {}
    followers: list[Node] = []
    open_steps = ["bias"] if only_stored_bias else list(_EPILOGUE_STEPS)
    while (node := fuser.only_user(y, ["add", "multiply"])) and node.output.shape == y.shape:
        (other,) = (value for value in node.inputs if value is not y)
        steps = [name for name in open_steps if _EPILOGUE_STEPS[name] == node.label and _fits(name, other, y)]
        if not steps or (only_stored_bias and not other.role):
            break
        extras[steps[0]] = other
        # Two sums commute, so a layer's bias may follow the side term of its LoRA.
        open_steps = ["bias"] if list(extras) == ["residual"] else open_steps[open_steps.index(steps[0]) + 1 :]
        followers.append(node)
        y = node.output
    if activation := fuser.only_user(y, EPILOGUE_ACTIVATIONS):
        followers.append(activation)
    return Epilogue(tuple(extras), activation.label if activation else None), list(extras.values()), followers


def _fits(step: str, operand: Value, y: Value) -> bool:
    shape = (1,) * (len(y.shape) - len(operand.shape)) + operand.shape
    if step == "residual":
        return shape == y.shape
    rows = shape[1:-1] if step == "shift" else shape[:-1]
    return shape[-1] == y.shape[-1] and math.prod(rows) == 1


def fuse_sums(graph: Graph) -> Graph:
    """Turn every sum into a Sum, which takes in the sums over the next dimensions, and the squares of a variance."""
    fuser = Fuser(graph)
    for last in reversed(graph.nodes):
        if not isinstance(last.op, Reduce) or last.op.function != "sum" or fuser.is_replaced(last):
            continue
        members, (x,), start, stop = [last], last.inputs, last.op.dim, last.op.dim + 1
        while (before := fuser.makers.get(x)) and before.op == Reduce("sum", stop) and len(fuser.users[x]) == 1:
            members.append(before)
            (x,), stop = before.inputs, stop + 1
        operands: tuple[Value, ...] = (x,)
        if (deviation := _squared_in(x, fuser)) and [v.shape for v in deviation.inputs] == [x.shape, last.output.shape]:
            # The subtraction stays for its other readers, whose chain can now take it in.
            is_private = len(fuser.users[deviation.output]) == 2
            members += [fuser.makers[x], deviation] if is_private else [fuser.makers[x]]
            operands = deviation.inputs
        fuser.replace(members, Node(Sum((start, stop)), operands, last.outputs), at=last)
    return fuser.result()


def _squared_in(x: Value, fuser: Fuser) -> Node | None:
    """The subtraction of floats that `x` is the square of, if `x` is read only once."""
    square = fuser.makers.get(x)
    if not square or square.op != Elementwise("multiply") or len(set(square.inputs)) > 1 or len(fuser.users[x]) > 1:
        return None
    deviation = fuser.makers.get(square.inputs[0])
    return deviation if deviation and deviation.op == Elementwise("subtract") else None


def fuse_chains(graph: Graph) -> Graph:
    """Turn every element-wise op and cast into a Chain, with as many of the ops before it as only it reads."""
    fuser = Fuser(graph)
    for last in reversed(graph.nodes):
        if not isinstance(last.op, Elementwise | Cast) or fuser.is_replaced(last):
            continue
        members = [last]
        candidates = _feeders(last, fuser)
        while candidates and len(members) < MOST_CHAIN_STEPS:
            # The latest, whose users have all been considered.
            node = max(candidates, key=fuser.positions.__getitem__)
            candidates.remove(node)
            is_private = all(user in members for user in fuser.users[node.output])
            if is_private and len(_operands([node, *members])) <= MOST_CHAIN_OPERANDS:
                members.insert(0, node)
                candidates |= _feeders(node, fuser)
        fuser.replace(members, _chain(members), at=last)
    return fuser.result()


def _feeders(node: Node, fuser: Fuser) -> set[Node]:
    """The element-wise nodes that give `node` its operands. One that is broadcast would be computed many times."""
    shape = node.output.shape
    makers = [fuser.makers.get(value) for value in node.inputs if value.shape == shape and len(shape) <= KERNEL_RANK]
    return {maker for maker in makers if maker and isinstance(maker.op, Elementwise | Cast)}


def _operands(members: list[Node]) -> list[Value]:
    made = {node.output for node in members}
    return list(dict.fromkeys(value for node in members for value in node.inputs if value not in made))


def _chain(members: list[Node]) -> Node:
    operands = _operands(members)
    places = {value: at for at, value in enumerate([*operands, *(node.output for node in members)])}
    steps = []
    for node in members:
        assert isinstance(node.op, Elementwise | Cast)
        steps.append(Step(node.op, tuple(places[value] for value in node.inputs), node.output.dtype))
    return Node(Chain(tuple(steps)), tuple(operands), members[-1].outputs)
