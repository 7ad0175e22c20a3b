"""Runs a PyTorch module on a mesh, for `compile_torch` and for pipelines. Importing this imports torch."""

import functools
import inspect
import itertools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from meta_backend.api.progress import show_progress
from meta_backend.api.weights import Shard, quantized_for
from meta_backend.compat.torch_export import autocast_types
from meta_backend.errors import InputError, PolicyError
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.capture_cache import CaptureCache
from meta_backend.frontends.torch.importer import import_capture
from meta_backend.frontends.torch.module_state import ModuleState, have_same_bytes
from meta_backend.frontends.torch.reports import Warner, notes_on, refuse_training
from meta_backend.frontends.torch.staged_call import Ahead, Input, Result, StagedCall, SteadyWork
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.ir.device_array import DeviceArray
from meta_backend.runtime.adapter_weights import LowRank
from meta_backend.runtime.bands import Bands
from meta_backend.runtime.calls import CACHED_PROGRAMS
from meta_backend.runtime.dispatcher import Meanwhile
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.replica import Compiled
from meta_backend.runtime.weight_store import SLOTS
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Policy
from meta_backend.sharding.search.banding import plan_bands
from meta_backend.sharding.search.capacity import device_count

_QUIET_SECONDS = 3.0
# Beside a longer call the check for changes costs nothing, and a call that had to be made again would cost much.
_LONGEST_SPECULATIVE_SECONDS = 1.0
_numbers = itertools.count()


class Prepared:
    """All that a call with one kind of arguments needs."""

    def __init__(
        self, model: ShardedModel, staged: StagedCall, steady: Collection[int], tables: Collection[int],
        allows_bands: bool,
    ) -> None:  # fmt: skip
        """`steady` and `tables` are the positions of inputs. The devices keep what follows from the steady ones."""
        self.number, self.model, self.staged = next(_numbers), model, staged
        self.steady = staged.steady_work(steady)
        self.ahead_work: SteadyWork = staged.steady_work(steady or tables)
        """What the caller does once for each set of values."""
        self._first_graph: Compiled | None = None
        self._first_graph_seconds = 0.0
        work = {at: sum(node.flops for node in each.graph.nodes) for at, each in enumerate(staged.stages)}
        self.graph_stages = sorted((at for at in work if staged.stages[at].results), key=lambda at: -work[at])
        """The stages that use the devices, with the most work first."""
        self.bands: dict[int, Bands] = {}
        """The stages that do not fit in memory at once."""
        for stage in self.graph_stages if allows_bands else ():
            graph, limits = staged.stages[stage].graph, model.limits()
            if plan := plan_bands(graph, model.types, limits, device_count(limits)):
                self.bands[stage] = Bands(model, graph, plan)
        self.for_cuda = model.has_cuda and not self.bands
        """Bands are cut and joined in host memory, so they take only NumPy arrays."""

    def compiled(self, stage: int) -> Compiled:
        """For a stage that runs in bands, that of its heaviest step."""
        if stage in self.bands:
            key, graph = self.bands[stage].heaviest
            return self.model.compiled(key, lambda: (graph, None))
        graph, steady = self.staged.stages[stage].graph, frozenset(self.steady.feeds[stage])
        return self.model.compiled((self.number, stage), lambda: (graph, None), steady_inputs=steady)

    @property
    def can_speculate(self) -> bool:
        """Whether it is harmless and cheap to run the first graph for a module that then turns out to have changed."""
        if not self._first_graph or not self.model.is_resident(self._first_graph):
            return False
        return self._first_graph_seconds < _LONGEST_SPECULATIVE_SECONDS and self.staged.starts_without_effects

    def run_graph(
        self, key: int, stage: int, arrays: Mapping[str, Input], into: Mapping[int, DeviceArray], meanwhile: Meanwhile
    ) -> Sequence[Result]:
        """`key` stands for the values from which the work ahead was done."""
        if stage in self.bands:
            return self.bands[stage].run(cast(Mapping[str, np.ndarray], arrays))
        compiled = self.compiled(stage)
        results = self.model.run_anywhere(compiled, arrays, into, key if self.steady.inputs else None, meanwhile)
        if stage == 0:
            self._first_graph, self._first_graph_seconds = compiled, self.model.device_seconds
        return results

    def explain(self) -> Explanation:
        notes = [f"It runs in {each.count} bands of rows, and this is one step of one." for each in self.bands.values()]
        return self.model.explanation(self.compiled((self.graph_stages or [0])[0]), notes_on(self.staged) + notes)


class ModuleChanged(Exception):
    """The module has changed, or may have. The call has had no effect, and must be made in the usual way."""


