"""Padded batches of token ids, and the rows of them that have to be computed."""

import numbers
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_numpy
from meta_backend.ir.ops.arguments import check_ids
from meta_backend.models.text.architecture import Architecture

MAX_TOKENS = 1 << 16
ROWS_PER_CALL = 4096
"""Bounds the memory for activations. A larger batch takes several calls."""


class TokenBatch(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray
    truncated: np.ndarray


def check_length(length: int | None, name: str = "pad_to", most: int | None = None) -> None:
    most = most or MAX_TOKENS
    if length is not None and not (isinstance(length, numbers.Integral) and 1 <= length <= most):
        raise InputError(f"{name} is {length!r}; it must be a whole number of tokens from 1 to {most}")


def _pad(rows: Sequence[ArrayLike], lengths: list[int], pad_to: int | None, filler: int) -> np.ndarray:
    padded = np.full((len(rows), pad_to or max(lengths)), filler, np.int64)
    for into, row, length in zip(padded, rows, lengths, strict=True):
        into[:length] = row
    return padded


def _within(lengths: list[int], tokens: int) -> np.ndarray:
    return np.asarray(np.arange(tokens) < np.array(lengths)[:, None], np.int64)


def warn_of_truncation(count: int, total: int, first: tuple[str, int], limit: int | None, most: int | None) -> None:
    fix = "the model takes no more" if limit == most else "raise pad_to (--pad-to) to keep them whole"
    message = f"{count} of {total} prompts were truncated to {limit} tokens ({first[0]} has {first[1]}); {fix}"
    warnings.warn(message, stacklevel=5)


def warn_if_truncated(rows: Sequence[tuple[Sequence[int], int]], limit: int | None, most: int | None) -> None:
    """Each row is its ids, and their number before any cut."""
    cut = [(f"prompt {index}", length) for index, (ids, length) in enumerate(rows) if length > len(ids)]
    if cut:
        warn_of_truncation(len(cut), len(rows), cut[0], limit, most)


def from_tokens(rows: Sequence[tuple[Sequence[int] | np.ndarray, int]], pad_to: int | None, pad_id: int) -> TokenBatch:
    """Each row is its ids, and their number before any cut."""
    lengths = [len(ids) for ids, _ in rows]
    ids = _pad([ids for ids, _ in rows], lengths, pad_to, pad_id)
    return TokenBatch(ids, _within(lengths, ids.shape[1]), np.array([whole for _, whole in rows]) > lengths)


def _rows(name: str, batch: ArrayLike) -> list[np.ndarray]:
    try:
        rows = [as_numpy(row, name) for row in batch]  # type: ignore[union-attr]
        if rows and rows[0].ndim == 0:
            rows = [np.array(rows)]
    except (TypeError, ValueError):
        rows = []
    if not rows or any(row.ndim != 1 or not row.size for row in rows):
        raise InputError(f"{name} must be [batch, tokens] or [tokens], with at least one token in each row")
    return rows


def from_ids(
    input_ids: ArrayLike, attention_mask: ArrayLike | None, pad_to: int | None, model: Architecture
) -> TokenBatch:
    rows = _rows("input_ids", input_ids)
    lengths, whole = [len(row) for row in rows], np.zeros(len(rows), bool)
    check_length(max(lengths), "the longest row of input_ids", model.max_tokens)
    for row in rows:
        check_ids("input_ids", row, model.vocabulary)
    if pad_to and max(lengths) > pad_to:
        raise InputError(f"input_ids has a row of {max(lengths)} tokens, more than pad_to={pad_to}; raise pad_to")
    check_ids("the model's pad id", np.array(model.pad_id), model.vocabulary)
    ids = _pad(rows, lengths, pad_to, model.pad_id)
    if attention_mask is None:
        return TokenBatch(ids, model.guess_mask(ids) * _within(lengths, ids.shape[1]), whole)

    masks = _rows("attention_mask", attention_mask)
    if [len(mask) for mask in masks] != lengths or not all(np.isin(mask, (0, 1)).all() for mask in masks):
        raise InputError("attention_mask must have the shape of input_ids, and hold only 0 and 1")
    if hidden := [index for index, mask in enumerate(masks) if not mask.any()]:
        raise InputError(f"attention_mask hides every token of row {hidden[0]}; keep at least one")
    return TokenBatch(ids, _pad(masks, lengths, pad_to, 0), whole)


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


def pack(
    ids: np.ndarray,
    keys: np.ndarray,
    lengths: Sequence[int],
    pooled: np.ndarray | None,
    most_rows: int = ROWS_PER_CALL,
    position_ids: np.ndarray | None = None,
) -> Iterator[PackedCall]:
    """Join the first `lengths` rows of each sequence end to end, in calls of one sequence or `most_rows`.

    `keys` marks the rows to attend to, and `pooled` gives the one that stands for each sequence.
    """
    first = 0
    while first < len(lengths):
        stop, rows = first + 1, lengths[first]
        while stop < len(lengths) and (rows := rows + lengths[stop]) <= most_rows:
            stop += 1
        taken = np.arange(ids.shape[1]) < np.array(lengths[first:stop])[:, None]
        key_mask = np.where(keys[first:stop][taken], np.float32(0), np.float32(-np.inf))
        inputs = {"input_ids": ids[first:stop][taken].astype(np.int32), "key_mask": key_mask}
        if pooled is not None:
            inputs["pooled_rows"] = (np.cumsum([0, *lengths[first : stop - 1]]) + pooled[first:stop]).astype(np.int32)
        if position_ids is not None:
            inputs["position_ids"] = position_ids[first:stop][taken].astype(np.int32)
        yield PackedCall(first, tuple(lengths[first:stop]), inputs)
        first = stop
