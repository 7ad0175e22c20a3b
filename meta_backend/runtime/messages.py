"""How requests and replies travel between the driver and the actors."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from meta_backend.collectives.segment import Segment
from meta_backend.ir.dtypes import Shape
from meta_backend.sharding.program import Block, Plan, take_block

_SMALL_BYTES = 64 << 10
_ALIGNMENT = 64
Message = TypeVar("Message")


def wrap(message: Message, arrays: Iterable[Any]) -> Message | bytes:
    """Ray passes bytes straight through. Its serialiser spares large arrays a copy, but is slow for small ones."""
    nbytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    return pickle.dumps(message) if nbytes < _SMALL_BYTES else message


def unwrap(message: Message | bytes) -> Message:
    return pickle.loads(message) if isinstance(message, bytes) else message


class _Posted(NamedTuple):
    """An input that lies in the inbox, and the part of it that one device wants."""

    inbox_bytes: int
    offset: int
    shape: Shape
    dtype: str
    block: Block

    def whole(self, segment: Segment) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, segment.inbox(self.inbox_bytes).data, self.offset)


def shares(plan: Plan, inputs: Mapping[str, np.ndarray], segment: Segment | None) -> list[dict[str, Any]]:
    """Each device's inputs. On one host, large ones are written to shared memory, once for all.

    In Ray's object store each call's would land in new pages, which the actor then keeps.
    """
    large = inputs if segment and sum(x.nbytes for x in inputs.values()) >= _SMALL_BYTES else {}
    posted, offset, total = {}, 0, sum(x.nbytes + _ALIGNMENT for x in large.values())
    for name, x in large.items():
        assert segment
        posted[name] = _Posted(total, offset, x.shape, x.dtype.str, {})
        posted[name].whole(segment)[...] = x
        offset += x.nbytes + -x.nbytes % _ALIGNMENT
    return [
        {
            name: posted[name]._replace(block=plan.block(rank, name)) if name in posted else plan.share(rank, name, x)
            for name, x in inputs.items()
        }
        for rank in range(len(plan.programs))
    ]


def received(segment: Segment, share: Any) -> np.ndarray:
    return take_block(share.whole(segment), share.block) if isinstance(share, _Posted) else share
