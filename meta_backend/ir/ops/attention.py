"""Attention in PyTorch's layout, and rotary positions."""

import itertools
import math
import numbers
from collections.abc import Sequence

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import I32, TRUTHS, Shape
from meta_backend.ir.graph import Graph
from meta_backend.ir.ops.layout import tile_to
from meta_backend.ir.ops.math import where
from meta_backend.ir.ops.types import Operand, as_tensor, computes_in_float32, constant_array, dtype_of, floats
from meta_backend.ir.primitives import Attention, Rope
from meta_backend.ir.primitives.attention import Span
from meta_backend.ir.tensor import Tensor, apply, graph_of

_INTEGER_MASK = (
    "attention: the mask holds integers, which could mean either; give booleans that are true for the keys to "
    "attend to, such as `mask != 0`, or floats to add to the scores"
)


@computes_in_float32
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    lengths: Sequence[int] | None = None,
    relative_bias: Operand | None = None,
    relative_embeddings: tuple[Operand, Operand] | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, as PyTorch's `scaled_dot_product_attention`.

    The scores are never stored, so its memory grows only with the number of positions.

    Args:
        query: [..., heads, queries, width].
        key: [..., heads, keys, width]. It may have fewer heads than `query`.
        value: [..., heads, keys, any width], with the heads of `key`.
        mask: It broadcasts to [..., heads, queries, keys]. Booleans are true for the keys to attend to.
            Floats are added to the scores, so -inf hides a key.
        causal: If true, query i sees only keys 0 to i.
        scale: By default `width ** -0.5`.
        window: If given, query i sees only the keys j with `abs(i - j) < window`.
        lengths: If given, the positions are sequences of these lengths, packed end to end. Each attends to itself.
        relative_bias: [2 * reach + 1, heads], as in T5. Row `reach + j - i` is added to the score of key j for
            query i. Keys that are further away take the first or the last row.
        relative_embeddings: Two tables of [2 * reach + 1, width], as in VITS. Row `reach + j - i` of the first is
            added to key j for query i, and that of the second to its value. Keys that are further away get nothing.

    Returns:
        [..., heads, queries, the width of `value`]. A query that sees no key gives zeros.

    Raises:
        InputError: The shapes do not fit, or the mask holds the integers 0 and 1.

    Example:
        >>> mb.ops.attention(q, k, v, mask=(ids != 0)[:, None, None, :])
    """
    graph = graph_of(query, key, value)
    query, key, value = (floats("attention", graph, operand) for operand in (query, key, value))
    shapes = [list(operand.shape) for operand in (query, key, value)]
    if min(map(len, shapes)) < 2 or shapes[0][-1] != shapes[1][-1] or shapes[1][:-1] != shapes[2][:-1]:
        raise InputError(f"attention: shapes {shapes} must be [..., queries, d], [..., keys, d] and [..., keys, any]")
    if not (window is None or (isinstance(window, numbers.Integral) and window >= 1)):
        raise InputError(f"attention: window is {window!r}; give a whole number of at least 1")
    if not (scale is None or isinstance(scale, numbers.Real)):
        query, scale = query * scale, 1.0

    extras = {} if mask is None else {"mask": _as_bias(mask, graph)}
    if relative_bias is not None:
        extras["relative_bias"] = _table("relative_bias", relative_bias, graph, (1, *query.shape)[-3])
    if relative_embeddings is not None:
        extras |= _embeddings(relative_embeddings, graph, key.shape[-1], value.shape[-1])
    op = Attention(
        _spans(query.shape[-2], key.shape[-2], lengths),
        max(query.shape[-1], 1) ** -0.5 if scale is None else float(scale),
        tuple(extras),
        bool(causal),
        None if window is None else int(window),
        packed=lengths is not None,
    )
    return attend(op, query, key, value, extras)


def attend(op: Attention, query: Tensor, key: Tensor, value: Tensor, extras: dict[str, Tensor]) -> Tensor:
    """Record `op` for operands in PyTorch's layout, whose leading dimensions broadcast."""
    if not query.shape[-1]:  # every score is 0
        query, key = (as_tensor(np.zeros((*each.shape[:-1], 1)), graph_of(query)) for each in (query, key))
    scores = _shape_of_scores(query.shape, key.shape, extras["mask"].shape if "mask" in extras else ())
    *batch, heads, queries, keys = (1, 1, *scores)[-max(len(scores), 4) :]
    key_heads = (1, *key.shape)[-3]

    def by_position(x: Tensor, count: int) -> Tensor:
        full = tile_to(x, (*batch, count, *x.shape[-2:]) if x.ndim > 3 or batch != [1] else (count, *x.shape[-2:]))
        return full.swapaxes(-2, -3).reshape(math.prod(batch), x.shape[-2], count, x.shape[-1])

    if "mask" in extras:
        *mask_batch, mask_heads, rows, _ = (1,) * (len(batch) + 3 - extras["mask"].ndim) + extras["mask"].shape
        mask_batch = mask_batch if math.prod(mask_batch) == 1 else batch
        full = tile_to(extras["mask"], (*mask_batch, mask_heads, rows, keys))
        extras = extras | {"mask": full.reshape(math.prod(mask_batch), mask_heads, rows, keys)}
    operands = by_position(query, heads), by_position(key, key_heads), by_position(value, key_heads)
    mixed = apply(op, *operands, *extras.values())
    if len(scores) == 2:
        return mixed.reshape(queries, value.shape[-1])
    return mixed.reshape(*scores[:-3], queries, heads, value.shape[-1]).swapaxes(-2, -3)


