"""A module's forward pass as plain data: ATen calls in order, whose sizes may be symbols."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch

from meta_backend.frontends.torch.nesting import Template
from meta_backend.ir.dtypes import Shape


@dataclass(frozen=True)
class Ref:
    """Stands for a value of the capture: an input, a part of the module's state, or the result of a call."""

    name: str


class Meta(NamedTuple):
    """What PyTorch has inferred about a tensor."""

    shape: tuple[Any, ...] | None
    """Numbers, or expressions of the inputs' sizes. It is None if it depends on their data."""
    dtype: torch.dtype


class Call(NamedTuple):
    result: Ref
    op: str
    """Such as "aten.add.Tensor", or "_operator.getitem" for a function of Python."""
    arguments: list[Any]
    """All those of the op's schema, in order."""
    metas: tuple[Meta, ...]
    """One for each tensor in the result."""
    line: str
    """Where the user's code made the call."""


class Sizes:
    """Values for the symbols of a capture."""

    def __init__(self, symbols: Mapping[Any, int]) -> None:
        self._symbols = {symbol: sympy.Integer(size) for symbol, size in symbols.items()}
        self._evaluated: dict[Any, int] = {}

    def of(self, shape: Sequence[Any]) -> Shape:
        for size in shape:
            if not isinstance(size, int) and size not in self._evaluated:
                self._evaluated[size] = int(size.xreplace(self._symbols))
        return tuple(size if isinstance(size, int) else self._evaluated[size] for size in shape)

    def satisfy(self, condition: Any) -> bool:
        return sympy.sympify(condition.xreplace(self._symbols)) is sympy.true


@dataclass(frozen=True)
class Capture:
    inputs: dict[Ref, Meta]
    """The tensors among the arguments, in the order of `flatten`."""
    state: dict[Ref, str]
    """The module's parameters and buffers, by their names there."""
    constants: dict[Ref, torch.Tensor]
    """The other tensors that it reads."""
    calls: list[Call]
    template: Template
    """Of the result, with the new contents of the arguments that were changed."""
    outputs: list[Any]
    """The leaves of that template."""
    overwritten: dict[Ref, Ref]
    """The new values of the inputs that were changed in place."""
    example: tuple[Shape, ...]
    """The shapes that it was captured with."""
    example_symbols: dict[Any, int]
    conditions: list[Any]
    """What the module's code has assumed about the symbols."""

    @property
    def has_symbols(self) -> bool:
        """Whether any size is still free. Code that needs one as a number, such as `len(x)`, fixes it."""
        sizes = (size for call in self.calls for meta in call.metas for size in meta.shape or ())
        return any(getattr(size, "free_symbols", None) for size in sizes)

    def sizes_for(self, shapes: tuple[Shape, ...]) -> Sizes | None:
        """None unless the module does the same for inputs of these shapes."""
        if shapes == self.example:
            return Sizes(self.example_symbols)
        symbols: dict[Any, int] = {}
        for meta, shape in zip(self.inputs.values(), shapes, strict=True):
            for captured, size in zip(meta.shape or (), shape, strict=True):
                if (captured if isinstance(captured, int) else symbols.setdefault(captured, size)) != size:
                    return None
        sizes = Sizes(symbols)
        return (
            sizes
            if symbols.keys() == self.example_symbols.keys() and all(map(sizes.satisfy, self.conditions))
            else None
        )


def refs_in(argument: Any) -> Iterator[Ref]:
    if isinstance(argument, Ref):
        yield argument
    elif isinstance(argument, list):
        for each in argument:
            yield from refs_in(each)


def substituted(argument: Any, value_of: Any) -> Any:
    """`argument` with `value_of(ref)` in place of each Ref."""
    if isinstance(argument, list):
        return [substituted(each, value_of) for each in argument]
    return value_of(argument) if isinstance(argument, Ref) else argument
