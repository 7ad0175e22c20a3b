"""Makes the replica that takes over when `balancing` asks for other shares, and loads it between calls."""

import contextlib
import functools
import threading
from collections.abc import Mapping, Sequence

from meta_backend.backends.executable import Reply
from meta_backend.errors import MetaBackendError
from meta_backend.runtime.balancing import Balancer, Proposal
from meta_backend.runtime.dispatcher import Dispatcher
from meta_backend.runtime.replica import Compiled, Replica
from meta_backend.sharding.placement import Cut
from meta_backend.sharding.planning import partition
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import fit

LOADING_SHARE = 0.25
"""The part of its own time that a call spends on loading weights for new shares."""


class Redealer:
    """Follows the calls of one replica, until it has given that replica's successor or is closed."""

    def __init__(self, replica: Replica, dispatcher: Dispatcher) -> None:
        self._replica, self._dispatcher = replica, dispatcher
        self._balancer = Balancer[Replica]()
        self._successor: Replica | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def after_call(self, compiled: Compiled, replies: Mapping[int, Reply]) -> Replica | None:
        """Returns the successor once it is ready to take over."""
        flops = compiled.plan.flops
        busy = {rank: reply.compute_seconds - reply.waiting_seconds for rank, reply in replies.items()}
        seconds = [busy.get(rank, 0) if work else 0 for rank, work in enumerate(flops)]
        if any(share and not each for share, each in zip(self._replica.layout.ratios, seconds, strict=False)):
            return None  # the call was too small to give every device its share
        if not self._lock.acquire(blocking=False):
            return None
        try:
            propose = functools.partial(self._propose, compiled)
            self._successor = self._successor or self._balancer.observe(flops, seconds, propose)
            if self._successor and self._is_ready(self._successor, LOADING_SHARE * max(seconds)):
                return self._successor
            return None
        finally:
            self._lock.release()

    def close(self, keeping: Sequence[Replica] = ()) -> None:
        """Free the weights of the replica and of any successor, unless one of `keeping` has them. It never waits."""
        self._is_closed = True
        kept = [each.weight_store for each in keeping]
        for replica in filter(None, (self._replica, self._successor)):
            if replica.weight_store not in kept:
                self._dispatcher.submit(replica.weight_store.vacate)

    def sleep(self, for_good: bool) -> None:
        """Only a job may call this. It frees what has been loaded for a successor."""
        if self._successor:
            self._successor.weight_store.vacate(for_good)

    def _is_ready(self, successor: Replica, seconds: float) -> bool:
        """Load its weights for about so long. If they do not fit beside the old ones, the next call must load them."""
        old, new = self._replica.weight_store, successor.weight_store
        if new is old:
            return True
        (compiled,) = successor.plans.values()

        def job() -> bool:
            executor = self._dispatcher.executor()
            if self._is_closed or not old.is_on(executor):
                return False
            if not new.is_on(executor) and not new.fits_beside_the_others(executor, compiled.plan):
                return True
            part = seconds / max(old.load_seconds, seconds)
            return new.load(executor, compiled.plan, activations=compiled.memory.activations, part=part)

        # The call has its answer, which a failure here must not lose. The next call meets any lasting cause.
        with contextlib.suppress(MetaBackendError):
            return self._dispatcher.call(job, self._dispatcher.deadline())
        return False

    def _propose(self, old: Compiled, shares: Sequence[float]) -> Proposal[Replica]:
        """Plan a graph again for these shares. It runs beside the calls, and changes nothing."""
        replica, dispatcher, store = self._replica, self._dispatcher, self._replica.weight_store
        moves_weights = any(isinstance(placement, Cut) for placement in replica.layout.fixed.values())
        layout = replica.chosen if moves_weights else replica.layout

        def plan_for(ratios: Sequence[float]) -> Plan:
            return partition(old.index_check.graph, layout.with_ratios(ratios), old.traced.repeatable)

        limits = dispatcher.call(lambda: store.limits(dispatcher.executor()), dispatcher.deadline())
        ratios = fit(plan_for, shares, limits, adjustable=True)
        successor = Replica(layout.with_ratios(ratios), store.sibling() if moves_weights else store, replica.adapters)
        flops = successor.compiled(old.traced).plan.flops
        return Proposal(successor, flops, store.load_seconds if moves_weights else 0)
