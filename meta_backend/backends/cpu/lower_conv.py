"""Convolutions, with the activation before each and the sums after it done on the way."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from meta_backend.backends.builder import Builder
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.kernels import CONV_ACTIVATIONS, ConvJob, library
from meta_backend.ir.graph import Node, Value

Other = TypeVar("Other")
_TERMS = ("first_term", "second_term")


@dataclass
class Convolution:
    node: Node
    result: Value
    activation: Node | None = None
    addends: dict[str, Value] = field(default_factory=dict)
    """By their fields in the job."""

    def operands(self) -> dict[str, Value]:
        """All but the filters, by their fields in the job."""
        inputs = self.activation.inputs if self.activation else self.node.inputs[:1]
        return dict(zip(("x", "frequency", "gain"), inputs, strict=False)) | self.addends

    def settings(self) -> dict[str, float]:
        """The numbers in the job, which are the same for a CPU and for CUDA."""
        (x, filters), attrs, activation = self.node.inputs, self.node.attrs, self.activation
        return dict(zip(("filters", "taps", "channels"), filters.shape, strict=True)) | {
            "length": x.shape[0],
            "rows": self.result.shape[0],
            "dilation": attrs["dilation"],
            "padding": attrs["padding"][0],
            "activation": CONV_ACTIVATIONS[activation.op] if activation else 0,
            "slope": activation.attrs.get("slope", 0) if activation else 0,
        }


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
    job, operands = ConvJob(**fused.settings()), {"panels": fused.node.inputs[1], **fused.operands()}
    job.scratch = backend.scratch(library().mb_conv_scratch((job.taps - 1) * job.dilation))
    b.define(fused.result, b.native("conv", job, fused.result.shape, **{f: b.tensors[v] for f, v in operands.items()}))