def _shape_of_scores(query: Shape, key: Shape, mask: Shape) -> Shape:
    is_grouped = len(query) > 2 and len(key) > 2 and key[-3] and query[-3] % key[-3] == 0
    try:
        leading = np.broadcast_shapes(query[:-2], (*key[:-3], query[-3]) if is_grouped else key[:-2])
    except ValueError:
        raise InputError(f"attention: shapes {query} and {key} have leading dimensions that do not broadcast") from None
    scores = (*leading, query[-2], key[-2])
    with_mask = scores
    try:
        with_mask = np.broadcast_shapes(mask, scores)
        fits = with_mask[-1] == key[-2] and with_mask[-2] == query[-2]
    except ValueError:
        fits = False
    if not fits:
        raise InputError(
            f"attention: the mask has shape {mask}, which does not broadcast to the scores' {scores}; "
            "a mask of [batch, keys] needs `mask[:, None, None, :]`"
        )
    return with_mask


def _spans(queries: int, keys: int, lengths: Sequence[int] | None) -> tuple[Span, ...]:
    if lengths is None:
        return (Span(queries, 0, keys),)
    given = constant_array(lengths)
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < 1 or not given.sum() == queries == keys:
        raise InputError(
            f"attention: lengths is {lengths}; give whole numbers of at least 1 that add up to the {queries} queries, "
            f"and to the {keys} keys"
        )
    starts = itertools.accumulate(given.tolist(), initial=0)
    return tuple(Span(length, start, length) for length, start in zip(given.tolist(), starts, strict=False))


def _table(name: str, operand: Operand, graph: Graph, width: int) -> Tensor:
    table = floats("attention", graph, operand)
    if table.ndim != 2 or len(table) % 2 == 0 or table.shape[1] != width:
        raise InputError(f"attention: {name} has shape {table.shape}; it must be [2 * reach + 1, {width}]")
    return table


def _embeddings(given: tuple[Operand, Operand], graph: Graph, key_width: int, value_width: int) -> dict[str, Tensor]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError("attention: relative_embeddings must be a pair of tables, for the keys and for the values")
    keys = _table("the keys' relative embedding", given[0], graph, key_width)
    values = _table("the values' relative embedding", given[1], graph, value_width)
    if len(keys) != len(values):
        raise InputError(f"attention: the relative embeddings have {len(keys)} and {len(values)} rows, which differ")
    return {"relative_keys": keys, "relative_values": values}


def _as_bias(mask: Operand, graph: Graph) -> Tensor:
    """What to add to the scores."""
    if isinstance(mask, Tensor):
        if dtype_of(mask) is I32:
            raise InputError(_INTEGER_MASK)
        return where(mask, 0, -math.inf) if dtype_of(mask) in TRUTHS else mask
    array = constant_array(mask)
    if array.dtype.kind in "iu" and np.array_equal(np.unique(array), [0, 1]):
        raise InputError(_INTEGER_MASK)
    return as_tensor(np.where(array, np.float32(0), np.float32(-np.inf)) if array.dtype == bool else array, graph)


@computes_in_float32
def rope(x: Tensor, cos: Operand, sin: Operand, interleaved: bool = False) -> Tensor:
    """Rotary positions: each pair (a, b) of the last dimension becomes `(a * cos - b * sin, b * cos + a * sin)`.

    Args:
        x: [..., width].
        cos, sin: They broadcast to [..., width / 2]. Tables of [..., width], as transformers makes them, work too.
        interleaved: If true, a pair is two neighbours, as in FLUX. Otherwise it is half the width apart, as in Llama.

    Example:
        >>> q = mb.ops.rope(q, np.cos(angles), np.sin(angles))  # q is [heads, positions, 64], angles [positions, 32]
    """
    graph = graph_of(x, cos, sin)
    operands = [floats("rope", graph, operand) for operand in (x, cos, sin)]
    try:
        return apply(Rope(bool(interleaved)), *operands)
    except (TypeError, ValueError, IndexError):
        shapes = [operand.shape for operand in operands]
        raise InputError(
            f"rope: x has shape {shapes[0]}, cos {shapes[1]} and sin {shapes[2]}; the width must be even, and both "
            "tables must broadcast to [..., width / 2]"
        ) from None
