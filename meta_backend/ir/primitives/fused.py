"""Ops that stand for several others. A backend's passes make them after partitioning, so they have no rules."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from meta_backend.ir.dtypes import F32, I32, DType, TensorType
from meta_backend.ir.graph import Cost, Node, Op, Value
from meta_backend.ir.interpreter import run_nodes
from meta_backend.ir.primitives import Cast, Constant, Conv, Elementwise, Matmul, Reshape
from meta_backend.ir.primitives.checks import require
from meta_backend.ir.primitives.elementwise import FUNCTIONS, broadcast_shape
from meta_backend.ir.primitives.scaling import scaled_weight

T = TypeVar("T")
_LINEAR = Matmul(transposed=True)


class Step(NamedTuple):
    op: Elementwise | Cast
    operands: tuple[int, ...]
    """Positions in the list of the chain's operands, followed by the results of its steps."""
    dtype: DType


@dataclass(frozen=True)
class Chain(Op):
    """Element-wise ops that make one pass over memory. The result is that of the last step."""

    NAME = "chain"
    steps: tuple[Step, ...]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        values = list(operands)
        for op, places, dtype in self.steps:
            (found,) = op.infer([values[place] for place in places])
            require(found.dtype is dtype, "steps of the types that it names")
            values.append(Value(found.shape, dtype))
        return [TensorType(broadcast_shape(operands), self.steps[-1].dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values = list(arrays)
        for op, places, _ in self.steps:
            values += op.evaluate([values[place] for place in places])
        return values[-1:]

    def step_names(self, operands: Sequence[Value]) -> list[str]:
        """What the kernels call each step, such as "add", "integer_add" or "to_F16"."""
        dtypes, names = [value.dtype for value in operands], []
        for op, places, dtype in self.steps:
            name = op.function if isinstance(op, Elementwise) else f"to_{dtype.ggml_type.name}"
            names.append(f"integer_{name}" if dtypes[places[0]] is I32 else name)
            dtypes.append(dtype)
        return names

    def label(self, node: Node) -> str:
        return " + ".join(step.op.label(node) for step in self.steps)


class Epilogue(NamedTuple):
    """What a kernel does to a product `y` as it writes it: `activation((y + bias) * scale + shift + residual)`.

    The bias and the scale have an entry for each column. The shift may have a row of them for each item of the batch.
    """

    extras: tuple[str, ...] = ()
    """The names of the operands that it has, in the order of the node's."""
    activation: str | None = None

    def evaluate(self, y: np.ndarray, operands: Sequence[np.ndarray]) -> np.ndarray:
        for name, operand in zip(self.extras, operands, strict=True):
            y = y * operand if name == "scale" else y + operand
        return FUNCTIONS[self.activation].numpy(y) if self.activation else y


@dataclass(frozen=True)
class Projections(Op):
    """Linear layers of one input, such as Q, K and V, from the operands (x, *weights, *those of the epilogues).

    With a `gate` there are two weights, and the only result is `gate(first) * second`.
    """

    NAME = "linear"
    gate: str | None = None
    epilogues: tuple[Epilogue, ...] = ()
    """One for each weight, or none."""
    weights_in: DType | None = None
    """If set, the weights are read in this type, and divided by their `WeightScales`."""

    def split(self, operands: Sequence[T]) -> tuple[T, list[T], list[list[T]]]:
        """The input, the weights, and the operands of each epilogue."""
        x, *others = operands
        count = len(self.epilogues) or len(others)
        extras = iter(others[count:])
        return x, others[:count], [[next(extras) for _ in epilogue.extras] for epilogue in self.epilogues]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, weights, _ = self.split(operands)
        results = [_LINEAR.infer([x, weight])[0] for weight in weights]
        require(not self.gate or results == [results[0]] * 2, "two weights of one shape")
        return results[:1] if self.gate else results

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, weights, extras = self.split(arrays)
        if self.weights_in:
            weights = [scaled_weight(weight, self.weights_in) for weight in weights]
        results = [x @ weight.T for weight in weights]
        if self.epilogues:
            return list(map(Epilogue.evaluate, self.epilogues, results, extras))
        return [FUNCTIONS[self.gate].numpy(results[0]) * results[1]] if self.gate else results

    def cost(self, node: Node) -> Cost:
        x, weights, _ = self.split(node.inputs)
        flops = 2 * math.prod(x.shape) * sum(weight.shape[0] for weight in weights)
        return Cost(flops, weight_bytes=sum(weight.nbytes for weight in weights))


@dataclass(frozen=True)
class JoinedLinear(Op):
    """A linear layer of two tensors side by side, from the operands (first, weight, second)."""

    NAME = "linear"

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        first, weight, second = operands
        require(first.shape[:-1] == second.shape[:-1], "parts with the same rows")
        return _LINEAR.infer([Value((*first.shape[:-1], first.shape[-1] + second.shape[-1]), first.dtype), weight])

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        first, weight, second = arrays
        return [np.concatenate([first, second], -1) @ weight.T]

    def cost(self, node: Node) -> Cost:
        weight = node.inputs[1]
        return Cost(2 * math.prod(node.output.shape) * weight.shape[1], weight_bytes=weight.nbytes)


@dataclass(frozen=True)
class LinearSum(Op):
    """The sum of two linear layers, such as a layer and the side term of its LoRAs.

    The operands are (x, weight, other x, other weight, *those of the epilogue).
    """

    NAME = "linear + linear"
    epilogue: Epilogue = Epilogue()  # noqa: RUF009

    @staticmethod
    def split(operands: Sequence[T]) -> tuple[list[Sequence[T]], Sequence[T]]:
        """The input and the weight of each layer, and the operands of the epilogue."""
        return [operands[:2], operands[2:4]], operands[4:]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        layers, _ = self.split(operands)
        first, second = map(_LINEAR.infer, layers)
        require(first == second, "two products of one shape")
        return first

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        layers, extras = self.split(arrays)
        first, second = (x @ weight.T for x, weight in layers)
        return [self.epilogue.evaluate(first + second, extras)]

    def cost(self, node: Node) -> Cost:
        layers, _ = self.split(node.inputs)
        flops = sum(2 * math.prod(x.shape) * weight.shape[0] for x, weight in layers)
        return Cost(flops, weight_bytes=sum(weight.nbytes for _, weight in layers))


@dataclass(frozen=True)
class ImageConv(Op):
    """`conv`, of one group, on images that have their channels last, from (x, filters, *the epilogue's operands).

    The filters stay [out, in, height, width], as they are stored.
    """

    NAME = "conv2d"
    conv: Conv
    epilogue: Epilogue
    plane: int | None = None
    """If the filters are a video's, [out, in, frames, height, width], the frame of them that it uses."""

    def flat(self, filters: Value) -> Value:
        """The filters that it uses."""
        return filters if self.plane is None else Value(filters.shape[:2] + filters.shape[3:], filters.dtype)

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, filters = operands[0], self.flat(operands[1])
        (batch, *sides, channels), (_, depth, *_) = x.shape, filters.shape
        require(channels == depth, "filters of one group")
        (found,) = self.conv.infer([Value((batch, channels, *sides), x.dtype), filters])
        return [TensorType((batch, *found.shape[2:], found.shape[1]), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, filters, *extras = arrays
        (y,) = self.conv.evaluate([np.moveaxis(x, -1, 1), filters if self.plane is None else filters[:, :, self.plane]])
        return [self.epilogue.evaluate(np.moveaxis(y, 1, -1), extras)]

    def cost(self, node: Node) -> Cost:
        return self.conv.cost(Node(self.conv, (node.inputs[0], self.flat(node.inputs[1])), node.outputs))


@dataclass(frozen=True)
class PatchConv(Conv):
    """A 2-D convolution of one group whose filters have their channels last too, so that each is a matrix's row."""


@dataclass(frozen=True)
class Sum(Op):
    """The sum of `x`, or given a centre too, of `(x - centre) ** 2`. The dimensions stay, with a size of 1."""

    NAME = "sum"
    dims: tuple[int, int]
    """They are neighbours. These are the first, and the one after the last."""

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, *centres = operands
        shape = tuple(1 if dim in range(*self.dims) else size for dim, size in enumerate(x.shape))
        require(all(centre.shape == shape for centre in centres), "a centre for each sum")
        return [TensorType(shape, F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, *centres = arrays
        terms = (x - centres[0]) ** 2 if centres else x
        return [terms.sum(tuple(range(*self.dims)), keepdims=True)]


@dataclass(frozen=True)
class FusedConv(Op):
    """A convolution with an activation of its input, and with sums added to its result."""

    NAME = "conv1d"
    conv: Conv
    activation: Elementwise | None
    extras: tuple[str, ...]
    """The operands after (x, filters): a snake's "frequency" and "gain", "bias", "first_term" and "second_term"."""

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return dict(zip(("x", "filters", *self.extras), operands, strict=True))

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        return self.conv.infer(operands[:2])

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        given = self.named(arrays)
        x, filters = given.pop("x"), given.pop("filters")
        if self.activation:
            (x,) = self.activation.evaluate([x, *(given.pop(name) for name in ("frequency", "gain") if name in given)])
        (y,) = self.conv.evaluate([x, filters])
        return [sum(given.values(), y[0])]

    def cost(self, node: Node) -> Cost:
        return self.conv.cost(node)


@dataclass(frozen=True, eq=False)
class Fusion(Op):
    """Several nodes that one kernel computes. The last of them is its root.

    The nodes are written in terms of values of their own, which stand for a node's operands and results in order.
    """

    NAME = "fusion"
    parameters: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node], results: Sequence[Value]) -> "Fusion":
        made = {value for node in nodes for value in node.outputs}
        parameters = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
        return cls(tuple(parameters), tuple(nodes), tuple(results))

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        pairs = zip(operands, self.parameters, strict=True)
        require(all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs), "operands like its parameters")
        return [TensorType(value.shape, value.dtype) for value in self.results]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values = dict(zip(self.parameters, arrays, strict=True))
        run_nodes(self.nodes, values)
        return [values[value] for value in self.results]

    def label(self, node: Node) -> str:
        shown = [each for each in self.nodes[:-1] if not isinstance(each.op, Cast | Constant | Reshape)]
        return " + ".join(dict.fromkeys(each.label for each in (*shown, self.nodes[-1])))


@dataclass(frozen=True)
class MixedPrecision(Op):
    """An op of float32 whose kernel reads some operands, or writes some results, in other types. It sums in 32 bits."""

    NAME = "mixed_precision"
    op: Op
    result_types: tuple[DType, ...]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        widened = [x if x.is_packed else Value(x.shape, F32) for x in operands]
        results = zip(self.op.infer(widened), self.result_types, strict=True)
        return [dataclasses.replace(found, dtype=dtype) for found, dtype in results]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        results = zip(
            self.op.evaluate([x.astype(np.promote_types(x.dtype, np.float32)) for x in arrays]),
            self.result_types,
            strict=True,
        )
        return [Cast(dtype).evaluate([result])[0] for result, dtype in results]

    def cost(self, node: Node) -> Cost:
        return self.op.cost(node)

    def label(self, node: Node) -> str:
        return self.op.label(node)
