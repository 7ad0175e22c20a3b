"""The strategies of the `sequence` preset, in which each member has some of the tokens.

Attention says which dimension the tokens are. The partitioner carries that cut forwards, and narrows all that comes
before to the rows that it needs, so it does not matter how a model makes its tokens.
"""

from collections.abc import Sequence
from fractions import Fraction

from meta_backend.ir.graph import Node, Value
from meta_backend.ir.rule import Window
from meta_backend.sharding.alignment import LEAST_FOLDED_ROWS, even_split, folded, snap
from meta_backend.sharding.partition.annotations import TokenSplit
from meta_backend.sharding.partition.routes import find_route
from meta_backend.sharding.partition.strategies import OpStrategy, following, giving, whole
from meta_backend.sharding.placement import MIRRORED, Placement, Split

TOKENS, HEADS = 1, 2
"""The dimensions of attention's queries, keys and values."""
# Cuts between packed sequences spare every exchange, which is worth this much more work on the busiest member.
_MOST_OVERLOAD_AT_SEAMS = Fraction(11, 10)


def share_attention(node: Node, made: Sequence[Placement], tokens: TokenSplit) -> tuple[list[Placement], OpStrategy]:
    """The placements in which to have the queries, keys and values that were `made` so, and the strategy from there.

    Either each member keeps its queries and gets the keys and values that they see, or it gets all the tokens of some
    heads. Each costs the bytes that it moves, times the overload of its busiest member.
    """
    shares = tokens.shares
    plain = made[0] if isinstance(made[0], Split) else _token_split(node, node.inputs[0], shares)
    even = _evened_out(node, shares) or plain
    if tokens.may_cut_heads and (by_heads := _by_heads(node, shares)):
        placements = _with_keys_and_values(node, plain, made, shares)
        rival = _cost(node, [even, *placements[1:]], _by_tokens(node, even), shares)
        if rival and _cost(node, placements, by_heads, shares) <= rival:
            return placements, by_heads
    queries = made[0] if isinstance(made[0], Split) else even
    return _with_keys_and_values(node, queries, made, shares), _by_tokens(node, queries)


def _with_keys_and_values(
    attention: Node, queries: Split, made: Sequence[Placement], shares: tuple[float, ...]
) -> list[Placement]:
    count, placements = sum(queries.sizes()), list[Placement]([queries])
    for value, placement in zip(attention.inputs[1:3], made[1:], strict=True):
        # Every member can project a short context for itself, and then nothing moves.
        if isinstance(placement, Split) or (placement is MIRRORED and value.shape[TOKENS] < count):
            placements.append(placement)
        else:
            placements.append(queries if value.shape[TOKENS] == count else _token_split(attention, value, shares))
    return placements


def _token_split(attention: Node, operand: Value, shares: tuple[float, ...]) -> Split:
    """Shares of an operand's tokens. They end between packed sequences, if that is nearly as even."""
    count = operand.shape[TOKENS]
    for seams in attention.op.rule(attention).seams.values():
        snapped = snap([Fraction(seam, count) for seam in seams], shares)
        split = Split(TOKENS, (tuple(int(share * count) for share in snapped),))
        if sum(split.sizes()) == count and _overload(split, shares) <= _MOST_OVERLOAD_AT_SEAMS:
            return split
    return even_split(TOKENS, count, shares)


def _evened_out(attention: Node, shares: tuple[float, ...]) -> Split | None:
    """For long causal attention, shares of the queries that are equally much work."""
    count = attention.output.shape[TOKENS]
    is_worth_it = attention.op.rule(attention).growing and count >= LEAST_FOLDED_ROWS * len(shares)
    return folded(count, shares).moved(TOKENS) if is_worth_it else None


def _by_tokens(attention: Node, queries: Split) -> OpStrategy:
    strategy = following(attention, attention.op.rule(attention), 0, queries)
    assert strategy
    return strategy


def _by_heads(attention: Node, shares: tuple[float, ...]) -> OpStrategy | None:
    """None if some member would get no head."""
    rule = attention.op.rule(attention)
    factor = rule.result[HEADS]
    assert factor
    steps = even_split(HEADS, attention.output.shape[HEADS] // factor.unit, shares)
    if any(share and not size for share, size in zip(shares, steps.sizes(), strict=True)):
        return None
    return following(attention, rule, 0, steps.moved(HEADS, multiply=factor.unit))


def _cost(attention: Node, placements: Sequence[Placement], strategy: OpStrategy, shares: Sequence[float]) -> Fraction:
    """It is exact, so that a tie stays one."""
    moves = {*zip(attention.inputs, placements, strategy.operands, strict=False)}
    moves.add((attention.output, strategy.result, placements[0]))
    routes = (find_route(value, [held], wanted, len(shares)) for value, held, wanted in moves)
    assert isinstance(strategy.result, Split)
    return sum(round(route.nbytes * len(shares)) for route in routes) * _overload(strategy.result, shares)


def _overload(split: Split, shares: Sequence[float]) -> Fraction:
    """How many times its fair share the busiest member has."""
    sizes, total = split.sizes(), sum(map(Fraction, shares))
    fair = [Fraction(share) / total * sum(sizes) for share in shares]
    return max((size / own for size, own in zip(sizes, fair, strict=True) if own), default=Fraction(1))


def row_dimension(windows: Sequence[Window]) -> int:
    """The height of an image or a video, and the length of a signal."""
    return windows[-2:][0].dim


def by_rows(node: Node, shares: tuple[float, ...]) -> OpStrategy:
    """For a convolution, shares of its rows. For a matmul, of the longest dimension of its rows."""
    shape, windows = node.output.shape, node.op.rule(node).windows
    dim = row_dimension(windows) if windows else max(range(len(shape) - 1), key=shape.__getitem__, default=None)
    if dim is None or shape[dim] == 1:
        return whole(node)
    return giving(node, even_split(dim, shape[dim], shares), len(shares))
