"""One set of weights on a mesh, with a bounded cache of programs over them."""

import functools
import itertools
import math
import operator
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meta_backend.cluster.actor import unwrap, wrap
from meta_backend.cluster.allowance import Allowance
from meta_backend.cluster.dispatcher import Dispatcher
from meta_backend.cluster.group import ActorGroup
from meta_backend.device.executable import Reply, Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.probe import Case, case_of, check_pin
from meta_backend.device.runtime import Request
from meta_backend.errors import InputError
from meta_backend.formats.lazy_tensor import Loadable
from meta_backend.graph.ir import Graph, Role
from meta_backend.graph.ops import check_ids
from meta_backend.sharding.capacity import Limit, fit
from meta_backend.sharding.placement import Split
from meta_backend.sharding.policy import Policy, Sharding
from meta_backend.sharding.program import Plan, WeightKey

CACHED_PROGRAMS = 64
_LOAD_BATCH_BYTES = 64 << 20
# Left free on a GPU, for its libraries' workspaces and two decoded weights.
_HEADROOM_BYTES = 400 << 20

Progress = Callable[[str, int, int], None]
"""Told the stage, the bytes loaded and the bytes in all."""

_numbers = itertools.count()


@dataclass(frozen=True)
class Compiled:
    number: int
    plan: Plan
    index_limits: dict[str, int]
    returned: Any
    """What the traced function returned, for its structure."""


@dataclass
class _Residence:
    """What the current actors hold of a model. Only the dispatcher's thread touches it."""

    group: ActorGroup | None = None
    weights: set[WeightKey] = field(default_factory=set)
    programs: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def vacate(self, model: int) -> None:
        group, self.group, self.weights, self.programs = self.group, None, set(), OrderedDict()
        if group and group.alive:
            group.held.pop(model, None)
            group.wait([actor.unload.remote(model) for actor in group.actors])


