"""One request, on its way to the devices and back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meta_backend.backends.executable import Reply
from meta_backend.runtime.device_runtime import Request
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.inline import InlineExecutor
from meta_backend.runtime.messages import shares, unwrap, wrap
from meta_backend.runtime.weight_store import WeightStore
from meta_backend.sharding.program import Plan

CACHED_PROGRAMS = 64


class Outcome(NamedTuple):
    replies: dict[int, Reply]
    results: list[np.ndarray]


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
    """Made on the dispatcher's thread, so that every device sees requests in the same order."""

    def __init__(
        self,
        executor: Executor,
        weight_store: WeightStore,
        number: int,
        plan: Plan,
        inputs: Mapping[str, np.ndarray],
        profile: bool,
        slot: int | None = None,
        is_prelude: bool = False,
    ) -> None:
        """`slot` and `is_prelude` are those of a Request."""
        self.executor, self._plan, self._is_prelude = executor, plan, is_prelude
        inputs = {name: array for name, array in inputs.items() if name in plan.programs[0].inputs}
        self._segment = segment = None if can_overlap(executor, plan) else executor.segment
        resident, epoch = weight_store.programs, executor.next_epoch()
        if is_new := number not in resident:
            executor.connect(comm_group for comm_groups in plan.comm_groups for comm_group in comm_groups)
        resident[number] = None
        resident.move_to_end(number)
        forget = [resident.popitem(last=False)[0] for _ in range(len(resident) - CACHED_PROGRAMS)]
        self._calls: dict[int, object] = {}
        for rank, (program, share) in enumerate(zip(plan.programs, shares(plan, inputs, segment), strict=True)):
            # An idle device is left alone, unless it may hold a program to forget.
            if program.steps or program.outputs or forget or is_new:
                size = program.output_bytes if segment and not is_prelude else 0
                sent = program if is_new else None
                request = Request(
                    weight_store.number, number, share, sent, forget, epoch, profile, size, slot, is_prelude
                )
                request.in_process = isinstance(executor, InlineExecutor)
                self._calls[rank] = executor.submit(rank, "run", wrap(request, share.values()))

    @property
    def must_finish_at_once(self) -> bool:
        """The next request overwrites the outboxes."""
        return self._segment is not None

    def result(self, deadline: float) -> Outcome:
        answers = self.executor.wait(self._calls, collective=True, deadline=deadline)
        replies, returned = dict(zip(self._calls, map(unwrap, answers), strict=True)), []
        for rank, program in enumerate(self._plan.programs):
            if self._segment and program.outputs and not self._is_prelude:
                returned.append(program.view_outputs(self._segment.outbox(rank, program.output_bytes)))
            else:
                returned.append(replies[rank].results if rank in replies else {})
        return Outcome(replies, self._plan.assemble(returned))
