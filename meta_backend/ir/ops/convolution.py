"""Convolutions and their transposes, over one to three dimensions. Arguments mean what they do in PyTorch.

The `padding` of a convolution may also give a (before, after) pair for each side, as in `[(2, 0)]` for a causal one.
"""

from collections.abc import Sequence

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.ops.arguments import WHOLE_NUMBER, Pair, for_each_side
from meta_backend.ir.ops.types import Operand, computes_in_float32, floats
from meta_backend.ir.primitives import Conv
from meta_backend.ir.primitives.convolution import count_windows
from meta_backend.ir.primitives.layout import padded_runs, pick
from meta_backend.ir.runs import FILL, runs_of
from meta_backend.ir.tensor import Tensor, apply, graph_of

Padding = Pair | Sequence[Sequence[int]]
_SIDES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def by_channel(op: str, name: str, operand: Operand, x: Tensor, dim: int = 1) -> Tensor:
    """A vector with an entry for each channel of `x`, in a shape that broadcasts to it."""
    values = floats(op, graph_of(x), operand)
    if values.shape != (x.shape[dim],):
        raise InputError(f"{op}: the {name} has shape {values.shape}, but there are {x.shape[dim]} channels")
    return values if dim == x.ndim - 1 else values.reshape(values.shape + (1,) * (x.ndim - 1 - dim))


def _paddings(op: str, padding: Padding, sides: int) -> list[tuple[int, int]]:
    if isinstance(padding, list | tuple) and len(padding) == sides and isinstance(padding[0], list | tuple):
        pairs = [for_each_side(op, "a side's padding", pair, 0) for pair in padding]
        return [(before, after) for before, after in pairs]
    return [(each, each) for each in for_each_side(op, "padding", padding, 0, sides)]  # type: ignore[arg-type]


@computes_in_float32
def _conv(
    sides: int,
    x: Tensor,
    weight: Operand,
    bias: Operand | None,
    stride: Pair,
    padding: Padding,
    dilation: Pair,
    groups: int,
    channels_last: bool = False,
) -> Tensor:
    op, graph = f"conv{sides}d", graph_of(x, weight, bias)
    x, filters = floats(op, graph, x), floats(op, graph, weight)
    strides, dilations = (
        for_each_side(op, "stride", stride, 1, sides),
        for_each_side(op, "dilation", dilation, 1, sides),
    )
    paddings = _paddings(op, padding, sides)
    channels, first = (x.ndim - 1, x.ndim - 1 - sides) if channels_last else (1, 2)
    if (
        (x.ndim != sides + 2 and not (channels_last and x.ndim == 2))
        or filters.ndim != sides + 2
        or not (isinstance(groups, WHOLE_NUMBER) and groups > 0)
        or x.shape[channels] != filters.shape[-1 if channels_last else 1] * groups
        or len(filters) % groups
        or 0 in filters.shape + x.shape[-1 - sides :]
    ):
        names = _SIDES[sides]
        layout = f"[batch, in, {names}] and [out, in / groups, {names}]"
        layout = f"[batch, {names}, in] or [{names}, in], and [out, {names}, in / groups]" if channels_last else layout
        raise InputError(
            f"{op}: x has shape {x.shape} and the weight {filters.shape}, in {groups!r} groups; they must be {layout}"
        )
    taps, lengths = filters.shape[1:-1] if channels_last else filters.shape[2:], x.shape[first : first + sides]
    extents = [(count - 1) * apart + 1 for count, apart in zip(taps, dilations, strict=True)]
    if min(map(count_windows, lengths, extents, strides, paddings)) < 1:
        raise InputError(f"{op}: filters that span {extents} do not fit {lengths} with padding {padding}")
    for side, (before, after) in enumerate(paddings):
        if max(before, after) >= extents[side]:  # the primitive needs every window to touch x
            x = pick([x], first + side, padded_runs(-before, lengths[side] + after, lengths[side]))
            paddings[side] = 0, 0
    result = apply(Conv(strides, tuple(paddings), dilations, bool(channels_last)), x, filters)
    return result if bias is None else result + by_channel(op, "bias", bias, result, channels)


