"""What an entry of the table is given, and how it is registered."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from meta_backend.compat.torch_export import call_op
from meta_backend.ir.dtypes import Shape
from meta_backend.ir.tensor import Tensor


class Unsupported(Exception):
    """An entry cannot take these arguments, so PyTorch has to. The message says what is special about them."""


class Known(Tensor):
    """A tensor whose values follow from the shapes alone, such as a position table."""

    data: np.ndarray


class Site(NamedTuple):
    """One call of an ATen op, with what PyTorch has inferred about its result, or about the first of several."""

    op: Any
    shape: Shape
    dtype: torch.dtype

    def in_torch(self, *arguments: Any) -> Any:
        """Run the op itself, to learn where it takes its results from."""
        return call_op(self.op, [torch.tensor(each.data) if isinstance(each, Known) else each for each in arguments])


class Entry(NamedTuple):
    translate: Callable[..., Any]
    """It takes the Site, and then every argument of the op's schema in order, with the defaults filled in."""
    only_moves: bool
    """Whether it computes nothing, and so works on the two parts of a complex tensor in turn."""


TABLE: dict[str, Entry] = {}
"""By the full name of an overload, such as "aten.add.Tensor"."""


def full_name(name: str) -> str:
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


_FILLS = "empty_like full_like ones_like zeros_like new_empty new_full new_ones new_zeros fill.Scalar zero"
READS_SHAPE = frozenset(map(full_name, f"{_FILLS} sym_size.int sym_numel".split()))
"""The ops that read only the shape and the type of their operand, and so need no entry."""


def translates(names: str, only_moves: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a function for the overloads that `names` lists, with spaces between them."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        TABLE.update(dict.fromkeys(map(full_name, names.split()), Entry(function, only_moves)))
        return function

    return register


def register_plain(functions: dict[str, Callable[..., Any]]) -> None:
    """Registers functions that need no Site."""
    for names, function in functions.items():
        translates(names)(lambda site, *arguments, function=function: function(*arguments))


def require_floats(site: Site) -> None:
    if not site.dtype.is_floating_point:
        raise Unsupported("for integers")


def for_each_side(sizes: Any, sides: int) -> list[int]:
    """ATen lets one number stand for all the sides."""
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * sides if len(given) == 1 else given
