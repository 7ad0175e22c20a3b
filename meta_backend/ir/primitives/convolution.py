"""The ops that slide a window: the convolution, and the pool. Every window must touch the operand."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meta_backend.ir.dtypes import F32, TensorType, resized
from meta_backend.ir.graph import Cost, Node, Op, Part, Role, Value
from meta_backend.ir.primitives.checks import require, require_float32
from meta_backend.ir.primitives.layout import join, pick
from meta_backend.ir.primitives.reductions import UFUNCS, Reduction
from meta_backend.ir.ranges import Ranges
from meta_backend.ir.rule import Dims, Factor, Rule, Window, free_but
from meta_backend.ir.runs import FILL, Runs, bounds, runs_of
from meta_backend.ir.tensor import Tensor, apply, value_of

# With fewer, transforming the patches costs what the products save.
_FEWEST_WINOGRAD_CHANNELS = 32
Padding = tuple[int, int]


def count_windows(length: int, extent: int, stride: int, padding: Padding) -> int:
    return (length + sum(padding) - extent) // stride + 1


def _windows(x: np.ndarray, dim: int, extent: int, stride: int, padding: Padding, fill: float = 0) -> np.ndarray:
    """Each window lies along a new last dimension."""
    padded = np.pad(x, [padding if each == dim else (0, 0) for each in range(x.ndim)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, extent, dim)
    return windows[(slice(None),) * dim + (slice(None, None, stride),)]


def _halo(rows: Ranges, length: int, extent: int, stride: int, before: int) -> tuple[Ranges, Ranges, Padding]:
    """The unbroken run of windows that includes `rows`, the rows that it reads, and its own padding."""
    start, stop = rows[0][0], rows[-1][1]
    first, last = start * stride - before, (stop - 1) * stride - before + extent
    return ((start, stop),), ((max(first, 0), min(last, length)),), (max(-first, 0), max(last - length, 0))


@dataclass(frozen=True)
class Pool(Op):
    """The sum or the largest of each window along `dim`."""

    NAME = "pool"
    function: Reduction
    dim: int
    size: int
    stride: int
    padding: Padding

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        (x,) = operands
        require_float32(x)
        count = count_windows(x.shape[self.dim], self.size, self.stride, self.padding)
        return [TensorType(resized(x.shape, self.dim, count), F32 if self.function == "sum" else x.dtype)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        fill = 0 if self.function == "sum" else -np.inf
        return [
            UFUNCS[self.function].reduce(_windows(arrays[0], self.dim, self.size, self.stride, self.padding, fill), -1)
        ]

    def rule(self, node: Node) -> Rule:
        dims = free_but(len(node.output.shape), self.dim)
        return Rule((dims,), dims, windows=(Window(self.dim, self.stride),))

    def part(self, node: Node, dim: int, rows: Ranges) -> Part:
        rows, read, padding = _halo(rows, node.inputs[0].shape[dim], self.size, self.stride, self.padding[0])
        return Part(dataclasses.replace(self, padding=padding), rows, [(dim, read)])


@dataclass(frozen=True)
class Conv(Op):
    """A convolution of (x, filters) over one to three dimensions, with a stride, padding and dilation for each.

    `x` is [batch, channels, *sides] and the filters are [out, channels / groups, *taps]. With `channels_last`, they are
    [batch, *sides, channels] and [out, *taps, channels / groups], and a signal of one side may have no batch.
    """

    NAME = "conv"
    stride: tuple[int, ...]
    padding: tuple[Padding, ...]
    dilation: tuple[int, ...]
    channels_last: bool = False

    def _layout(self, rank: int) -> tuple[int, int]:
        """In a tensor of that rank, the dimensions of the channels and of the first side."""
        return (rank - 1, rank - 1 - len(self.stride)) if self.channels_last else (1, 2)

    def _extent(self, filters: Value | np.ndarray, side: int) -> int:
        taps = filters.shape[side + (1 if self.channels_last else 2)]
        return (taps - 1) * self.dilation[side] + 1

    def groups(self, node: Node) -> int:
        (x, filters), channels = node.inputs, -1 if self.channels_last else 1
        return x.shape[channels] // filters.shape[channels]

    def infer(self, operands: Sequence[Value]) -> Sequence[TensorType]:
        x, filters = operands
        require_float32(x, filters)
        require(len(filters.shape) == len(self.stride) + 2, "filters with taps for each side")
        channels, first = self._layout(len(x.shape))
        shape = list(resized(x.shape, channels, filters.shape[0]))
        for side, (stride, padding) in enumerate(zip(self.stride, self.padding, strict=True)):
            extent = self._extent(filters, side)
            require(max(padding) < extent, "windows that touch the operand")
            shape[first + side] = count_windows(shape[first + side], extent, stride, padding)
        return [TensorType(tuple(shape), F32)]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, filters = arrays
        extents = [self._extent(filters, side) for side in range(len(self.stride))]
        if self.channels_last:
            x = np.moveaxis(x if x.ndim == filters.ndim else x[None], -1, 1)
            filters = np.moveaxis(filters, -1, 1)
        for side, extent in enumerate(extents):
            x = _windows(x, 2 + side, extent, self.stride[side], self.padding[side])[..., :: self.dilation[side]]
        groups, sides, taps = x.shape[1] // filters.shape[1], "xyz"[: len(extents)], "ijk"[: len(extents)]
        x = x.reshape(len(x), groups, filters.shape[1], *x.shape[2:])
        filters = filters.reshape(groups, -1, *filters.shape[1:])
        y = np.einsum(f"ngc{sides}{taps},goc{taps}->ngo{sides}", x, filters)
        y = y.reshape(len(y), groups * y.shape[2], *y.shape[3:])
        return [np.moveaxis(y, 1, -1) if self.channels_last else y]

    def rule(self, node: Node) -> Rule:
        (x, filters), groups = node.inputs, self.groups(node)
        group_sizes = (
            (filters.shape[-1 if self.channels_last else 1], filters.shape[0] // groups) if groups > 1 else None
        )
        return _conv_rule(self.stride, self.channels_last, len(x.shape) == len(filters.shape), group_sizes)

    def part(self, node: Node, dim: int, rows: Ranges) -> Part:
        x, filters = node.inputs
        side = dim - self._layout(len(x.shape))[1]
        extent = self._extent(filters, side)
        rows, read, padding = _halo(rows, x.shape[dim], extent, self.stride[side], self.padding[side][0])
        paddings = (*self.padding[:side], padding, *self.padding[side + 1 :])
        return Part(Conv(self.stride, paddings, self.dilation, self.channels_last), rows, [(dim, read), None])

    def cost(self, node: Node) -> Cost:
        filters = node.inputs[1]
        flops = 2 * math.prod(node.output.shape) * math.prod(filters.shape[1:])
        return Cost(flops, self._efficiency(filters), gpu_efficiency=0.5)

    def _efficiency(self, filters: Value) -> float:
        """Toom-Cook spares nearly half of a signal's products, and up to three quarters of an image's."""
        if filters.role is Role.FILTER:
            return 1.25
        taps = filters.shape[1:-1] if self.channels_last else filters.shape[2:]
        channels = filters.shape[-1 if self.channels_last else 1]
        is_plain_3x3 = taps[-2:] == (3, 3) and self.stride[-2:] == self.dilation[-2:] == (1, 1)
        return 2.6 if is_plain_3x3 and min(filters.shape[0], channels) >= _FEWEST_WINOGRAD_CHANNELS else 0.8

    def weight_role(self, node: Node) -> Role:
        is_plain_signal = self.channels_last and self.stride == (1,) and self.groups(node) == 1
        return Role.FILTER if is_plain_signal else Role.DENSE

    def label(self, node: Node) -> str:
        return f"conv{len(self.stride)}d"

    def decompose(self, operands: Sequence[Tensor]) -> Tensor:
        """Each step leads towards two sides with the channels first, and from there to a matmul."""
        x, filters = operands
        if value_of(filters).role is Role.FILTER:
            return join([apply(self, signal, filters)[None] for signal in x], 0)
        if self.channels_last:
            return self._with_channels_first(x, filters)
        if len(self.stride) == 1:
            flat = Conv((1, *self.stride), ((0, 0), *self.padding), (1, *self.dilation))
            return apply(flat, x[:, :, None], filters[:, :, None]).squeeze(2)
        if len(self.stride) == 3:
            return self._by_planes(x, filters)
        return self._as_matmul(x, filters)

    def _with_channels_first(self, x: Tensor, filters: Tensor) -> Tensor:
        rank = filters.ndim
        order, first = (0, rank - 1, *range(1, rank - 1)), dataclasses.replace(self, channels_last=False)
        y = apply(first, (x if x.ndim == rank else x[None]).transpose(order), filters.transpose(order))
        y = y.transpose(0, *range(2, rank), 1)
        return y if x.ndim == rank else y.squeeze(0)

    def _rows_met(self, length: int, filters: Tensor, side: int, taps: Sequence[int]) -> Runs:
        """For each of those taps in turn, the row that it meets in each window."""
        count = count_windows(length, self._extent(value_of(filters), side), self.stride[side], self.padding[side])
        starts = np.arange(count) * self.stride[side] - self.padding[side][0]
        indices = (np.array(taps)[:, None] * self.dilation[side] + starts).ravel()
        return runs_of(np.where((indices < 0) | (indices >= length), FILL, indices))

    def planes_met(self, planes_first: Tensor, filters: Tensor) -> dict[int, Tensor]:
        """For each tap of the first side, the planes of [batch, planes, ...] that it meets, as one batch.

        A tap that meets only padding is left out, as two of three are when a causal video VAE decodes a picture.
        """
        met = {tap: self._rows_met(planes_first.shape[1], filters, 0, [tap]) for tap in range(filters.shape[2])}
        real = {tap: runs for tap, runs in met.items() if bounds(runs)} or {0: met[0]}
        return {tap: pick([planes_first], 1, runs).flatten(0, 1) for tap, runs in real.items()}

    @property
    def of_a_plane(self) -> "Conv":
        return Conv(self.stride[1:], self.padding[1:], self.dilation[1:])

    def _by_planes(self, x: Tensor, filters: Tensor) -> Tensor:
        """A 2-D convolution for each tap of the first side, with the planes that it meets as a batch."""
        met = self.planes_met(x.swapaxes(1, 2), filters)
        terms = [apply(self.of_a_plane, planes, filters[:, :, tap]) for tap, planes in met.items()]
        total = functools.reduce(operator.add, terms)
        return total.reshape(len(x), -1, *total.shape[1:]).swapaxes(1, 2)

    def _as_matmul(self, x: Tensor, filters: Tensor) -> Tensor:
        (batch, channels, _, _), (out, depth, rows, columns) = x.shape, filters.shape
        patches = pick([x], 2, self._rows_met(x.shape[2], filters, 0, range(rows)))
        patches = pick([patches], 3, self._rows_met(x.shape[3], filters, 1, range(columns)))
        height, width = patches.shape[2] // rows, patches.shape[3] // columns
        if columns > 1:
            patches = patches.reshape(batch * channels * rows, height, columns, width).swapaxes(1, 2)
        groups = channels // depth
        product = filters.reshape(groups, out // groups, -1) @ patches.reshape(batch, groups, -1, height * width)
        return product.reshape(batch, out, height, width)


@functools.cache
def _conv_rule(
    strides: tuple[int, ...], channels_last: bool, has_batch: bool, group_sizes: tuple[int, int] | None
) -> Rule:
    """`group_sizes` are the channels in and out of one group, if there are several groups."""
    inner, outer = (Factor("groups", size) for size in group_sizes) if group_sizes else (Factor("in"), Factor("out"))
    batch, sides = (Factor("batch"),) if has_batch else (), (None,) * len(strides)

    def arranged(lead: Dims, channels: Factor | None) -> Dims:
        return (*lead, *sides, channels) if channels_last else (*lead, channels, *sides)

    first_side = len(batch) if channels_last else 2
    return Rule(
        (arranged(batch, inner), arranged((outer,), None if group_sizes else inner)),
        arranged(batch, outer),
        windows=tuple(Window(dim, stride) for dim, stride in enumerate(strides, first_side)),
    )
