"""One request, on its way to the devices and back."""

import concurrent.futures
import pickle
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meta_backend.backends.cuda.interop import to_host
from meta_backend.backends.executable import Reply
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.dtypes import numpy_type
from meta_backend.runtime import result_pool
from meta_backend.runtime.blocks import start_if_contiguous
from meta_backend.runtime.card_route import THROUGH_HOST, Key, Routed, values_of
from meta_backend.runtime.channel import Channel
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.inline import InlineExecutor
from meta_backend.runtime.link import asking, link_of
from meta_backend.runtime.messages import Control, Request, shares, unwrap, wrap
from meta_backend.runtime.result_pool import Lease
from meta_backend.runtime.weight_store import WeightStore
from meta_backend.sharding.program import Plan

CACHED_PROGRAMS = 64
BRIEF_SECONDS = 0.25
"""How long a call may take before the executor watches over it, as it does any other wait."""
_LATER_SECONDS = 10.0
Result = np.ndarray | DeviceArray
Input = Result | DeferredArray


class Work(NamedTuple):
    """What one call asks of the devices. `slot` and `is_prelude` are those of a Request."""

    number: int
    plan: Plan
    inputs: Mapping[str, Input]
    into: Mapping[int, DeviceArray]
    """Places on the caller's GPU for the results at these positions. One that comes through the host is not used."""
    profile: bool = False
    slot: int | None = None
    is_prelude: bool = False
    has_company: bool = False
    """Whether other replicas may work meanwhile."""


class Outcome(NamedTuple):
    replies: dict[int, Reply]
    results: list[Result]


@dataclass
class Usage:
    rank: int
    name: str
    memory_bytes: int = 0
    """Weights and activations."""
    compute_seconds: float = 0.0
    waiting_seconds: float = 0.0


def can_overlap(executor: Executor, plan: Plan) -> bool:
    """Whether to start the next request before this one is back. Its tensors must then avoid the shared boxes."""
    return plan.is_pipeline or executor.spans_hosts or executor.segment is None