class ShardedModel:
    """Keeps the recipe, never the weights of a file, and loads them into whichever actors are alive."""

    def __init__(
        self,
        mesh: object,
        dispatcher: Dispatcher,
        allowance: Allowance,
        weights: Mapping[str, Loadable],
        input_names: Collection[str],
        policy: Policy,
        options: KernelOptions,
    ) -> None:
        self.types = {name: weight.type for name, weight in weights.items()}
        self.sharding = Sharding(policy, self.types, input_names, len(allowance.names))
        self.kernels: set[tuple[str, str]] = set()
        """The kernels in use, each with a weight type."""
        self.device_seconds = 0.0
        """Of the last call: from the inputs' arrival to the results being ready on the slowest device."""
        self._kept_alive, self._allowance = mesh, allowance
        self._dispatcher, self._weights, self._options = dispatcher, weights, options
        self._number = number = next(_numbers)
        self._residence = residence = _Residence()
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._planning = threading.Lock()
        self._unloaded = False
        weakref.finalize(self, dispatcher.submit, lambda: residence.vacate(number)).atexit = False

    def compiled(self, key: Hashable, trace: Callable[[], tuple[Graph, Any]], repeatable: bool = False) -> Compiled:
        with self._planning:
            if key not in self._compiled:
                graph, returned = trace()
                if not self._compiled:
                    self.sharding.ratios = self._dispatcher.call(lambda: self._choose_ratios(graph))
                self._compiled[key] = Compiled(
                    next(_numbers), self.sharding.plan(graph, repeatable), graph.index_limits(), returned
                )
                if len(self._compiled) > CACHED_PROGRAMS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]

    def load(self, compiled: Compiled, progress: Progress | None = None) -> None:
        self._dispatcher.call(lambda: self._load(compiled.plan, progress))

    def run(
        self, compiled: Compiled, inputs: Mapping[str, np.ndarray], timings: list[list[Timing]] | None = None
    ) -> list[np.ndarray]:
        """Given `timings`, one list for each device, the call runs op by op and extends them."""
        for name, limit in compiled.index_limits.items():
            check_ids(name, inputs[name], limit)
        replies, results = self._dispatcher.call(lambda: self._run(compiled, inputs, timings is not None))
        for collected, reply in zip(timings or (), replies, strict=False):
            collected += reply.timings
        self.device_seconds = max(reply.feed_seconds + reply.compute_seconds for reply in replies)
        return results

    def sleep(self) -> None:
        """Free the weights until the next call."""
        # Unlike call, this does not mind a closed mesh, which holds nothing.
        vacated = threading.Event()
        future = self._dispatcher.submit(lambda: self._residence.vacate(self._number))
        future.add_done_callback(lambda _: vacated.set())
        vacated.wait()

    def unload(self) -> None:
        self._unloaded = True
        self.sleep()
        self._weights = {}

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
                hardware: group.ask(name, "speed", dict(+work), self._options) for hardware, name in named.items()
            }
            ratios = tuple(speeds[hardware] for hardware in group.hardware)

        plan_for, equal = functools.partial(self.sharding.try_plan, graph), (1.0,) * len(group.names)
        return fit(plan_for, ratios or equal, self._limits(group), adjustable=self._allowance.ratios is None)

    def _limits(self, group: ActorGroup) -> list[Limit]:
        """The budgets, less what other models hold, and the memory that is free now."""
        ranks, free = range(len(group.names)), group.wait([actor.free_bytes.remote() for actor in group.actors])
        limits = self._allowance.limits([sum(held[rank] for held in group.held.values()) for rank in ranks])
        for name in dict.fromkeys(group.names):
            sharers = [rank for rank in ranks if group.names[rank] == name]
            headroom = 0 if name == "cpu" else _HEADROOM_BYTES * len(sharers)
            limits.append(Limit(f"{name} (free memory)", sharers, free[sharers[0]] - headroom))
        return limits

    def _run(
        self, compiled: Compiled, inputs: Mapping[str, np.ndarray], profile: bool
    ) -> tuple[list[Reply], list[np.ndarray]]:
        plan, group = compiled.plan, self._load(compiled.plan)
        resident, epoch = self._residence.programs, group.next_epoch()
        is_new = compiled.number not in resident
        resident[compiled.number] = None
        resident.move_to_end(compiled.number)
        forget = [resident.popitem(last=False)[0] for _ in range(len(resident) - CACHED_PROGRAMS)]
        calls, segment = [], group.segment
        sizes = [program.output_bytes if segment else 0 for program in plan.programs]
        for rank, actor in enumerate(group.actors):
            shares = {name: plan.share(rank, name, array) for name, array in inputs.items()}
            program = plan.programs[rank] if is_new else None
            request = Request(self._number, compiled.number, shares, program, forget, epoch, profile, sizes[rank])
            calls.append(actor.run.remote(wrap(request, shares.values())))
        replies = list(map(unwrap, group.wait(calls, collective=True)))
        # Assembled on this thread, because the next request overwrites the outboxes.
        returned = [
            program.view_outputs(segment.outbox(rank, size)) if segment and size else reply.results
            for rank, (program, size, reply) in enumerate(zip(plan.programs, sizes, replies, strict=True))
        ]
        return replies, plan.assemble(returned)

    def _load(self, plan: Plan, progress: Progress | None = None) -> ActorGroup:
        if self._unloaded:
            raise InputError("this model was unloaded; load or compile it again")
        group, residence = self._dispatcher.group(), self._residence
        if residence.group is not group:
            residence.vacate(self._number)
            residence.group = group
        if missing := [key for key in plan.programs[0].weights if key not in residence.weights]:
            if not residence.weights:  # memory may have been taken while this model slept
                fit(lambda _: plan, self.sharding.ratios, self._limits(group), adjustable=False)
            try:
                self._send_weights(group, plan, missing, progress or (lambda stage, done, total: None))
            except Exception:
                residence.vacate(self._number)
                raise
            residence.weights.update(missing)
            before = group.held.get(self._number, [0] * len(plan.programs))
            added = [sum(program.weights[key].nbytes for key in missing) for program in plan.programs]
            group.held[self._number] = list(map(operator.add, before, added))
        return group

    def _send_weights(self, group: ActorGroup, plan: Plan, keys: list[WeightKey], progress: Progress) -> None:
        sizes = {key: sum(program.weights[key].nbytes for program in plan.programs) for key in keys}
        # The whole weight decides the case, so that a split cannot change the arithmetic.
        cases = {key: case_of(self.types[key[0]]) for key in keys if key[1] is Role.MATMUL}
        total, done = sum(sizes.values()), 0
        progress("choosing kernels", done, total)
        rankings = {
            name: group.ask(name, "rank_kernels", set(cases.values()), self._options) for name in set(group.names)
        }
        check_pin(rankings.values(), self._options)
        self.kernels |= {(order[0], case.type) for found in rankings.values() for case, order in found.items()}

        batch: list[WeightKey] = []
        for key in keys:
            batch.append(key)
            if sum(map(sizes.__getitem__, batch)) >= _LOAD_BATCH_BYTES * len(group.actors) or key is keys[-1]:
                progress("loading", done, total)
                kernels = [{key: rankings[name][cases[key]] for key in batch if key in cases} for name in group.names]
                group.wait(
                    [
                        actor.load.remote(self._number, self._parts(plan, rank, batch), kernels[rank])
                        for rank, actor in enumerate(group.actors)
                    ]
                )
                done, batch = done + sum(map(sizes.__getitem__, batch)), []
        progress("loading", total, total)

    def _parts(self, plan: Plan, rank: int, keys: list[WeightKey]) -> dict[WeightKey, Loadable]:
        parts = {}
        for key in keys:
            weight, placement = self._weights[key[0]], plan.placements[key[0]]
            if plan.programs[rank].weights[key].nbytes:
                parts[key] = (
                    weight.part(placement.dim, placement.ranges(rank)) if isinstance(placement, Split) else weight
                )
        return parts
