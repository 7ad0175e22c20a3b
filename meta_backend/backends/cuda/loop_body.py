"""Writes the CUDA statements that compute a Fusion's values at a given place.

A place is an offset into a tensor's elements. A thread computes one element there, or LANES neighbours. Sizes are the
kernel's parameters and not part of its source, so a new length of input needs no new kernel.
"""

import contextlib
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence

from meta_backend.backends import jobs
from meta_backend.backends.cuda.expressions import expression_of
from meta_backend.ir.dtypes import F8, HALVES, I8, Shape
from meta_backend.ir.graph import Node, Value
from meta_backend.ir.passes.legalization import collapsed
from meta_backend.ir.passes.loop_fusion import unbroken_run
from meta_backend.ir.primitives import Cast, Constant, Elementwise, Norm, Reshape, Rope, Slice, Transpose, Zeros
from meta_backend.ir.primitives.fused import Fusion
from meta_backend.ir.runs import FILL

_MOST_SHORT_INDEX = (1 << 31) - (1 << 20)


def storage_of(value: Value) -> str:
    """What the kernels call its type. Integers and booleans are moved as the floats that have their bits."""
    return value.dtype.name if value.dtype in (*HALVES, F8, I8) else "F32"


class LoopBody:
    """Its methods add statements, and return an expression for lane `j` of what those have computed."""

    def __init__(self, op: Fusion) -> None:
        self.lines: list[str] = []
        self.numbers: list[int] = []
        """The parameters n0, n1 and so on."""
        self.runs: list[tuple[int, int, int]] = []
        """The tables of its slices, end to end."""
        self._op = op
        self._makers = {node.outputs[0]: node for node in op.nodes}
        self._known: ChainMap[Hashable, str] = ChainMap()
        self._names = itertools.count()
        values = (value for node in op.nodes for value in (*node.inputs, *node.outputs))
        self.is_large = any(math.prod(value.shape) > _MOST_SHORT_INDEX for value in values)

    def number(self, number: int) -> str:
        self.numbers.append(number)
        return f"n{len(self.numbers) - 1}"

    def index(self, expression: str) -> str:
        """A name for an offset."""
        if expression.isidentifier():
            return expression
        name = f"at{next(self._names)}"
        self.lines.append(f"const Index {name} = {expression};")
        return name

    def divmod(self, at: str, divisor: int) -> tuple[str, str]:
        if (key := (at, divisor)) not in self._known:
            # A division by a variable is slow, so a short index is multiplied by the divisor's reciprocal.
            shift = (divisor - 1).bit_length()
            reciprocal = (((1 << shift) - divisor) << 32) // divisor + 1
            size = self.number(divisor)
            by = size if self.is_large else f"{self.number(reciprocal)}, {self.number(shift)}"
            self._known[key] = quotient = self.index(f"quotient({at}, {by})")
            self._known[key, "remainder"] = self.index(f"{at} - {quotient} * {size}")
        return self._known[key], self._known[key, "remainder"]

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.lines.append(f"{opening} {{")
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents
        self.lines.append("}")

    def array(self, lanes: int, expression: str | None = None) -> str:
        """The name of a new array, with that expression in each lane."""
        name = f"v{next(self._names)}"
        self.lines.append(f"float {name}[8];")
        if expression:
            self.assign(name, lanes, expression)
        return name

    def computed(self, lanes: int, expression: str) -> str:
        return f"{self.array(lanes, expression)}[j]"

    def assign(self, name: str, lanes: int, expression: str) -> None:
        self.lines.append(f"EACH(j, {lanes}) {name}[j] = {expression};")

    def store(self, result: Value, at: str, lanes: int, expression: str | None = None, when: str = "true") -> None:
        if not expression:
            maker = self._makers[result]
            is_rounded_by_storing = isinstance(maker.op, Cast) and result.dtype in HALVES
            expression = self.value(maker.inputs[0] if is_rounded_by_storing else result, at, lanes)
        name, place = self.array(lanes, expression), self._op.results.index(result)
        self.lines.append(f"if ({when}) store<{lanes}, {storage_of(result)}>(y{place}, {at}, {name});")

    def across_row(self, function: str, lanes: int, term: str) -> str:
        """The "sum" or the "max" of a row's terms, which are not negative in a "max"."""
        name = f"r{next(self._names)}"
        self.lines += [
            f"__shared__ float {name}_by_warp[32];",
            f"float {name} = 0;",
            f"EACH(j, {lanes}) {name} = fold<{function.upper()}>({name}, {term});",
            f"{name} = fold_row<{function.upper()}, ROW_THREADS>(is_own ? {name} : 0, {name}_by_warp);",
        ]
        return name

    def value(self, value: Value, at: str, lanes: int) -> str:
        if (key := (value, at, lanes)) not in self._known:
            self._known[key] = self._compute(value, at, lanes)
        return self._known[key]

    def _compute(self, value: Value, at: str, lanes: int) -> str:
        if not (node := self._makers.get(value)):
            name, place = self.array(lanes), self._op.parameters.index(value)
            self.lines.append(f"load<{lanes}, {storage_of(value)}>(x{place}, {at}, {name});")
            return f"{name}[j]"
        match op := node.op:
            case Constant():
                return self._word(int(op.data.reshape(-1)[:1].view("u4")[0]))
            case Zeros():
                return "0.0f"
            case Reshape():
                return self.value(node.inputs[0], at, lanes)
            case Elementwise() | Cast():
                operands = [self._broadcast(x, x.shape, value.shape, at, lanes) for x in node.inputs]
                return self.computed(lanes, expression_of(node, operands))
            case Norm():
                return self._norm(node, op, at, lanes)
            case Rope():
                return self._rope(node, op, at, lanes)
        if unbroken_run(node) % lanes:
            return self._by_lane(lanes, at, lambda each: self.value(value, each, 1))
        if isinstance(op, Slice):
            return self._slice(node, op, at, lanes)
        assert isinstance(op, Transpose)
        (x,) = node.inputs
        strides = [jobs.strides_of(x.shape)[dim] for dim in op.dims]
        return self.value(x, self._offset(at, value.shape, strides), lanes)

    def _word(self, bits: int) -> str:
        return f"WORD((u32){self.number(bits)})"

    def _by_lane(self, lanes: int, at: str, compute: Callable[[str], str]) -> str:
        """For elements whose operands are not neighbours."""
        name, lane = self.array(lanes), f"k{next(self._names)}"
        with self.block(f"EACH({lane}, {lanes})"):
            expression = compute(self.index(f"{at} + {lane}"))
            self.lines.append(f"EACH(j, 1) {name}[{lane}] = {expression};")
        return f"{name}[j]"

    def _offset(self, at: str, sizes: Sequence[int], strides: Sequence[int]) -> str:
        """Where the element at a place in a tensor of those sizes lies in one that has those strides."""
        dims = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
        terms = []
        while any(stride for _, stride in dims):
            (size, stride), coordinate = dims.pop(), at
            if dims:
                at, coordinate = self.divmod(at, size)
            if stride:
                terms.append(coordinate if stride == 1 else f"{coordinate} * {self.number(stride)}")
        return self.index(" + ".join(terms) or "0")

    def _broadcast(self, value: Value, own: Shape, shape: Shape, at: str, lanes: int) -> str:
        """`value`, taken to have the shape `own`, as an operand of a result that has `shape`."""
        maker = self._makers.get(value)
        if math.prod(own) == math.prod(shape) or (maker and isinstance(maker.op, Constant)):
            return self.value(value, at, lanes)
        sizes, own_sizes = collapsed(shape, [own])
        if sizes[-1] % lanes:
            return self._by_lane(lanes, at, lambda each: self._broadcast(value, own, shape, each, 1))
        offset = self._offset(at, sizes, jobs.strides_of(own_sizes))
        return (
            self.value(value, offset, lanes)
            if own_sizes[-1] > 1
            else self.value(value, offset, 1).replace("[j]", "[0]")
        )

    def _slice(self, node: Node, op: Slice, at: str, lanes: int) -> str:
        outer, length, inner = jobs.around(node.output.shape, op.dim)
        line, column = self.divmod(at, inner) if inner > 1 else (at, "0")
        item, row = self.divmod(line, length) if outer > 1 else ("0", line)
        if len(op.runs) == 1 and op.runs[0].step == 1:
            source = self.index(f"{row} + {self.number(op.runs[0].start)}")
        else:
            source = self.index(f"index_in(runs + {self.number(len(self.runs))}, {self.number(len(op.runs))}, {row})")
            self.runs += jobs.run_table(op)[:-1]

        def read(operand: Value, row: str) -> str:
            size, stride = self.number(operand.shape[op.dim]), self.number(inner)
            return self.value(operand, self.index(f"({item} * {size} + {row}) * {stride} + {column}"), lanes)

        first, *second = node.inputs
        has_fill = any(run.start == FILL for run in op.runs)
        if not second and not has_fill:
            return read(first, source)
        name, size = self.array(lanes), self.number(first.shape[op.dim])
        with self.block(f"if ({source} == (Index){FILL})" if has_fill else "if (false)"):
            self.assign(name, lanes, self._word(jobs.fill_bits(node, op)))
        with self.block(f"else if ({source} < {size})" if second else "else"):
            self.assign(name, lanes, read(first, source))
        for operand in second:
            with self.block("else"):
                self.assign(name, lanes, read(operand, f"{source} - {size}"))
        return f"{name}[j]"

    def _norm(self, node: Node, op: Norm, at: str, lanes: int) -> str:
        x, width = self.value(node.inputs[0], at, lanes), node.output.shape[-1]
        column = self.index(f"{at} % {width}")
        gain, *bias = (self.value(factor, column, lanes) for factor in node.inputs[1:])
        if op.centred:
            total = self.across_row("sum", lanes, x)
            x = self.computed(lanes, f"{x} - {total} * (1.0f / {width})")
        squares = self.across_row("sum", lanes, f"{x} * {x}")
        self.lines.append(f"{squares} = rsqrtf({squares} * (1.0f / {width}) + (float){float(op.eps)!r});")
        return self.computed(lanes, " + ".join([f"{x} * {squares} * {gain}", *bias]))

    def _rope(self, node: Node, op: Rope, at: str, lanes: int) -> str:
        (x, *tables), (*leading, width) = node.inputs, node.output.shape
        half, entries = width // 2, tables[0].shape[-1]
        if (width if op.interleaved else half) % lanes:
            return self._by_lane(lanes, at, lambda each: self._rope(node, op, each, 1))
        own, column = self.value(x, at, lanes), self.index(f"{at} % {width}")
        if op.interleaved and lanes > 1:
            is_first, other = "j % 2 == 0", f"{self.array(lanes, own)}[j ^ 1]"
        else:
            is_first, gap = (f"{column} % 2 == 0", 1) if op.interleaved else (f"{column} < {half}", half)
            other = self.value(x, self.index(f"{is_first} ? {at} + {gap} : {at} - {gap}"), lanes)

        def entry(table: Value) -> str:
            def read(at: str, lanes: int) -> str:
                return self._broadcast(table, table.shape, (*leading, entries), at, lanes)

            if entries == width:
                return read(at, lanes)
            if not op.interleaved:
                return read(self.index(f"{at} / {width} * {half} + {column} % {half}"), lanes)
            if lanes == 1:
                return read(self.index(f"{at} / 2"), 1)
            pairs = self.array(lanes // 2, read(self.index(f"{at} / 2"), lanes // 2))
            return f"{pairs}[j / 2]"

        cos, sin = map(entry, tables)
        return self.computed(lanes, f"{own} * {cos} + ({is_first} ? -{other} : {other}) * {sin}")
