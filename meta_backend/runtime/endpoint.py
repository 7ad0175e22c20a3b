"""A worker's end of the ways by which requests, inputs and results travel."""

import contextlib
import mmap
import pickle
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from meta_backend.backends.executable import Reply
from meta_backend.backends.transfers import Destinations, Transfers
from meta_backend.collectives.segment import Segment
from meta_backend.errors import DeviceError
from meta_backend.ir.device_array import DeviceArray
from meta_backend.runtime.channel import Listener
from meta_backend.runtime.messages import Control, InCardBuffer, InInbox, Request, unwrap, wrap
from meta_backend.sharding.program import take_block


class Runner(Protocol):
    def run(self, request: Request, outbox: np.ndarray | Destinations | None) -> Reply: ...


class Endpoint:
    """Finds a request's tensors, and has it computed. The driver calls the other public methods by a Control."""

    def __init__(self, runner: Runner, transfers: Transfers, segment: Segment, rank: int) -> None:
        self._runner, self._transfers, self._segment, self._rank = runner, transfers, segment, rank
        self._result_buffers: dict[int, np.ndarray] = {}
        self._card_buffer = 0
        """The address of the GPU buffer that the driver shares, if there is one."""
        self._listener: Listener | None = None

    def serve(self, message: Request | Control | bytes) -> Any:
        message = unwrap(message)
        if isinstance(message, Control):
            return getattr(self, message.method)(*message.arguments)
        reply = self._answer(message)
        if message.in_process:
            # The results lie in memory that the next request overwrites.
            return reply._replace(results={index: array.copy() for index, array in reply.results.items()})
        return wrap(reply, reply.results.values())

    def open_channel(self) -> list[str]:
        self._listener = self._listener or Listener(self._segment, self._rank, self._serve_from_channel)
        return self._listener.paths

    def channel_reply(self, number: int, seconds: float) -> bytes:
        assert self._listener
        return self._listener.reply(number, seconds)

    def open_result_buffer(self, number: int, path: str, nbytes: int) -> bool:
        """Returns whether it could."""
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
            self._result_buffers[number] = np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
        return number in self._result_buffers

    def close_result_buffers(self, numbers: Iterable[int]) -> None:
        for number in self._result_buffers.keys() & numbers:
            self._transfers.unpin(self._result_buffers.pop(number))

    def card(self) -> bytes | None:
        return self._transfers.card()

    def open_card_buffer(self, card: bytes, handle: bytes) -> bool:
        """Returns whether this worker is on that card, and could open the buffer."""
        if self.card() == card:
            with contextlib.suppress(DeviceError):
                self._card_buffer = self._transfers.open_shared(handle)
        return bool(self._card_buffer)

    def close_card_buffer(self) -> None:
        if self._card_buffer:
            self._transfers.close_shared(self._card_buffer)
            self._card_buffer = 0

    def _serve_from_channel(self, message: bytes) -> bytes:
        self._transfers.attach_thread()
        return pickle.dumps(self._answer(pickle.loads(message)))

    def _answer(self, request: Request) -> Reply:
        request.inputs = {name: self._found(each) for name, each in request.inputs.items()}
        on_card = {position: self._found(each) for position, each in request.on_card.items()}
        outbox = self._outbox(request)
        return self._runner.run(request, Destinations(on_card, outbox) if on_card else outbox)

    def _outbox(self, request: Request) -> np.ndarray | None:
        if request.result_buffer is not None:
            memory = self._result_buffers[request.result_buffer]
        elif request.outbox_bytes:
            memory = self._segment.outbox(self._rank, request.outbox_bytes)
        else:
            return None
        self._transfers.pin(memory)
        return memory

    def _found(self, given: Any) -> Any:
        """The array that `given` is, or stands for."""
        if isinstance(given, InInbox):
            self._transfers.pin(self._segment.inbox(given.inbox_bytes))
            return take_block(given.whole(self._segment), given.block)
        if isinstance(given, InCardBuffer):
            return DeviceArray(self._card_buffer + given.offset, given.shape, np.dtype(given.dtype))
        return given
