"""The replicas that a model has now. They are chosen again when its devices, their speeds or its demand change."""

import contextlib
import dataclasses
import functools
import threading
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

from meta_backend.backends.autotune.probe import work_of
from meta_backend.backends.executable import Reply
from meta_backend.backends.kinds import are_batch_invariant, kind_of
from meta_backend.errors import DeviceError, PolicyError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.graph import Graph
from meta_backend.runtime import profiling
from meta_backend.runtime.dispatcher import Dispatcher
from meta_backend.runtime.executor import WorkersLost
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.runtime.redealing import Redealer
from meta_backend.runtime.replica import Compiled, Replica
from meta_backend.runtime.weight_store import WeightStore
from meta_backend.sharding.adapters import AdapterTypes
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.layout import Layout, Policy
from meta_backend.sharding.search.capacity import Limit
from meta_backend.sharding.search.layout_choice import Resources, choose_layout

# A smaller gain is within the cost model's error.
_LEAST_GAIN = 1.05


class ReplicaSet:
    """Hold `lock` to use it. A job in the dispatcher's turn never does, and only reads `members` and calls `has`."""

    def __init__(
        self, dispatcher: Dispatcher, config: MeshConfig, policy: Policy, layout: Layout, weight_store: WeightStore
    ) -> None:
        """`layout` is from `Layout.of`."""
        self._dispatcher, self._config, self._policy, self._initial = dispatcher, config, policy, layout
        self.lock = threading.RLock()
        self.members: tuple[int, ...] | None = None
        """The devices that the layouts were chosen for."""
        self.demand = ONE_CALL
        self._replicas = {(first := Replica(layout, weight_store, {})): Redealer(first, dispatcher)}
        self._choices: dict[Demand, Sequence[Layout]] = {}
        self._lost_seconds = 0.0

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._replicas)

    def __len__(self) -> int:
        return len(self._replicas)

    @property
    def first(self) -> Replica:
        return next(iter(self._replicas))

    def has(self, compiled: Compiled) -> bool:
        """Whether it is the plan of a replica that is still in use."""
        return any(each.number == compiled.replica for each in self._replicas)

    def limits(self) -> list[Limit]:
        """Only a job may call this. It gives the memory that the devices have for the model."""
        return self.first.weight_store.limits(self._dispatcher.executor(), [each.weight_store for each in self])

    def vacate(self, for_good: bool = False) -> None:
        """Only a job may call this."""
        for replica, redealer in self._replicas.items():
            redealer.sleep(for_good)
            replica.weight_store.vacate(for_good)

    def set_adapters(self, types: Mapping[str, AdapterTypes], factors: Mapping[str, Loadable]) -> None:
        def job() -> None:
            for replica in self:
                with contextlib.suppress(WorkersLost):  # the next call loads everything onto new ones
                    replica.weight_store.replace_adapters(factors)

        self._replace([each.with_adapters(types) for each in self])  # first, so that no old plan is accepted
        self._dispatcher.call(job, self._dispatcher.deadline())

    def choose(self, graph: Graph, deadline: float) -> None:
        """Lay the model out anew, for the devices that there are now and for calls like `graph`."""
        before, wanted = self.members, len(self._config.names)
        layouts, members = self._dispatcher.call(lambda: self._fastest(graph, self.demand), deadline)
        self._adopt(layouts)
        self.members = members  # only now, so that the dispatcher never accepts an old plan
        self._choices = {self.demand: layouts}
        if (have := len(members)) < wanted or (before and len(before) < wanted):
            state = "all the devices are back" if have == wanted else f"only {have} of the {wanted} devices are left"
            policy = layouts[0].preset or "by its policy"
            warnings.warn(f"{state}, so the model is planned again: {policy}", stacklevel=1)

    def follow_demand(self, graph: Graph, call_seconds: float) -> None:
        """Call this for each caller's round. Other layouts are taken once the old have cost as much as loading will."""
        if not self._has_a_choice():
            return
        current, best = [each.chosen for each in self], self._layouts_for(graph, self.demand)
        lost = 1 - _seconds(self.demand, best) / _seconds(self.demand, current)
        if _arrangement(best) == _arrangement(current) or lost < 1 - 1 / _LEAST_GAIN:
            self._lost_seconds = 0.0
            return
        self._lost_seconds += lost * call_seconds * self.demand.calls_each
        if self._lost_seconds >= sum(each.weight_store.load_seconds for each in self):
            self._adopt(best)

    def useful_callers(self, graph: Graph, most: Demand) -> int:
        """Under a policy of the user's own, only a pipeline has a use for several: one for each stage."""
        if not self._has_a_choice():
            stages = set[int]().union(*self.first.layout.stages.values())
            return min(most.callers, max(len(stages), 1))
        layouts = self._layouts_for(graph, most)
        fewest = most.with_useful_callers([each.predicted for each in layouts if each.predicted])
        self._choices.setdefault(fewest, layouts)
        return fewest.callers

    def follow_speeds(self, compiled: Compiled, replies: Mapping[int, Reply]) -> None:
        """Call this after each call, and without the lock."""
        for replica, redealer in self._replicas.items():
            is_followed = replica.number == compiled.replica and self._shares_may_change(replica, compiled)
            if is_followed and (successor := redealer.after_call(compiled, replies)):
                with self.lock:
                    if successor.weight_store is replica.weight_store:  # more may have been fixed meanwhile
                        successor.layout = replica.layout.with_ratios(successor.layout.ratios)
                    self._replace([successor if each is replica else each for each in self])

    def _shares_may_change(self, replica: Replica, compiled: Compiled) -> bool:
        """Like devices on one host stay alike. A GPU's time cannot be told from its waits in a collective."""
        if not any(replica.layout.hosts) or not self._initial.goal or self._config.ratios:
            return False
        plan = compiled.plan
        has_gpu = any(kind_of(name).is_accelerator for name in self._config.names)
        return any(plan.flops) and not plan.is_pipeline and not (has_gpu and any(plan.comm_groups))

    def _has_a_choice(self) -> bool:
        """Whether `auto` has chosen by cost."""
        return bool(self._initial.goal and self.first.chosen.predicted)

    def _layouts_for(self, graph: Graph, demand: Demand) -> Sequence[Layout]:
        if demand not in self._choices:
            # If the devices have changed, the call will find that out and choose again.
            with contextlib.suppress(DeviceError):
                job = functools.partial(self._fastest, graph, demand)
                layouts, members = self._dispatcher.call(job, self._dispatcher.deadline())
                if members == self.members:
                    self._choices[demand] = layouts
        return self._choices.get(demand) or [each.chosen for each in self]

    def _adopt(self, layouts: Sequence[Layout]) -> None:
        """Other models may borrow from the store of one that has a policy of its own, so that store stays."""
        first = self.first
        keeps_store = self.members is None or not self._initial.goal
        stores = [first.weight_store if keeps_store else first.weight_store.sibling()]
        stores += [first.weight_store.sibling() for _ in layouts[1:]]
        self._replace([Replica(*each, first.adapters) for each in zip(layouts, stores, strict=True)])
        self._lost_seconds = 0.0

    def _replace(self, replicas: Sequence[Replica]) -> None:
        old = self._replicas
        self._replicas = {each: old.get(each) or Redealer(each, self._dispatcher) for each in replicas}
        for replica in old.keys() - self._replicas.keys():
            old[replica].close(keeping=replicas)

    def _fastest(self, graph: Graph, demand: Demand) -> tuple[Sequence[Layout], tuple[int, ...]]:
        """Only a job may call this. It gives the layout of each replica, and the devices that there are."""
        executor, initial = self._dispatcher.executor(), self._initial
        config = self._config.only(executor.members)
        work, options = work_of(graph, initial.weights), self.first.weight_store.options
        resources = Resources(
            hosts=executor.hosts,
            limits=self.limits(),
            ratios=config.ratios,
            hardware=functools.partial(profiling.profile_hardware, executor, work, options),
            speeds=functools.partial(profiling.speeds_if_unequal, executor, work, options),
        )

        def chosen(layout: Layout) -> tuple[Sequence[Layout], tuple[int, ...]]:
            layout = dataclasses.replace(
                layout,
                rounded_types=profiling.rounded_types(executor, work, options),
                is_batch_invariant=are_batch_invariant(config.names, executor.hosts),
                demand=demand,
            )
            choice = choose_layout(layout, graph, resources)
            return [choice.layout, *choice.other_replicas], executor.members

        if config is self._config:
            return chosen(initial)
        try:
            with contextlib.suppress(PolicyError):  # it may have sizes for each device, or need the grid
                return chosen(Layout.of(self._policy, initial.weights, initial.input_names, config.grid))
            return chosen(Layout.of("auto", initial.weights, initial.input_names, config.grid))
        except DeviceError as error:
            if isinstance(error, WorkersLost):
                raise
            left = f"only {len(executor.names)} of the {len(self._config.names)} devices are left"
            raise DeviceError(f"{left}, and {error}") from None


def _seconds(demand: Demand, layouts: Collection[Layout]) -> float:
    return demand.seconds([each.predicted for each in layouts if each.predicted])


def _arrangement(layouts: Collection[Layout]) -> list[object]:
    """All but the sizes of the shares."""
    return [(each.presets, each.grid, each.working_ranks) for each in layouts]