@computes_in_float32
def _conv_transpose(
    sides: int,
    x: Tensor,
    weight: Operand,
    bias: Operand | None,
    stride: Pair,
    padding: Pair,
    output_padding: Pair,
    groups: int,
    dilation: Pair,
) -> Tensor:
    """One convolution gives, for each row of `x`, the `stride` rows of the result that start there."""
    op, graph = f"conv_transpose{sides}d", graph_of(x, weight, bias)
    x, filters = floats(op, graph, x), floats(op, graph, weight)
    strides, dilations = (
        for_each_side(op, "stride", stride, 1, sides),
        for_each_side(op, "dilation", dilation, 1, sides),
    )
    cut, added = (
        for_each_side(op, "padding", padding, 0, sides),
        for_each_side(op, "output_padding", output_padding, 0, sides),
    )
    if (
        (x.ndim, filters.ndim) != (sides + 2, sides + 2)
        or not (isinstance(groups, WHOLE_NUMBER) and groups > 0)
        or x.shape[1] != len(filters)
        or len(filters) % groups
        or 0 in filters.shape + x.shape[1:]
    ):
        raise InputError(
            f"{op}: x has shape {x.shape} and the weight {filters.shape}, in {groups!r} groups; they must be "
            f"[batch, in, {_SIDES[sides]}] and [in, out / groups, {_SIDES[sides]}]"
        )
    extents = (np.array(filters.shape[2:]) - 1) * dilations + 1
    stops = ((np.array(x.shape[2:]) - 1) * strides + extents - cut + added).tolist()
    if any(start >= stop for start, stop in zip(cut, stops, strict=True)):
        raise InputError(f"{op}: padding {padding} leaves nothing of the result")

    by_phase = _filters_by_phase(filters, strides, dilations, groups)
    overlaps = tuple((taps - 1, taps - 1) for taps in by_phase.shape[2:])
    y = apply(Conv((1,) * sides, overlaps, (1,) * sides), x, by_phase)
    out, lengths = filters.shape[1] * groups, y.shape[2:]
    interleaved = [dim for side in range(sides) for dim in (2 + sides + side, 2 + side)]
    y = y.reshape(len(y), out, *strides, *lengths).transpose(0, 1, *interleaved)
    y = y.reshape(len(y), out, *np.multiply(lengths, strides).tolist())
    for dim, (start, stop) in enumerate(zip(cut, stops, strict=True), 2):
        y = pick([y], dim, padded_runs(start, stop, y.shape[dim]))
    return y if bias is None else y + by_channel(op, "bias", bias, y)


def _filters_by_phase(filters: Tensor, strides: Sequence[int], dilations: Sequence[int], groups: int) -> Tensor:
    """From [in, out / groups, *taps] to [out * phases, in / groups, *taps of one phase], in reverse."""
    (channels, out, *all_taps), sides = filters.shape, len(strides)
    sizes = []
    for dim, (taps, stride, dilation) in enumerate(zip(all_taps, strides, dilations, strict=True), 2):
        count = (taps - 1) * dilation // stride + 1
        places = (np.arange(stride)[:, None] + np.arange(count)[::-1] * stride).ravel()
        is_tap = (places % dilation == 0) & (places // dilation < taps)
        filters = pick([filters], dim, runs_of(np.where(is_tap, places // dilation, FILL)))
        sizes += [stride, count]
    phases, taps_of_phase = range(3, 3 + 2 * sides, 2), range(4, 3 + 2 * sides, 2)
    filters = filters.reshape(groups, channels // groups, out, *sizes).transpose(0, 2, *phases, 1, *taps_of_phase)
    return filters.reshape(-1, channels // groups, *sizes[1::2])


def conv1d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    channels_last: bool = False,
) -> Tensor:
    """For `x` of [batch, in, length] and a `weight` of [out, in / groups, taps].

    With `channels_last`, `x` is [length, in] or [batch, length, in], and the weight is [out, taps, in / groups].
    That form has the fastest kernels, for a stride of 1 and one group.
    """
    return _conv(1, x, weight, bias, stride, padding, dilation, groups, channels_last)


def conv2d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """For `x` of [batch, in, height, width] and a `weight` of [out, in / groups, height, width]."""
    return _conv(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """For `x` of [batch, in, depth, height, width] and a `weight` of [out, in / groups, depth, height, width]."""
    return _conv(3, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """For `x` of [batch, in, length] and a `weight` of [in, out / groups, length]."""
    return _conv_transpose(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """For `x` of [batch, in, height, width] and a `weight` of [in, out / groups, height, width]."""
    return _conv_transpose(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    x: Tensor,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
) -> Tensor:
    """For `x` of [batch, in, depth, height, width] and a `weight` of [in, out / groups, depth, height, width]."""
    return _conv_transpose(3, x, weight, bias, stride, padding, output_padding, groups, dilation)
