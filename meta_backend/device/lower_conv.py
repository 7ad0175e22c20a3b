"""Convolutions for a CPU, with the activation before each and the sums after it done on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from meta_backend.device.builder import Builder
from meta_backend.device.cpu_backend import CpuBackend
from meta_backend.graph.ir import Node, Value
from meta_backend.native.kernels import CONV_ACTIVATIONS, ConvJob, library

Other = TypeVar("Other")
_TERMS = ("first_term", "second_term")


@dataclass
class Convolution:
    node: Node
    result: Value
    activation: Node | None = None
    addends: dict[str, Value] = field(default_factory=dict)
    """By their fields in the job."""


def fuse_convolutions(items: Iterable[Node | Other], uses: Counter[Value]) -> Iterator[Node | Other | Convolution]:
    items = list(items)
    nodes = [item for item in items if isinstance(item, Node)]
    maker = {node.output: node for node in nodes}
    only_user = {value: node for node in nodes for value in node.inputs if uses[value] == 1}
    replaced: dict[Node, Convolution | None] = {}
    # The last first: of two convolutions that are added, the later one does the adding.
    for node in reversed(nodes):
        if node.op != "conv1d":
            continue
        fused, last, before = Convolution(node, node.output), node, maker.get(node.inputs[0])
        if before and before.op in CONV_ACTIVATIONS and uses[before.output] == 1:
            fused.activation, replaced[before] = before, None
        while (user := only_user.get(fused.result)) and user.op == "add" and user not in replaced:
            other = user.inputs[user.inputs[0] is fused.result]
            fitting = {node.output.shape: _TERMS, node.output.shape[1:]: ("bias",)}.get(other.shape, ())
            if not (place := next((name for name in fitting if name not in fused.addends), None)):
                break
            replaced[last] = None
            fused.addends[place], fused.result, last = other, user.output, user
        replaced[last] = fused  # by then, everything that it adds exists
    for item in items:
        if kept := replaced.get(item, item) if isinstance(item, Node) else item:
            yield kept


def lower_convolution(b: Builder, backend: CpuBackend, fused: Convolution) -> None:
    (x, filters), attrs, activation = fused.node.inputs, fused.node.attrs, fused.activation
    job = ConvJob(length=x.shape[0], rows=fused.result.shape[0])
    (job.filters, job.taps, job.channels), job.dilation, job.padding = (
        filters.shape,
        attrs["dilation"],
        attrs["padding"][0],
    )
    job.scratch = backend.scratch(library().mb_conv_scratch((job.taps - 1) * job.dilation))
    operands = {"panels": filters, "x": x, **fused.addends}
    if activation:
        job.activation, job.slope = CONV_ACTIVATIONS[activation.op], activation.attrs.get("slope", 0)
        operands |= zip(("x", "frequency", "gain"), activation.inputs, strict=False)
    b.define(fused.result, b.native("conv", job, fused.result.shape, **{f: b.tensors[v] for f, v in operands.items()}))
