"""A digest of all that decides what a module does, by which another process can find its captures."""

import dis
import enum
import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import torch

from meta_backend.frontends.torch.module_state import bytes_of, named_state

_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype, torch.device)
# A user's code that names one of these may do something else in the next process.
_OUTSIDE_MODULES = frozenset({"os", "sys", "pathlib", "time", "datetime", "random"})
_OUTSIDE_BUILTINS = frozenset({"open", "input", "globals", "eval", "exec"})
_BOOKKEEPING = frozenset({"__dict__", "__weakref__", "__doc__", "__annotations__", "_abc_impl", "__slotnames__"})
_MOST_OBJECTS = 2_000_000


class _Unknowable(Exception):
    """The module holds or reads something that cannot be described."""


def fingerprint(module: torch.nn.Module, *others: object) -> str | None:
    """None if it cannot be told whether a module in another process is the same.

    It covers every attribute, but of parameters and buffers only the types. The user's own classes and functions count
    with their code and the globals that they name. An installed one counts with its file's size and time.
    """
    describer = _Describer({id(tensor) for _, tensor in named_state(module)})
    try:
        describer.add((module, others, torch.__version__, sys.version))
        describer.add_library(torch.nn.functional)
    except Exception:  # any object may refuse to be looked into
        return None
    return describer.digest.hexdigest()


def _is_installed(file: str | None) -> bool:
    return file is None or file.startswith((*_INSTALLED, "<frozen")) or f"{os.sep}site-packages{os.sep}" in file


def _home_is_installed(name: str) -> bool:
    return name != "__main__" and name in sys.modules and _is_installed(getattr(sys.modules[name], "__file__", None))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _reads_outside(instruction: dis.Instruction) -> bool:
    name = instruction.argval
    if instruction.opname == "IMPORT_NAME":
        return name in _OUTSIDE_MODULES or not _home_is_installed(name)
    if instruction.opname == "LOAD_GLOBAL":
        return name in _OUTSIDE_BUILTINS
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and name == "random"


class _Describer:
    def __init__(self, state: set[int]) -> None:
        self.digest, self._state = hashlib.sha256(), state
        self._seen: dict[int, tuple[int, object]] = {}
        """It keeps each object alive, so that no other gets its id."""

    def _write(self, *words: object) -> None:
        self.digest.update(repr(words).encode())

    def _is_new(self, item: object) -> bool:
        if id(item) in self._seen:
            self._write("again", self._seen[id(item)][0])
            return False
        if len(self._seen) > _MOST_OBJECTS:
            raise _Unknowable
        self._seen[id(item)] = len(self._seen), item
        return True

    def add(self, item: Any) -> None:
        if isinstance(item, _PLAIN) or item is Ellipsis:
            self._write(item)
        elif type(item) in (tuple, list):
            self._write(type(item).__name__, len(item))
            for each in item:
                self.add(each)
        elif type(item) is dict:
            self.add(list(item.items()))
        elif type(item) in (set, frozenset):
            self.add(sorted(item, key=repr))
        elif self._is_new(item):
            self._add_object(item)

    def _add_object(self, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            self._write(item.shape, item.stride(), item.dtype, item.device)
            if id(item) not in self._state and not item.is_meta:
                self.digest.update(bytes_of(item).data)
        elif isinstance(item, types.ModuleType):
            self._add_python_module(item)
        elif isinstance(item, type):
            self._add_class(item)
        elif isinstance(item, types.FunctionType):
            self._add_function(item)
        elif isinstance(item, types.CodeType):
            self.add((item.co_code, item.co_consts, item.co_names, item.co_filename, item.co_firstlineno))
        elif isinstance(item, types.MethodType):
            self.add((item.__func__, item.__self__))
        elif isinstance(item, staticmethod | classmethod):
            self.add(item.__func__)
        elif isinstance(item, property):
            self.add(item.fget)
        elif isinstance(item, types.BuiltinFunctionType | types.MemberDescriptorType):
            self._write(getattr(item, "__module__", None), item.__qualname__)
        elif isinstance(item, torch.nn.Module):
            self.add((type(item), vars(item)))
        else:
            self._add_as_pickle_would(item)

    def _add_as_pickle_would(self, item: object) -> None:
        self.add([list(each) if isinstance(each, Iterator) else each for each in item.__reduce_ex__(4)])

    def _add_python_module(self, module: types.ModuleType) -> None:
        self._write(module.__name__)
        if not _home_is_installed(module.__name__):
            self.add({name: each for name, each in vars(module).items() if not name.startswith("__")})

    def add_library(self, module: types.ModuleType) -> None:
        """An installed file, with whatever functions have been patched into it."""
        if (file := getattr(module, "__file__", None)) and os.path.exists(file) and self._is_new(vars(module)):
            self._write(os.stat(file).st_size, os.stat(file).st_mtime_ns)
            self._add_functions_in(vars(module))

    def _add_functions_in(self, namespace: Any) -> None:
        for name, each in list(namespace.items()):
            if isinstance(each, types.FunctionType):
                is_theirs = _is_installed(each.__code__.co_filename) or each.__code__.co_filename == "<string>"
                self.add((name, (each.__module__, each.__qualname__) if is_theirs else each))

    def _add_class(self, kind: type) -> None:
        self._write(kind.__module__, kind.__qualname__)
        self.add(kind.__bases__)
        if _home_is_installed(kind.__module__):
            self.add_library(sys.modules[kind.__module__])
            self._add_functions_in(vars(kind))
        else:
            self.add({name: each for name, each in vars(kind).items() if name not in _BOOKKEEPING})

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        self.add((code, function.__defaults__, function.__kwdefaults__, cells))
        if not _is_installed(code.co_filename):
            instructions = list(_instructions(code))
            names = sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"})
            reached = {name: function.__globals__[name] for name in names if name in function.__globals__}
            homes = {_home_of(each) for each in (*reached.values(), *cells)}
            if homes & _OUTSIDE_MODULES or any(map(_reads_outside, instructions)):
                raise _Unknowable
            self.add(reached)


def _home_of(item: object) -> object:
    return item.__name__ if isinstance(item, types.ModuleType) else getattr(item, "__module__", None)
