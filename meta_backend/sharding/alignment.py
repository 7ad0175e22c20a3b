"""Finds the dimensions that are best cut alike, and where they may be cut."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from meta_backend.ir.graph import Graph, Node, Value
from meta_backend.ir.primitives import Slice
from meta_backend.ir.rule import Factor, Rule
from meta_backend.ir.runs import Run

Dimension = tuple[Value, int]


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
    joined_from: Sequence[Dimension] = ()
    """If it is a join of other dimensions, those in order. Cutting each of them cuts this one in segments."""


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


def _link_joins(joins: Mapping[Node, int], graph: Graph, families: Mapping[Dimension, Family]) -> None:
    """A join can stay in segments if a weight takes it as it lies. Any other needs its parts whole."""
    weights = set(graph.weights.values())
    results = [families[node.output, joins[node]] for node in joins]
    for node, joined in reversed(list(zip(joins, results, strict=True))):
        sources = [(value, joins[node]) for value in node.inputs]
        parts = [families[source] for source in sources]
        meets_a_weight = any(value in weights for value, _ in joined.members)
        is_simple = results.count(joined) == 1 and not any(part in results for part in parts)
        if meets_a_weight and is_simple and not joined.whole_somewhere:
            joined.joined_from = sources
        else:
            for family in (joined, *parts):
                family.whole_somewhere = True


def _projected(value: Value, makers: Mapping[Value, Node]) -> Value:
    """The product that `value` comes from, through whatever norms, rotations and reshapes follow it."""
    while (node := makers.get(value)) and node.inputs and node.inputs[0].shape and not node.flops:
        value = node.inputs[0]
    return value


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
    makers = {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        rule, first_seen = _through_repeats(node, node.op.rule(node)), {}
        for index in rule.shared:
            source = _projected(node.inputs[index], makers)
            family_of(source, len(source.shape) - 1).shared = True
        for value, dims in zip((*node.inputs, node.output), (*rule.operands, rule.result), strict=True):
            for dim, factor in enumerate(dims):
                family = family_of(value, dim)
                if factor is None:
                    family.whole_somewhere |= bool(node.inputs) and node not in joins
                    continue
                steps = value.shape[dim] // factor.unit
                family.pieces = math.gcd(family.pieces, steps)
                if factor.name not in first_seen:
                    first_seen[factor.name] = (value, dim)
                    family.grows |= factor.name == rule.growing
                    if factor.name in rule.seams:
                        family.seams.append(frozenset(Fraction(at, steps) for at in rule.seams[factor.name]))
                merged(family, families[first_seen[factor.name]])
    _link_joins(joins, graph, families)
    return families


def share_out(pieces: int, ratios: Sequence[float], loads: Sequence[float]) -> list[int]:
    """Whole pieces in proportion to `ratios`. Of equal claims to a spare piece, the least loaded wins."""
    exact = [Fraction(ratio) * pieces / sum(map(Fraction, ratios)) for ratio in ratios]
    counts = [math.floor(share) for share in exact]
    claims = sorted(range(len(ratios)), key=lambda member: (counts[member] - exact[member], loads[member]))
    for member in claims[: pieces - sum(counts)]:
        counts[member] += 1
    return counts


def snap(allowed: Iterable[Fraction], ratios: Sequence[float]) -> list[Fraction]:
    """Shares near `ratios` whose cuts all lie on `allowed` positions."""
    positions, total = sorted(allowed, reverse=True), sum(ratios)
    cuts = [Fraction(0)]
    for member in range(len(ratios)):
        ideal = sum(ratios[: member + 1]) / total
        cuts.append(min((abs(position - ideal), index, position) for index, position in enumerate(positions))[2])
    return [cuts[member + 1] - cuts[member] for member in range(len(ratios))]
