"""Refuses a call that cannot fit in memory, before any device starts it.

A host hands out memory that it does not have, and kills the process that then uses it. So the driver compares what a
plan needs with what is free. The budgets of `memory=` play no part here: they are for the weights and a typical call.
"""

from collections.abc import Sequence
from typing import NamedTuple

from meta_backend.backends.device_kind import DeviceKind
from meta_backend.errors import DeviceError
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.host_memory import available_bytes
from meta_backend.runtime.weight_store import SLOTS
from meta_backend.sharding.footprint import with_allowances
from meta_backend.sharding.program import Plan
from meta_backend.sharding.steady import SteadyPlans

# Asking the devices what is free would take a noticeable part of a call that needs less.
_SMALL_BYTES = 64 << 20


class CallMemory(NamedTuple):
    """The bytes that one call needs on each device, beside the weights."""

    plan: Plan
    activations: list[int]
    """As the plan counts them. Some kinds of device need more, which `on` adds."""
    results: list[int]

    @classmethod
    def of(cls, plan: Plan, steady: SteadyPlans | None = None) -> "CallMemory":
        activations = list(plan.activation_bytes)
        for rank, prelude in enumerate(steady.prelude.programs if steady else ()):
            activations[rank] += (SLOTS + 1) * prelude.output_bytes  # a call copies one slot into its arena
        return cls(plan, activations, [program.output_bytes for program in plan.programs])

    def on(self, kinds: Sequence[DeviceKind]) -> "CallMemory":
        return self._replace(activations=with_allowances(self.activations, self.plan, kinds))


class _Pool(NamedTuple):
    """Memory that one or more devices draw on."""

    label: str
    needed: int
    available: int


def admit(executor: Executor, call: CallMemory) -> None:
    """Raise DeviceError if the call cannot fit. Call this only in the dispatcher's turn.

    The devices are asked only about a large call that needs more than any which they have been given before.
    """
    call = call.on(executor.kinds)
    needs = [activations + results for activations, results in zip(call.activations, call.results, strict=True)]
    admitted = executor.admitted or [0] * len(needs)
    if sum(needs) < _SMALL_BYTES or all(need <= most for need, most in zip(needs, admitted, strict=True)):
        return
    if short := [pool for pool in _pools(executor, call) if pool.needed > pool.available]:
        amounts = "; ".join(
            f"it needs {pool.needed / 1e6:,.1f} MB on {pool.label}, where {pool.available / 1e6:,.1f} MB is free"
            for pool in short
        )
        raise DeviceError(
            f"the call does not fit in memory: {amounts}. Use a smaller batch or shorter inputs, or free some memory"
        )
    executor.admitted = list(map(max, needs, admitted))


def _pools(executor: Executor, call: CallMemory) -> list[_Pool]:
    """The CPU devices of a host share one pool, and so do the devices on one card."""
    memory, representatives = executor.collective_rpc("memory_for_calls"), executor.representatives
    pools = []
    # The driver joins the devices' results into arrays of its own.
    on_driver = sum(call.results)
    for first in dict.fromkeys(representatives):
        ranks = [rank for rank, each in enumerate(representatives) if each == first]
        needed = sum(call.activations[rank] for rank in ranks)
        if not executor.kinds[first].is_accelerator:
            needed += sum(call.results[rank] for rank in ranks)  # they are copied out of the arena
            if executor.is_local(first):
                needed += on_driver
                on_driver = 0
        reused = sum(min(memory[rank].arena_bytes, call.activations[rank]) for rank in ranks)
        label = executor.label(first) if executor.spans_hosts else executor.names[first]
        pools.append(_Pool(label, needed, memory[first].free_bytes + reused))
    if on_driver:
        pools.append(_Pool("the caller's host, for the results", on_driver, available_bytes()))
    return pools
