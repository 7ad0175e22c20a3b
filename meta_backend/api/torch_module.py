"""A user's PyTorch module, compiled for a mesh. Importing this imports torch."""

import functools
import inspect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from meta_backend.api.progress import show_progress
from meta_backend.api.weights import Shard, quantized_for
from meta_backend.compat.torch import uncompiled
from meta_backend.compat.torch_export import HOST, autocast_types
from meta_backend.errors import InputError, PolicyError
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.capture_cache import CaptureCache
from meta_backend.frontends.torch.importer import import_capture
from meta_backend.frontends.torch.module_state import ModuleState
from meta_backend.frontends.torch.reports import Warner, notes_on, refuse_training
from meta_backend.frontends.torch.staged_call import StagedCall
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.checkpoints.state_dict import open_state_dict
from meta_backend.runtime.calls import CACHED_PROGRAMS
from meta_backend.runtime.forks import UnpicklableError
from meta_backend.runtime.model import Compiled, ShardedModel
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Policy

_QUIET_SECONDS = 3.0
_numbers = itertools.count()


class _Prepared(NamedTuple):
    """All that a call with one kind of arguments needs."""

    number: int
    model: ShardedModel
    staged: StagedCall

    def compiled(self, stage: int) -> Compiled:
        return self.model.compiled((self.number, stage), lambda: (self.staged.stages[stage].graph, None))

    def run_graph(self, stage: int, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return self.model.run(self.compiled(stage), arrays)

    @property
    def graph_stages(self) -> list[int]:
        """The stages that use the devices, with the most work first."""
        work = {at: sum(node.flops for node in each.graph.nodes) for at, each in enumerate(self.staged.stages)}
        return sorted((at for at in work if self.staged.stages[at].results), key=lambda at: -work[at])


class CompiledModule(torch.nn.Module):
    """A module that `Mesh.compile_torch` has spread over the devices. Any thread may call it, as the original was.

    It has no parameters of its own. The original's other attributes, such as `config`, can be read from it. A change
    to the original's weights, settings or hooks takes effect at the next call.

    Example:
        >>> fast = mesh.compile_torch(torch.nn.Linear(4, 8))
        >>> fast(torch.ones(3, 4)).shape
        torch.Size([3, 8])
    """

    def __init__(
        self, module: torch.nn.Module, policy: Policy, weights: Source | None, quantize: str | None, shard: Shard
    ) -> None:
        super().__init__()
        self.training = module.training
        self._runner = _Runner(uncompiled(module), policy, weights, quantize, shard)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module on the devices.

        Raises:
            InputError: The module does not take these arguments, branches on their data, is training, or an input
                needs gradients.
            PolicyError: The policy does not fit these inputs.
            DeviceError: The mesh is closed, the weights or the call do not fit in memory, or a device failed.
        """
        prepared, tensors = self._runner.prepare(args, kwargs, load=True)
        with torch.no_grad():
            leaves = prepared.staged.run(tensors, prepared.run_graph)
        containers = nesting.containers(args, kwargs)
        result, changes = nesting.rebuild(prepared.staged.capture.template, leaves, containers)
        for index, contents in changes.items():
            nesting.replace_contents(containers[index], contents)
        return result

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say which device holds what, what moves between them, and what is left in PyTorch.

        Args:
            *args, **kwargs: Arguments to plan for, without running. With none, it shows the last call.

        Returns:
            The plan. Print it, show it in a notebook, or take its `svg()`.

        Raises:
            InputError: There are no arguments, and the module has not been called yet.

        Example:
            >>> print(fast.explain(torch.ones(3, 4)))
        """
        prepared = self._runner.prepare(args, kwargs, load=False)[0] if args or kwargs else self._runner.last
        if prepared is None:
            raise InputError("nothing has been planned yet; call the module first, or give explain its arguments")
        return prepared.model.explanation(
            prepared.compiled((prepared.graph_stages or [0])[0]), notes_on(prepared.staged)
        )

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._runner.model.sleep()

    def unload(self) -> None:
        """Free the weights on every device, after which calls raise InputError. Dropping this module does the same."""
        self._runner.is_unloaded = True
        self._runner.model.sleep(for_good=True)

    def train(self, mode: bool = True) -> Self:
        """Set the original's mode too."""
        self._runner.module.train(mode)
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{type(self._runner.module).__name__}: {self._runner.model.summary()}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        found = getattr(self._runner.module, name)
        if inspect.ismethod(found):
            raise AttributeError(
                f"only forward is compiled, so {name} would run in PyTorch; call it on the original, or compile a "
                "module whose forward calls it"
            )
        # Callers send their inputs to a module's `device`.
        return HOST if isinstance(found, torch.device) and found.type == "meta" else found

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnpicklableError


class _Runner:
    """Captures, imports and plans a module for each new kind of arguments, and follows changes to it."""

    def __init__(
        self, module: torch.nn.Module, policy: Policy, weights: Source | None, quantize: str | None, shard: Shard
    ) -> None:
        self.module, self._policy, self._quantize, self._shard = module, policy, quantize, shard
        self._checkpoint = None if weights is None else open_state_dict(weights)
        self._parameters = inspect.signature(module.forward).parameters
        self._lock = threading.RLock()
        self._warner = Warner(type(module).__name__)
        self.is_unloaded = False
        self._captures = CaptureCache(module)
        self._read_module()

    def _read_module(self) -> None:
        self._state = ModuleState(self.module, self._checkpoint)
        self._stamp = self._state.stamp()
        self.model = self._new_model(self._state.weights)
        self._is_typed = self._quantize is None
        """Whether the weights have their final types."""
        self._prepared: OrderedDict[Hashable, _Prepared] = OrderedDict()
        self.last: _Prepared | None = None

    def _new_model(self, weights: Mapping[str, Any]) -> ShardedModel:
        """A policy may also name the tensors within an argument, and those that `**kwargs` takes."""
        globs = [str(glob) for glob in self._policy] if isinstance(self._policy, Mapping) else []
        within = [glob for glob in globs if glob.partition(".")[0] in self._parameters and glob[-1].isdigit()]
        return self._shard(weights, [self._input_name(name) for name in (*self._parameters, *within)], self._policy)

    def _input_name(self, name: str) -> str:
        return f"{name} (input)" if name in self._state.weights else name

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any], load: bool) -> tuple[_Prepared, list[Any]]:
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
        with self._lock:
            self._follow_changes()
            if key not in self._prepared:
                self._prepared[key] = self._prepare_anew(template, tensors, self._input_names(args, kwargs), load)
                if len(self._prepared) > CACHED_PROGRAMS:
                    self._prepared.popitem(last=False)
            self._prepared.move_to_end(key)
            self.last = self._prepared[key]
            return self.last, tensors

    def _follow_changes(self) -> None:
        structure, data = self._state.stamp()
        if (structure, data) != self._stamp:
            if structure != self._stamp[0]:
                self._captures = CaptureCache(self.module)
            self.model.sleep()
            self._read_module()

    def _input_names(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
        """An argument that is a tensor has its own name. The tensors within any other are `name.0`, `name.1`, ..."""
        try:
            bound = inspect.signature(self.module.forward).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{error}; forward takes {', '.join(self._parameters)}") from None
        names: dict[int, str] = {}
        for name, value in (kwargs | bound).items():
            leaves = nesting.flatten(value)[1]
            if leaves and not torch.is_tensor(value) and isinstance(self._policy, Mapping) and name in self._policy:
                raise PolicyError(f"{name!r} holds several tensors; in the policy, name them {name}.0, {name}.1 and on")
            for index, leaf in enumerate(leaves):
                names.setdefault(id(leaf), self._input_name(name if leaf is value else f"{name}.{index}"))
        return [names[id(leaf)] for leaf in nesting.flatten((args, kwargs))[1]]

    def _prepare_anew(
        self, template: nesting.Template, tensors: Sequence[torch.Tensor], names: list[str], load: bool
    ) -> _Prepared:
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
            prepared = _Prepared(next(_numbers), self.model, staged)
            for compiled in [prepared.compiled(stage) for stage in prepared.graph_stages]:
                if load:
                    self.model.load(compiled, progress)
        self._warner.warn(staged, self._captures.exports)
        return prepared
