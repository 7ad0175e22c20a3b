"""The stand-in for an array that a traced function computes with."""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from meta_backend.errors import InputError
from meta_backend.ir.dtypes import Shape
from meta_backend.ir.graph import Graph, Op, Value, make_node

NONE_IS_NO_NUMBER = "an operand is None, not a tensor or a number; if it comes from `weights.get`, check the name"
_DTYPE_NAMES = {"F16": "float16", "BF16": "bfloat16", "I32": "int32", "BOOL": "bool"}


def _method(name: str, reflected: bool = False) -> Callable[..., "Tensor"]:
    """The op `module.function` as a method. The ops import this module, so they are found when called."""
    module, function = name.split(".")

    @functools.cache
    def op() -> Callable[..., "Tensor"]:
        return getattr(importlib.import_module(f"{__package__}.ops.{module}"), function)

    if reflected:
        return lambda self, other: op()(other, self)
    return lambda self, *args, **kwargs: op()(self, *args, **kwargs)


def _operator(name: str) -> tuple[Callable[..., "Tensor"], Callable[..., "Tensor"]]:
    return _method(name), _method(name, reflected=True)


class Tensor:
    """What a function given to `Mesh.compile` computes with: a shape and a type, but no data.

    It holds floats, booleans or integers. It has NumPy's operators, slices and broadcasting, and the functions
    of `mb.ops` take it. Comparisons give booleans, which `&`, `|`, `^` and `~` combine. In arithmetic and in
    results, booleans are the floats 0 and 1.

    Example:
        >>> def attend(w, x, ids):
        ...     return mb.ops.attention(x, x, x, mask=(ids != 0)[:, None, None, :])
    """

    # Makes `array + tensor` call __radd__ instead of looping over the array.
    __array_ufunc__ = None

    def __init__(self, graph: Graph, value: Value) -> None:
        self._graph = graph
        self._value = value

    @property
    def shape(self) -> Shape:
        return self._value.shape

    @property
    def dtype(self) -> str:
        """One of "float32", "float16", "bfloat16", "int32" and "bool". A weight of any float type acts as float32."""
        return _DTYPE_NAMES.get(self._value.dtype.name, "float32")

    @property
    def ndim(self) -> int:
        return len(self._value.shape)

    @property
    def size(self) -> int:
        return math.prod(self._value.shape)

    @property
    def T(self) -> "Tensor":
        return self._transpose()

    def reshape(self, *shape: Any) -> "Tensor":
        return self._reshape(shape[0] if len(shape) == 1 else shape)

    def transpose(self, *dims: Any) -> "Tensor":
        return self._transpose(dims[0] if len(dims) == 1 else dims or None)

    _reshape = _method("layout.reshape")
    _transpose = _method("layout.transpose")
    swapaxes = _method("layout.swapaxes")
    squeeze = _method("layout.squeeze")
    flatten = _method("layout.flatten")
    astype = _method("types.astype")
    sum = _method("reductions.sum")
    mean = _method("reductions.mean")
    max = _method("reductions.max")
    min = _method("reductions.min")
    argmax = _method("reductions.argmax")
    cumsum = _method("reductions.cumsum")
    __getitem__ = _method("indexing.index")
    __add__ = __radd__ = _method("math.add")
    __mul__ = __rmul__ = _method("math.multiply")
    __sub__, __rsub__ = _operator("math.subtract")
    __truediv__, __rtruediv__ = _operator("math.divide")
    __floordiv__, __rfloordiv__ = _operator("math.floor_divide")
    __mod__, __rmod__ = _operator("math.remainder")
    __pow__, __rpow__ = _operator("math.power")
    __matmul__, __rmatmul__ = _operator("products.matmul")
    __gt__, __lt__ = _operator("math.greater")
    __ge__, __le__ = _operator("math.greater_equal")
    __and__ = __rand__ = _method("math.logical_and")
    __or__ = __ror__ = _method("math.logical_or")
    __xor__ = __rxor__ = _method("math.logical_xor")
    __invert__ = _method("math.logical_not")
    __neg__ = _method("math.negative")
    __abs__ = _method("math.abs")
    # Python's own would compare identities, and `where(mask == 0, ...)` would be silently wrong.
    __eq__ = _method("math.equal")  # type: ignore[assignment]
    __ne__ = _method("math.not_equal")  # type: ignore[assignment]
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
        value = self._value
        return f"Tensor({self._graph.stored_types[value.name] if value.role else value.dtype}{list(self.shape)})"


def graph_of(*operands: object) -> Graph:
    """The graph of those operands that are traced. No op's first operand is optional."""
    if operands and operands[0] is None:
        raise InputError(NONE_IS_NO_NUMBER)
    graph = None
    for operand in operands:
        if isinstance(operand, Tensor):
            if graph is not None and operand._graph is not graph:
                raise InputError("a tensor from another trace was used; do not keep traced tensors between calls")
            graph = operand._graph
    if graph is None:
        raise InputError("ops work on the arguments of a function given to mesh.compile, not on plain arrays")
    return graph


def value_of(tensor: Tensor) -> Value:
    return tensor._value


def apply(op: Op, *operands: Tensor, graph: Graph | None = None) -> Tensor:
    """Record an op that has one result. Only an op without operands needs to be told its `graph`."""
    graph = operands[0]._graph if graph is None else graph
    node = make_node(op, *[operand._value for operand in operands])
    graph.nodes.append(node)
    return Tensor(graph, node.outputs[0])
