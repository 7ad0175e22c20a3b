"""Cuts a long encoding request into parts of one batch each, and joins their results."""

from collections.abc import Iterator

import numpy as np

from meta_backend.tasks.batching import Arrays, Order
from meta_backend.tasks.token_batch import TokenBatch

_ZEROS_PER_TOKEN = 16


def tokens_by_prompt(order: Order) -> np.ndarray:
    """The work in each prompt. Padding that is masked and zeroed is not computed, but it still has to be sent."""
    prompts, width = order.batch.ids.shape
    if not (order.mask_padding and order.zero_padding):
        return np.full(prompts, width)
    least = 0 if order.embed else width // _ZEROS_PER_TOKEN
    return np.asarray(np.maximum(order.batch.mask.sum(1), least))


def split(order: Order, batch_tokens: int) -> Iterator[tuple[slice, Order]]:
    """Each part, with its prompts' place in the whole. A prompt longer than `batch_tokens` is a part of its own."""
    ends = np.cumsum(tokens_by_prompt(order))
    start = 0
    while start < len(ends):
        before = ends[start - 1] if start else 0
        stop = max(start + 1, int(np.searchsorted(ends, before + batch_tokens, "right")))
        batch = TokenBatch(*(field[start:stop] for field in order.batch))
        yield slice(start, stop), order._replace(batch=batch)
        start = stop


def put(whole: Arrays, prompts: int, place: slice, part: Arrays) -> None:
    """Copy one part's results into those of all `prompts`, so that Ray's object store can let go of them."""
    for name, array in part.items():
        dim = 1 if name == "hidden_states" else 0
        if name not in whole:
            whole[name] = np.empty((*array.shape[:dim], prompts, *array.shape[dim + 1 :]), array.dtype)
        whole[name].swapaxes(0, dim)[place] = array.swapaxes(0, dim)
