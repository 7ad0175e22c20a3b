"""Attention in PyTorch's layout, made of matmuls and a softmax."""

import math

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir import layout_ops, math_ops, ops
from meta_backend.ir.dtypes import I32, Shape
from meta_backend.ir.graph import Meaning
from meta_backend.ir.ops import Operand
from meta_backend.ir.tracing import Tensor, graph_of

_INTEGER_MASK = (
    "attention: the mask holds integers, which could mean either; give booleans that are true for the keys to "
    "attend to, such as `mask != 0`, or floats to add to the scores"
)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, as PyTorch's `scaled_dot_product_attention`.

    Args:
        query: [..., heads, queries, width].
        key: [..., heads, keys, width]. It may have fewer heads than `query`.
        value: [..., heads, keys, any width], with the heads of `key`.
        mask: It broadcasts to [..., heads, queries, keys]. Booleans are true for the keys to attend to.
            Floats are added to the scores, so -inf hides a key.
        causal: If true, query i sees only keys 0 to i.
        scale: By default `width ** -0.5`.

    Returns:
        [..., heads, queries, the width of `value`]. A query that sees no key gives zeros.

    Raises:
        InputError: The shapes do not fit, or the mask holds the integers 0 and 1.

    Example:
        >>> mb.ops.attention(q, k, v, mask=(ids != 0)[:, None, None, :])
    """
    graph_of(query, key, value)
    beside = next(operand for operand in (query, key, value) if isinstance(operand, Tensor))
    query, key, value = (ops.as_tensor(operand, beside) for operand in (query, key, value))
    shapes = [list(operand.shape) for operand in (query, key, value)]
    if min(map(len, shapes)) < 2 or shapes[0][-1] != shapes[1][-1] or shapes[1][:-1] != shapes[2][:-1]:
        raise InputError(f"attention: shapes {shapes} must be [..., queries, d], [..., keys, d] and [..., keys, any]")
    if query.ndim > 2 and key.ndim > 2 and key.shape[-3] > 1 and query.shape[-3] % key.shape[-3] == 0:
        group = query.shape[-3] // key.shape[-3]
        key, value = layout_ops.repeat(key, group, -3), layout_ops.repeat(value, group, -3)
    factor = max(query.shape[-1], 1) ** -0.5 if scale is None else scale
    scores = (query * factor) @ key.swapaxes(-1, -2)

    bias = None if mask is None else _as_bias(mask, scores.shape)
    if causal:
        later_keys = np.triu(np.full(scores.shape[-2:], -np.inf, np.float32), 1)
        bias = later_keys if bias is None else bias + later_keys
    if bias is None or not scores.size:
        return math_ops.softmax(scores) @ value

    # A softmax over hidden keys alone is 0 / 0. Such a query is shown every key instead, and its result is zeroed.
    if isinstance(bias, Tensor):
        sees_nothing = bias.max(-1, keepdims=True) <= -math.inf
        return (math_ops.softmax(scores + math_ops.where(sees_nothing, 0, bias)) @ value) * ~sees_nothing
    is_blind = np.isneginf(bias).all(-1, keepdims=True)
    result = math_ops.softmax(scores + np.where(is_blind, 0, bias)) @ value
    return result * ~is_blind if is_blind.any() else result


def _as_bias(mask: Operand, scores: Shape) -> Tensor | np.ndarray:
    """What to add to the scores. It has at least one dimension."""
    bias = _traced_bias(mask) if isinstance(mask, Tensor) else _constant_bias(mask)
    try:
        np.broadcast_shapes(bias.shape, scores)
    except ValueError:
        raise InputError(
            f"attention: the mask has shape {bias.shape}, which does not broadcast to the scores' {scores}; "
            "a mask of [batch, keys] needs `mask[:, None, None, :]`"
        ) from None
    return bias if bias.ndim else bias.reshape(1)


def _traced_bias(mask: Tensor) -> Tensor:
    if mask._source.dtype == I32:
        raise InputError(_INTEGER_MASK)
    return mask if mask._source.meaning is Meaning.NUMBER else math_ops.where(mask, 0, -math.inf)


def _constant_bias(mask: object) -> np.ndarray:
    array = ops.constant_array(mask)
    if array.dtype == bool:
        return np.where(array, np.float32(0), np.float32(-np.inf))
    if array.dtype.kind in "iu" and np.array_equal(np.unique(array), [0, 1]):
        raise InputError(_INTEGER_MASK)
    return array.astype(np.float32)
