"""The devices that models are loaded on."""

import functools
import math
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from numpy.typing import ArrayLike

from meta_backend.api.function import CompiledFunction
from meta_backend.api.ggml_function import GgmlFunction
from meta_backend.api.placed_tensor import PlacedTensor
from meta_backend.api.weights import FunctionWeights
from meta_backend.backends.autotune.probe import Case
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.frontends.ggml.ggml_program import GgmlProgram
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.tensors.lazy_tensor import Loadable
from meta_backend.io.tensors.quant_tensor import QuantTensor
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.runtime.calls import Usage
from meta_backend.runtime.devices import EACH, check_threads, inline_refusal, is_auto, parse_device_specs
from meta_backend.runtime.dispatcher import Dispatcher
from meta_backend.runtime.executor import MeshOptions
from meta_backend.runtime.mesh_config import Memory, MeshConfig
from meta_backend.runtime.mesh_profile import MeshProfile
from meta_backend.runtime.model import ShardedModel
from meta_backend.runtime.profiling import profile_hardware, rounded_types
from meta_backend.runtime.weight_store import Loan, WeightStore
from meta_backend.sharding.layout import Policy
from meta_backend.sharding.placement import MIRRORED
from meta_backend.sharding.policy.policy_forms import Answer

if TYPE_CHECKING:
    import torch

    from meta_backend.api.torch_module import CompiledModule


