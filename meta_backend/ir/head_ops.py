"""The ops on attention heads. States are [rows, heads * head_dim], with sequences packed one after another."""

from collections.abc import Sequence

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import ops
from meta_backend.ir.graph import Node
from meta_backend.ir.tracing import Tensor, graph_of, record, value_of


def head_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMS norm of each head, with one `weight` of [head_dim] for all."""
    if len(x.shape) != 2 or len(weight.shape) != 1 or x.shape[1] % weight.shape[0]:
        raise InputError(f"head_norm: states of shape {x.shape} are not made of heads of {weight.shape}")
    return record(graph_of(x, weight), "head_norm", (value_of(x), value_of(weight)), x.shape, eps=float(eps))


def rope(x: Tensor, turns: Tensor, adjacent: bool) -> Tensor:
    """Rotate pairs within each head. `turns` is [rows, head_dim]: cosines, then sines.

    The two of a pair are `adjacent`, or else half a head apart.
    """
    if len(x.shape) != 2 or turns.shape[:-1] != x.shape[:1] or x.shape[1] % turns.shape[1] or turns.shape[1] % 2:
        raise InputError(f"rope: states of shape {x.shape} do not fit turns of {turns.shape}")
    return record(graph_of(x, turns), "rope", (value_of(x), value_of(turns)), x.shape, adjacent=adjacent)


def attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, key_mask: Tensor,
    *, lengths: Sequence[int], scale: float, causal: bool = False, window: int | None = None,
    near: Sequence[Tensor] = (),
) -> Tensor:  # fmt: skip
    """Self-attention within each sequence of `lengths` rows. A query that sees no key gives zeros.

    `key` and `value` may have fewer heads, each of which serves a run of the query's. `bias` is
    [2 * reach + 1, heads], where `reach = max(lengths) - 1`, and row `reach + j - i` is added to the score
    of key j for query i. `key_mask` is [rows]: 0 for a key to attend to and -inf for one to ignore.
    `causal` and `window` promise a bias that `causal_bias` made with the same two, so that hidden keys can be skipped.
    `near` has the two tables of `relative_attention`.
    """
    operands = (query, key, value, bias, key_mask)
    rows, width, shared, heads = sum(lengths), query.shape[-1], key.shape[-1], bias.shape[-1]
    found = [operand.shape for operand in operands]
    expected = [(rows, width), (rows, shared), (rows, shared), (2 * max(lengths) - 1, heads), (rows,)]
    if found != expected or width % heads or width % shared or shared % (width // heads) or min(lengths) < 1:
        raise InputError(f"attention: got shapes {found}, but {heads} heads and lengths {lengths} need {expected}")
    graph, values = graph_of(*operands, *near), tuple(map(value_of, (*operands, *near)))
    return record(
        graph, "attention", values, (rows, width), lengths=tuple(lengths), scale=scale, causal=causal, window=window
    )


def relative_attention(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor, near_keys: Tensor, near_values: Tensor
) -> Tensor:
    """VITS's attention over one sequence, where nearby keys and values get a vector for their offset added.

    The tables are [2 * distance + 1, head_dim], with the earliest key first.
    """
    (rows, width), (offsets, head_dim) = query.shape, near_keys.shape
    if near_values.shape != near_keys.shape or offsets % 2 == 0 or width % head_dim:
        raise InputError(f"relative_attention: tables of {near_keys.shape} do not fit states of {query.shape}")
    no_bias = ops.constant(np.zeros((2 * rows - 1, width // head_dim)), query)
    near = (near_keys, near_values)
    return attention(query, key, value, no_bias, key_mask, lengths=[rows], scale=head_dim**-0.5, near=near)


def causal_bias(
    beside: Tensor, lengths: Sequence[int], heads: int, window: int | None = None, causal: bool = True
) -> Tensor:
    """The bias for `attention` that hides keys by their distance from the query.

    A `window` hides the keys with `abs(query - key) >= window`. If `causal`, the keys after the query are hidden too.
    """
    offsets = np.arange(1 - max(lengths), max(lengths))
    visible = np.abs(offsets) < (window or len(offsets))
    if causal:
        visible &= offsets <= 0
    return ops.constant(np.repeat(np.where(visible, 0, -np.inf)[:, None], heads, 1), beside)


def head_sizes(attention: Node) -> tuple[int, int, int]:
    """The number of heads, their width, and how many share a key."""
    query, key, _, bias, *_ = attention.inputs
    return bias.shape[1], query.shape[1] // bias.shape[1], query.shape[1] // key.shape[1]
