"""Gives exact sizes to the splits that a policy asks for without them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Value
from meta_backend.sharding.alignment import LEAST_FOLDED_ROWS, Dimension, Family, folded, share_out, snap
from meta_backend.sharding.placement import MIRRORED, Placement, Split
from meta_backend.sharding.policy.presets import BatchSplit
from meta_backend.sharding.policy.split_state import Choice, SplitRequest, block_along

Families = Callable[[], Mapping[Dimension, Family]]
_Request = tuple[Family, tuple[float, ...]]
"""A family that is to be cut, and the ratios."""
_Members = list[tuple[str, int]]
"""The weights and inputs that are cut with it, each with its dimension."""


def with_sizes(
    choices: Mapping[str, Choice],
    types: Mapping[str, TensorType],
    graph: Graph,
    families: Families,
    default_ratios: tuple[float, ...],
) -> dict[str, Placement]:
    """Give sizes to the splits that have none, one family at a time so that its members are cut alike."""
    values: dict[str, Value] = {value.name: value for value in (*graph.inputs.values(), *graph.weights.values())}
    placements: dict[str, Placement] = {}
    devices = len(default_ratios)
    pending: dict[_Request, _Members] = {}
    for name, choice in choices.items():
        if devices == 1:
            placements[name] = MIRRORED
        elif isinstance(choice, SplitRequest):
            key = (families()[values[name], choice.dim], choice.ratios or default_ratios)
            pending.setdefault(key, []).append((name, choice.dim))
        else:
            placements[name] = choice

    def pieces_of(family: Family, members: _Members) -> int:
        """The most equal pieces that leave every head and every quantization block whole."""
        return math.gcd(
            family.pieces, *(types[name].shape[dim] // block_along(types[name], dim) for name, dim in members)
        )

    def bytes_of(members: _Members) -> int:
        return sum(values[name].nbytes for name, _ in members if name not in graph.inputs)

    # A segment is cut between the blocks of the weights that it is a part of, and its share of them is its load.
    segmented: dict[_Request, _Members] = {}
    most_pieces: dict[Family, int] = defaultdict(int)
    further_bytes: dict[Family, float] = defaultdict(float)
    # Joins come last, because they may join the segments of a fused weight.
    for (family, ratios), members in sorted(pending.items(), key=lambda each: each[0][0].is_join):
        if not family.segments or not _can_cut_in_segments(family, ratios, pieces_of(family, members), pending):
            continue
        segmented[family, ratios] = members
        for part, share in family.segments:
            pending.setdefault((part, ratios), [])
            most_pieces[part] = math.gcd(most_pieces[part], int(share * pieces_of(family, members)))
            further_bytes[part] += float(share) * bytes_of(members)

    loads = [0.0] * devices
    chosen_shares: dict[_Request, Sequence[Fraction]] = {}
    for (family, ratios), members in pending.items():
        if (family, ratios) in segmented:
            continue
        pieces = math.gcd(pieces_of(family, members), most_pieces[family]) or 1
        seams = [at for at in frozenset.intersection(*family.seams or [frozenset()]) if (at * pieces).denominator == 1]
        is_a_batch = any(isinstance(choices[name], BatchSplit) for name, _ in members)
        if seams and (is_a_batch or len(seams) > devices):
            shares = snap(seams, ratios)
        elif family.grows and not family.whole_somewhere and pieces >= LEAST_FOLDED_ROWS * devices:
            for name, dim in members:
                placements[name] = folded(pieces, ratios).moved(dim, types[name].shape[dim], pieces)
            continue
        else:
            shares = [Fraction(count, pieces) for count in share_out(pieces, ratios, loads)]
        chosen_shares[family, ratios] = shares
        for name, dim in members:
            placements[name] = Split(dim, (_sizes(shares, types[name].shape[dim]),))
        weight_bytes = bytes_of(members) + further_bytes[family]
        loads = [load + float(share) * weight_bytes for load, share in zip(loads, shares, strict=True)]

    for (family, ratios), members in segmented.items():
        for name, dim in members:
            size = types[name].shape[dim]
            segments = (_sizes(chosen_shares[part, ratios], int(share * size)) for part, share in family.segments)
            placements[name] = Split(dim, tuple(segments))
    return placements


def _can_cut_in_segments(family: Family, ratios: tuple[float, ...], pieces: int, pending: Collection[_Request]) -> bool:
    """Whether its segments end between its `pieces`, and are worth cutting one by one."""
    parts = [segment.family for segment in family.segments]
    if any(part.grows for part in parts) or any((share * pieces).denominator > 1 for _, share in family.segments):
        return False
    if family.is_join:
        return all((part, ratios) in pending for part in parts)
    return not all(part.whole_somewhere for part in parts)


def _sizes(shares: Sequence[Fraction], size: int) -> tuple[int, ...]:
    return tuple([share.numerator * size // share.denominator for share in shares])
