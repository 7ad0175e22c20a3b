"""The strategies for running one op on a group of devices, read from its rule."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from meta_backend.ir.graph import Node
from meta_backend.ir.layout_ops import FILL
from meta_backend.sharding.placement import MIRRORED, PARTIAL, Overlapping, Placement, Split, positions, within
from meta_backend.sharding.rules import Dims, Rule, Window

# A `take` that shuffles a split tensor more than this is better off with all of it.
_MOST_NEW_SEGMENTS = 8


class OpStrategy(NamedTuple):
    operands: Sequence[Placement]
    result: Placement
    follows: int | None = None
    """The operand that is used as it lies."""
    attrs: Callable[[int], dict[str, Any]] | None = None
    """Tells a member which part it has, where that cannot be seen from its operands' shapes."""


def repeated(node: Node) -> OpStrategy:
    """Every device does all of it."""
    return OpStrategy([MIRRORED] * len(node.inputs), MIRRORED)


def following(node: Node, rule: Rule, operand: int, split: Split) -> OpStrategy | None:
    """The strategy that uses an operand as it lies, if the rule allows it."""
    factor = rule.operands[operand][split.dim]
    if factor is None:
        if node.op == "take" and len(node.inputs) == 1:
            return taken_in_place(node, [split])
        window = next((window for window in rule.windows if window.dim == split.dim), None)
        return _with_halo(node, window, split) if window and operand == 0 else None
    if factor.unit > 1 and any(position % factor.unit for position in split.cuts()):
        return None
    steps = split.moved(0, divide=factor.unit)
    if factor.name in rule.cuts and not set(steps.cuts()) <= set(rule.cuts[factor.name]):
        return None

    def placed(dims: Dims, otherwise: Placement) -> Placement:
        for dim, each in enumerate(dims):
            if each and each.name == factor.name:
                return steps.moved(dim, multiply=each.unit)
        return otherwise

    tell = _LOCAL_ATTRS.get(factor.name)
    operands = [placed(dims, MIRRORED) for dims in rule.operands]
    return OpStrategy(
        operands, placed(rule.result, PARTIAL), operand, functools.partial(tell, node, steps) if tell else None
    )


def _table_rows(node: Node, steps: Split, member: int) -> dict[str, Any]:
    held = steps.ranges(member)
    return {"rows": within(node.attrs["rows"], held) if "rows" in node.attrs else held}


def _sequences(node: Node, steps: Split, member: int) -> dict[str, Any]:
    lengths, held = node.attrs["lengths"], steps.ranges(member)
    starts = itertools.accumulate(lengths, initial=0)
    return {"lengths": tuple(n for n, at in zip(lengths, starts, strict=False) if any(a <= at < b for a, b in held))}


_LOCAL_ATTRS = {"table_rows": _table_rows, "sequences": _sequences}


def _with_halo(node: Node, window: Window, split: Split) -> OpStrategy:
    """A result goes to the device that has the row where its window would start without padding."""
    dim, length, count = window.dim, node.inputs[0].shape[window.dim], node.output.shape[window.dim]
    ends = itertools.accumulate(split.sizes(), initial=0)
    cuts = [count if end == length else min(-(-end // window.stride), count) for end in ends]
    spans, pads = [], []
    for start, stop in itertools.pairwise(cuts):
        first = start * window.stride - window.before
        last = (stop - 1) * window.stride - window.before + window.extent
        spans.append((max(first, 0), min(last, length)) if stop > start else (0, 0))
        pads.append((max(-first, 0), max(last - length, 0)))

    def attrs(member: int) -> dict[str, Any]:
        if node.op == "pool":
            return {"padding": pads[member]}
        return {"padding": tuple(pads[member] if d == dim else p for d, p in enumerate(node.attrs["padding"], 2))}

    result = Split(dim, (tuple(stop - start for start, stop in itertools.pairwise(cuts)),))
    return OpStrategy([Overlapping(tuple(spans), dim), *[MIRRORED] * len(node.inputs[1:])], result, 0, attrs)


def taken_in_place(node: Node, splits: Sequence[Split]) -> OpStrategy | None:
    """For a `take` whose sources are all split along its dimension, such as a slice or a join.

    Each result stays on the device that has its source, and padding goes with what is next to it.
    """
    split = Split(splits[0].dim, tuple(segment for each in splits for segment in each.segments))
    indices, members = node.attrs["indices"], len(split.segments[0])
    owners, places = positions(split)
    real = np.flatnonzero(indices != FILL)
    if not real.size:
        return None
    owner = owners[indices[real[np.searchsorted(real, np.arange(len(indices))).clip(max=len(real) - 1)]]]
    segment = np.cumsum(np.diff(owner, prepend=0) < 0)
    if segment[-1] >= len(split.segments) + _MOST_NEW_SEGMENTS:
        return None
    sizes = np.bincount(segment * members + owner, minlength=(segment[-1] + 1) * members).reshape(-1, members)
    local = np.where(indices == FILL, FILL, places[indices]).astype(np.int32)
    result = Split(split.dim, tuple(map(tuple, sizes.tolist())))
    return OpStrategy(splits, result, 0, lambda member: {"indices": local[owner == member]})
