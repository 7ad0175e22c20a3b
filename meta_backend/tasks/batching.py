"""Encodes the batches of several callers in the same calls to the devices."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.errors import DeviceError
from meta_backend.tasks import token_batch
from meta_backend.tasks.text_encoder import TextEncoder, sequences_of
from meta_backend.tasks.token_batch import TokenBatch

Arrays = dict[str, np.ndarray]


class Order(NamedTuple):
    batch: TokenBatch
    mask_padding: bool = True
    zero_padding: bool = False
    embed: bool = False
    """Return only "embeddings", with the vectors of `TextEncoder.embed`."""


def encode_together(
    encoder: TextEncoder, orders: Sequence[Order], wanted: Sequence[int] | None, abandoned: Callable[[], bool]
) -> list[Arrays]:
    """For each order, the fields of the Encoding that it would have got alone."""
    sequences, results = _sequences(encoder, orders, wanted, abandoned), []
    for batch, _, zero_padding, embed in orders:
        own = itertools.islice(sequences, len(batch.ids))
        if embed:
            vectors = [encoder._spec.embedding(found, mask) for found, mask in zip(own, batch.mask, strict=True)]
            results.append({"embeddings": np.stack(vectors)})
        else:
            fields = vars(encoder._encoding(_padded(own, batch.ids.shape), batch, zero_padding, wanted))
            results.append({name: array for name, array in fields.items() if array is not None})
    return results


def _sequences(
    encoder: TextEncoder, orders: Sequence[Order], wanted: Sequence[int] | None, abandoned: Callable[[], bool]
) -> Iterator[Arrays]:
    """The computed rows of each sequence in turn."""
    rows = [encoder._rows(order.batch, order.mask_padding, order.zero_padding) for order in orders]
    lengths = [length for each, _ in rows for length in each]
    positions = [each for _, each in rows if each is not None]
    ids, keys, start = *np.zeros((2, len(lengths), max(lengths)), np.int32), 0
    for order in orders:
        own = order.batch.ids[:, : ids.shape[1]]
        place, start = np.s_[start : start + len(own), : own.shape[1]], start + len(own)
        ids[place], keys[place] = own, order.batch.mask[:, : ids.shape[1]] if order.mask_padding else 1

    pooled = np.concatenate(positions) if positions else None
    calls = token_batch.pack(ids, keys, lengths, pooled, encoder._rows_per_call(sum(lengths)))
    planned, named = itertools.tee((encoder._compiled(c.lengths, wanted), c) for c in calls if not abandoned())
    results = encoder._model.run_each((compiled, call.inputs) for compiled, call in planned)
    for arrays, (compiled, call) in zip(results, named, strict=True):
        yield from sequences_of(call, dict(zip(compiled.returned, arrays, strict=True)))
    if abandoned():
        raise DeviceError("the callers have left")


def _padded(sequences: Iterator[Arrays], shape: tuple[int, ...]) -> Arrays:
    """The last row that was computed stands for the rest of its sequence."""
    whole: Arrays = {}
    for index, found in enumerate(sequences):
        for name, rows in found.items():
            if not index:
                whole[name] = np.empty((*shape[: rows.ndim], rows.shape[-1]), np.float32)
            whole[name][index, : len(rows)], whole[name][index, len(rows) :] = rows, rows[-1]
    return whole
