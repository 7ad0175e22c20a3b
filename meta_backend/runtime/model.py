"""One set of weights on a mesh, with a bounded cache of programs over them. It outlives the workers that hold it."""

import contextlib
import dataclasses
import functools
import itertools
import threading
import warnings
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from meta_backend.backends.autotune.probe import work_of
from meta_backend.backends.cuda.interop import to_host
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.backends.executable import Reply, Timing
from meta_backend.backends.kinds import kind_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import DeviceError, InputError, PolicyError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Graph
from meta_backend.ir.index_check import IndexCheck
from meta_backend.runtime import profiling
from meta_backend.runtime.adapter_weights import LowRank, joined_factors
from meta_backend.runtime.admission import CallMemory, admit
from meta_backend.runtime.balancing import Balancer, Proposal
from meta_backend.runtime.calls import CACHED_PROGRAMS, Input, Outcome, PendingCall, Result, Work
from meta_backend.runtime.dispatcher import Dispatcher, Meanwhile
from meta_backend.runtime.executor import Executor, WorkersLost
from meta_backend.runtime.forks import UnpicklableError
from meta_backend.runtime.link import NeedsSetup
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.runtime.weight_store import Loan, Progress, WeightStore
from meta_backend.sharding.adapters import AdapterTypes, factor_names, with_adapters
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.explain.plan_summary import disagreements
from meta_backend.sharding.layout import Layout, Policy
from meta_backend.sharding.placement import Cut
from meta_backend.sharding.planning import partition, partition_and_fix
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit, fit
from meta_backend.sharding.search.layout_choice import Resources, choose_layout
from meta_backend.sharding.steady import SteadyPlans, split_off_steady

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray]
_numbers = itertools.count()


@dataclass(frozen=True)
class Compiled:
    number: int
    key: Hashable
    graph: Graph
    returned: Any
    """What the traced function returned, for its structure."""
    repeatable: bool
    generation: int
    """Which choice of the model's layout and adapters it was planned under."""
    plan: Plan
    index_check: IndexCheck
    memory: CallMemory
    steady_inputs: frozenset[str]
    steady: SteadyPlans | None
    """If there are steady inputs, `plan` runs in these two parts."""


class _Replanned(NamedTuple):
    """One graph under other shares."""

    compiled: Compiled
    layout: Layout
    moves_weights: bool


class _Call(NamedTuple):
    compiled: Compiled
    start: Callable[[], PendingCall | Outcome]
    deadline: float
    state: PendingCall | Outcome | WorkersLost
    """What came of starting it the first time."""


class _DevicesChanged(Exception):
    """The plan is for other devices than the mesh now has, or for other adapters."""


def _as_numpy(array: Input) -> np.ndarray:
    if isinstance(array, DeferredArray):
        return array.made()
    return to_host(array) if isinstance(array, DeviceArray) else array


def _on_host(results: list[Result]) -> list[np.ndarray]:
    """For a call that was offered no place on a GPU."""
    return cast(list[np.ndarray], results)


