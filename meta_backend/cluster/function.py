"""A user's own function, compiled for a mesh."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from meta_backend.cluster.handle import ModelHandle
from meta_backend.cluster.model import Compiled, ShardedModel
from meta_backend.errors import InputError
from meta_backend.graph.dtypes import F32, I32, TensorType
from meta_backend.graph.tracing import trace
from meta_backend.sharding.explanation import Explanation


def input_signature(function: Callable[..., Any]) -> inspect.Signature:
    """The parameters after the weights."""
    parameters = list(inspect.signature(function).parameters.values()) if callable(function) else []
    if not parameters or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
        raise InputError("compile takes a function of the weights and then named inputs, such as `def f(w, x)`")
    return inspect.Signature(parameters[1:])


def input_types(inputs: Mapping[str, np.ndarray]) -> dict[str, TensorType]:
    return {name: TensorType(x.shape, I32 if x.dtype == np.int32 else F32) for name, x in inputs.items()}


class CompiledFunction(ModelHandle):
    """Call it with numpy arrays. It is planned once for each set of input shapes."""

    def __init__(self, function: Callable[..., Any], model: ShardedModel) -> None:
        self._function, self._model = function, model
        self._signature = input_signature(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled, inputs = self._planned(args, kwargs)
        results = self._model.run(compiled, inputs)
        if isinstance(compiled.returned, dict):
            return dict(zip(compiled.returned, results, strict=True))
        if isinstance(compiled.returned, tuple | list):
            return results if isinstance(compiled.returned, list) else tuple(results)
        return results[0]

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """The plan for these inputs, or of the last call: print it, show it in a notebook, or take its `svg()`."""
        if args or kwargs or not self._signature.parameters:
            self._planned(args, kwargs)
        return super().explain()

    def _planned(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Compiled, dict[str, np.ndarray]]:
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{error}; the inputs are {self._signature}") from None
        inputs = {name: as_input(name, value) for name, value in given.items()}
        types = input_types(inputs)
        traced = functools.partial(trace, self._by_name, self._model.types, types)
        return self._model.compiled(tuple(types.items()), traced), inputs

    def _by_name(self, weights: Any, /, **inputs: Any) -> Any:
        bound = self._signature.bind_partial()
        bound.arguments.update(inputs)
        return self._function(weights, *bound.args, **bound.kwargs)


def as_input(name: str, value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if array.dtype.kind in "fb" or array.dtype.name == "bfloat16":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind not in "iu":
        raise InputError(f"input {name!r} has dtype {array.dtype}; give an array of floats, or of integer ids")
    narrowed = array.astype(np.int32, copy=False)
    if not np.array_equal(narrowed, array):
        raise InputError(f"input {name!r} holds {array[narrowed != array].flat[0]}, which is too large for an id")
    return narrowed
