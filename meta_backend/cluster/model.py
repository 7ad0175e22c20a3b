"""One set of weights on a mesh, with a bounded cache of programs over them."""

import itertools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from meta_backend.cluster.dispatcher import Dispatcher
from meta_backend.cluster.group import ActorGroup
from meta_backend.device.executable import Timing
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.device.probe import Case, case_of
from meta_backend.device.runtime import Request
from meta_backend.errors import InputError
from meta_backend.formats.lazy_tensor import LazyTensor
from meta_backend.graph.ir import Graph, Role
from meta_backend.graph.ops import check_ids
from meta_backend.sharding.placement import Split
from meta_backend.sharding.policy import Policy, Sharding
from meta_backend.sharding.program import Plan, WeightKey

CACHED_PROGRAMS = 64
_LOAD_BATCH_BYTES = 64 << 20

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
            group.wait([actor.unload.remote(model) for actor in group.actors])


class ShardedModel:
    """Keeps the recipe, never the weights of a file, and loads them into whichever actors are alive."""

    def __init__(
        self,
        mesh: object,
        dispatcher: Dispatcher,
        devices: int,
        weights: Mapping[str, LazyTensor],
        input_names: Collection[str],
        policy: Policy,
        options: KernelOptions,
    ) -> None:
        self.types = {name: weight.type for name, weight in weights.items()}
        self.sharding = Sharding(policy, self.types, input_names, devices)
        self.kernels: dict[Case, str] = {}
        self._kept_alive = mesh
        self._dispatcher, self._weights, self._options = dispatcher, weights, options
        self._number = number = next(_numbers)
        self._residence = residence = _Residence()
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._planning = threading.Lock()
        self._unloaded = False
        weakref.finalize(self, dispatcher.submit, lambda: residence.vacate(number)).atexit = False

    def compiled(self, key: Hashable, trace: Callable[[], tuple[Graph, Any]]) -> Compiled:
        with self._planning:
            if key not in self._compiled:
                graph, returned = trace()
                self._compiled[key] = Compiled(
                    next(_numbers), self.sharding.plan(graph), graph.index_limits(), returned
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
        answers = self._dispatcher.call(lambda: self._run(compiled, inputs, timings is not None))
        for collected, (_, measured) in zip(timings or (), answers, strict=False):
            collected += measured
        return compiled.plan.assemble([results for results, _ in answers])

    def unload(self) -> None:
        self._unloaded = True
        # Unlike call, this does not mind a closed mesh, which holds nothing.
        vacated = threading.Event()
        future = self._dispatcher.submit(lambda: self._residence.vacate(self._number))
        future.add_done_callback(lambda _: vacated.set())
        vacated.wait()
        self._weights = {}

    def _run(self, compiled: Compiled, inputs: Mapping[str, np.ndarray], profile: bool) -> list[Any]:
        plan, group = compiled.plan, self._load(compiled.plan)
        resident, epoch = self._residence.programs, group.next_epoch()
        is_new = compiled.number not in resident
        resident[compiled.number] = None
        resident.move_to_end(compiled.number)
        forget = [resident.popitem(last=False)[0] for _ in range(len(resident) - CACHED_PROGRAMS)]
        calls = []
        for rank, actor in enumerate(group.actors):
            shares = {name: plan.share(rank, name, array) for name, array in inputs.items()}
            program = plan.programs[rank] if is_new else None
            calls.append(
                actor.run.remote(Request(self._number, compiled.number, shares, program, forget, epoch, profile))
            )
        return group.wait(calls, collective=True)

    def _load(self, plan: Plan, progress: Progress | None = None) -> ActorGroup:
        if self._unloaded:
            raise InputError("this model was unloaded; load or compile it again")
        group, residence = self._dispatcher.group(), self._residence
        if residence.group is not group:
            residence.vacate(self._number)
            residence.group = group
        if missing := [key for key in plan.programs[0].weights if key not in residence.weights]:
            try:
                self._send_weights(group, plan, missing, progress or (lambda stage, done, total: None))
            except Exception:
                residence.vacate(self._number)
                raise
            residence.weights.update(missing)
        return group

    def _send_weights(self, group: ActorGroup, plan: Plan, keys: list[WeightKey], progress: Progress) -> None:
        sizes = {key: sum(program.weights[key].nbytes for program in plan.programs) for key in keys}
        # The whole weight decides the case, so that a split cannot change the arithmetic.
        cases = {key: case_of(self.types[key[0]]) for key in keys if key[1] is Role.MATMUL}
        total, done = sum(sizes.values()), 0
        progress("choosing kernels", done, total)
        (rankings,) = group.wait([group.actors[0].rank_kernels.remote(set(cases.values()), self._options)])
        self.kernels |= {case: ranking[0] for case, ranking in rankings.items()}

        batch: list[WeightKey] = []
        for key in keys:
            batch.append(key)
            if sum(map(sizes.__getitem__, batch)) >= _LOAD_BATCH_BYTES * len(group.actors) or key is keys[-1]:
                progress("loading", done, total)
                kernels = {key: rankings[cases[key]] for key in batch if key in cases}
                group.wait(
                    [
                        actor.load.remote(self._number, self._parts(plan, rank, batch), kernels)
                        for rank, actor in enumerate(group.actors)
                    ]
                )
                done, batch = done + sum(map(sizes.__getitem__, batch)), []
        progress("loading", total, total)

    def _parts(self, plan: Plan, rank: int, keys: list[WeightKey]) -> dict[WeightKey, LazyTensor]:
        parts = {}
        for key in keys:
            weight, placement = self._weights[key[0]], plan.placements[key[0]]
            if plan.programs[rank].weights[key].nbytes:
                parts[key] = (
                    weight.part(placement.dim, placement.ranges(rank)) if isinstance(placement, Split) else weight
                )
        return parts
