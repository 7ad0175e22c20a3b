"""Packs the prompts of one or several callers into calls to the devices, and gives each caller its own results."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meta_backend.io.outputs.encoding import Encoding
from meta_backend.tasks import token_batch
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.token_batch import PackedCall, TokenBatch

Arrays = dict[str, np.ndarray]
_POOLED = ("pooler_output", "text_embeds")
"""The results that have one row for each sequence. The others have one for each token."""


class Order(NamedTuple):
    """One caller's prompts, with the options of `TextEncoder.encode`."""

    batch: TokenBatch
    mask_padding: bool = True
    zero_padding: bool = False
    embed: bool = False
    """Return only "embeddings", with the vectors of `TextEncoder.embed`."""


class _Run(NamedTuple):
    """The results of sequences that follow each other, joined end to end."""

    first: int
    """The index of its first sequence."""
    lengths: tuple[int, ...]
    results: Arrays

    def part(self, start: int, stop: int) -> "_Run":
        """Those of its sequences that have indices from `start` to `stop`. They are numbered from `start`."""
        low, high = max(start - self.first, 0), stop - self.first
        tokens = slice(sum(self.lengths[:low]), sum(self.lengths[:high]))
        results = {name: rows[low:high] if name in _POOLED else rows[tokens] for name, rows in self.results.items()}
        return _Run(self.first + low - start, self.lengths[low:high], results)

    def sequences(self) -> Iterator[tuple[int, Arrays]]:
        """Each sequence's index, with its own rows of the results."""
        spans = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        for at, (start, stop) in enumerate(spans):
            own = {name: rows[at] if name in _POOLED else rows[start:stop] for name, rows in self.results.items()}
            yield self.first + at, own


def pack_orders(
    orders: Sequence[Order], spec: EncoderSpec, rows_per_call: Callable[[int], int]
) -> Iterator[PackedCall]:
    """The calls that compute every order's sequences in turn. `rows_per_call` is told the rows of them all."""
    rows = [_rows_to_compute(order, spec) for order in orders]
    lengths = [length for each, _ in rows for length in each]
    positions = [each for _, each in rows if each is not None]
    width = max(lengths)
    ids, keys = np.zeros((2, len(lengths), width), np.int32)
    for order, (start, stop) in zip(orders, _spans(orders), strict=True):
        own = order.batch.ids[:, :width]
        place = np.s_[start:stop, : own.shape[1]]
        ids[place] = own
        keys[place] = order.batch.mask[:, :width] if order.mask_padding else 1
    pooled = np.concatenate(positions) if positions else None
    position_ids = spec.architecture.position_ids(ids) if spec.architecture.takes_position_ids else None
    return token_batch.pack(ids, keys, lengths, pooled, rows_per_call(sum(lengths)), position_ids)


def unpack_orders(
    orders: Sequence[Order], spec: EncoderSpec, wanted: Sequence[int] | None, calls: Iterable[tuple[PackedCall, Arrays]]
) -> list[Arrays]:
    """Each order's arrays, from the calls of `pack_orders` with their results."""
    found: list[Arrays] = [{} for _ in orders]
    spans = _spans(orders)
    for call, results in calls:
        run = _Run(call.first, call.lengths, results)
        for order, arrays, (start, stop) in zip(orders, found, spans, strict=True):
            if start >= run.first + len(run.lengths) or stop <= run.first:
                continue
            if order.embed:
                _put_embeddings(arrays, run.part(start, stop), order.batch, spec)
            else:
                _put_states(arrays, run.part(start, stop), order.batch)
    return [
        arrays if order.embed else _encoding_fields(arrays, order, spec, wanted)
        for order, arrays in zip(orders, found, strict=True)
    ]


def _spans(orders: Sequence[Order]) -> list[tuple[int, int]]:
    """Where each order's sequences start and stop among them all."""
    return list(itertools.pairwise(itertools.accumulate((len(order.batch.ids) for order in orders), initial=0)))


def _rows_to_compute(order: Order, spec: EncoderSpec) -> tuple[list[int], np.ndarray | None]:
    """How many rows of each sequence to compute, and which one is pooled."""
    architecture, (ids, mask, _) = spec.architecture, order.batch
    pooled = architecture.pooled_positions(ids) if architecture.POOLS else None
    if order.mask_padding and order.zero_padding:
        lengths = [int(np.flatnonzero(row)[-1]) + 1 for row in mask]
        lengths = lengths if pooled is None else np.maximum(lengths, pooled + 1).tolist()
    elif order.mask_padding and (horizon := architecture.horizon):
        lengths = [token_batch.rows_to_compute(*row, horizon) for row in zip(ids, mask, strict=True)]
    else:
        lengths = [ids.shape[1]] * len(ids)
    return lengths, pooled


def _put_embeddings(found: Arrays, run: _Run, batch: TokenBatch, spec: EncoderSpec) -> None:
    for index, results in run.sequences():
        vector = spec.embedding(results, batch.mask[index])
        if not found:
            found["embeddings"] = np.empty((len(batch.ids), *vector.shape), vector.dtype)
        found["embeddings"][index] = vector


def _put_states(found: Arrays, run: _Run, batch: TokenBatch) -> None:
    """Put a run's rows in their places. The last row that was computed stands for the rest of its sequence."""
    shape = batch.ids.shape
    for name, packed in run.results.items():
        if name in _POOLED:
            found[name] = np.concatenate([found[name], packed]) if name in found else packed
        elif len(packed) == shape[0] * shape[1]:  # the run is the whole batch, so nothing need be copied
            found[name] = packed.reshape(*shape, -1)
        else:
            if name not in found:
                found[name] = np.empty((*shape, packed.shape[1]), np.float32)
            sequences = np.split(packed, np.cumsum(run.lengths)[:-1])
            for into, rows in zip(found[name][run.first :], sequences, strict=False):
                into[: len(rows)] = rows
                into[len(rows) :] = rows[-1]


def _encoding_fields(found: Arrays, order: Order, spec: EncoderSpec, wanted: Sequence[int] | None) -> Arrays:
    """Those fields of the order's Encoding that are not None."""
    ids, mask, truncated = order.batch
    for states in found.values():
        if order.zero_padding and states.ndim == 3:
            states[mask == 0] = 0
    if wanted:
        chosen = [found[spec.architecture.state_name(index)] for index in wanted]
        found["hidden_states"] = np.stack(chosen) if chosen[1:] else chosen[0][None]
    fields = {name: array for name, array in found.items() if not name.isdigit()}
    encoding = Encoding(**fields, input_ids=ids, attention_mask=mask, truncated=truncated)
    return {name: array for name, array in vars(encoding).items() if array is not None}
