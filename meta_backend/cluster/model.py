"""One set of weights on a mesh, with a bounded cache of programs over them."""

import functools
import itertools
import math
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from meta_backend.cluster.allowance import Allowance
from meta_backend.cluster.dispatcher import Dispatcher
from meta_backend.cluster.messages import shares, unwrap, wrap
from meta_backend.cluster.residence import Loan, Progress, Residence
from meta_backend.device.executable import Reply, Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.probe import Case, case_of
from meta_backend.device.runtime import Request
from meta_backend.errors import InputError
from meta_backend.formats.lazy_tensor import Loadable
from meta_backend.graph.index_check import IndexCheck
from meta_backend.graph.ir import Graph, Role
from meta_backend.sharding.capacity import fit
from meta_backend.sharding.explanation import Explanation
from meta_backend.sharding.policy import Policy, Sharding
from meta_backend.sharding.program import Plan

CACHED_PROGRAMS = 64

_numbers = itertools.count()


@dataclass(frozen=True)
class Compiled:
    number: int
    plan: Plan
    check_ids: IndexCheck
    returned: Any
    """What the traced function returned, for its structure."""


class ShardedModel:
    def __init__(
        self,
        mesh: object,
        dispatcher: Dispatcher,
        allowance: Allowance,
        weights: Mapping[str, Loadable],
        input_names: Collection[str],
        policy: Policy,
        options: KernelOptions,
        loans: Mapping[str, Loan],
    ) -> None:
        self.types = {name: weight.type for name, weight in weights.items()}
        pinned = {name: loan.answer for name, loan in loans.items()}
        self.sharding = Sharding(policy, self.types, input_names, allowance.grid, pinned)
        self.residence = residence = Residence(next(_numbers), allowance, weights, options, loans)
        self.device_seconds = 0.0
        """Of the last call: from the inputs' arrival to the results being ready on the slowest device."""
        self.mesh, self._dispatcher, self._allowance = mesh, dispatcher, allowance
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._planning = threading.Lock()
        weakref.finalize(self, dispatcher.submit, residence.vacate).atexit = False

    def explanation(self) -> Explanation:
        """Of the plan that was last used."""
        with self._planning:
            if not self._compiled:
                raise InputError("nothing has been planned yet; call the function first, or give explain its inputs")
            return Explanation(
                next(reversed(self._compiled.values())).plan, self._allowance.names, self.sharding.preset
            )

    def compiled(self, key: Hashable, trace: Callable[[], tuple[Graph, Any]], repeatable: bool = False) -> Compiled:
        with self._planning:
            if key not in self._compiled:
                graph, returned = trace()
                if not self._compiled:
                    self.sharding.ratios = self._dispatcher.call(lambda: self._choose_ratios(graph))
                self._compiled[key] = Compiled(
                    next(_numbers), self.sharding.plan(graph, repeatable), IndexCheck(graph), returned
                )
                if len(self._compiled) > CACHED_PROGRAMS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]

    def load(self, compiled: Compiled, progress: Progress | None = None) -> None:
        self._dispatcher.call(lambda: self.residence.load(self._dispatcher.group(), compiled.plan, progress))

    def run(
        self, compiled: Compiled, inputs: Mapping[str, np.ndarray], timings: list[list[Timing]] | None = None
    ) -> list[np.ndarray]:
        """Given `timings`, one list for each device, the call runs op by op and extends them."""
        compiled.check_ids(inputs)
        replies, results = self._dispatcher.call(lambda: self._run(compiled, inputs, timings is not None))
        for collected, reply in zip(timings or (), replies, strict=False):
            collected += reply.timings
        self.device_seconds = max(reply.feed_seconds + reply.compute_seconds for reply in replies)
        return results

    def sleep(self, for_good: bool = False) -> None:
        """Free the weights until the next call."""
        # Unlike call, this does not mind a closed mesh, which holds nothing.
        vacated = threading.Event()
        future = self._dispatcher.submit(lambda: self.residence.vacate(for_good))
        future.add_done_callback(lambda _: vacated.set())
        vacated.wait()

    def _choose_ratios(self, graph: Graph) -> tuple[float, ...]:
        group, ratios = self._dispatcher.group(), self._allowance.ratios
        work = Counter[Case]()
        for (name, role), value in graph.weights.items():
            if role in (Role.MATMUL, Role.FILTER):
                work[case_of(self.types[name])] += math.prod(value.shape)
        # Equal hardware gets equal shares: a noisy measurement would only unbalance it.
        if ratios is None and +work and len(set(group.hardware)) > 1:
            named = dict(zip(group.hardware, group.names, strict=True))
            speeds = {
                hardware: group.ask(name, "speed", dict(+work), self.residence.options)
                for hardware, name in named.items()
            }
            ratios = tuple(speeds[hardware] for hardware in group.hardware)

        plan_for, equal = functools.partial(self.sharding.try_plan, graph), (1.0,) * len(group.names)
        return fit(plan_for, ratios or equal, self.residence.limits(group), adjustable=self._allowance.ratios is None)

    def _run(
        self, compiled: Compiled, inputs: Mapping[str, np.ndarray], profile: bool
    ) -> tuple[list[Reply], list[np.ndarray]]:
        plan, group = compiled.plan, self._dispatcher.group()
        self.residence.load(group, plan)
        resident, epoch = self.residence.programs, group.next_epoch()
        is_new = compiled.number not in resident
        resident[compiled.number] = None
        resident.move_to_end(compiled.number)
        forget = [resident.popitem(last=False)[0] for _ in range(len(resident) - CACHED_PROGRAMS)]
        calls, segment = [], group.segment
        sizes = [program.output_bytes if segment else 0 for program in plan.programs]
        for rank, (actor, share) in enumerate(zip(group.actors, shares(plan, inputs, segment), strict=True)):
            program = plan.programs[rank] if is_new else None
            request = Request(
                self.residence.number, compiled.number, share, program, forget, epoch, profile, sizes[rank]
            )
            calls.append(actor.run.remote(wrap(request, share.values())))
        replies = list(map(unwrap, group.wait(calls, collective=True)))
        # Assembled on this thread, because the next request overwrites the outboxes.
        returned = [
            program.view_outputs(segment.outbox(rank, size)) if segment and size else reply.results
            for rank, (program, size, reply) in enumerate(zip(plan.programs, sizes, replies, strict=True))
        ]
        return replies, plan.assemble(returned)
