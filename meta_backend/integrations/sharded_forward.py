"""The forward pass of one of diffusers' modules, sent to a mesh."""

import contextlib
import copy
import functools
import inspect
import numbers
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from diffusers.utils import scale_lora_layers, unscale_lora_layers

from meta_backend.api.mesh import Mesh
from meta_backend.api.torch_runner import ModuleChanged, ModuleRunner, RunnerOptions
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.compat.diffusers import hook_names
from meta_backend.compat.torch_export import autocast_types
from meta_backend.errors import InputError
from meta_backend.integrations.guidance import TIMESTEPS, Branches, Call
from meta_backend.integrations.lora_layers import AdapterWatch, Layer, active_terms, layers_of
from meta_backend.integrations.part_runner import part_runner
from meta_backend.integrations.parts import VAE
from meta_backend.integrations.twin import stamp_of, twin_of
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Policy

# diffusers' names for the arguments that a pipeline makes once for a picture.
_STEADY = (
    "encoder_hidden_states", "encoder_hidden_states_mask", "encoder_hidden_states_image", "encoder_attention_mask",
    "cap_feats", "pooled_projections", "added_cond_kwargs", "class_labels", "timestep_cond", "guidance", "img_ids",
    "txt_ids",
)  # fmt: skip


@dataclass(frozen=True)
class PartOptions:
    name: str
    """The part's name in its pipeline."""
    mesh: Mesh
    policy: Policy
    quantize: str | None
    kernels: KernelOptions

    @classmethod
    def of(
        cls, name: str, mesh: object, policy: Policy, quantize: str | None, precision: str, kernel: str | None
    ) -> Self:
        if not isinstance(mesh, Mesh):
            raise InputError(f'to shard {name}, give a Mesh such as Mesh("2xcpu"); a served encoder goes in encoders=')
        check_quantize(quantize)
        return cls(name, mesh, policy, None if name == VAE else quantize, KernelOptions(precision, kernel))

    @property
    def is_vae(self) -> bool:
        return self.name == VAE

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class ShardedForward:
    """Takes the place of one module's `forward`. It follows changes to the module, its LoRAs included."""

    def __init__(self, module: torch.nn.Module, options: PartOptions) -> None:
        self._module, self.options = module, options
        self._lock = threading.Condition()
        self._overlapping = 0
        """How many calls are under way without the lock."""
        self._runner: ModuleRunner | None = None
        self._stamp: list[Any] = []
        self._adapters = AdapterWatch()
        self._last_scale = 1.0
        self.__signature__ = inspect.signature(functools.partial(type(module).forward, module))
        self.__name__ = "forward"
        self._branches = Branches(list(self.__signature__.parameters))
        self.demand = ONE_CALL
        """How many pictures are in flight, and how many branches their first step will have, if that is known."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        return ShardedForward(copy.deepcopy(self._module, memo), self.options)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            f"{self.options.name} is sharded, so it cannot be pickled or sent to another process; call "
            "save_pretrained on the pipeline, or shard_pipeline in that process"
        )

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._as_call(args, kwargs)
        if self.options.is_vae or len(self.options.mesh.devices) == 1:
            return self._run(call, overlaps=False)
        if self._branches.continues_step(call):
            result = self._branches.guessed(call)
            if result and self._is_still_unchanged(call.lora_scale):
                return result.result()
            return self._run(call, overlaps=self.demand.callers > 1)

        demand = self.demand._replace(calls_each=self._branches.calls_in_last_step or self.demand.calls_each)
        runner = self._runner or self.runner()
        runner.expect(demand)
        overlaps = demand.calls > 1 and runner.model.overlaps_calls
        # Another thread would draw random numbers out of turn, and would not know of autocast.
        can_guess = (
            overlaps and runner.last and not runner.last.staged.draws_random_numbers and not any(autocast_types())
        )
        self._branches.begin_step(call, functools.partial(self._run, overlaps=True) if can_guess else None)
        return self._run(call, overlaps)

    def useful_pictures(self, args: tuple[Any, ...], kwargs: dict[str, Any], most: Demand) -> int:
        """How many pictures with such calls are worth having in flight. It plans the call, but loads nothing."""
        call, runner = self._as_call(args, dict(kwargs)), self.runner()
        if not self.has_run:
            runner.expect(most)
        runner.prepare(call.args, call.kwargs, load=False)
        return runner.model.useful_callers(most)

    def _as_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        scale, names = _take_lora_scale(kwargs), self.__signature__.parameters
        args = tuple(map(_as_argument, names, args)) + args[len(names) :]
        return Call(args, {name: _as_argument(name, value) for name, value in kwargs.items()}, scale)

    def _run(self, call: Call, overlaps: bool) -> Any:
        """A call that `overlaps` lets others with the same scale start while the devices work on it."""
        args, kwargs, scale = call
        with self._lock:  # another thread's scale must not reach this call
            self._lock.wait_for(lambda: scale == self._last_scale or not self._overlapping)
            if self._runner and scale == self._last_scale and not overlaps:
                with contextlib.suppress(ModuleChanged):
                    return self._runner.speculate(args, kwargs, functools.partial(self._is_unchanged, scale))
            with self._loras_scaled(scale):
                runner = self.runner()
            self._last_scale = scale
            if not overlaps:
                return runner.call(args, kwargs)
            self._overlapping += 1
        try:
            return runner.call(args, kwargs)
        finally:
            with self._lock:
                self._overlapping -= 1
                self._lock.notify_all()

    def _is_still_unchanged(self, scale: float) -> bool:
        with self._lock, contextlib.suppress(ModuleChanged):
            return self._is_unchanged(scale)
        return False

    @contextlib.contextmanager
    def _loras_scaled(self, scale: float) -> Iterator[None]:
        scale_lora_layers(self._module, scale)
        try:
            yield
        finally:
            unscale_lora_layers(self._module, scale)

    def _is_unchanged(self, scale: float) -> bool:
        """Whether `runner` would find nothing to do. It may raise instead of returning False."""
        with self._loras_scaled(scale):
            layers = list(layers_of(self._module))
            self._refuse_hooks(layers)
            self._adapters.send_if_changed(active_terms(layers), _refuse_new_adapters)
            return stamp_of(layers) == self._stamp

    def runner(self) -> ModuleRunner:
        """For the module as it is now."""
        with self._lock:
            layers = list(layers_of(self._module))
            terms = active_terms(layers)  # first, since it may take a fused LoRA out of the weights
            self._refuse_hooks(layers)
            if (stamp := stamp_of(layers)) != self._stamp or self._runner is None:
                self.sleep()
                self._runner, self._stamp, self._adapters = self._new_runner(layers), stamp, AdapterWatch()
            self._adapters.send_if_changed(terms, self._runner.set_adapters)
            return self._runner

    def _new_runner(self, layers: Sequence[Layer]) -> ModuleRunner:
        options, twin = self.options, twin_of(layers)
        use = RunnerOptions(() if options.is_vae else _STEADY, allows_bands=options.is_vae, records=True)
        return part_runner(
            twin.module, twin.weights, options.mesh, options.policy, options.kernels, use, options.quantize
        )

    def _refuse_hooks(self, layers: Sequence[Layer]) -> None:
        for name, module, _ in layers:
            if hooks := hook_names(module):
                raise InputError(
                    f"{self.options.name} is sharded, so diffusers' hook {hooks[0]!r} cannot be carried out; turn "
                    "it off, or leave this part unsharded"
                )
            if name and "forward" in vars(module):
                raise InputError(
                    f"the forward of {name} in {self.options.name} has been replaced, as by "
                    "enable_sequential_cpu_offload. A sharded part needs no offloading; use enable_model_cpu_offload"
                )

    @property
    def has_run(self) -> bool:
        return bool(self._runner and self._runner.last)

    def weight_count(self) -> int:
        return sum(map(torch.numel, self._module.parameters()))

    def explain(self) -> Explanation:
        assert self._runner and self._runner.last
        return self._runner.last.explain()

    def sleep(self) -> None:
        if self._runner:
            self._runner.model.sleep()


def _refuse_new_adapters(adapters: object) -> NoReturn:
    raise ModuleChanged


def _take_lora_scale(kwargs: dict[str, Any]) -> float:
    """diffusers passes it among the options of attention, where each new value would need a capture."""
    for name, options in kwargs.items():
        if name.endswith("attention_kwargs") and isinstance(options, dict):
            kwargs[name] = {key: value for key, value in options.items() if key != "scale"} or None
            return float(options.get("scale", 1.0))
    return 1.0


def _as_argument(name: str, value: Any) -> Any:
    """A timestep that is a plain number would need a capture for each step."""
    if name in TIMESTEPS and isinstance(value, numbers.Real):
        return torch.tensor(int(value) if isinstance(value, numbers.Integral) else float(value))
    return value


def sharded_forward(module: torch.nn.Module) -> ShardedForward | None:
    """It is found also under the hook by which a pipeline offloads the module."""
    return next((each for each in vars(module).values() if isinstance(each, ShardedForward)), None)
