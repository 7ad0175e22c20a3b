"""Padded batches of token ids, and the rows of them that have to be computed."""

import numbers
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.graph.ops import check_ids

MAX_TOKENS = 1 << 16
ROWS_PER_CALL = 4096
"""Bounds the memory for activations. A larger batch takes several calls."""


def check_length(length: int | None, name: str = "pad_to") -> None:
    if length is not None and not (isinstance(length, numbers.Integral) and 1 <= length <= MAX_TOKENS):
        raise InputError(f"{name} is {length!r}; it must be a whole number of tokens from 1 to {MAX_TOKENS}")


def _pad(rows: Sequence[ArrayLike], lengths: list[int], pad_to: int | None, filler: int) -> np.ndarray:
    check_length(max(lengths), "the longest prompt's length")
    padded = np.full((len(rows), pad_to or max(lengths)), filler, np.int64)
    for into, row, length in zip(padded, rows, lengths, strict=True):
        into[:length] = row
    return padded


def from_tokens(tokens: list[list[int]], pad_to: int | None, pad_id: int, end_id: int) -> tuple[np.ndarray, np.ndarray]:
    """Ids and mask for tokenized prompts, which get the end token here."""
    if pad_to and (cut := [index for index, row in enumerate(tokens) if len(row) >= pad_to]):
        warnings.warn(
            f"{len(cut)} of {len(tokens)} prompts were truncated to {pad_to} tokens "
            f"(prompt {cut[0]} has {len(tokens[cut[0]]) + 1}); raise pad_to to keep them whole",
            stacklevel=4,
        )
    rows = [[*row[: pad_to and pad_to - 1], end_id] for row in tokens]
    ids = _pad(rows, list(map(len, rows)), pad_to, pad_id)
    return ids, (np.arange(ids.shape[1]) < np.array([[len(row)] for row in rows])).astype(np.int64)


def _rows(name: str, batch: ArrayLike) -> list[np.ndarray]:
    try:
        rows = [np.asarray(row) for row in batch]  # type: ignore[union-attr]
        if rows and rows[0].ndim == 0:
            rows = [np.array(rows)]
    except (TypeError, ValueError):
        rows = []
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise InputError(f"{name} must be [batch, tokens] or [tokens], with at least one token in each row")
    return rows


def from_ids(
    input_ids: ArrayLike, attention_mask: ArrayLike | None, pad_to: int | None, pad_id: int, vocabulary: int
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and mask for the caller's ids. With no mask, the pad ids that end a row count as padding."""
    rows = _rows("input_ids", input_ids)
    lengths = [len(row) for row in rows]
    for row in rows:
        check_ids("input_ids", row, vocabulary)
    if pad_to and max(lengths) > pad_to:
        raise InputError(f"input_ids has a row of {max(lengths)} tokens, more than pad_to={pad_to}; raise pad_to")
    ids = _pad(rows, lengths, pad_to, pad_id)
    if attention_mask is None:
        real = np.logical_or.accumulate(ids[:, ::-1] != pad_id, axis=1)[:, ::-1]
        return ids, (real | (np.arange(ids.shape[1]) == 0)).astype(np.int64)

    masks = _rows("attention_mask", attention_mask)
    if [len(mask) for mask in masks] != lengths or not all(np.isin(mask, (0, 1)).all() for mask in masks):
        raise InputError("attention_mask must have the shape of input_ids, and hold only 0 and 1")
    if hidden := [index for index, mask in enumerate(masks) if not mask.any()]:
        raise InputError(f"attention_mask hides every token of row {hidden[0]}; keep at least one")
    return ids, _pad(masks, lengths, pad_to, 0)


def rows_to_compute(ids: np.ndarray, mask: np.ndarray, horizon: int) -> int:
    """How many leading rows of one masked sequence differ from the row before.

    No token attends to a masked one. Once a masked token is `horizon` past the last key, every key has
    the same position bias for it, so all later ones with the same id get the same result.
    """
    last_key = int(np.flatnonzero(mask)[-1])
    unlike_last = np.flatnonzero(ids != ids[-1])
    return min(len(ids), max(last_key + horizon + 1, int(unlike_last[-1]) + 2 if unlike_last.size else 0))


@dataclass(frozen=True)
class PackedCall:
    first: int
    """The batch index of its first sequence."""
    lengths: tuple[int, ...]
    inputs: dict[str, np.ndarray]


def pack(ids: np.ndarray, keys: np.ndarray, lengths: Sequence[int]) -> Iterator[PackedCall]:
    """Join the first `lengths` rows of each sequence end to end. `keys` marks those to attend to."""
    first = 0
    while first < len(lengths):
        stop, rows = first + 1, lengths[first]
        while stop < len(lengths) and (rows := rows + lengths[stop]) <= ROWS_PER_CALL:
            stop += 1
        taken = np.arange(ids.shape[1]) < np.array(lengths[first:stop])[:, None]
        key_mask = np.where(keys[first:stop][taken], np.float32(0), np.float32(-np.inf))
        inputs = {"input_ids": ids[first:stop][taken].astype(np.int32), "key_mask": key_mask}
        yield PackedCall(first, tuple(lengths[first:stop]), inputs)
        first = stop
