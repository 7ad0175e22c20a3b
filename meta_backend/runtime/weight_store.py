"""What a mesh's current workers hold of one model. It is touched only in the dispatcher's turn."""

import bisect
import itertools
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from meta_backend.backends.autotune.probe import case_of, check_pin
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import DeviceError, InputError
from meta_backend.io.tensors.lazy_tensor import Loadable, block_of
from meta_backend.ir.graph import Role
from meta_backend.runtime.delivery import Delivery
from meta_backend.runtime.device_runtime import Borrowed
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.runtime.pinning import require_pinnable
from meta_backend.runtime.residency import Room, at_most, is_streaming, with_room_for_call
from meta_backend.sharding.explain.plan_summary import streaming_summary
from meta_backend.sharding.footprint import Footprint, activation_bytes_on, footprints_of, with_allowances
from meta_backend.sharding.program import Plan, WeightKey
from meta_backend.sharding.search.capacity import Limit, fits, fitted

_LOAD_BATCH_BYTES = 64 << 20
_numbers = itertools.count()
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
        self,
        config: MeshConfig,
        weights: Mapping[str, Loadable] | None,
        options: KernelOptions,
        loans: Mapping[str, Loan],
    ) -> None:
        self.number, self.options = next(_numbers), options
        self.kernels: set[tuple[str, str]] = set()
        """The kernels in use, each with a weight type."""
        self.programs: OrderedDict[int, None] = OrderedDict()
        self.slots: OrderedDict[Hashable, int] = OrderedDict()
        """The slot that has the results for each set of steady inputs. The last is the latest to be used."""
        self.takes_turns = False
        """Whether it sleeps when another model that takes turns needs its memory."""
        self.load_seconds = 0.0
        """How long it took to load the weights that the devices have."""
        self._config, self._loans = config, loans
        self._adapters: Mapping[str, Loadable] = {}
        self._weights: Mapping[str, Loadable] | None = weights
        self._executor: Executor | None = None
        self._loaded: dict[WeightKey, list[int]] = {}
        """The bytes that each weight takes on each device."""
        self._last_plan: Plan | None = None
        self._first_peaks: dict[tuple[int, ...], list[int]] = {}
        """For each set of devices, the activations' bytes in the first plan that was loaded on them."""
        self._footprints: list[Footprint] = []
        """What each device has made room for: the weights of every plan since it woke, and the largest call."""
        self._too_large: set[tuple[int, ...]] = set()
        """The activations of the calls for which streaming could not make room."""
        self._held_at_last_turn: dict[int, list[int]] = {}
        """What every model held when this one last made room for itself."""
        self._has_warned = False
        self.notes: list[str] = []
        """What an explanation should say of how the weights were last loaded. Any thread may read it."""

    def sibling(self) -> "WeightStore":
        """A store for another copy of the same weights. Any thread may call this."""
        store = WeightStore(self._config, self._weights, self.options, self._loans)
        store.takes_turns, store._adapters = self.takes_turns, self._adapters
        return store

    def is_on(self, executor: Executor) -> bool:
        """Whether those workers hold any of the weights."""
        return self._executor is executor and bool(self._loaded)

    def fits_beside_the_others(self, executor: Executor, plan: Plan) -> bool:
        """Whether `plan` could be loaded without any model giving way, and without streaming."""
        return fits(footprints_of(plan, executor.kinds), self._room(executor).limits)

    def vacate(self, for_good: bool = False) -> None:
        executor, self._executor, self._loaded = self._executor, None, {}
        self._footprints, self._too_large = [], set()
        self.load_seconds = 0.0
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
        self._footprints = [each.without(self._adapters) for each in self._footprints]
        self._adapters = adapters
        self._drop(old)

    def _drop(self, keys: Collection[WeightKey]) -> None:
        """Free these weights, and with them the model's programs and the devices' arenas."""
        self._forget_programs()
        for key in keys:
            del self._loaded[key]
        if (executor := self._executor) and executor.alive:
            self._count_held(executor)
            executor.admitted = []
            executor.collective_rpc("drop", self.number, set(keys))

    def free_slot(self) -> int:
        """One that is unused, or else the one that was used longest ago."""
        unused = set(range(SLOTS)).difference(self.slots.values())
        return min(unused) if unused else self.slots.popitem(last=False)[1]

    def _forget_programs(self) -> None:
        self.programs, self.slots, self._last_plan = OrderedDict(), OrderedDict(), None

    def limits(self, executor: Executor, siblings: Collection["WeightStore"] = ()) -> list[Limit]:
        """The budgets and the memory that is free now, less what the models hold that will not give way."""
        turn_takers = executor.turn_takers if self.takes_turns else ()
        return self._room(executor, [*turn_takers, *(each.number for each in siblings)]).limits

    def _room(self, executor: Executor, giving_way: Collection[int] = ()) -> Room:
        ranks, free, kinds = range(len(executor.names)), executor.collective_rpc("free_bytes"), executor.representatives
        lenders = {self.number, *giving_way, *(loan.owner.number for loan in self._loans.values())}
        others = [held for number, held in executor.held.items() if number not in lenders]
        budgets = self._config.only(executor.members).limits([sum(held[rank] for held in others) for rank in ranks])
        limits = []
        for first in dict.fromkeys(kinds):
            kind, sharers = executor.kinds[first], [rank for rank in ranks if kinds[rank] == first]
            headroom = kind.headroom_bytes * len(sharers)
            lent = sum(executor.held[number][rank] for number in lenders & executor.held.keys() for rank in sharers)
            label = executor.label(first) if executor.spans_hosts else executor.names[first]
            limits.append(Limit(f"{label} (free memory)", sharers, free[first] + lent - headroom, kind))
        return Room(budgets, limits)

    def load(
        self, executor: Executor, plan: Plan, progress: Progress | None = None, activations: Sequence[int] = (),
        part: float = 1,
    ) -> bool:  # fmt: skip
        """Make room for a call of `plan`, and load the weights that the devices lack. Returns whether they have all.

        `activations` has the bytes that the call needs on each device, if that is more than the plan's own peak.
        It stops once it has loaded that `part` of the plan's weights.
        """
        if self._weights is None:
            raise InputError("this model was unloaded; load or compile it again")
        if self._executor is not executor:
            self.vacate()
            self._executor = executor
        has_its_turn = not self.takes_turns or next(reversed(executor.turn_takers), None) == self.number
        if plan is self._last_plan and has_its_turn:
            return True
        self._make_room(executor, plan, with_allowances(activations or plan.activation_bytes, plan, executor.kinds))
        lacking = [key for key in plan.programs[0].weights if key not in self._loaded]
        if missing := lacking if part >= 1 else _first_of(lacking, plan, part):
            try:
                borrowed = {key: found for key in missing if (found := self._borrow(executor, plan, key))}
                weights = {**self._weights, **self._adapters}
                self._send(executor, plan, weights, missing, borrowed, progress or (lambda stage, done, total: None))
            except Exception:
                self.vacate()
                raise
            for key in missing:
                self._loaded[key] = [
                    0 if key in borrowed or key in each.streamed else each.weights[key].nbytes
                    for each in self._footprints
                ]
            self._count_held(executor)
            self._report_streaming(executor)
        self._held_at_last_turn = dict(executor.held)
        if missing == lacking:
            self._last_plan = plan
        return missing == lacking

    def _count_held(self, executor: Executor) -> None:
        ranks = range(len(executor.names))
        executor.held[self.number] = [sum(sizes[rank] for sizes in self._loaded.values()) for rank in ranks]

    def _make_room(self, executor: Executor, plan: Plan, activations: Sequence[int]) -> None:
        """First the models that take turns give way. Then weights are streamed, if the devices can do that."""
        is_covered = self._has_room_for(plan, activations)
        if is_covered and not self.takes_turns:
            return
        if is_covered and self.number in executor.turn_takers and executor.held == self._held_at_last_turn:
            # Asking the devices again would wait for the calls that they are working on.
            executor.turn_takers[self.number] = executor.turn_takers.pop(self.number)
            return
        wanted = self._footprints if is_covered else self._footprints_with(executor, plan, activations)
        if not self._loaded and plan.programs[0].weights:  # memory may have been taken while this model slept
            # This raises before any other model is put to sleep in vain.
            typical = self._first_peaks.setdefault(executor.members, activation_bytes_on(plan, executor.kinds))
            fitted(at_most(wanted, typical), self.limits(executor))
        if self.takes_turns:
            self._take_turn(executor, at_most(wanted, activations))
        if is_covered:
            return
        if any(each.streamable for each in wanted):
            wanted = self._stream_enough(executor, wanted, activations)
        self._footprints = wanted

    def _has_room_for(self, plan: Plan, activations: Sequence[int]) -> bool:
        if not self._footprints or not plan.programs[0].weights.keys() <= self._footprints[0].weights.keys():
            return False
        pairs = zip(activations, self._footprints, strict=True)
        return all(nbytes <= each.activation_bytes for nbytes, each in pairs) or tuple(activations) in self._too_large

    def _footprints_with(self, executor: Executor, plan: Plan, activations: Sequence[int]) -> list[Footprint]:
        """LoRAs are small and often replaced, and borrowed weights are another model's, so neither are streamed."""
        added = [
            each.with_activations(nbytes).keeping({*self._adapters, *self._loans})
            for each, nbytes in zip(footprints_of(plan, executor.kinds), activations, strict=True)
        ]
        return list(map(Footprint.joined, self._footprints, added)) or added

    def _take_turn(self, executor: Executor, wanted: Sequence[Footprint]) -> None:
        """Put the other models that take turns to sleep, the idlest first, until this one fits."""
        others = executor.turn_takers
        others.pop(self.number, None)
        while others and not fits(wanted, self._room(executor).limits):
            others.pop(next(iter(others)))()
        others[self.number] = self.vacate

    def _stream_enough(
        self, executor: Executor, wanted: list[Footprint], activations: Sequence[int]
    ) -> list[Footprint]:
        """The footprints under which the call fits. Resident weights that are now to be streamed are freed."""
        typical = self._first_peaks[executor.members]
        room = self._room(executor)
        for_budgets = wanted if is_streaming(wanted) else at_most(wanted, typical)
        if fits(wanted, room.free) and fits(for_budgets, room.budgets):
            return wanted
        self._drop(())  # what earlier calls have left in the arenas must not count as taken
        room = self._room(executor)
        try:
            chosen = with_room_for_call(wanted, typical, room)
        except DeviceError:
            if is_streaming(wanted) or not self._loaded:
                raise
            return wanted  # as on any device, a model that is wholly loaded is not refused its later weights
        if chosen is None:  # it is for `admit` to refuse the call
            self._too_large.add(tuple(activations))
            chosen = fitted(at_most(wanted, typical), room.limits)
        require_pinnable(executor, self._footprints, chosen)
        moved = {key for old, new in zip(wanted, chosen, strict=True) for key in new.streamed - old.streamed}
        self._drop(moved & self._loaded.keys())
        return chosen

    def _report_streaming(self, executor: Executor) -> None:
        summary = streaming_summary(self._footprints, executor.names)
        self.notes = [f"The model does not fit, so {summary}."] if summary else []
        if summary and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"the model does not fit, so {summary}, which can be slower", stacklevel=1)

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

        def start_loading(rank: int, batch: list[WeightKey], kernels: Mapping[WeightKey, Sequence[str]]) -> Any:
            streamed = self._footprints[rank].streamed.intersection(batch)
            arguments = self.number, parts(rank, batch), kernels, self.options.precision, streamed
            return executor.submit(rank, "load", *arguments)

        sizes = {key: _total_bytes(plan, key) for key in keys}
        # The whole weight decides the case, so that a split cannot change the arithmetic.
        cases = {key: case_of(weights[key[0]].type) for key in plan.programs[0].weights if key[1] is Role.MATMUL}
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
                began = time.monotonic()
                executor.wait({rank: start_loading(rank, batch, kernels[rank]) for rank in ranks})
                self.load_seconds += time.monotonic() - began
                done, batch = done + sum(map(sizes.__getitem__, batch)), []
        progress("loading", total, total)


def _total_bytes(plan: Plan, key: WeightKey) -> int:
    return sum(program.weights[key].nbytes for program in plan.programs)


def _first_of(keys: Sequence[WeightKey], plan: Plan, part: float) -> list[WeightKey]:
    """The fewest that make up that part of the plan's weights."""
    ends = list(itertools.accumulate(_total_bytes(plan, key) for key in keys))
    return list(keys[: bisect.bisect_left(ends, part * sum(plan.weight_bytes())) + 1])
