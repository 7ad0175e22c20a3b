"""What the driver and the workers send each other, and how it travels."""

import pickle
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from meta_backend.collectives.segment import Segment
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.dtypes import Shape
from meta_backend.sharding.program import Block, Plan, Program

_SMALL_BYTES = 64 << 10
_ALIGNMENT = 64
Message = TypeVar("Message")


class InInbox(NamedTuple):
    """An input that lies in the inbox, and the part of it that one device wants."""

    inbox_bytes: int
    offset: int
    shape: Shape
    dtype: str
    block: Block

    def whole(self, segment: Segment) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, segment.inbox(self.inbox_bytes).data, self.offset)


class InCardBuffer(NamedTuple):
    """An array in the GPU buffer that the driver shares with a worker."""

    offset: int
    shape: Shape
    dtype: str


OnCard = DeviceArray | InCardBuffer


@dataclass
class Request:
    model: int
    program_id: int
    inputs: Mapping[str, Any]
    """Each is an array, or says where one lies."""
    program: Program | None = None
    """Sent only the first time."""
    forget: Collection[int] = ()
    """Programs that have left the driver's cache."""
    epoch: int = 0
    profile: bool = False
    outbox_bytes: int = 0
    """If set, the results go to shared memory instead of into the reply."""
    slot: int | None = None
    """Where the device keeps a prelude's results, which are further inputs of any other program."""
    is_prelude: bool = False
    in_process: bool = False
    """Whether the worker is a thread of the caller's process."""
    result_buffer: int | None = None
    """The number of the pooled buffer that takes the outbox's place."""
    on_card: Mapping[int, OnCard] = field(default_factory=dict)
    """Where those results go that stay in GPU memory."""


class Control(NamedTuple):
    """A call of one of the methods by which the driver sets up a worker's Endpoint."""

    method: str
    arguments: tuple[Any, ...]


class Ask(Protocol):
    def __call__(self, method: str, *arguments: Any) -> list[Any]:
        """Send a Control to every worker, and return the answers by rank."""


def wrap(message: Message, arrays: Iterable[Any]) -> Message | bytes:
    """Ray passes bytes straight through. Its serialiser spares large arrays a copy, but is slow for small ones."""
    nbytes = sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    return pickle.dumps(message) if nbytes < _SMALL_BYTES else message


def unwrap(message: Message | bytes) -> Message:
    return pickle.loads(message) if isinstance(message, bytes) else message


def shares(
    plan: Plan, inputs: Mapping[str, np.ndarray | DeferredArray], segment: Segment | None, in_process: bool
) -> list[dict[str, Any]]:
    """Each device's inputs. Given a segment, large ones are written to it, once for all.

    In Ray's object store each call's would land in new pages, which the actor then keeps. A worker `in_process` can
    read an array where it is.
    """
    to_post = {name: x for name, x in inputs.items() if not in_process or isinstance(x, DeferredArray)}
    is_large = sum(x.nbytes for x in to_post.values()) >= _SMALL_BYTES
    posted = _post(segment, to_post) if segment and is_large else {}
    others = {name: x.made() if isinstance(x, DeferredArray) else x for name, x in inputs.items() if name not in posted}
    return [
        {name: place._replace(block=plan.block(rank, name)) for name, place in posted.items()}
        | {name: plan.share(rank, name, x) for name, x in others.items()}
        for rank in range(len(plan.programs))
    ]


def _post(segment: Segment, inputs: Mapping[str, np.ndarray | DeferredArray]) -> dict[str, InInbox]:
    posted, offset, total = {}, 0, sum(x.nbytes + _ALIGNMENT for x in inputs.values())
    for name, x in inputs.items():
        posted[name] = InInbox(total, offset, x.shape, x.dtype.str, {})
        if isinstance(x, DeferredArray):
            x.write_to(posted[name].whole(segment))
        else:
            posted[name].whole(segment)[...] = x
        offset += x.nbytes + -x.nbytes % _ALIGNMENT
    return posted
