"""Gives exact sizes to the splits that a policy asks for without them."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction

from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Graph, Value
from meta_backend.sharding.alignment import Dimension, Family, share_out, snap
from meta_backend.sharding.placement import MIRRORED, Placement, Split
from meta_backend.sharding.policy.presets import BatchSplit
from meta_backend.sharding.policy.split_state import Choice, SplitRequest, block_along

Families = Callable[[], Mapping[Dimension, Family]]
_Request = tuple[Family, tuple[float, ...]]
"""A family that is to be cut, and the ratios."""
_Members = list[tuple[str, int]]
"""The weights and inputs that are cut with it, each with its dimension."""
# With fewer rows for each device, causal attention is too little work to be worth balancing.
_LEAST_FOLDED_ROWS = 128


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

    joins = {
        key: members for key, members in pending.items() if _can_cut_in_segments(key, members, pending, types, families)
    }
    # The parts of a join must be cut between the blocks of the weights that take it.
    most_pieces: dict[Family, int] = {}
    for (joined, _), members in joins.items():
        for value, dim in joined.joined_from:
            part = families()[value, dim]
            most_pieces[part] = math.gcd(most_pieces.get(part, 0), value.shape[dim] // _block_of(members, types))

    loads = [0.0] * devices
    chosen_shares: dict[_Request, Sequence[Fraction]] = {}
    for (family, ratios), members in pending.items():
        if (family, ratios) in joins:
            continue
        blocks = (types[name].shape[dim] // block_along(types[name], dim) for name, dim in members)
        pieces = math.gcd(family.pieces, most_pieces.get(family, 0), *blocks) or 1
        seams = [at for at in frozenset.intersection(*family.seams or [frozenset()]) if (at * pieces).denominator == 1]
        is_a_batch = any(isinstance(choices[name], BatchSplit) for name, _ in members)
        if seams and (is_a_batch or len(seams) > devices):
            shares = snap(seams, ratios)
        elif family.grows and not family.whole_somewhere and pieces >= _LEAST_FOLDED_ROWS * devices:
            for name, dim in members:
                placements[name] = _folded(pieces, ratios).moved(dim, types[name].shape[dim], pieces)
            continue
        else:
            shares = [Fraction(count, pieces) for count in share_out(pieces, ratios, loads)]
        chosen_shares[family, ratios] = shares
        for name, dim in members:
            placements[name] = Split(dim, (_sizes(shares, types[name].shape[dim]),))
        weight_bytes = sum(values[name].nbytes for name, _ in members if name not in graph.inputs)
        loads = [load + float(share) * weight_bytes for load, share in zip(loads, shares, strict=True)]

    for (joined, ratios), members in joins.items():
        segments = tuple(
            _sizes(chosen_shares[families()[value, dim], ratios], value.shape[dim]) for value, dim in joined.joined_from
        )
        placements |= {name: Split(dim, segments) for name, dim in members}
    return placements


def _folded(rows: int, ratios: Sequence[float]) -> Split:
    """Each member gets a run of the first half and its mirror image in the second, which evens out causal work."""
    members = range(len(ratios))
    early, late = (share_out(half, ratios, list(members)) for half in (rows // 2, rows - rows // 2))
    alone = [tuple(late[member] if member == owner else 0 for member in members) for owner in reversed(members)]
    return Split(0, (tuple(early), *alone))


def _can_cut_in_segments(
    request: _Request,
    members: _Members,
    pending: Collection[_Request],
    types: Mapping[str, TensorType],
    families: Families,
) -> bool:
    """Whether these tensors take a join whose parts are all cut in the same ratios, and are whole blocks."""
    family, ratios = request
    parts, block = family.joined_from, _block_of(members, types)
    size = sum(value.shape[dim] for value, dim in parts)
    return (
        bool(parts)
        and all(types[name].shape[dim] == size for name, dim in members)
        and all((families()[value, dim], ratios) in pending and value.shape[dim] % block == 0 for value, dim in parts)
        and not any(families()[part].grows for part in parts)
    )


def _block_of(members: _Members, types: Mapping[str, TensorType]) -> int:
    return math.lcm(*(block_along(types[name], dim) for name, dim in members))


def _sizes(shares: Sequence[Fraction], size: int) -> tuple[int, ...]:
    return tuple(int(share * size) for share in shares)
