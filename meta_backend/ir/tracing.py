"""Turns a Python function of weights and inputs into a graph."""

import difflib
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_ids
from meta_backend.ir.dtypes import BF16, BOOL, F32, I32, TensorType
from meta_backend.ir.graph import Graph, Role, Value
from meta_backend.ir.passes import optimize
from meta_backend.ir.primitives import Cast, Constant
from meta_backend.ir.tensor import Tensor as Tensor
from meta_backend.ir.tensor import apply, value_of


class TracedWeights(Mapping[str, Tensor]):
    """A weight joins the graph when it is first asked for."""

    def __init__(self, graph: Graph, types: Mapping[str, TensorType], integers: Mapping[str, np.ndarray]) -> None:
        self._graph = graph
        self._types = types
        self._integers = integers

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._types:
            nearest = difflib.get_close_matches(str(name), self._types, n=1, cutoff=0)
            hint = f"; the nearest name is {nearest[0]!r}" if nearest else ""
            raise _UnknownWeightError(f"there is no weight {name!r}{hint}")
        graph, found = self._graph, self._types[name]
        if name in self._integers:
            constant = apply(Constant(as_ids(self._integers[name], f"weight {name!r}"), I32), graph=graph)
            value_of(constant).name = name
            return constant
        # Every weight starts as dense. A pass finds the uses that can take it as it is stored.
        dense = Value(found.shape, BOOL if found.dtype is BOOL else F32, name, Role.DENSE)
        graph.stored_types[name] = found.dtype
        return Tensor(graph, graph.weights.setdefault((name, Role.DENSE), dense))

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)


class _UnknownWeightError(InputError, KeyError):
    """Also a KeyError, so that `get` works on the weights."""

    __str__ = InputError.__str__


def trace(
    function: Callable[..., Any],
    weights: Mapping[str, TensorType],
    inputs: Mapping[str, TensorType],
    integers: Mapping[str, np.ndarray] | None = None,
) -> tuple[Graph, Any]:
    """Call `function(weights, **inputs)` on stand-ins. Returns the optimized graph, and what the function returned.

    `integers` has the data of the weights that hold integers. Those that are used become constants of the graph.
    """
    graph, returned = record(function, weights, inputs, integers)
    return optimize(graph), returned


def record(
    function: Callable[..., Any],
    weights: Mapping[str, TensorType],
    inputs: Mapping[str, TensorType],
    integers: Mapping[str, np.ndarray] | None = None,
) -> tuple[Graph, Any]:
    """As `trace`, but the graph is as the function wrote it, before any pass."""
    graph = Graph({name: Value(found.shape, found.dtype, name) for name, found in inputs.items()})
    try:
        tensors = {name: Tensor(graph, value) for name, value in graph.inputs.items()}
        result = function(TracedWeights(graph, weights, integers or {}), **tensors)
    except InputError as error:
        error.args = (f"{error}{_users_line(error)}",)
        raise

    returned = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    if not returned or not all(isinstance(item, Tensor) and item._graph is graph for item in returned):
        raise InputError(
            "a compiled function must return a tensor computed from its arguments, "
            f"or a tuple, list or dict of them; it returned {type(result).__name__}"
        )
    graph.outputs = [value_of(_for_numpy(item)) for item in returned]
    return graph, result


def _for_numpy(result: Tensor) -> Tensor:
    return apply(Cast(F32), result) if value_of(result).dtype is BF16 else result


def _users_line(error: Exception) -> str:
    package = Path(__file__).parents[1]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not Path(f.filename).is_relative_to(package)]
    frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
