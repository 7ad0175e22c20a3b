"""The strategies for running one op on a group of devices, read from its rule."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import Node, Op, Value
from meta_backend.ir.primitives import Reshape, Slice
from meta_backend.ir.ranges import Ranges
from meta_backend.ir.rule import Dims, Factor, Rule, Window
from meta_backend.ir.runs import FILL, indices_of, runs_of
from meta_backend.sharding.placement import (
    MIRRORED,
    PARTIAL,
    Cut,
    Overlapping,
    Placement,
    Split,
    cut_into,
    holders,
    positions,
    whole_on,
)

# A slice that shuffles a split tensor more than this is better off with all of it.
_MOST_NEW_SEGMENTS = 8
# A reshape that merges a split dimension into an outer one repeats its segments. Too many make every later op slow.
_MOST_REPEATS = 256


class OpStrategy(NamedTuple):
    """One way to run an op on a group: a placement for each operand, and one for the result."""

    operands: Sequence[Placement]
    result: Placement
    follows: int | None = None
    """The operand that is used as it lies."""
    ops: Sequence[Op] | None = None
    """The op of each member, where they differ from the node's."""
    needed_by: str = ""
    """If set, the node computes nothing. It only moves its operand, for the purpose that this names."""


def whole(node: Node, placement: Placement = MIRRORED) -> OpStrategy:
    """Every member, or those of a Held, does all of it."""
    return OpStrategy([placement] * len(node.inputs), placement)


def following(node: Node, rule: Rule, operand: int, split: Split) -> OpStrategy | None:
    """The strategy that uses an operand as it lies, if the rule allows it."""
    factor, members = rule.operands[operand][split.dim], len(split.segments[0])
    if not factor and isinstance(node.op, Slice):
        return sliced_in_place(node.op, [split]) if len(node.inputs) == 1 else None
    for window in rule.windows:
        slides = rule.result[window.dim] == factor if factor else (operand, split.dim) == (0, window.dim)
        if slides:
            result = split.moved(window.dim) if factor else _shares_of_windows(node, window, split)
            return _by_windows(node, result, MIRRORED)._replace(result=result, follows=operand)
    if not factor or not _is_aligned(split, factor):
        reshaped = isinstance(node.op, Reshape) and _reshaped(split, node.inputs[0].shape, node.output.shape)
        return OpStrategy([split], reshaped, 0) if reshaped else None
    steps = split.moved(0, divide=factor.unit)
    ops = None
    if node.op.on_shard(factor.name, ()) is not node.op:
        ops = [node.op.on_shard(factor.name, steps.ranges(member)) for member in range(members)]
    operands = [_placed(dims, factor, steps, MIRRORED) for dims in rule.operands]
    return OpStrategy(operands, _placed(rule.result, factor, steps, PARTIAL), operand, ops)


def giving(node: Node, wanted: Placement, members: int) -> OpStrategy:
    """The strategy that computes as little as it can beyond the `wanted` part of the result."""
    if not isinstance(wanted, Cut):
        return whole(node, wanted)
    rule, needed = node.op.rule(node), whole_on(holders(wanted, members), members)
    if rule.windows and wanted.dim in [window.dim for window in rule.windows]:
        return _by_windows(node, wanted, needed)
    factor = rule.result[wanted.dim]
    if isinstance(node.op, Reshape) and isinstance(wanted, Split) and not (factor and _is_aligned(wanted, factor)):
        source = _reshaped(wanted, node.output.shape, node.inputs[0].shape)
        if source:
            return OpStrategy([source], wanted)
    if not factor:
        return whole(node, needed)
    if isinstance(wanted, Split) and not _is_aligned(wanted, factor):
        wanted = Overlapping(wanted.pieces, wanted.dim)
    steps = wanted.moved(wanted.dim, divide=factor.unit)
    operands = [_placed(dims, factor, steps, needed) for dims in rule.operands]
    for value, placement in zip(node.inputs, operands, strict=True):
        if placement is not needed and value.is_packed:
            return whole(node, needed)
    return OpStrategy(operands, _placed(rule.result, factor, steps, needed))


def _is_aligned(split: Split, factor: Factor) -> bool:
    return factor.unit == 1 or not any(position % factor.unit for position in split.cuts())


