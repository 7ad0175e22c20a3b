"""Finds the dimensions that are best cut alike, and where they may be cut."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.primitives import Slice
from meta_backend.ir.rule import Factor, Rule
from meta_backend.ir.runs import Run
from meta_backend.sharding.placement import Split

Dimension = tuple[Value, int]
# With fewer rows for each device, causal attention is too little work to be worth balancing.
LEAST_FOLDED_ROWS = 128


class Segment(NamedTuple):
    """One run of a dimension that is cut by itself, such as the Q of a fused QKV weight."""

    family: "Family"
    share: Fraction
    """Its part of the dimension."""


@dataclass(eq=False)
class Family:
    """Dimensions that the ops' rules tie together, such as the heads of Q, K, V, O and the bias table."""

    members: list[Dimension]
    pieces: int
    """The most equal pieces that every member can be cut into without cutting through a head."""
    whole_somewhere: bool = False
    """Some op needs a member whole, so cutting the family costs a gather."""
    shared: bool = False
    """It is best kept whole on every device."""
    seams: list[frozenset[Fraction]] = field(default_factory=list)
    """For each op that has some, the positions at which a cut needs no halo, as fractions of the size."""
    grows: bool = False
    """Its later rows take more work than its earlier ones."""
    segments: Sequence[Segment] = ()
    """If it is a join of other dimensions, or is sliced into others, those in order. It is cut where they are."""
    is_join: bool = False
    """Its segments exist before it does."""


def _through_repeats(node: Node, rule: Rule) -> Rule:
    """A slice that repeats each element, as for grouped heads, carries a cut of its source to its result."""
    if not isinstance(node.op, Slice) or len(node.inputs) > 1:
        return rule
    dim, runs = node.op.dim, node.op.runs
    size = node.inputs[0].shape[dim]
    if size < 2 or len(runs) != size or any(run != Run(index, runs[0].length, 0) for index, run in enumerate(runs)):
        return rule
    before, after = rule.result[:dim], rule.result[dim + 1 :]
    return Rule(((*before, Factor("repeated"), *after),), (*before, Factor("repeated", runs[0].length), *after))


def _meets_a_weight(family: Family) -> bool:
    return any(value.role for value, _ in family.members)


def _link_slices(slices: Mapping[Node, Slice], joined: set[Family], families: Mapping[Dimension, Family]) -> None:
    """A weight's dimension can lie in segments if slices divide it without a gap. Any other slice needs it whole.

    `joined` has the results of joins.
    """
    by_source: dict[Family, set[tuple[Fraction, Segment]]] = {}
    for node, op in slices.items():
        (x,), (run,) = node.inputs, op.runs
        start, share = (Fraction(count, x.shape[op.dim]) for count in (run.start, run.length))
        by_source.setdefault(families[x, op.dim], set()).add((start, Segment(families[node.output, op.dim], share)))

    def segments_of(family: Family, outer: tuple[Family, ...] = ()) -> list[Segment] | None:
        """A slice may be sliced again, as K and V are after a product with their part of a weight."""
        if family in joined or family in outer:
            return None
        if family not in by_source:
            return [Segment(family, Fraction(1))]
        segments, end = list[Segment](), Fraction(0)
        for start, (part, share) in sorted(by_source[family], key=lambda each: each[0]):
            inner = segments_of(part, (*outer, family))
            if start != end or not inner or family.whole_somewhere:
                return None
            segments += [Segment(each.family, each.share * share) for each in inner]
            end += share
        return segments if end == 1 else None

    def link(family: Family) -> None:
        if family in by_source and (segments := segments_of(family)):
            family.segments = segments
            for _, (part, _) in by_source[family]:
                link(part)

    for source in filter(_meets_a_weight, by_source):
        link(source)
    for source, found in by_source.items():
        if not source.segments:
            for family in (source, *(segment.family for _, segment in found)):
                family.whole_somewhere = True


def _link_joins(joins: Mapping[Node, int], families: Mapping[Dimension, Family]) -> None:
    """A join can stay in segments if a weight takes it as it lies. Any other needs its parts whole."""
    results = Counter(families[node.output, dim] for node, dim in joins.items())
    for node, dim in reversed(list(joins.items())):
        joined, size = families[node.output, dim], node.output.shape[dim]
        parts = [families[value, dim] for value in node.inputs]
        is_simple = size and results[joined] == 1 and not any(part in results or part.segments for part in parts)
        if is_simple and not joined.whole_somewhere and _meets_a_weight(joined):
            joined.segments = [Segment(families[x, dim], Fraction(x.shape[dim], size)) for x in node.inputs]
            joined.is_join = True
        else:
            for family in (joined, *parts):
                family.whole_somewhere = True