class PendingCall:
    """Made by the thread that has the dispatcher's turn, so that every device sees requests in the same order."""

    def __init__(self, executor: Executor, weight_store: WeightStore, work: Work, deadline: float | None) -> None:
        """Without a `deadline` it never waits for a worker, but raises NeedsSetup before it has sent anything."""
        self.executor, self._work, self._plan = executor, work, work.plan
        self.in_process = isinstance(executor, InlineExecutor)
        self._segment = None if work.has_company or can_overlap(executor, work.plan) else executor.segment
        self._link, self._ask = link_of(executor), asking(executor, deadline)
        self._calls: dict[int, Any] = {}
        self._channels: dict[int, Channel] = {}
        """For the ranks whose requests went that way, and not through the executor."""
        self._answers: dict[int, Reply | bytes] = {}
        self._is_late = False

        inputs = {name: array for name, array in work.inputs.items() if name in work.plan.programs[0].inputs}
        channels = self._link.channels(executor, self._ask) if self._link and self._segment else []
        self._routed = self._route(inputs)
        self._leases = self._lease_buffers()
        requests = self._requests(weight_store, self._shares(inputs))
        try:
            for rank, request in requests.items():
                self._send(rank, request, channels)
        except Exception as error:  # those that have the request would wait for the others
            executor.kill(f"a request could not be sent: {error}")
            raise

    @property
    def must_finish_at_once(self) -> bool:
        """The next request overwrites the outboxes."""
        return self._segment is not None

    def arrives_within(self, seconds: float) -> bool:
        """Whether every device has answered well by then. Unlike `result`, it never stops a device."""
        if self.in_process:
            done, waiting = concurrent.futures.wait(self._calls.values(), seconds, concurrent.futures.FIRST_EXCEPTION)
            return not waiting and not any(call.exception() for call in done)
        until = time.monotonic() + seconds
        for rank in self._channels.keys() - self._answers.keys():
            assert self._segment
            if (answer := self._channels[rank].receive(self._segment, until - time.monotonic())) is None:
                self._is_late = True
                return False
            self._answers[rank] = answer
        return not self._calls

    def result(self, deadline: float) -> Outcome:
        replies = self._replies(deadline)
        self._routed.finish()
        returned = [self._returned(rank, replies) for rank in range(len(self._plan.programs))]
        ready: dict[int, Result] = dict(self._routed.results)
        for rank in self._leases:
            whole = self._large_whole_results(rank)
            ready |= {
                position: returned[rank][position] for position in whole if returned[rank][position].flags.aligned
            }
        results = [ready[at] if at in ready else self._plan.assemble_one(at, returned) for at in self._plan.outputs]
        return Outcome(replies, results)

    def _route(self, inputs: Mapping[str, Input]) -> Routed:
        arrays: dict[Key, DeviceArray] = {name: x for name, x in inputs.items() if isinstance(x, DeviceArray)}
        arrays.update(self._work.into.items())
        if not (arrays and self._link and self._segment):
            return THROUGH_HOST
        return self._link.cards.start(self._plan, arrays, self._ask)

    def _shares(self, inputs: Mapping[str, Input]) -> list[dict[str, Any]]:
        """Each rank's inputs that go through the host."""
        on_host: dict[str, np.ndarray | DeferredArray] = {}
        for name, array in inputs.items():
            if not isinstance(array, DeviceArray):
                on_host[name] = array
            elif values_of(self._plan, name).keys() - self._routed.parts.get(name, {}).keys():
                on_host[name] = to_host(array)
        return shares(self._plan, on_host, self._segment, self.in_process)

    def _outbox_bytes(self, rank: int) -> int:
        """It is 0 if none of the rank's results goes through shared memory."""
        program = self._plan.programs[rank]
        if not self._segment or self._work.is_prelude or program.outputs.keys() <= self._routed.results.keys():
            return 0
        return program.output_bytes

    def _large_whole_results(self, rank: int) -> list[int]:
        """The positions of those that the caller can have as this rank writes them."""
        found = []
        for position, value in self._plan.programs[rank].outputs.items():
            if value.nbytes >= result_pool.SMALLEST_BYTES and position not in self._routed.results:
                whole, _ = self._plan.outputs[position]
                is_alike = value.shape == whole.shape and numpy_type(value.dtype) is numpy_type(whole.dtype)
                if is_alike and start_if_contiguous(whole.shape, self._plan.block(rank, position)) == 0:
                    found.append(position)
        return found

    def _lease_buffers(self) -> dict[int, Lease]:
        leases = {}
        for rank in range(len(self._plan.programs)):
            if self._link and (nbytes := self._outbox_bytes(rank)) and self._large_whole_results(rank):
                leases[rank] = self._link.results.lease(nbytes, self._ask)
        return {rank: lease for rank, lease in leases.items() if lease}

    def _requests(self, weight_store: WeightStore, on_host: list[dict[str, Any]]) -> dict[int, Request]:
        work, resident, epoch = self._work, weight_store.programs, self.executor.next_epoch()
        if is_new := work.number not in resident:
            self.executor.connect(comm_group for comm_groups in work.plan.comm_groups for comm_group in comm_groups)
        resident[work.number] = None
        resident.move_to_end(work.number)
        forget = [resident.popitem(last=False)[0] for _ in range(len(resident) - CACHED_PROGRAMS)]
        requests = {}
        for rank, program in enumerate(work.plan.programs):
            # An idle device is left alone, unless it may hold a program to forget.
            if program.steps or program.outputs or forget or is_new:
                inputs_on_card, results_on_card = self._routed.of_rank(rank)
                requests[rank] = Request(
                    model=weight_store.number,
                    program_id=work.number,
                    inputs=on_host[rank] | inputs_on_card,
                    program=program if is_new else None,
                    forget=forget,
                    epoch=epoch,
                    profile=work.profile,
                    outbox_bytes=self._outbox_bytes(rank),
                    slot=work.slot,
                    is_prelude=work.is_prelude,
                    in_process=self.in_process,
                    result_buffer=self._leases[rank].number if rank in self._leases else None,
                    on_card=results_on_card,
                )
        return requests

    def _send(self, rank: int, request: Request, channels: list[Channel]) -> None:
        busy = self._link.busy if self._link else set()
        if channels and self._segment and rank not in busy and not request.program:
            channels[rank].send(self._segment, pickle.dumps(request))
            self._channels[rank] = channels[rank]
            return
        message = request if self.in_process else wrap(request, request.inputs.values())
        self._calls[rank] = self.executor.submit(rank, "run", message)
        if self.must_finish_at_once:
            busy.discard(rank)  # a worker keeps the order, so it is idle once it has answered this
        else:
            busy.add(rank)

    def _replies(self, deadline: float) -> dict[int, Reply]:
        if self._channels and not self._is_late:
            self.arrives_within(min(BRIEF_SECONDS, deadline - time.monotonic()))
        late = {rank: channel for rank, channel in self._channels.items() if rank not in self._answers}
        calls = dict(self._calls)
        for rank, channel in late.items():
            patience = deadline - time.monotonic() + _LATER_SECONDS  # the driver gives up first, and names the device
            calls[rank] = self.executor.submit(rank, "run", Control("channel_reply", (channel.sent, patience)))
        answers = self.executor.wait(calls, collective=True, deadline=deadline) if calls else []
        for channel in late.values():
            channel.discard_reply()
        self._answers.update(zip(calls, answers, strict=True))
        return {rank: unwrap(answer) for rank, answer in sorted(self._answers.items())}

    def _returned(self, rank: int, replies: Mapping[int, Reply]) -> Mapping[int, np.ndarray]:
        """The rank's parts of the results, by their positions."""
        program = self._plan.programs[rank]
        if rank in self._leases:
            return program.view_outputs(self._leases[rank].filled())
        if self._segment and (nbytes := self._outbox_bytes(rank)):
            return program.view_outputs(self._segment.outbox(rank, nbytes))
        return replies[rank].results if rank in replies else {}
