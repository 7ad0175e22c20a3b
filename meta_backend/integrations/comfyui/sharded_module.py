"""One of ComfyUI's modules, which stays in its model with stand-ins for weights while its forward runs on a mesh."""

import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from typing import Any, ClassVar, NamedTuple

import torch

from meta_backend.api.mesh import Mesh
from meta_backend.api.torch_runner import ModuleChanged, ModuleRunner, RunnerOptions
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.compat.torch import clear_hooks, hook_ids
from meta_backend.errors import InputError, ModelFileError
from meta_backend.frontends.torch.module_state import named_state
from meta_backend.integrations.background import in_background
from meta_backend.integrations.part_runner import part_runner
from meta_backend.integrations.stand_ins import StandIn, put_stand_ins
from meta_backend.io.checkpoints.settings import named
from meta_backend.io.tensors.lazy_tensor import MissingTensor
from meta_backend.runtime.adapter_weights import LowRank
from meta_backend.sharding.explain.explanation import Explanation

_POLL_SECONDS = 0.05
Adapters = Mapping[str, Sequence[LowRank]]


class MeshSettings(NamedTuple):
    """Where and how a module runs. It is the value that the mesh node gives."""

    mesh: Mesh
    policy: str = "auto"
    precision: str = "default"


class ModuleUse(NamedTuple):
    """What is known about how ComfyUI calls a module."""

    runner: RunnerOptions = RunnerOptions(records=True)
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """Gives the keyword arguments with which the devices are called."""
    optional: Collection[str] = ()
    """The weights that a file may lack. They are then zeros."""
    raise_if_cancelled: Callable[[], None] = lambda: None


class ShardedModule:
    """Takes the place of a module's `forward`. It follows changes to the module's weights."""

    every: ClassVar["weakref.WeakSet[ShardedModule]"] = weakref.WeakSet()

    def __init__(self, module: torch.nn.Module, source: str, settings: MeshSettings, use: ModuleUse) -> None:
        """`source` names the file."""
        put_stand_ins(module)
        self.settings, self._source, self._use = settings, source, use
        self._kernels = KernelOptions(settings.precision)
        self._module = weakref.ref(module)  # without a cycle, a model that is dropped frees the devices at once
        self._lock = threading.Lock()
        self._runner: ModuleRunner | None = None
        self._sources: list[object] = []
        self._missing: set[str] = set()
        self._adapters: Adapters = {}
        self._sent: Adapters | None = None
        self._mark_missing_weights(module)
        module.forward = self
        self.every.add(self)

    @torch.compiler.disable  # ComfyUI's TorchCompileModel would trace our own code
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A caller that cancels leaves at once. The devices finish the call, and so keep their weights."""
        self._use.raise_if_cancelled()
        module, adapters, kwargs = self._module(), self._adapters, self._use.adapt(kwargs)
        result = in_background(lambda: self._run(module, adapters, args, kwargs))
        while futures.wait([result], _POLL_SECONDS).not_done:
            self._use.raise_if_cancelled()
        return result.result()

    def set_adapters(self, adapters: Adapters) -> None:
        """Later calls add these LoRAs to the weights of those names."""
        self._adapters = adapters

    def explain(self) -> Explanation | None:
        """The plan of its last call, or None if it has not run."""
        with self._lock:
            return self._runner.last.explain() if self._runner and self._runner.last else None

    def sleep(self) -> None:
        """Free the devices' memory until the next call."""
        if self._runner:
            self._runner.model.sleep()

    def _run(self, module: torch.nn.Module, adapters: Adapters, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock, torch.no_grad():
            if self._runner and adapters is self._sent:
                with contextlib.suppress(ModuleChanged):
                    return self._runner.speculate(args, kwargs, lambda: self._is_unchanged(module))
            runner = self._runner_for(module)
            if adapters is not self._sent and (adapters or self._sent):
                runner.set_adapters(adapters)
            self._sent = adapters
            if self._missing:
                self._require_weights(runner, args, kwargs)
            return runner.call(args, kwargs)

    def _runner_for(self, module: torch.nn.Module) -> ModuleRunner:
        if not self._is_unchanged(module) or self._runner is None:
            self.sleep()
            self._runner, self._sources, self._sent = self._new_runner(module), _sources_of(module), None
        return self._runner

    def _is_unchanged(self, module: torch.nn.Module) -> bool:
        """Whether it has the weights that the runner was made for. Changed code raises InputError."""
        for name, part in module.named_modules():
            if name and (hook_ids(part) or "forward" in vars(part)):
                raise InputError(
                    f"a node has changed the code of {name} in {self._source}, which the mesh cannot follow; remove "
                    "that node, or use ComfyUI's own loader"
                )
        return list(map(id, _sources_of(module))) == list(map(id, self._sources))

    def _new_runner(self, module: torch.nn.Module) -> ModuleRunner:
        """It captures a twin of the module, on the meta device."""
        put_stand_ins(module)
        stand_ins = {name: each for name, each in named_state(module) if isinstance(each, StandIn)}
        memo: dict[int, Any] = {id(each): each.in_twin() for each in stand_ins.values()}
        twin = copy.deepcopy(module, memo | {id(self): None})
        del twin.forward
        clear_hooks(twin)  # they have run around this call
        weights = {name: each.weight(name) for name, each in stand_ins.items() if memo[id(each)].is_meta}
        self._missing = {name for name, each in stand_ins.items() if isinstance(each.source, MissingTensor)}
        return part_runner(twin, weights, self.settings.mesh, self.settings.policy, self._kernels, self._use.runner)

    def _mark_missing_weights(self, module: torch.nn.Module) -> None:
        """ComfyUI runs some layers itself, such as a vision tower. They must not compute with zeros."""
        for name, each in named_state(module):
            if isinstance(each, StandIn) and each.is_blank and name not in self._use.optional:
                each.mark_as_missing(self._lacks([name]))

    def _require_weights(self, runner: ModuleRunner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """ComfyUI's classes have layers that some of their models never use."""
        stages = runner.prepare(args, kwargs, load=False)[0].staged.stages
        if lacking := sorted(self._missing & {name for stage in stages for name, _ in stage.graph.weights}):
            raise ModelFileError(self._lacks(lacking))

    def _lacks(self, names: list[str]) -> str:
        return f"{self._source} lacks {named(names)}; it is incomplete, or of another model"


def _sources_of(module: torch.nn.Module) -> list[object]:
    """What holds the data of each weight."""
    return [each.source if isinstance(each, StandIn) else each for _, each in named_state(module)]


def sharded_modules(model: torch.nn.Module) -> dict[str, ShardedModule]:
    """Those within a model, by the prefix of their weights' names."""
    found = {name: vars(module).get("forward") for name, module in model.named_modules()}
    return {f"{name}." if name else "": each for name, each in found.items() if isinstance(each, ShardedModule)}
