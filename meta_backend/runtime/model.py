"""One set of weights on a mesh, and the calls that use them. It outlives the workers that hold it."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import numpy as np

from meta_backend.backends.cuda.interop import to_host
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.backends.executable import Timing
from meta_backend.backends.kinds import kind_of
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.ir.deferred_array import DeferredArray
from meta_backend.ir.device_array import DeviceArray
from meta_backend.ir.graph import Graph
from meta_backend.runtime.adapter_weights import LowRank, joined_factors
from meta_backend.runtime.admission import admit
from meta_backend.runtime.calls import Input, Outcome, PendingCall, Result, Work
from meta_backend.runtime.dispatcher import Dispatcher, Meanwhile
from meta_backend.runtime.executor import Executor, WorkersLost
from meta_backend.runtime.forks import UnpicklableError
from meta_backend.runtime.link import NeedsSetup
from meta_backend.runtime.mesh_config import MeshConfig
from meta_backend.runtime.replica import Compiled, Traced
from meta_backend.runtime.replica_set import ReplicaSet
from meta_backend.runtime.weight_store import Loan, Progress, WeightStore
from meta_backend.sharding.adapters import AdapterTypes, factor_names
from meta_backend.sharding.demand import Demand
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.explain.plan_summary import disagreements
from meta_backend.sharding.layout import Layout, Policy
from meta_backend.sharding.program import Plan
from meta_backend.sharding.search.capacity import Limit

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray]


class _Call(NamedTuple):
    compiled: Compiled
    start: Callable[[], PendingCall | Outcome]
    deadline: float
    state: PendingCall | Outcome | WorkersLost
    """What came of starting it the first time."""


class _DevicesChanged(Exception):
    """The plan is for other devices than the mesh now has, or for a replica that has been replaced."""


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
        pinned = {name: loan.answer for name, loan in loans.items()}
        layout = Layout.of(policy, self.types, input_names, config.grid, pinned)
        self._replicas = ReplicaSet(dispatcher, config, policy, layout, WeightStore(config, weights, options, loans))
        self.device_seconds = 0.0
        """Of the last call: from the inputs' arrival to the results being ready on the slowest device."""
        self.typical: Graph | None = None
        """The work that the layout is chosen for. Unless it is set, that is the first graph."""
        self.mesh, self._dispatcher, self._config = mesh, dispatcher, config
        self._has_warned = False
        weakref.finalize(self, dispatcher.submit, self._replicas.vacate).atexit = False

    @property
    def layout(self) -> Layout:
        """That of the first replica, which unless `expect` has been called is the only one."""
        return self._replicas.first.layout

    @property
    def weight_store(self) -> WeightStore:
        return self._replicas.first.weight_store

    @property
    def last_compiled(self) -> Compiled | None:
        return next(reversed(self._replicas.first.plans.values()), None)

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
        with self._replicas.lock:
            if not (compiled := compiled or self.last_compiled):
                raise InputError("nothing has been planned yet; call the function first, or give explain its inputs")
            names, layout = self._config.only(self._replicas.members or ()).names, self.layout
            return Explanation(compiled.plan, names, layout.preset, layout.reason, [*notes, *self.weight_store.notes])

    def compiled(
        self, key: Hashable, trace: Callable[[], tuple[Graph, Any]], repeatable: bool = False,
        steady_inputs: frozenset[str] = frozenset(),
    ) -> Compiled:  # fmt: skip
        """The `steady_inputs` are those that many calls in a row share."""
        self._dispatcher.refuse_forked_child()  # where the lock may be held for good
        with self._replicas.lock:
            if known := self._replicas.first.plans.get(key):
                return self._replicas.first.compiled(known.traced)
            traced = Traced(key, *trace(), repeatable, steady_inputs)
            if self._replicas.members is None:
                deadline = self._dispatcher.deadline()
                self._persist(lambda: self._replicas.choose(self.typical or traced.graph, deadline))
            compiled = self._replicas.first.compiled(traced)
            self._warn_of_disagreements(compiled.plan)
            self.typical = self.typical or traced.graph
            return compiled

    def load(self, compiled: Compiled, progress: Progress | None = None) -> None:
        deadline = self._dispatcher.deadline()
        with self._replicas.lock:
            others = [replica.compiled(compiled.traced) for replica in list(self._replicas)[1:]]
        for each in (compiled, *others):
            self._persist(functools.partial(self._with_plan, each, deadline, lambda *_: None, progress))

    def expect(self, demand: Demand) -> None:
        """Each caller says before each round how many calls come at a time. Under `auto`, the layout follows that."""
        self._dispatcher.refuse_forked_child()
        with self._replicas.lock:
            self._replicas.demand = demand
            if self.typical:
                self._replicas.follow_demand(self.typical, self.device_seconds)

    def useful_callers(self, most: Demand) -> int:
        """How many callers at a time are worth having. A graph must have been compiled."""
        assert self.typical
        with self._replicas.lock:
            return self._replicas.useful_callers(self.typical, most)

    @property
    def overlaps_calls(self) -> bool:
        """Whether a second call would find idle devices: those of another replica, or of a pipeline's stage."""
        with self._replicas.lock:
            return len(self._replicas) > 1 or bool((last := self.last_compiled) and last.plan.is_pipeline)

    @property
    def has_cuda(self) -> bool:
        """Whether a device is a CUDA GPU, which an array on the caller's GPU may reach directly."""
        return any(kind_of(name) is CUDA for name in self._config.names)

    def is_resident(self, compiled: Compiled) -> bool:
        """Whether the devices were last seen to hold that program, with its weights."""
        return compiled.number in compiled.weight_store.programs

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
        with self._on_least_busy_replica(compiled) as assigned:
            return self._finish(self._begin(assigned, inputs, into, False, steady_key, meanwhile))

    @contextlib.contextmanager
    def _on_least_busy_replica(self, compiled: Compiled) -> Iterator[Compiled]:
        if len(self._replicas) == 1:
            yield compiled
            return
        with self._replicas.lock:
            replica = min(self._replicas, key=lambda each: each.wait_for_a_new_call)
            assigned = replica.compiled(compiled.traced)
            replica.calls_under_way += 1
        try:
            yield assigned
        finally:
            with self._replicas.lock:
                replica.calls_under_way -= 1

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
        self._dispatcher.submit(lambda: self._replicas.vacate(for_good))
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
        with self._replicas.lock:
            self._replicas.set_adapters(types, factors)

    def take_turns(self) -> None:
        """Call this before it loads. It then sleeps whenever another model that takes turns does not fit beside it."""
        self.weight_store.takes_turns = True

    def limits(self) -> list[Limit]:
        """The memory that the devices have for this model."""
        return self._persist(lambda: self._dispatcher.call(self._replicas.limits, self._dispatcher.deadline()))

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
            work = Work(current.number, plan, inputs, into, profile, slot, has_company=len(self._replicas) > 1)
            return PendingCall(executor, current.weight_store, work, setup_deadline)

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
        store, key = compiled.weight_store, (compiled.number, steady_key)
        if key not in store.slots:
            if deadline is None:
                raise NeedsSetup
            slot, number = store.free_slot(), ~compiled.number  # no other program has a negative one
            work = Work(
                number,
                compiled.steady.prelude,
                inputs,
                {},
                slot=slot,
                is_prelude=True,
                has_company=len(self._replicas) > 1,
            )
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
        if timings is None:
            self._replicas.follow_speeds(call.compiled, replies)
        return call.compiled.index_check.after(results)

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
            if executor.members != self._replicas.members or not self._replicas.has(compiled):
                raise _DevicesChanged
            compiled.weight_store.load(executor, compiled.plan, progress, compiled.memory.activations)
            return job(executor, compiled)

        while True:
            try:
                return self._dispatcher.call(loaded, deadline, meanwhile)
            except _DevicesChanged:
                with self._replicas.lock:
                    if self._replicas.has(compiled):
                        self._replicas.choose(self.typical or compiled.graph, deadline)
                        self._has_warned = False
                    compiled = self._replicas.first.compiled(compiled.traced)
                    self._warn_of_disagreements(compiled.plan)
