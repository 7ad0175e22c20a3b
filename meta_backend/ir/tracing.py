"""Turns a Python function of weights and inputs into a graph."""

import difflib
import functools
import importlib
import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_ids
from meta_backend.ir.booleans import meaning_of
from meta_backend.ir.dtypes import BOOL, F32, I32, DType, Shape, TensorType
from meta_backend.ir.graph import MAX_DIMS, Graph, Meaning, Node, Role, Value

NONE_IS_NO_NUMBER = "an operand is None, not a tensor or a number; if it comes from `weights.get`, check the name"


def _method(name: str, reflected: bool = False) -> Callable[..., "Tensor"]:
    """The op `module.function` as a method. The ops import this module, so they are found when called."""
    module, function = name.split(".")

    @functools.cache
    def op() -> Callable[..., "Tensor"]:
        return getattr(importlib.import_module(f"{__package__}.{module}"), function)

    if reflected:
        return lambda self, other: op()(other, self)
    return lambda self, *args, **kwargs: op()(self, *args, **kwargs)


class Tensor:
    """What a function given to `Mesh.compile` computes with: a shape and a type, but no data.

    It holds floats, booleans or integer ids. It has NumPy's operators, slices and broadcasting, and the functions
    of `mb.ops` take it. Comparisons give booleans, which `&`, `|`, `^` and `~` combine. In arithmetic and in
    results, booleans are the floats 0 and 1.

    Example:
        >>> def attend(w, x, ids):
        ...     return mb.ops.attention(x, x, x, mask=(ids != 0)[:, None, None, :])
    """

    # Makes `array + tensor` call __radd__ instead of looping over the array.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, source: Value, is_weight: bool = False) -> None:
        self._graph = graph
        self._source = source
        self._is_weight = is_weight
        self._flipped: Tensor | None = None
        """The tensor that this is with the last two dimensions swapped, which a matmul can use as it is."""

    @property
    def shape(self) -> Shape:
        return self._source.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return self._transpose()

    def reshape(self, *shape: Any) -> "Tensor":
        return self._reshape(shape[0] if len(shape) == 1 else shape)

    def transpose(self, *dims: Any) -> "Tensor":
        return self._transpose(dims[0] if len(dims) == 1 else dims or None)

    _reshape, _transpose = _method("ops.reshape"), _method("layout_ops.transpose")
    swapaxes, __getitem__ = _method("layout_ops.swapaxes"), _method("layout_ops.index")
    sum, mean = _method("math_ops.sum"), _method("math_ops.mean")
    max, min = _method("math_ops.max"), _method("math_ops.min")
    __add__ = __radd__ = _method("ops.add")
    __mul__ = __rmul__ = _method("ops.multiply")
    __sub__, __rsub__ = _method("math_ops.subtract"), _method("math_ops.subtract", reflected=True)
    __truediv__, __rtruediv__ = _method("math_ops.divide"), _method("math_ops.divide", reflected=True)
    __pow__, __rpow__ = _method("math_ops.power"), _method("math_ops.power", reflected=True)
    __matmul__, __rmatmul__ = _method("math_ops.matmul"), _method("math_ops.matmul", reflected=True)
    __gt__, __lt__ = _method("math_ops.greater"), _method("math_ops.greater", reflected=True)
    __ge__, __le__ = _method("math_ops.greater_equal"), _method("math_ops.greater_equal", reflected=True)
    __and__ = __rand__ = _method("math_ops.logical_and")
    __or__ = __ror__ = _method("math_ops.logical_or")
    __xor__ = __rxor__ = _method("math_ops.logical_xor")
    __invert__ = _method("math_ops.logical_not")
    __neg__, __abs__ = _method("math_ops.negative"), _method("math_ops.abs")
    # Python's own would compare identities, and `where(mask == 0, ...)` would be silently wrong.
    __eq__, __ne__ = _method("math_ops.equal"), _method("math_ops.not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __len__(self) -> int:
        if not self.shape:
            raise InputError("a tensor of shape () has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("a traced tensor has no data to give to NumPy; use the function of that name in mb.ops")

    def __bool__(self) -> bool:
        raise InputError("a traced tensor has no data to branch on; branch on its shape instead")

    def __repr__(self) -> str:
        dtype = BOOL if self._source.meaning is Meaning.BOOLEAN else self._source.dtype
        return f"Tensor({dtype}{list(self.shape)})"


def graph_of(*operands: object) -> Graph:
    """The graph of those operands that are traced. No op's first operand is optional."""
    graphs = [operand._graph for operand in operands if isinstance(operand, Tensor)]
    if operands and operands[0] is None:
        raise InputError(NONE_IS_NO_NUMBER)
    if not graphs:
        raise InputError("ops work on the arguments of a function given to mesh.compile, not on plain arrays")
    if any(graph is not graphs[0] for graph in graphs):
        raise InputError("a tensor from another trace was used; do not keep traced tensors between calls")
    return graphs[0]


def value_of(tensor: Tensor, role: Role = Role.DENSE) -> Value:
    """The graph value behind `tensor`. A weight gets one for each role that it is used in."""
    source = tensor._source
    if not tensor._is_weight:
        return source
    dtype = F32 if role in (Role.DENSE, Role.FILTER) else source.dtype
    value = Value(source.shape, dtype, source.name, source.meaning)
    return tensor._graph.weights.setdefault((source.name, role), value)


def record(graph: Graph, op: str, inputs: tuple[Value, ...], shape: Shape, dtype: DType = F32, **attrs: Any) -> Tensor:
    _check_rank(f"the result of {op}", shape)
    output = Value(tuple(shape), dtype, "", meaning_of(op, inputs, attrs))
    graph.nodes.append(Node(op, inputs, output, attrs))
    return Tensor(graph, output)


def _declared(name: str, found: TensorType) -> Value:
    if found.dtype is BOOL:
        return Value(found.shape, F32, name, Meaning.BOOLEAN)
    return Value(found.shape, found.dtype, name)


class _Weights(Mapping[str, Tensor]):
    def __init__(self, graph: Graph, types: Mapping[str, TensorType], integers: Mapping[str, np.ndarray]) -> None:
        self._graph = graph
        self._types = types
        self._integers = integers

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._types:
            nearest = difflib.get_close_matches(str(name), self._types, n=1, cutoff=0)
            hint = f"; the nearest name is {nearest[0]!r}" if nearest else ""
            raise _UnknownWeightError(f"there is no weight {name!r}{hint}")
        found = self._types[name]
        _check_rank(f"weight {name!r}", found.shape)
        if name not in self._integers:
            return Tensor(self._graph, _declared(name, found), is_weight=True)
        ids = as_ids(self._integers[name], f"weight {name!r}")
        constant = record(self._graph, "constant", (), found.shape, I32, data=ids)
        constant._source.name = name
        return constant

    def __contains__(self, name: object) -> bool:
        return name in self._types

    def __iter__(self) -> Iterator[str]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)


class _UnknownWeightError(InputError, KeyError):
    """Also a KeyError, so that `get` works on the weights."""

    __str__ = InputError.__str__


def _check_rank(what: str, shape: Shape) -> None:
    if len(shape) > MAX_DIMS:
        raise InputError(f"{what} has shape {tuple(shape)}; reshape it to at most {MAX_DIMS} dimensions")


def trace(
    function: Callable[..., Any],
    weights: Mapping[str, TensorType],
    inputs: Mapping[str, TensorType],
    integers: Mapping[str, np.ndarray] | None = None,
) -> tuple[Graph, Any]:
    """Call `function(weights, **inputs)` on stand-ins. Returns the graph, and what the function returned.

    `integers` has the data of the weights that hold integers. Those that are used become constants of the graph.
    """
    graph = Graph()
    for name, found in inputs.items():
        _check_rank(f"input {name!r}", found.shape)
        graph.inputs[name] = _declared(name, found)
    try:
        tensors = {name: Tensor(graph, value) for name, value in graph.inputs.items()}
        result = function(_Weights(graph, weights, integers or {}), **tensors)
    except InputError as error:
        error.args = (f"{error}{_users_line(error)}",)
        raise

    returned = result.values() if isinstance(result, dict) else result if isinstance(result, tuple | list) else [result]
    if not returned or not all(isinstance(item, Tensor) and item._graph is graph for item in returned):
        raise InputError(
            "a compiled function must return a tensor computed from its arguments, "
            f"or a tuple, list or dict of them; it returned {type(result).__name__}"
        )
    graph.outputs = [value_of(item) for item in returned]
    _drop_unused(graph)
    return graph, result


def _users_line(error: Exception) -> str:
    package = Path(__file__).parents[1]
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not Path(f.filename).is_relative_to(package)]
    frames = [frame for frame in frames if not frame.filename.startswith("<frozen")]
    return f"\n  at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


def _drop_unused(graph: Graph) -> None:
    needed = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
    graph.nodes = [node for node in graph.nodes if node.output in needed]
    graph.weights = {key: value for key, value in graph.weights.items() if value in needed}
