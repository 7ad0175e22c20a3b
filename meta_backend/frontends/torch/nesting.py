"""Separates any nest of arguments or results into its tensors and a template of the rest.

Pickle walks the nest, so a dataclass, a model's output or a cache of keys needs no registration.
"""

import io
import pickle
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meta_backend.errors import InputError

_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_REFERENCE = (type, types.FunctionType, types.MethodType, torch.nn.Module, torch.Generator)


class Template(NamedTuple):
    """A nest without its tensors. Equal templates stand for the same types and the same plain values."""

    pickled: bytes
    references: tuple[Any, ...]
    """The classes and functions in it, which are never copied."""


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, kept: Sequence[object]) -> None:
        super().__init__(file)
        self.tables: dict[str, list[Any]] = {"leaf": [], "reference": []}
        self._places = {id(each): ("kept", index) for index, each in enumerate(kept)}

    def persistent_id(self, item: Any) -> tuple[str, int] | None:
        table = "leaf" if isinstance(item, _LEAVES) else "reference" if isinstance(item, _BY_REFERENCE) else None
        if table and id(item) not in self._places:
            self._places[id(item)] = table, len(self.tables[table])
            self.tables[table].append(item)
        return self._places.get(id(item))


class _Unpickler(pickle.Unpickler):
    tables: dict[str, Sequence[Any]]

    def persistent_load(self, place: tuple[str, int]) -> Any:
        return self.tables[place[0]][place[1]]


def flatten(nest: object, kept: Sequence[object] = ()) -> tuple[Template, list[Any]]:
    """The template, and each tensor once. It does not look into the objects of `kept`, which `rebuild` is given."""
    pickler = _Pickler(file := io.BytesIO(), kept)
    try:
        pickler.dump(nest)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"an argument or a result is neither a tensor nor plain data: {error}") from None
    return Template(file.getvalue(), tuple(pickler.tables["reference"])), pickler.tables["leaf"]


def leaf_names(arguments: Mapping[str, Any], leaves: Sequence[Any]) -> list[str]:
    """An argument that is a tensor has its own name. The tensors within any other are `name.0`, `name.1`, ..."""
    names: dict[int, str] = {}
    for name, value in arguments.items():
        for index, leaf in enumerate(flatten(value)[1]):
            names.setdefault(id(leaf), name if leaf is value else f"{name}.{index}")
    return [names[id(leaf)] for leaf in leaves]


def rebuild(template: Template, leaves: Sequence[Any], kept: Sequence[object] = ()) -> Any:
    unpickler = _Unpickler(io.BytesIO(template.pickled))
    unpickler.tables = {"leaf": leaves, "reference": template.references, "kept": kept}
    return unpickler.load()


def containers(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments whose contents a module can replace, as it does those of a cache."""
    return [
        each
        for each in (*args, *kwargs.values())
        if isinstance(each, list | dict)
        or (hasattr(each, "__dict__") and not isinstance(each, _LEAVES + _BY_REFERENCE))
    ]


def contents(container: Any) -> Any:
    return list(container) if isinstance(container, list) else dict(_fields(container))


def replace_contents(container: Any, new: Any) -> None:
    if isinstance(container, list):
        container[:] = new
    else:
        _fields(container).clear()
        _fields(container).update(new)


def _fields(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else vars(container)