def _reshaped(split: Split, before: Shape, after: Shape) -> Split | None:
    """The same elements after a reshape that merges the split dimension with outer ones, or that parts them again.

    Split tokens of [batch, tokens] are one segment for each sequence in [batch * tokens].
    """
    if 0 in before or not after:
        return None
    if max(split.sizes()) == before[split.dim]:  # one member has it all, such as a class token
        return Split(0, (tuple(after[0] if size else 0 for size in split.sizes()),))
    segments, count = split.segments, len(split.segments)
    period = next(n for n in range(1, count + 1) if count % n == 0 and segments == segments[:n] * (count // n))
    periods = math.prod(before[: split.dim]) * count // period
    in_elements = Split(0, segments[:period]).moved(0, multiply=math.prod(before[split.dim + 1 :]))
    for dim in reversed(range(len(after))):
        repeats, rest = divmod(periods, math.prod(after[:dim]))
        unit = math.prod(after[dim + 1 :])
        if not rest and repeats <= _MOST_REPEATS and not any(cut % unit for cut in in_elements.cuts()):
            return Split(dim, in_elements.moved(dim, divide=unit).segments * repeats)
    return None


def _placed(dims: Dims, factor: Factor, steps: Cut, otherwise: Placement) -> Placement:
    for dim, each in enumerate(dims):
        if each and each.name == factor.name:
            return steps.moved(dim, multiply=each.unit)
    return otherwise


def _shares_of_windows(node: Node, window: Window, split: Split) -> Split:
    """A result goes to the member that has the row where its window would start without padding."""
    length, count = node.inputs[0].shape[window.dim], node.output.shape[window.dim]
    ends = itertools.accumulate(split.sizes(), initial=0)
    cuts = [count if end == length else min(-(-end // window.stride), count) for end in ends]
    return Split(window.dim, (tuple(stop - start for start, stop in itertools.pairwise(cuts)),))


def _by_windows(node: Node, wanted: Cut, uncut: Placement) -> OpStrategy:
    """Each member reads its rows with their halo. Where those come from is for resharding to find out."""
    all_rows = list(wanted.pieces)
    parts = [node.op.part(node, wanted.dim, rows) if rows else None for rows in all_rows]

    def placed(value: Value, dim: int, pieces: list[Ranges]) -> Cut:
        is_like_the_result = pieces == all_rows and value.shape[dim] == node.output.shape[wanted.dim]
        return wanted.moved(dim) if is_like_the_result else cut_into(pieces, dim, value.shape[dim])

    operands: list[Placement] = []
    for index, value in enumerate(node.inputs):
        reads = [part and part.operands[index] for part in parts]
        dim = next((read[0] for read in reads if read), None)
        operands.append(uncut if dim is None else placed(value, dim, [read[1] if read else () for read in reads]))
    result = placed(node.output, wanted.dim, [part.rows if part else () for part in parts])
    return OpStrategy(operands, result, ops=[part.op if part else node.op for part in parts])


def sliced_in_place(op: Slice, splits: Sequence[Split]) -> OpStrategy | None:
    """For a slice or a join whose sources are all split along its dimension.

    Each result stays on the device that has its source, and padding goes with what is next to it.
    """
    split = Split(op.dim, tuple(segment for each in splits for segment in each.segments))
    indices, members = indices_of(op.runs), len(split.segments[0])
    owners, places = positions(split)
    real = np.flatnonzero(indices != FILL)
    if not real.size:
        return None
    owner = owners[indices[real[np.searchsorted(real, np.arange(len(indices))).clip(max=len(real) - 1)]]]
    segment = np.cumsum(np.diff(owner, prepend=0) < 0)
    if segment[-1] >= len(split.segments) + _MOST_NEW_SEGMENTS:
        return None
    sizes = np.bincount(segment * members + owner, minlength=(segment[-1] + 1) * members).reshape(-1, members)
    local = np.where(indices == FILL, FILL, places[indices])
    ops = [Slice(op.dim, runs_of(local[owner == member]), op.fill) for member in range(members)]
    return OpStrategy(splits, Split(op.dim, tuple(map(tuple, sizes.tolist()))), 0, ops)
