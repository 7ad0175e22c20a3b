"""Attention on states of [positions, heads * width], which is how projections give them."""

from typing import Any

from meta_backend import ops
from meta_backend.ir.tracing import Tensor


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    return x.reshape(len(x), -1, head_dim)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Tensor:
    """`ops.attention` on the results of `split_heads`, with the heads joined again."""
    query, key, value = (x.swapaxes(0, 1) for x in (query, key, value))
    return ops.attention(query, key, value, mask, **options).swapaxes(0, 1).flatten(1)