class _Check:
    """Finds out once whether a module is unchanged, if possible while the devices compute."""

    def __init__(self, lock: "threading.RLock", is_unchanged: Callable[[], bool]) -> None:
        self._lock, self._is_unchanged = lock, is_unchanged
        self._verdict: bool | None = None

    def attempt(self, wait: bool = False) -> None:
        if self._verdict is None and self._lock.acquire(wait):
            try:
                self._verdict = self._is_unchanged()
            except Exception:  # the usual way raises it again
                self._verdict = False
            finally:
                self._lock.release()

    def require_unchanged(self) -> None:
        self.attempt(wait=True)
        if not self._verdict:
            raise ModuleChanged


class RunnerOptions(NamedTuple):
    """What is known about how a module is used."""

    steady: Collection[str] = ()
    """The arguments that keep their values for many calls. What follows from them alone is computed once."""
    allows_bands: bool = False
    """A call that is too large for the devices runs in bands of rows."""
    records: bool = False
    """Its code may be run again for each new shape, which allows a far quicker capture."""


class ModuleRunner:
    """Captures, imports and plans a module for each new kind of arguments, and follows changes to it."""

    def __init__(
        self, module: torch.nn.Module, policy: Policy, weights: Checkpoint | Mapping[str, Weight] | None,
        quantize: str | None, shard: Shard, options: RunnerOptions,
    ) -> None:  # fmt: skip
        self.module, self._policy, self._quantize, self._shard = module, policy, quantize, shard
        self._weights, self._options = weights, options
        self._adapters: Mapping[str, Sequence[LowRank]] = {}
        self._demand = ONE_CALL
        self._parameters = inspect.signature(module.forward).parameters
        self._lock = threading.RLock()
        self._warner = Warner(type(module).__name__)
        self.is_unloaded = False
        self._captures = CaptureCache(module, options.records)
        self._read_module()

    def _read_module(self) -> None:
        self._state = ModuleState(self.module, self._weights)
        self._stamp = self._state.stamp()
        self.model = self._new_model(self._state.weights)
        self._is_typed = self._quantize is None
        """Whether the weights have their final types."""
        self._prepared: OrderedDict[Hashable, Prepared] = OrderedDict()
        self.last: Prepared | None = None
        self._ahead: OrderedDict[int, tuple[Prepared, Ahead]] = OrderedDict()
        """What has been computed from the latest sets of steady arguments, each under a number of its own."""

    def _new_model(self, weights: Mapping[str, Any]) -> ShardedModel:
        """A policy may also name the tensors within an argument, and those that `**kwargs` takes."""
        globs = [str(glob) for glob in self._policy] if isinstance(self._policy, Mapping) else []
        within = [glob for glob in globs if glob.partition(".")[0] in self._parameters and glob[-1].isdigit()]
        model = self._shard(weights, [self._input_name(name) for name in (*self._parameters, *within)], self._policy)
        if self._adapters:
            model.set_adapters(self._adapters)
        model.expect(self._demand)
        return model

    def set_adapters(self, adapters: Mapping[str, Sequence[LowRank]]) -> None:
        """As for a ShardedModel. The module needs no new capture."""
        with self._lock:
            self._adapters = adapters
            self.model.set_adapters(adapters)

    def expect(self, demand: Demand) -> None:
        """As for a ShardedModel."""
        self._demand = demand
        self.model.expect(demand)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Look for changes to the module, and then run it."""
        prepared, tensors = self.prepare(args, kwargs, load=True)
        return self._run(prepared, tensors, args, kwargs, None)

    def speculate(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_unchanged: Callable[[], bool] = lambda: True
    ) -> Any:
        """Run the module as it was, and look for changes meanwhile, which for a large one takes many milliseconds.

        `is_unchanged` is a further check. Raises ModuleChanged if `call` is needed after all.
        """
        key, _, tensors = self._checked_arguments(args, kwargs)
        with self._lock:
            prepared, state = self._prepared.get(key), self._state
            if not prepared or not prepared.can_speculate:
                raise ModuleChanged
            self._prepared.move_to_end(key)
            self.last = prepared
        check = _Check(self._lock, lambda: is_unchanged() and state is self._state and state.stamp() == self._stamp)
        try:
            return self._run(prepared, tensors, args, kwargs, check)
        except InputError:
            check.require_unchanged()  # the changed module may well take these inputs
            raise

    def _run(
        self, prepared: Prepared, tensors: Sequence[torch.Tensor], args: tuple[Any, ...], kwargs: dict[str, Any],
        check: _Check | None,
    ) -> Any:  # fmt: skip
        def run_graph(stage: int, arrays: dict[str, Input], into: dict[int, DeviceArray]) -> Sequence[Result]:
            if not check or stage:
                return prepared.run_graph(key, stage, arrays, into, None)
            results = prepared.run_graph(key, stage, arrays, into, check.attempt)
            check.require_unchanged()
            return results

        with torch.no_grad():
            key, ahead = self._ahead_for(prepared, tensors)
            leaves = prepared.staged.run(tensors, ahead, run_graph, prepared.for_cuda)
        containers = nesting.containers(args, kwargs)
        result, changes = nesting.rebuild(prepared.staged.capture.template, leaves, containers)
        for index, contents in changes.items():
            nesting.replace_contents(containers[index], contents)
        return result

    def _ahead_for(self, prepared: Prepared, tensors: Sequence[torch.Tensor]) -> tuple[int, Ahead]:
        """The values are compared, since a callback may change a steady argument in place."""
        with self._lock:
            for key, (owner, ahead) in self._ahead.items():
                if owner is prepared and all(have_same_bytes(old, tensors[at]) for at, old in ahead.given.items()):
                    self._ahead.move_to_end(key)
                    return key, ahead
            key, ahead = next(_numbers), prepared.staged.run_ahead(prepared.ahead_work, tensors)
            self._ahead[key] = prepared, ahead
            if len(self._ahead) > SLOTS:
                self._ahead.popitem(last=False)
            return key, ahead

    def _input_name(self, name: str) -> str:
        return f"{name} (input)" if name in self._state.weights else name

    def _checked_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, nesting.Template, list[Any]]:
        """What tells this kind of arguments from others, their template and their tensors."""
        template, tensors = nesting.flatten((args, kwargs))
        self.model.refuse_forked_child()
        if self.is_unloaded:
            raise InputError("this module was unloaded; compile it again")
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise InputError(
                "an input requires gradients, but a compiled module is for inference; call it under torch.no_grad(), "
                "or detach the input"
            )
        if any(each.is_meta or each.layout is not torch.strided or each.is_nested for each in tensors):
            raise InputError("an input is sparse, nested or on the meta device; give plain tensors with data")
        key = template, tuple((each.shape, each.dtype, each.device) for each in tensors), autocast_types()
        return key, template, tensors

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], load: bool) -> tuple[Prepared, list[Any]]:
        key, template, tensors = self._checked_arguments(args, kwargs)
        with self._lock:
            self._follow_changes()
            if key not in self._prepared:
                names = self._input_names(args, kwargs, tensors)
                self._prepared[key] = self._prepare_anew(template, tensors, names, load)
                if len(self._prepared) > CACHED_PROGRAMS:
                    self._prepared.popitem(last=False)
            self._prepared.move_to_end(key)
            self.last = self._prepared[key]
            return self.last, tensors

    def _follow_changes(self) -> None:
        structure, data = self._state.stamp()
        if (structure, data) != self._stamp:
            if structure != self._stamp[0]:
                self._captures = CaptureCache(self.module, self._options.records)
            self.model.sleep()
            self._read_module()

    def _input_names(self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: Sequence[Any]) -> list[str]:
        try:
            bound = inspect.signature(self.module.forward).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{error}; forward takes {', '.join(self._parameters)}") from None
        arguments = kwargs | bound
        for name, value in arguments.items():
            is_in_policy = isinstance(self._policy, Mapping) and name in self._policy
            if is_in_policy and not torch.is_tensor(value) and nesting.flatten(value)[1]:
                raise PolicyError(f"{name!r} holds several tensors; in the policy, name them {name}.0, {name}.1 and on")
        return [self._input_name(name) for name in nesting.leaf_names(arguments, tensors)]

    def _prepare_anew(
        self, template: nesting.Template, tensors: Sequence[torch.Tensor], names: list[str], load: bool
    ) -> Prepared:
        with show_progress(_QUIET_SECONDS) as progress:
            progress(f"capturing {type(self.module).__name__}", 0, 0)
            capture, sizes = self._captures.get(template, tensors)
            self._stamp = self._state.stamp()  # its forward may have set attributes
            progress("planning", 0, 0)
            imported = functools.partial(import_capture, capture, sizes, self._state, names=names)
            staged = imported(self.model.types)
            refuse_training(self.module, staged)
            if not self._is_typed:
                graphs = [stage.graph for stage in staged.stages]
                self.model = self._new_model(quantized_for(graphs, self._state.weights, str(self._quantize)))
                self._is_typed = True
                staged = imported(self.model.types)
            steady = [position for position, name in enumerate(names) if name.partition(".")[0] in self._options.steady]
            prepared = Prepared(self.model, staged, steady, staged.table_positions(tensors), self._options.allows_bands)
            for compiled in [prepared.compiled(stage) for stage in prepared.graph_stages]:
                if load:
                    self.model.load(compiled, progress)
        for bands in prepared.bands.values():
            name = type(self.module).__name__
            warnings.warn(
                f"{name} does not fit in memory at this size, so it runs in {bands.count} bands, which is slower",
                stacklevel=1,
            )
        self._warner.warn(staged, self._captures.exports)
        return prepared