class Mesh:
    """The devices that models run on.

    A mesh holds any number of models, and any thread may use it. Close it, or use it in a `with` block.

    Args:
        devices: Such as "2xcpu", "cuda:0,cuda:1" or "cuda:0,cpu". "auto" is every GPU, or else one CPU device.
            "all" is every host of a cluster, with its CUDA GPUs or else its CPU. "cpu@each" and "2xcuda@HOST" also
            say on which hosts.
        address: The HOST:PORT of a Ray cluster to join. By default the mesh uses the Ray that is running in this
            process. Failing that, devices that speak of hosts use the cluster of `meta-backend cluster`, and any
            others a private Ray.
        grid: Arranges the devices row by row, such as (2, 6), for policies that place a tensor along each axis.
        threads: For each CPU device. By default they share out their host's cores.
        ratios: The devices' shares of a model. By default they follow speed and memory.
        memory: A budget such as "6GB", for every device or as a list.
        timeout: The most seconds that a call may take, with its retries.
        wait: The most seconds that room for the devices may take to appear on a cluster.
        retries: How often a call whose device is lost runs again on new ones.
        executor: "ray" gives each device a process of its own, on any host. "inline" gives each a thread of this
            process, which starts at once, but takes at most one GPU and does not outlive a crash in native code.

    Raises:
        InputError: An argument cannot be used.
        DeviceError: A device is missing, Ray cannot be started or reached, or this is a forked child.

    Example:
        >>> with mb.Mesh("2xcpu") as mesh:
        ...     encoder = mb.load("google/flan-t5-small", mesh)
    """

    def __init__(
        self,
        devices: str = "auto",
        *,
        address: str | None = None,
        grid: Sequence[int] | None = None,
        threads: int | None = None,
        ratios: Sequence[float] | None = None,
        memory: Memory | Sequence[Memory] = None,
        timeout: float = 3600.0,
        wait: float = 60.0,
        retries: int = 2,
        executor: Literal["ray", "inline"] = "ray",
    ) -> None:
        specs = parse_device_specs(devices)
        if not (address or is_auto(devices) or any(spec.host == EACH for spec in specs)):
            MeshConfig.of([spec.name for spec in specs], ratios, memory, grid)  # refused before Ray starts
        check_threads(threads)
        if not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InputError(f"timeout is {timeout!r}; give a number of seconds above zero")
        if not (isinstance(wait, numbers.Real) and 0 <= wait < math.inf):
            raise InputError(f"wait is {wait!r}; give a number of seconds, zero or more")
        if not (isinstance(retries, numbers.Integral) and retries >= 0):
            raise InputError(f"retries is {retries!r}; give a whole number, zero or more")
        if not isinstance(address, str | None):
            raise InputError(f"address is {address!r}; give the Ray head's HOST:PORT")
        if executor not in ("ray", "inline"):
            raise InputError(f'executor is {executor!r}; give "ray" or "inline"')
        if executor == "inline" and (reason := "an address names a cluster" if address else inline_refusal(specs)):
            raise InputError(f'{devices!r} cannot run inline, because {reason}; use executor="ray"')
        dispatcher = Dispatcher(MeshOptions(devices, address, threads, timeout, wait, retries, executor))
        self._dispatcher: Dispatcher = dispatcher
        try:
            self._names: tuple[str, ...] = dispatcher.call(dispatcher.device_names)
            self._config: MeshConfig = MeshConfig.of(self._names, ratios, memory, grid)
            self._threads: int = max(dispatcher.call(dispatcher.executor).threads)
        except BaseException:
            dispatcher.close()
            raise
        # Models keep their mesh alive, so this runs only when nothing can use the devices any more.
        weakref.finalize(self, dispatcher.close, wait=False).atexit = False

    @property
    def devices(self) -> tuple[str, ...]:
        """The name of each device, by rank."""
        return self._names

    @property
    def grid(self) -> tuple[int, ...]:
        """How many devices lie along each axis."""
        return self._config.grid

    def compile(
        self,
        function: Callable[..., Any],
        weights: Mapping[str, ArrayLike | QuantTensor] | Source,
        policy: Policy = "auto",
        *,
        quantize: str | None = None,
        precision: str = "default",
        kernel: str | None = None,
    ) -> CompiledFunction:
        """Spread a function of your own over the devices.

        Args:
            function: It takes the weights and then named inputs, computes with `mb.ops`, and returns a tensor,
                or a tuple, list or dict of them.
            weights: NumPy arrays, torch tensors or QuantTensors by name, such as a `state_dict()`. They are copied
                now, and those that the function uses reach the devices on its first call. Or a safetensors or GGUF
                file, a folder or a hub name, of which each device reads only its part.
            policy: How to split the weights and inputs: a preset such as "auto", "tensor" or "batch", a dict from
                globs to `mb.split(dim)` or `mb.MIRRORED`, a split function, or the path of a policy file. On a
                grid, it may be a tuple with one for each axis.
            quantize: A type such as "q8_0", to shrink the weights of linear layers as they load.
            precision: "exact" keeps the activations of every matmul in float32. "default" allows faster kernels.
                "fast" also allows 8-bit matmuls on a CUDA GPU, which are less accurate.
            kernel: The matmul kernel to use wherever it applies, instead of the fastest.

        Returns:
            A function of the inputs alone, which gives NumPy arrays.

        Raises:
            InputError: The function's signature, a weight or an option cannot be used.
            ModelFileError: The file of weights is missing or damaged.
            PolicyError: The policy is malformed or does not fit the weights.

        Example:
            >>> run = mesh.compile(lambda w, x: x @ w["w"].T, {"w": np.ones((8, 4))}, {"w": mb.split(0)})
            >>> run(np.ones((3, 4))).shape
            (3, 8)
        """
        check_quantize(quantize)
        given = FunctionWeights(weights)
        arrays = weights if isinstance(weights, Mapping) else {}
        placed = {name: weight for name, weight in arrays.items() if isinstance(weight, PlacedTensor)}
        if strays := [name for name, weight in placed.items() if weight._model.mesh is not self]:
            raise InputError(f"weight {strays[0]!r} is on another mesh; bring it to this one with its `to`")
        if placed and quantize:
            raise InputError(f"weight {next(iter(placed))!r} is on the devices already, so leave quantize out")
        loans = {name: weight._loan for name, weight in placed.items()}
        shard = functools.partial(self._shard, options=KernelOptions(precision, kernel), loans=loans)
        return CompiledFunction(function, given, policy, quantize, shard)

    def compile_torch(
        self,
        module: "torch.nn.Module",
        policy: Policy = "auto",
        quantize: str | None = None,
        weights: Source | None = None,
        precision: str = "default",
    ) -> "CompiledModule":
        """Spread a PyTorch module over the devices, for inference. Only this process needs torch.

        Args:
            module: Any `nn.Module`. Its first call with each kind of arguments is captured by `torch.export`.
            policy: As for `compile`. Globs match the names of its parameters, its buffers and its forward's arguments.
            quantize: A type such as "q8_0", to shrink the weights of linear layers as they load.
            weights: A safetensors or GGUF file, a folder or a hub name, in place of the module's own weights. Each
                device reads only its part, so the module may be on the meta device.
            precision: As for `compile`.

        Returns:
            A module that is called as the original was, and has `explain`, `sleep` and `unload`.

        Raises:
            InputError: An argument cannot be used, or a tensor is on the meta device and not in `weights`.
            ModelFileError: `weights` is missing or damaged, or does not fit the module.
            PolicyError: The policy is malformed or does not fit the weights.

        Example:
            >>> fast = mesh.compile_torch(transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased"))
            >>> fast(input_ids=torch.tensor([[101, 2417, 4419, 102]])).last_hidden_state.shape
            torch.Size([1, 4, 768])
        """
        kind = getattr(getattr(sys.modules.get("torch"), "nn", None), "Module", ())
        if not isinstance(module, kind):
            raise InputError(f"compile_torch takes a torch.nn.Module, not {type(module).__name__}; wrap it in one")
        from meta_backend.api.torch_module import CompiledModule

        check_quantize(quantize)
        shard = functools.partial(self._shard, options=KernelOptions(precision, None))
        return CompiledModule(module, policy, weights, quantize, shard)

    def compile_ggml(
        self,
        cgraph: Any,
        split_fn: Policy = "auto",
        *,
        gguf: str | os.PathLike[str] | None = None,
        precision: str = "default",
        kernel: str | None = None,
    ) -> GgmlFunction:
        """Spread a graph that was built with ggml-python over the devices.

        Args:
            cgraph: The `ggml_cgraph` pointer. Keep its context alive while you use the result.
            split_fn: A function of `(tensor_info, n_devs)` that returns a SplitState, or any policy of `compile`.
            gguf: A file with the data of leaves, by their names. Each device reads only its part.
            precision: As for `compile`.
            kernel: As for `compile`.

        Returns:
            An object with `set`, `compute` and `get`.

        Raises:
            InputError: The graph has an op that cannot run here.
            ModelFileError: `gguf` is missing, or disagrees with the graph.
            PolicyError: The policy does not fit the graph.

        Example:
            >>> run = mesh.compile_ggml(graph, "tensor", gguf="model.gguf")
            >>> run.set(x, np.ones((8, 32)))
            >>> run.compute()
            >>> result = run.get(y)
        """
        shard = functools.partial(self._shard, options=KernelOptions(precision, kernel))
        return GgmlFunction(GgmlProgram(cgraph, gguf), split_fn, shard)

    def close(self) -> None:
        """Stop the devices, and Ray too if this was the last mesh on a Ray that a mesh started.

        Its models then raise DeviceError. Closing it again, or in a forked child, does nothing.
        """
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        grid = f", grid={self.grid}" if self.grid[1:] else ""
        inline = ", executor='inline'" if self._dispatcher.options.executor == "inline" else ""
        state = ", closed" if self._dispatcher.is_closed else ""
        return f"Mesh({','.join(self._names)!r}{grid}, threads={self._threads}{inline}{state})"

    def _shard(
        self, weights: Mapping[str, Loadable], input_names: Collection[str], policy: Policy, options: KernelOptions,
        loans: Mapping[str, Loan] | None = None,
    ) -> ShardedModel:  # fmt: skip
        return ShardedModel(self, self._dispatcher, self._config, weights, input_names, policy, options, loans or {})

    def _place(self, tensor: QuantTensor, placement: Answer | None) -> PlacedTensor:
        return PlacedTensor(
            tensor,
            MIRRORED if placement is None else placement,
            lambda weights, policy: self._shard(weights, ["x"], policy, KernelOptions("default", None)),
        )

    def _profile(self, work: Mapping[Case, float], options: KernelOptions) -> MeshProfile:
        def job() -> MeshProfile:
            executor = self._dispatcher.executor()
            hardware = profile_hardware(executor, work, options)
            limits = WeightStore(self._config, {}, options, {}).limits(executor)
            return MeshProfile(hardware, limits, rounded_types(executor, work, options))

        return self._dispatcher.call(job)

    def _pids(self) -> list[int]:
        return self._dispatcher.call(self._dispatcher.executor).pids

    def _usage(self) -> list[Usage]:
        """What each device has used so far. Neither this nor `_is_up` waits for the devices."""
        return self._dispatcher.usage()

    def _is_up(self) -> bool:
        return self._dispatcher.is_up
