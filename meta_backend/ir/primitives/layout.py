"""The ops that make or move elements, and compute nothing. They take tensors of any type."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import F32, TRUTHS, DType, Shape, TensorType, common_type, numpy_type, resized
from meta_backend.ir.graph import Cost, Node, Op, Part, Value
from meta_backend.ir.primitives.checks import require
from meta_backend.ir.ranges import Ranges, take_ranges
from meta_backend.ir.rule import Factor, Rule, Window, free, free_but
from meta_backend.ir.runs import FILL, Run, Runs, bounds, cropped, indices_of, padding, runs_of
from meta_backend.ir.tensor import Tensor, apply


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """An array that is part of the graph. Its type is stored as float32 or int32."""

    NAME = "constant"
    data: np.ndarray
    dtype: DType = F32

    def __eq__(self, other: object) -> bool:
        # By bits, so that NaN equals NaN and 0 differs from -0.
        return isinstance(other, Constant) and self._key() == other._key() and self._bits() == other._bits()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.data.shape, self.dtype, self.data.flat[:: self.data.size // 8 + 1].tobytes()

    def _bits(self) -> bytes:
        return self.data.tobytes()

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        require(self.data.dtype == numpy_type(self.dtype) and self.dtype.block_bytes == 4, "float32 or int32 data")
        return [TensorType(self.data.shape, self.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [self.data]

    def rule(self, node: Node) -> Rule:
        return Rule((), free(self.data.ndim), windows=tuple(map(Window, range(self.data.ndim))))

    def part(self, node: Node, dim: int, rows: Ranges) -> Part:
        return Part(Constant(take_ranges(self.data, dim, rows), self.dtype), rows, ())

    def cost(self, node: Node) -> Cost:
        return Cost()


@dataclass(frozen=True)
class Zeros(Op):
    """What an op gives on a device whose share of an operand is empty."""

    NAME = "zeros"
    shape: Shape
    dtype: DType = F32

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(self.shape, self.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.zeros(self.shape, numpy_type(self.dtype))]

    def rule(self, node: Node) -> Rule:
        return Rule((), (None,) * len(self.shape))


@dataclass(frozen=True)
class Reshape(Op):
    NAME = "reshape"
    shape: Shape

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require(math.prod(x.shape) == math.prod(self.shape), "as many elements as its shape has")
        return [TensorType(self.shape, x.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.reshape(arrays[0], self.shape)]

    def rule(self, node: Node) -> Rule:
        """Two dimensions with equally many elements outside them can be cut at the same fractions."""
        before, after = node.inputs[0].shape, self.shape
        operand: list[Factor | None] = [None] * len(before)
        result: list[Factor | None] = [None] * len(after)
        if before[:1] == after[:1] == (1,):  # a batch of one stays on its device
            operand[0] = result[0] = Factor("d0")
        for i, j in itertools.product(range(len(before)), range(len(after))):
            steps = math.gcd(before[i], after[j])
            if steps > 1 and 0 not in before and math.prod(before[:i]) == math.prod(after[:j]):
                operand[i], result[j] = Factor(f"d{i}", before[i] // steps), Factor(f"d{i}", after[j] // steps)
        return Rule((tuple(operand),), tuple(result), additive=True)

    def for_shape(self, shape: Shape) -> Op:
        return self if shape == self.shape else Reshape(shape)

    def cost(self, node: Node) -> Cost:
        return Cost()


@dataclass(frozen=True)
class Transpose(Op):
    NAME = "transpose"
    dims: tuple[int, ...]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require(sorted(self.dims) == list(range(len(x.shape))), "an order of all the dimensions")
        return [TensorType(tuple(x.shape[dim] for dim in self.dims), x.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.transpose(arrays[0], self.dims)]

    def rule(self, node: Node) -> Rule:
        factors = free(len(self.dims))
        return Rule((factors,), tuple(factors[dim] for dim in self.dims), additive=True)


@dataclass(frozen=True)
class Slice(Op):
    """Picks positions along `dim` from one operand, or from two laid end to end.

    Every slice, padding, join and repeat is this op, so that the partitioner and the devices need know no other.
    """

    NAME = "slice"
    dim: int
    runs: Runs
    fill: float = 0.0

    @property
    def length(self) -> int:
        return sum([run.length for run in self.runs])

    def is_join(self, node: Node) -> bool:
        """Whether it puts two operands end to end."""
        return len(node.inputs) == 2 and self.runs == (Run(0, sum(value.shape[self.dim] for value in node.inputs)),)

    def is_range(self, node: Node) -> bool:
        """Whether it picks consecutive positions of one operand."""
        return len(self.runs) == len(node.inputs) == 1 and self.runs[0].step == 1 and self.runs[0].length > 0

    def is_view(self, node: Node) -> bool:
        """Whether the result is one unbroken stretch of the operand's memory."""
        is_one_run = len(self.runs) == len(node.inputs) == 1 and self.runs[0].step == 1
        return is_one_run and math.prod(node.output.shape[: self.dim]) == 1

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        require(len(operands) in (1, 2), "one operand or two")
        require(
            len({resized(value.shape, self.dim, 0) for value in operands}) == 1, "operands that are otherwise alike"
        )
        first, last = bounds(self.runs) or (0, 0)
        require(first >= 0 and last <= sum(value.shape[self.dim] for value in operands), "indices within its operands")
        dtype = common_type(value.dtype for value in operands)
        if dtype in TRUTHS and self.fill not in (0, 1):
            dtype = F32
        return [TensorType(resized(operands[0].shape, self.dim, self.length), dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        filler = np.full(resized(arrays[0].shape, self.dim, 1), self.fill, np.result_type(*arrays))
        return [np.concatenate([*arrays, filler], self.dim).take(indices_of(self.runs), self.dim)]

    def rule(self, node: Node) -> Rule:
        dims = free_but(len(node.output.shape), self.dim)
        return Rule((dims,) * len(node.inputs), dims, additive=not self.fill, windows=(Window(self.dim),))

    def part(self, node: Node, dim: int, rows: Ranges) -> Part:
        runs = cropped(self.runs, rows)
        if len(node.inputs) == 2 and bounds(runs):
            return self._part_of_two(node, runs, rows)
        start, stop = bounds(runs) or (0, 1)  # one row, even if all that is wanted is padding
        moved = tuple(run if run.start == FILL else run._replace(start=run.start - start) for run in runs)
        operands = [(dim, ((start, stop),)), (dim, ())]
        return Part(Slice(dim, moved, self.fill), rows, operands[: len(node.inputs)])

    def _part_of_two(self, node: Node, runs: Runs, rows: Ranges) -> Part:
        indices, moved = indices_of(runs), np.full(sum(run.length for run in runs), FILL)
        operands: list[tuple[int, Ranges]] = []
        before = read = 0
        for value in node.inputs:
            is_here = (indices >= before) & (indices < before + value.shape[self.dim])
            own = indices[is_here] - before
            start, stop = (int(own.min()), int(own.max()) + 1) if own.size else (0, 0)
            moved[is_here] = own - start + read
            operands.append((self.dim, ((start, stop),) if own.size else ()))
            before += value.shape[self.dim]
            read += stop - start
        return Part(Slice(self.dim, runs_of(moved), self.fill), rows, operands)

    def cost(self, node: Node) -> Cost:
        return Cost(traffic=0 if self.is_view(node) else 2 * node.output.nbytes)


def padded_runs(start: int, stop: int, length: int) -> Runs:
    """The positions from `start` to `stop` of a dimension of that length. Those outside it are padding."""
    inside = Run(max(start, 0), min(stop, length) - max(start, 0))
    runs = padding(min(stop, 0) - start), inside, padding(stop - max(start, length))
    return tuple(run for run in runs if run.length > 0)


def pick(sources: Sequence[Tensor], dim: int, runs: Runs, fill: float = 0.0) -> Tensor:
    """Record a Slice, unless it would change nothing."""
    if len(sources) == 1 and runs == (Run(0, sources[0].shape[dim]),):
        return sources[0]
    return apply(Slice(dim, runs, fill), *sources)


def join(parts: Sequence[Tensor], dim: int) -> Tensor:
    """Record the Slices that put `parts` end to end."""
    if len(parts) == 1:
        return parts[0]
    halves = join(parts[: len(parts) // 2], dim), join(parts[len(parts) // 2 :], dim)
    return pick(halves, dim, (Run(0, sum(half.shape[dim] for half in halves)),))
