"""What a mesh's current workers hold of one model. Only the dispatcher's thread touches it."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from meta_backend.backends.autotune.probe import case_of, check_pin
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.io.tensors.lazy_tensor import Loadable, block_of
from meta_backend.ir.graph import Role
from meta_backend.runtime.delivery import Delivery
from meta_backend.runtime.device_runtime import Borrowed
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.sharding.program import Plan, WeightKey
from meta_backend.sharding.search.capacity import Limit, fits, require_fit

_LOAD_BATCH_BYTES = 64 << 20
SLOTS = 3
"""For how many sets of steady inputs the devices keep a prelude's results. Guidance alternates between two or three."""

Progress = Callable[[str, int, int], None]
"""Told the stage, the bytes loaded and the bytes in all."""


class Loan(NamedTuple):
    """The one weight of `plan`, which lies on the devices as `answer` says."""

    owner: "WeightStore"
    plan: Plan
    answer: Any


class WeightStore:
    """Knows where the weights are stored, and loads them into whichever workers are alive."""

    def __init__(
        self, number: int, config: MeshConfig, weights: Mapping[str, Loadable], options: KernelOptions,
        loans: Mapping[str, Loan],
    ) -> None:  # fmt: skip
        self.number, self.options = number, options
        self.kernels: set[tuple[str, str]] = set()
        """The kernels in use, each with a weight type."""
        self.programs: OrderedDict[int, None] = OrderedDict()
        self.slots: OrderedDict[Hashable, int] = OrderedDict()
        """The slot that has the results for each set of steady inputs. The last is the latest to be used."""
        self.takes_turns = False
        """Whether it sleeps when another model that takes turns needs its memory."""
        self._config, self._loans = config, loans
        self._adapters: Mapping[str, Loadable] = {}
        self._weights: Mapping[str, Loadable] | None = weights
        self._executor: Executor | None = None
        self._loaded: dict[WeightKey, list[int]] = {}
        """The bytes that each weight takes on each device."""
        self._last_plan: Plan | None = None
        self._first_peaks: dict[tuple[int, ...], list[int]] = {}
        """For each set of devices, the activations' bytes in the first plan that was loaded on them."""

    def vacate(self, for_good: bool = False) -> None:
        executor, self._executor, self._loaded = self._executor, None, {}
        self._forget_programs()
        if for_good:
            self._weights, self._loans, self._adapters = None, {}, {}
        if executor and executor.alive:
            executor.held.pop(self.number, None)
            executor.turn_takers.pop(self.number, None)
            executor.admitted = []  # unloading also frees the arenas
            executor.collective_rpc("unload", self.number)

    def replace_adapters(self, adapters: Mapping[str, Loadable]) -> None:
        """Free the factors of the old LoRAs. The new ones are loaded when a plan asks for them."""
        old = [key for key in self._loaded if key[0] in self._adapters]
        self._adapters = adapters
        self._forget_programs()
        for key in old:
            del self._loaded[key]
        if (executor := self._executor) and executor.alive:
            self._count_held(executor)
            executor.admitted = []
            executor.collective_rpc("drop", self.number, set(old))

    def free_slot(self) -> int:
        """One that is unused, or else the one that was used longest ago."""
        unused = set(range(SLOTS)).difference(self.slots.values())
        return min(unused) if unused else self.slots.popitem(last=False)[1]

    def _forget_programs(self) -> None:
        self.programs, self.slots, self._last_plan = OrderedDict(), OrderedDict(), None

    def limits(self, executor: Executor) -> list[Limit]:
        """The budgets and the memory that is free now, less what the models hold that will not give way."""
        return self._limits(executor, executor.turn_takers if self.takes_turns else ())

    def _limits(self, executor: Executor, giving_way: Collection[int]) -> list[Limit]:
        ranks, free, kinds = range(len(executor.names)), executor.collective_rpc("free_bytes"), executor.representatives
        lenders = {self.number, *giving_way, *(loan.owner.number for loan in self._loans.values())}
        others = [held for number, held in executor.held.items() if number not in lenders]
        limits = self._config.only(executor.members).limits([sum(held[rank] for held in others) for rank in ranks])
        for first in dict.fromkeys(kinds):
            name, sharers = executor.names[first], [rank for rank in ranks if kinds[rank] == first]
            headroom = executor.kinds[first].headroom_bytes * len(sharers)
            lent = sum(executor.held[number][rank] for number in lenders & executor.held.keys() for rank in sharers)
            label = executor.label(first) if executor.spans_hosts else name
            limits.append(Limit(f"{label} (free memory)", sharers, free[first] + lent - headroom))
        return limits

    def load(self, executor: Executor, plan: Plan, progress: Progress | None = None) -> None:
        if self._weights is None:
            raise InputError("this model was unloaded; load or compile it again")
        if self._executor is not executor:
            self.vacate()
            self._executor = executor
        missing = [key for key in plan.programs[0].weights if key not in self._loaded]
        if missing and not self._loaded:  # memory may have been taken while this model slept
            self._require_room(executor, plan)
        if self.takes_turns:
            self._take_turn(executor, plan)
        if missing:
            try:
                borrowed = {key: found for key in missing if (found := self._borrow(executor, plan, key))}
                weights = {**self._weights, **self._adapters}
                self._send(executor, plan, weights, missing, borrowed, progress or (lambda stage, done, total: None))
            except Exception:
                self.vacate()
                raise
            for key in missing:
                self._loaded[key] = [0 if key in borrowed else each.weights[key].nbytes for each in plan.programs]
            self._count_held(executor)

    def _count_held(self, executor: Executor) -> None:
        ranks = range(len(executor.names))
        executor.held[self.number] = [sum(sizes[rank] for sizes in self._loaded.values()) for rank in ranks]

    def _take_turn(self, executor: Executor, plan: Plan) -> None:
        """Put the other models that take turns to sleep, the idlest first, until the plan fits."""
        others = executor.turn_takers
        if plan is self._last_plan and next(reversed(others), None) == self.number:
            return
        others.pop(self.number, None)
        peaks = [program.peak_activation_bytes() for program in plan.programs]
        while others and not fits(plan.weight_bytes(), peaks, self._limits(executor, ())):
            others.pop(next(iter(others)))()
        others[self.number], self._last_plan = self.vacate, plan

    def _require_room(self, executor: Executor, plan: Plan) -> None:
        """A budget covers the weights and a typical call, so a larger call that wakes the model counts as typical."""
        peaks = [program.peak_activation_bytes() for program in plan.programs]
        typical = self._first_peaks.setdefault(executor.members, peaks)
        require_fit(plan.weight_bytes(), list(map(min, peaks, typical)), self.limits(executor))

    def _borrow(self, executor: Executor, plan: Plan, key: WeightKey) -> Borrowed | None:
        """A weight that is on the devices already, in the same parts and the same layout."""
        if not (loan := self._loans.get(key[0])) or loan.owner.options != self.options or loan.owner._weights is None:
            return None
        if len(loan.plan.programs) != len(plan.programs):
            return None
        ((name, role),) = loan.plan.programs[0].weights
        if role is not key[1] or any(
            plan.block(r, key[0]) != loan.plan.block(r, name) for r in range(len(executor.names))
        ):
            return None
        loan.owner.load(executor, loan.plan)
        return Borrowed(loan.owner.number, (name, role))

    def _send(
        self, executor: Executor, plan: Plan, weights: Mapping[str, Loadable], keys: list[WeightKey],
        borrowed: Mapping[WeightKey, Borrowed], progress: Progress,
    ) -> None:  # fmt: skip
        def parts(rank: int, batch: list[WeightKey]) -> dict[WeightKey, Loadable | Borrowed]:
            held = [key for key in batch if plan.programs[rank].weights[key].nbytes]
            return {
                key: borrowed.get(key) or delivery.to(rank, block_of(weights[key[0]], plan.block(rank, key[0])))
                for key in held
            }

        sizes = {key: sum(program.weights[key].nbytes for program in plan.programs) for key in keys}
        # The whole weight decides the case, so that a split cannot change the arithmetic.
        cases = {key: case_of(weights[key[0]].type) for key in keys if key[1] is Role.MATMUL}
        total, done = sum(sizes.values()), 0
        progress("choosing kernels", done, total)
        delivery, kinds = Delivery(executor, (weights[name] for name, _ in keys)), executor.representatives
        rankings = {
            first: executor.rpc(first, "rank_kernels", set(cases.values()), self.options) for first in set(kinds)
        }
        check_pin(rankings.values(), self.options)
        self.kernels |= {(order[0], case.type) for found in rankings.values() for case, order in found.items()}

        batch: list[WeightKey] = []
        for key in keys:
            batch.append(key)
            if sum(map(sizes.__getitem__, batch)) >= _LOAD_BATCH_BYTES * len(executor.names) or key is keys[-1]:
                progress("loading", done, total)
                kernels = [{key: rankings[first][cases[key]] for key in batch if key in cases} for first in kinds]
                ranks = range(len(executor.names))
                executor.wait(
                    {
                        r: executor.submit(r, "load", self.number, parts(r, batch), kernels[r], self.options.precision)
                        for r in ranks
                    }
                )
                done, batch = done + sum(map(sizes.__getitem__, batch)), []
        progress("loading", total, total)