class ShardedModel:
    def __init__(
        self,
        mesh: object,
        dispatcher: Dispatcher,
        config: MeshConfig,
        weights: Mapping[str, Loadable],
        input_names: Collection[str],
        policy: Policy,
        options: KernelOptions,
        loans: Mapping[str, Loan],
    ) -> None:
        self.types = {name: weight.type for name, weight in weights.items()}
        self._policy, self._input_names = policy, input_names
        pinned = {name: loan.answer for name, loan in loans.items()}
        self._initial_layout = Layout.of(policy, self.types, input_names, config.grid, pinned)
        self.layout = self._initial_layout
        """It is replaced whenever it is chosen for new devices, and whenever a graph fixes more of it."""
        self._chosen = self._initial_layout
        """`layout` before any graph had fixed a part of it."""
        self._balancer = Balancer[_Replanned]()
        self.weight_store = weight_store = WeightStore(next(_numbers), config, weights, options, loans)
        self.device_seconds = 0.0
        """Of the last call: from the inputs' arrival to the results being ready on the slowest device."""
        self.typical: Graph | None = None
        """The work that the layout is chosen for. Unless it is set, that is the first graph."""
        self.mesh, self._dispatcher, self._config = mesh, dispatcher, config
        self._compiled: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._members: tuple[int, ...] | None = None
        """The devices that `layout` was chosen for."""
        self._generation = 0
        self._adapters: Mapping[str, AdapterTypes] = {}
        self._has_warned = False
        self._planning = threading.RLock()
        weakref.finalize(self, dispatcher.submit, weight_store.vacate).atexit = False

    def __reduce__(self) -> NoReturn:
        raise UnpicklableError

    def summary(self) -> str:
        """The weights, the policy and the devices in a few words, for a repr. It never waits."""
        megabytes = sum(found.dtype.nbytes(found.shape) for found in self.types.values()) / 1e6
        weights = f"{len(self.types)} weight{'' if len(self.types) == 1 else 's'} of {megabytes:,.1f} MB"
        policy = f"policy {self.layout.preset!r}" if self.layout.preset else "its own policy"
        return f"{weights}, {policy}, on {','.join(self._config.names)}"

    def refuse_forked_child(self) -> None:
        """Call this before taking a lock, which a fork may have left held for good."""
        self._dispatcher.refuse_forked_child()

    def explanation(self, compiled: Compiled | None = None, notes: Sequence[str] = ()) -> Explanation:
        """Of that plan, or else of the one that was last used."""
        self._dispatcher.refuse_forked_child()
        with self._planning:
            if not self._compiled:
                raise InputError("nothing has been planned yet; call the function first, or give explain its inputs")
            plan = (compiled or next(reversed(self._compiled.values()))).plan
            names = self._config.only(self._members or ()).names
            return Explanation(plan, names, self.layout.preset, self.layout.reason, [*notes, *self.weight_store.notes])

    def compiled(
        self, key: Hashable, trace: Callable[[], tuple[Graph, Any]], repeatable: bool = False,
        steady_inputs: frozenset[str] = frozenset(),
    ) -> Compiled:  # fmt: skip
        """The `steady_inputs` are those that many calls in a row share."""
        self._dispatcher.refuse_forked_child()  # where the lock may be held for good
        with self._planning:
            if key not in self._compiled:
                graph, returned = trace()
                if self._members is None:
                    self._persist(
                        functools.partial(self._choose_layout, self.typical or graph, self._dispatcher.deadline())
                    )
                compiled, layout = self._planned(
                    key, graph, returned, self.layout, repeatable, steady_inputs, self._generation
                )
                self._warn_of_disagreements(compiled.plan)
                self._compiled[key], self.layout = compiled, layout
                self.typical = self.typical or graph
                if len(self._compiled) > CACHED_PROGRAMS:
                    self._compiled.popitem(last=False)
            self._compiled.move_to_end(key)
            return self._compiled[key]

    def _planned(
        self, key: Hashable, graph: Graph, returned: Any, layout: Layout, repeatable: bool,
        steady_inputs: frozenset[str], generation: int,
    ) -> tuple[Compiled, Layout]:  # fmt: skip
        """Plan a graph under `layout`. It also returns the layout under which later graphs must be planned."""
        index_check = IndexCheck(graph)
        plan, layout = partition_and_fix(index_check.graph, layout, repeatable)
        plan = with_adapters(plan, self._adapters)
        steady = split_off_steady(plan, steady_inputs) if steady_inputs else None
        compiled = Compiled(
            number=next(_numbers),
            key=key,
            graph=graph,
            returned=returned,
            repeatable=repeatable,
            generation=generation,
            plan=plan,
            index_check=index_check,
            memory=CallMemory.of(plan, steady),
            steady_inputs=steady_inputs,
            steady=steady,
        )
        return compiled, layout

    def load(self, compiled: Compiled, progress: Progress | None = None) -> None:
        deadline = self._dispatcher.deadline()
        self._persist(lambda: self._with_plan(compiled, deadline, lambda *_: None, progress))

    @property
    def has_cuda(self) -> bool:
        """Whether a device is a CUDA GPU, which an array on the caller's GPU may reach directly."""
        return any(kind_of(name) is CUDA for name in self._config.names)

    def is_resident(self, compiled: Compiled) -> bool:
        """Whether the devices were last seen to hold that program, with its weights."""
        return compiled.number in self.weight_store.programs

    def run(self, compiled: Compiled, inputs: Arrays, timings: list[list[Timing]] | None = None) -> list[np.ndarray]:
        """Given `timings`, one list for each device, the call runs op by op and extends them."""
        return _on_host(self._finish(self._begin(compiled, inputs, {}, timings is not None), timings))

    def run_anywhere(
        self, compiled: Compiled, inputs: Mapping[str, Input], into: Mapping[int, DeviceArray], steady_key: Hashable,
        meanwhile: Meanwhile = None,
    ) -> list[Result]:  # fmt: skip
        """As `run`, but inputs may be on the caller's GPU, and `into` offers places there for results, by position.

        Each result is its place, if it could be written there directly, and otherwise a NumPy array.
        Calls with the same `steady_key` must have the same steady inputs. `meanwhile` may not be called at all.
        """
        return self._finish(self._begin(compiled, inputs, into, False, steady_key, meanwhile))

    def run_each(self, calls: Iterable[tuple[Compiled, Arrays]]) -> Iterator[list[np.ndarray]]:
        """In order. Where that keeps more devices or links busy, several are under way at once."""
        started: deque[_Call] = deque()
        for compiled, inputs in calls:
            started.append(self._begin(compiled, inputs, {}))
            while started and (
                len(started) > len(self._config.names) or not isinstance(started[-1].state, PendingCall)
            ):
                yield _on_host(self._finish(started.popleft()))
        while started:
            yield _on_host(self._finish(started.popleft()))

    def sleep(self, for_good: bool = False) -> None:
        """Free the weights until the next call."""
        # Unlike call, this does not mind a closed mesh, which holds nothing.
        vacated = threading.Event()
        self._dispatcher.submit(lambda: self.weight_store.vacate(for_good))
        future = self._dispatcher.submit(self._dispatcher.trim_buffers)
        future.add_done_callback(lambda _: vacated.set())
        vacated.wait()

    def set_adapters(self, adapters: Mapping[str, Sequence[LowRank]]) -> None:
        """Later calls add these LoRAs to the weights of those names. The weights stay on the devices as they are."""
        factors: dict[str, Loadable] = {}
        types = {}
        for name, terms in adapters.items():
            down, up = joined_factors(terms, self.types[name], self.weight_store.options.precision == "exact")
            factors.update(zip(factor_names(name), (down, up), strict=True))
            types[name] = AdapterTypes(down.type, up.type)
        self._dispatcher.refuse_forked_child()
        with self._planning:
            self._generation += 1  # first, so that the dispatcher accepts no plan for the old ones
            self._adapters = types
            self._balancer = Balancer()
            self._compiled.clear()
            with contextlib.suppress(WorkersLost):  # the next call loads everything onto new ones
                self._dispatcher.call(lambda: self.weight_store.replace_adapters(factors), self._dispatcher.deadline())

    def take_turns(self) -> None:
        """Call this before it loads. It then sleeps whenever another model that takes turns does not fit beside it."""
        self.weight_store.takes_turns = True

    def limits(self) -> list[Limit]:
        """The memory that the devices have for this model."""

        def job() -> list[Limit]:
            return self.weight_store.limits(self._dispatcher.executor())

        return self._persist(lambda: self._dispatcher.call(job, self._dispatcher.deadline()))

    def _warn_of_disagreements(self, plan: Plan) -> None:
        """A policy of the user's own may move tensors needlessly. Only the first plan that does so is reported."""
        if not self.layout.preset and not self._has_warned:
            for warning in disagreements(plan):
                self._has_warned = True
                warnings.warn(warning, stacklevel=5)

    def _begin(
        self, compiled: Compiled, inputs: Mapping[str, Input], into: Mapping[int, DeviceArray], profile: bool = False,
        steady_key: Hashable = None, meanwhile: Meanwhile = None,
    ) -> _Call:  # fmt: skip
        compiled.index_check.before({name: _as_numpy(inputs[name]) for name in compiled.index_check.inputs})
        deadline = self._dispatcher.deadline()

        def send(executor: Executor, current: Compiled, setup_deadline: float | None) -> PendingCall:
            plan, slot = current.plan, None
            if current.steady:
                plan = current.steady.each_call
                slot = self._filled_slot(executor, current, inputs, steady_key, setup_deadline)
            work = Work(current.number, plan, inputs, into, profile, slot)
            return PendingCall(executor, self.weight_store, work, setup_deadline)

        def job(executor: Executor, current: Compiled) -> PendingCall | Outcome:
            admit(executor, current.memory)
            pending = send(executor, current, deadline)
            if not pending.must_finish_at_once:
                return pending
            outcome = pending.result(deadline)
            if len(executor.members) == len(self._config.names):  # or each call must look for the missing devices
                self._dispatcher.last_call = current.number
            return outcome

        start = functools.partial(self._with_plan, compiled, deadline, job, meanwhile=meanwhile)
        try:
            # Nothing has happened since the same call was admitted, and found its weights loaded.
            repeated = self._dispatcher.repeat(
                compiled.number, lambda it: send(it, compiled, None), deadline, meanwhile
            )
            return _Call(compiled, start, deadline, repeated or start())
        except WorkersLost as lost:
            return _Call(compiled, start, deadline, lost)

    def _filled_slot(
        self, executor: Executor, compiled: Compiled, inputs: Mapping[str, Input], steady_key: Hashable,
        deadline: float | None,
    ) -> int:  # fmt: skip
        """Where the devices have the prelude's results for these inputs. It is run now if they have none."""
        assert compiled.steady
        store, key = self.weight_store, (compiled.number, steady_key)
        if key not in store.slots:
            if deadline is None:
                raise NeedsSetup
            slot, number = store.free_slot(), ~compiled.number  # no other program has a negative one
            work = Work(number, compiled.steady.prelude, inputs, {}, slot=slot, is_prelude=True)
            self._dispatcher.account(PendingCall(executor, store, work, deadline).result(deadline).replies)
            store.slots[key] = slot
        store.slots.move_to_end(key)
        return store.slots[key]

    def _finish(self, call: _Call, timings: list[list[Timing]] | None = None) -> list[Result]:
        states = [call.state]

        def attempt() -> Outcome:
            state = states.pop() if states else call.start()
            if isinstance(state, WorkersLost):
                raise state
            return state.result(call.deadline) if isinstance(state, PendingCall) else state

        replies, results = self._persist(attempt)
        for rank, collected in enumerate(timings or ()):
            collected += replies[rank].timings if rank in replies else ()
        self.device_seconds = max((reply.feed_seconds + reply.compute_seconds for reply in replies.values()), default=0)
        self._dispatcher.account(replies)
        if timings is None and self._shares_may_change(call.compiled):
            self._follow_speeds(call.compiled, replies)
        return call.compiled.index_check.after(results)

    def _shares_may_change(self, compiled: Compiled) -> bool:
        """Like devices on one host stay alike. A GPU's time cannot be told from its waits in a collective."""
        if not any(self.layout.hosts) or not self._initial_layout.goal or self._config.ratios:
            return False
        plan = compiled.plan
        has_gpu = any(kind_of(name).is_accelerator for name in self._config.names)
        if plan.is_pipeline or (has_gpu and any(plan.comm_groups)):
            return False
        return compiled.generation == self._generation and any(plan.flops)

    def _follow_speeds(self, compiled: Compiled, replies: Mapping[int, Reply]) -> None:
        flops = compiled.plan.flops
        busy = {rank: reply.compute_seconds - reply.waiting_seconds for rank, reply in replies.items()}
        seconds = [busy.get(rank, 0) if work else 0 for rank, work in enumerate(flops)]
        if any(share and not each for share, each in zip(self.layout.ratios, seconds, strict=False)):
            return  # the call was too small to give every device its share
        if not (change := self._balancer.observe(flops, seconds, functools.partial(self._propose, compiled))):
            return
        with self._planning:
            if change.compiled.generation != self._generation:
                return
            self._generation += 1  # first, so that no old plan loads the weights again
            if change.moves_weights:
                self._dispatcher.submit(self.weight_store.vacate)
                self.layout = change.layout
            else:
                self.layout = self.layout.with_ratios(change.layout.ratios)
            self._compiled.clear()
            self._compiled[change.compiled.key] = dataclasses.replace(change.compiled, generation=self._generation)

    def _propose(self, old: Compiled, shares: Sequence[float]) -> Proposal[_Replanned]:
        """Plan a graph again for these shares. It runs beside the calls, and changes nothing."""
        moves_weights = any(isinstance(placement, Cut) for placement in self.layout.fixed.values())
        layout = self._chosen if moves_weights else self.layout

        def plan_for(ratios: Sequence[float]) -> Plan:
            return partition(old.index_check.graph, layout.with_ratios(ratios), old.repeatable)

        fitting = layout.with_ratios(fit(plan_for, shares, self.limits(), adjustable=True))
        compiled, fixed = self._planned(
            old.key, old.graph, old.returned, fitting, old.repeatable, old.steady_inputs, old.generation
        )
        price = self.weight_store.load_seconds if moves_weights else 0
        return Proposal(_Replanned(compiled, fixed, moves_weights), compiled.plan.flops, price)

    def _persist(self, attempt: Callable[[], T]) -> T:
        """Try again on new workers when a device is lost."""
        for _ in range(self._dispatcher.options.retries):
            try:
                return attempt()
            except WorkersLost as lost:
                warnings.warn(f"{lost.cause}; starting the devices again", stacklevel=1)
        return attempt()

    def _with_plan(
        self,
        compiled: Compiled,
        deadline: float,
        job: Callable[[Executor, Compiled], T],
        progress: Progress | None = None,
        meanwhile: Meanwhile = None,
    ) -> T:
        """Run `job` in the dispatcher's turn, with the weights loaded and a plan for the devices that there are."""

        def loaded() -> T:
            executor = self._dispatcher.executor()
            if executor.members != self._members or compiled.generation != self._generation:
                raise _DevicesChanged
            self.weight_store.load(executor, compiled.plan, progress, compiled.memory.activations)
            return job(executor, compiled)

        while True:
            try:
                return self._dispatcher.call(loaded, deadline, meanwhile)
            except _DevicesChanged:
                with self._planning:
                    if compiled.generation == self._generation:
                        self._choose_layout(self.typical or compiled.graph, deadline)
                    traced = compiled.graph, compiled.returned
                    options = compiled.repeatable, compiled.steady_inputs
                    compiled = self.compiled(compiled.key, lambda: traced, *options)  # noqa: B023

    def _choose_layout(self, graph: Graph, deadline: float) -> None:
        before, wanted = self._members, len(self._config.names)
        self.layout, members = self._dispatcher.call(lambda: self._chosen_layout(graph), deadline)
        self._generation += 1  # before the members change, so that the dispatcher never accepts an old plan
        self._members = members
        self._chosen = self.layout
        self._balancer = Balancer()
        self._has_warned = False
        self._compiled.clear()
        if (have := len(self._members)) < wanted or (before and len(before) < wanted):
            state = "all the devices are back" if have == wanted else f"only {have} of the {wanted} devices are left"
            policy = self.layout.preset or "by its policy"
            warnings.warn(f"{state}, so the model is planned again: {policy}", stacklevel=1)

    def _chosen_layout(self, graph: Graph) -> tuple[Layout, tuple[int, ...]]:
        executor = self._dispatcher.executor()
        config = self._config.only(executor.members)
        work, options = work_of(graph, self.types), self.weight_store.options
        resources = Resources(
            hosts=executor.hosts,
            limits=self.weight_store.limits(executor),
            ratios=config.ratios,
            hardware=functools.partial(profiling.profile_hardware, executor, work, options),
            speeds=functools.partial(profiling.speeds_if_unequal, executor, work, options),
        )

        def chosen(layout: Layout) -> tuple[Layout, tuple[int, ...]]:
            layout = dataclasses.replace(layout, rounded_types=profiling.rounded_types(executor, work, options))
            return choose_layout(layout, graph, resources).layout, executor.members

        if config is self._config:
            return chosen(self._initial_layout)
        try:
            with contextlib.suppress(PolicyError):  # it may have sizes for each device, or need the grid
                return chosen(Layout.of(self._policy, self.types, self._input_names, config.grid))
            return chosen(Layout.of("auto", self.types, self._input_names, config.grid))
        except DeviceError as error:
            if isinstance(error, WorkersLost):
                raise
            left = f"only {len(executor.names)} of the {len(self._config.names)} devices are left"
            raise DeviceError(f"{left}, and {error}") from None