def _projected(value: Value, makers: Mapping[Value, Node]) -> Value | None:
    """The product that `value` comes from, through whatever norms, rotations and reshapes follow it.

    None if that product is wider than a key and a value, and so has the queries too.
    """
    width = value.shape[-1]
    while (node := makers.get(value)) and node.inputs and node.inputs[0].shape and not node.flops:
        value = node.inputs[0]
    return None if node and node.flops and value.shape[-1] > 2 * width else value


def find_families(graph: Graph) -> dict[Dimension, Family]:
    families: dict[Dimension, Family] = {}

    def family_of(value: Value, dim: int) -> Family:
        if (value, dim) not in families:
            families[value, dim] = Family([(value, dim)], value.shape[dim])
        return families[value, dim]

    def merged(first: Family, second: Family) -> Family:
        large, small = (first, second) if len(first.members) >= len(second.members) else (second, first)
        if large is not small:
            large.members += small.members
            large.pieces = math.gcd(large.pieces, small.pieces)
            large.whole_somewhere |= small.whole_somewhere
            large.shared |= small.shared
            large.grows |= small.grows
            large.seams += small.seams
            families.update(dict.fromkeys(small.members, large))
        return large

    for value in (*graph.inputs.values(), *graph.weights.values()):
        for dim in range(len(value.shape)):
            family_of(value, dim)
    joins = {node: node.op.dim for node in graph.nodes if isinstance(node.op, Slice) and node.op.is_join(node)}
    slices = {node: node.op for node in graph.nodes if isinstance(node.op, Slice) and node.op.is_range(node)}
    makers = {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        rule, first_seen = _through_repeats(node, node.op.rule(node)), {}
        needs_whole = bool(node.inputs) and node not in joins and node not in slices
        for index in rule.shared:
            if source := _projected(node.inputs[index], makers):
                family_of(source, len(source.shape) - 1).shared = True
        for value, dims in zip((*node.inputs, node.output), (*rule.operands, rule.result), strict=True):
            for dim, factor in enumerate(dims):
                if factor is None:
                    family_of(value, dim).whole_somewhere |= needs_whole
                    continue
                steps, dimension = value.shape[dim] // factor.unit, (value, dim)
                if factor.name not in first_seen:
                    first_seen[factor.name] = dimension
                    family = family_of(value, dim)
                    family.grows |= factor.name == rule.growing
                    if factor.name in rule.seams:
                        family.seams.append(frozenset(Fraction(at, steps) for at in rule.seams[factor.name]))
                elif dimension in families:
                    family = merged(families[dimension], families[first_seen[factor.name]])
                else:  # as for nearly every dimension of a result
                    family = families[dimension] = families[first_seen[factor.name]]
                    family.members.append(dimension)
                family.pieces = math.gcd(family.pieces, steps)
    _link_slices(slices, {families[node.output, dim] for node, dim in joins.items()}, families)
    _link_joins(joins, families)
    return families


def share_out(pieces: int, ratios: Sequence[float], loads: Sequence[float]) -> list[int]:
    """Whole pieces in proportion to `ratios`. Of equal claims to a spare piece, the least loaded wins."""
    floors, ranks = _quotas(pieces, tuple(ratios))
    counts = list(floors)
    claims = sorted(range(len(ratios)), key=lambda member: (ranks[member], loads[member]))
    for member in claims[: pieces - sum(counts)]:
        counts[member] += 1
    return counts


@functools.lru_cache(256)
def _quotas(pieces: int, ratios: tuple[float, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each member's whole pieces, and the rank of its claim to one more."""
    exact = [Fraction(ratio) * pieces / sum(map(Fraction, ratios)) for ratio in ratios]
    claims = sorted({share % 1 for share in exact}, reverse=True)
    return tuple(map(math.floor, exact)), tuple(claims.index(share % 1) for share in exact)


@functools.lru_cache(256)
def even_split(dim: int, rows: int, ratios: tuple[float, ...]) -> Split:
    return Split(dim, (tuple(share_out(rows, ratios, [0] * len(ratios))),))


def folded(rows: int, ratios: Sequence[float]) -> Split:
    """Each member gets a run of the first half and its mirror image in the second, which evens out causal work."""
    members = range(len(ratios))
    early, late = (share_out(half, ratios, list(members)) for half in (rows // 2, rows - rows // 2))
    alone = [tuple(late[member] if member == owner else 0 for member in members) for owner in reversed(members)]
    return Split(0, (tuple(early), *alone))


def snap(allowed: Iterable[Fraction], ratios: Sequence[float]) -> list[Fraction]:
    """Shares near `ratios` whose cuts all lie on `allowed` positions."""
    positions, total = sorted(allowed, reverse=True), sum(ratios)
    cuts = [Fraction(0)]
    for member in range(len(ratios)):
        ideal = sum(ratios[: member + 1]) / total
        cuts.append(min((abs(position - ideal), index, position) for index, position in enumerate(positions))[2])
    return [cuts[member + 1] - cuts[member] for member in range(len(ratios))]
