"""The devices that models are loaded on."""

import numbers
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from meta_backend.cluster.allowance import Allowance, Memory
from meta_backend.cluster.devices import check_threads, parse_devices
from meta_backend.cluster.dispatcher import Dispatcher
from meta_backend.cluster.function import CompiledFunction, input_signature
from meta_backend.cluster.model import ShardedModel
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError
from meta_backend.formats.lazy_tensor import ArrayTensor, Loadable
from meta_backend.sharding.policy import Policy


class Mesh:
    """One Ray actor for each of `devices`, such as "2xcpu" or "cuda:0,cuda:1". Any thread may use it.

    `threads` is per CPU device; by default they share out the allowed cores. `ratios` are the devices'
    shares of a model; by default they follow speed and memory. `memory` is a budget such as "6GB", for
    every device or as a list. `timeout` is the most seconds that one step of work may take. A dead or
    stopped device is noticed much sooner.
    """

    def __init__(
        self,
        devices: str = "auto",
        *,
        threads: int | None = None,
        ratios: Sequence[float] | None = None,
        memory: Memory | Sequence[Memory] = None,
        timeout: float = 3600.0,
    ) -> None:
        self._names = tuple(parse_devices(devices))
        self._allowance = Allowance.of(self._names, ratios, memory)
        check_threads(threads)
        if not (isinstance(timeout, numbers.Real) and timeout > 0):
            raise InputError(f"timeout is {timeout!r}; give a number of seconds above zero")
        dispatcher = Dispatcher(self._names, threads, timeout)
        self._dispatcher: Dispatcher = dispatcher
        try:
            self._threads: int = dispatcher.call(dispatcher.group).threads
        except BaseException:
            dispatcher.close()
            raise
        # Models keep their mesh alive, so this runs only when nothing can use the devices any more.
        weakref.finalize(self, dispatcher.close, wait=False).atexit = False

    @property
    def devices(self) -> tuple[str, ...]:
        """The name of each device, by rank."""
        return self._names

    def compile(
        self,
        function: Callable[..., Any],
        weights: Mapping[str, ArrayLike],
        policy: Policy = "auto",
        *,
        precision: str = "default",
        kernel: str | None = None,
    ) -> CompiledFunction:
        """Shard `function(weights, *inputs)`, written in `ops`. The weights reach the devices on the first call."""
        if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
            raise InputError("weights must be a dict from names to arrays")
        copies = {name: ArrayTensor.copy_of(name, weight) for name, weight in weights.items()}
        names = input_signature(function).parameters
        return CompiledFunction(function, self._shard(copies, names, policy, KernelOptions(precision, kernel)))

    def close(self) -> None:
        """Stop the devices, and Ray too if this was the last mesh on a Ray that a mesh started."""
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Mesh({','.join(self._names)!r}, threads={self._threads})"

    def _shard(
        self, weights: Mapping[str, Loadable], input_names: Collection[str], policy: Policy, options: KernelOptions
    ) -> ShardedModel:
        return ShardedModel(self, self._dispatcher, self._allowance, weights, input_names, policy, options)

    def _pids(self) -> list[int]:
        return self._dispatcher.call(self._dispatcher.group).pids
