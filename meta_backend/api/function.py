"""A user's own function, compiled for a mesh."""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from meta_backend.api.handle import ModelHandle
from meta_backend.api.weights import FunctionWeights, Shard, quantized_for
from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_ids, as_numpy, is_real
from meta_backend.ir.dtypes import BOOL, F32, I32, TensorType
from meta_backend.ir.graph import Graph
from meta_backend.ir.trace_cache import TraceCache
from meta_backend.ir.tracing import trace
from meta_backend.runtime.replica import Compiled
from meta_backend.sharding.explain.explanation import Explanation
from meta_backend.sharding.layout import Policy


def input_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The parameters after the weights."""
    parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise InputError("compile takes a function of the weights and then named inputs, such as `def f(w, x)`")
    return inspect.Signature(parameters[1:])


def input_types(inputs: Mapping[str, np.ndarray]) -> dict[str, TensorType]:
    dtypes = {"b": BOOL, "i": I32, "u": I32}
    return {name: TensorType(x.shape, dtypes.get(x.dtype.kind, F32)) for name, x in inputs.items()}


def as_input(name: str, value: object) -> np.ndarray:
    """`value` as a device takes it: int32 for integers, and float32 for floats and booleans."""
    array = as_numpy(value, f"input {name!r}")
    if not is_real(array):
        raise InputError(f"input {name!r} has dtype {array.dtype}; give an array of floats, booleans or integer ids")
    if array.dtype.kind in "iu":
        return as_ids(array, f"input {name!r}")
    return array.astype(np.float32, copy=False)


class CompiledFunction(ModelHandle):
    """A function that `Mesh.compile` has spread over the devices. Any thread may call it.

    The function is traced once for each set of input shapes and types. Whatever else it reads, such as a closure
    or a global, keeps for those shapes the value that it had then. Pass a value that changes as an input.

    Example:
        >>> run = mesh.compile(lambda w, x: x @ w["w"].T, {"w": np.ones((8, 4))})
        >>> run(np.ones((3, 4))).shape
        (3, 8)
    """

    def __init__(
        self, function: Callable[..., Any], weights: FunctionWeights, policy: Policy, quantize: str | None, shard: Shard
    ) -> None:
        self._function, self._signature = function, input_signature(function)
        self._types, self._integers = weights.types, weights.integers
        self._model = shard(weights.stored, self._signature.parameters, policy)
        self._unquantized = (weights.stored, quantize, policy, shard) if quantize else None
        """Which weights `quantize` is for is known only from the first graph."""
        self._quantizing = threading.Lock()
        self._graphs = TraceCache()
        self._structures: dict[Hashable, Any] = {}
        """For each graph: the dict, tuple or list that the function returned, without its tensors."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the function on the devices.

        Args:
            *args, **kwargs: The function's inputs, after the weights: NumPy arrays, torch tensors, lists or
                numbers. Floats become float32, booleans stay booleans, and integers are ids.

        Returns:
            A float32 NumPy array for each tensor that the function returns, in the same tuple, list or dict.
            Ids come back as int32.

        Raises:
            InputError: An input is missing or does not fit the function.
            PolicyError: The policy does not fit these inputs.
            DeviceError: The mesh is closed, the weights or the call do not fit in memory, or a device failed.
        """
        compiled, inputs = self._planned(args, kwargs)
        results = self._model.run(compiled, inputs)
        if isinstance(compiled.returned, dict):
            return dict(zip(compiled.returned, results, strict=True))
        if isinstance(compiled.returned, tuple | list):
            return results if isinstance(compiled.returned, list) else tuple(results)
        return results[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Say which device holds what, and what moves between them.

        Args:
            *args, **kwargs: Inputs to plan for, without running. With none, it shows the last call.

        Returns:
            The plan. Print it, show it in a notebook, or take its `svg()`.

        Raises:
            InputError: There are no inputs, and the function has not been called yet.

        Example:
            >>> print(run.explain(np.ones((3, 4))))
        """
        if args or kwargs or not self._signature.parameters:
            self._planned(args, kwargs)
        return super().explain()

    def unload(self) -> None:
        """Free the weights on every device, after which calls raise InputError. Dropping the function does the same."""
        self._unquantized = None
        super().unload()

    def __repr__(self) -> str:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        inputs = ", ".join(self._signature.parameters)
        return f"<CompiledFunction {name}({inputs}): {self._model.summary()}>"

    def _planned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Compiled, dict[str, np.ndarray]]:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{error}; the inputs are {self._signature}") from None
        arrays = {name: as_numpy(value, f"input {name!r}") for name, value in given.items()}
        inputs = {name: as_input(name, array) for name, array in arrays.items()}
        key = tuple(input_types(arrays).items())
        if self._unquantized:
            self._quantize(dict(key))
        return self._model.compiled(key, functools.partial(self._traced, key)), inputs

    def _quantize(self, inputs: Mapping[str, TensorType]) -> None:
        self._model.refuse_forked_child()
        with self._quantizing:
            if self._unquantized:
                stored, quantize, policy, shard = self._unquantized
                graph, _ = trace(self._by_name, self._types, inputs, self._integers)
                weights = quantized_for([graph], stored, quantize)
                self._types |= {name: each.type for name, each in weights.items() if each is not stored[name]}
                self._model, self._unquantized = shard(weights, self._signature.parameters, policy), None

    def _traced(self, key: tuple[tuple[str, TensorType], ...]) -> tuple[Graph, Any]:
        """The model calls this under its lock, whenever it has no plan for these types."""
        graph = self._graphs.get(key)
        if graph is None:
            graph, returned = trace(self._by_name, self._types, dict(key), self._integers)
            self._structures[key] = _without_tensors(returned)
            self._graphs.add(key, graph)
        return graph, self._structures[key]

    def _by_name(self, weights: Any, /, **inputs: Any) -> Any:
        bound = self._signature.bind_partial()
        bound.arguments.update(inputs)
        return self._function(weights, *bound.args, **bound.kwargs)


def _without_tensors(returned: Any) -> Any:
    if isinstance(returned, dict):
        return dict.fromkeys(returned)
    if isinstance(returned, list):
        return []
    return () if isinstance(returned, tuple) else None
