"""One copy of a model's weights under one layout, with a bounded cache of the plans for it."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from meta_backend.ir.graph import Graph
from meta_backend.ir.index_check import IndexCheck
from meta_backend.runtime.admission import CallMemory
from meta_backend.runtime.calls import CACHED_PROGRAMS
from meta_backend.runtime.weight_store import WeightStore
from meta_backend.sharding.adapters import AdapterTypes, with_adapters
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.planning import partition_and_fix
from meta_backend.sharding.program import Plan
from meta_backend.sharding.steady import SteadyPlans, split_off_steady

_numbers = itertools.count()


class Traced(NamedTuple):
    """A graph, and how its caller wants it planned."""

    key: Hashable
    graph: Graph
    returned: Any
    """What the traced function returned, for its structure."""
    repeatable: bool
    steady_inputs: frozenset[str]
    """Those that many calls in a row share."""


@dataclass(frozen=True)
class Compiled:
    """A graph as one replica runs it."""

    number: int
    traced: Traced
    replica: int
    """The number of that replica. The plan is outdated once the model no longer has it."""
    weight_store: WeightStore
    plan: Plan
    index_check: IndexCheck
    memory: CallMemory
    steady: SteadyPlans | None
    """If there are steady inputs, `plan` runs in these two parts."""

    @property
    def graph(self) -> Graph:
        return self.traced.graph

    @property
    def returned(self) -> Any:
        return self.traced.returned


class Replica:
    """A model usually has one, on all its devices. Other devices, shares or adapters mean a new one.

    The model's lock guards it.
    """

    def __init__(self, chosen: Layout, weight_store: WeightStore, adapters: Mapping[str, AdapterTypes]) -> None:
        self.number = next(_numbers)
        self.chosen, self.weight_store, self.adapters = chosen, weight_store, adapters
        self.layout = chosen
        """`chosen`, with what the graphs so far have fixed."""
        self.plans: OrderedDict[Hashable, Compiled] = OrderedDict()
        """The last is the latest to be used."""
        self.calls_under_way = 0

    def with_adapters(self, adapters: Mapping[str, AdapterTypes]) -> "Replica":
        """It has the same weights in the same places."""
        replica = Replica(self.chosen, self.weight_store, adapters)
        replica.layout = self.layout
        return replica

    def compiled(self, traced: Traced) -> Compiled:
        if traced.key not in self.plans:
            index_check = IndexCheck(traced.graph)
            plan, layout = partition_and_fix(index_check.graph, self.layout, traced.repeatable)
            plan = with_adapters(plan, self.adapters)
            steady = split_off_steady(plan, traced.steady_inputs) if traced.steady_inputs else None
            self.plans[traced.key] = Compiled(
                number=next(_numbers),
                traced=traced,
                replica=self.number,
                weight_store=self.weight_store,
                plan=plan,
                index_check=index_check,
                memory=CallMemory.of(plan, steady),
                steady=steady,
            )
            self.layout = layout
            if len(self.plans) > CACHED_PROGRAMS:
                self.plans.popitem(last=False)
        self.plans.move_to_end(traced.key)
        return self.plans[traced.key]

    @property
    def wait_for_a_new_call(self) -> float:
        """The predicted seconds until one more call would be answered."""
        assert self.layout.predicted
        return self.layout.predicted.seconds + self.calls_under_way * self.layout.predicted.period
