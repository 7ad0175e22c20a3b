"""Captures a module for one set of shapes by noting its ATen calls, which is many times quicker than `torch.export`.

It takes only plain code. For anything else it gives up, and export then captures the module or says why it cannot.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from meta_backend.compat import torch_export
from meta_backend.compat.torch import DispatchMode, WrapperTensor, map_tensors, shares_memory, written_operands
from meta_backend.frontends.torch import nesting
from meta_backend.frontends.torch.capture import Call, Capture, Meta, Ref
from meta_backend.frontends.torch.exporting import FlatModule
from meta_backend.frontends.torch.rewriting import DROPOUTS, TAKEN

_aten = torch.ops.aten
_SCATTERS = {_aten.slice.Tensor: _aten.slice_scatter.default, _aten.select.int: _aten.select_scatter.default}
_GETITEM = torch_export.op_name(operator.getitem)


class _NotPlain(Exception):
    """The module does something that only export can capture."""


class _View(NamedTuple):
    op: Any
    arguments: list[Any]
    """The first is the tensor that it is a view of."""


class _Traced(WrapperTensor):
    """A tensor that depends on an input or on the module's state. It has a shape and strides, but no data."""

    ref: Ref
    like: torch.Tensor
    """The same on the meta device."""
    origin: _View | None = None
    writes = 0
    """How often its memory had been written to when `ref` was made."""

    @classmethod
    def of(cls, ref: Ref, like: torch.Tensor) -> "_Traced":
        made = cls.laid_out_as(like)
        made.ref, made.like = ref, like
        return made

    @property
    def owner(self) -> "_Traced":
        """The tensor whose memory it has."""
        return self.origin.arguments[0].owner if self.origin else self

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **options: Any) -> Any:
        raise _NotPlain("a tensor was used outside the call that it belongs to")


class _Recorder(DispatchMode):
    """What depends on no traced tensor is computed as usual, and becomes a constant where it meets one."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.constants: dict[Ref, torch.Tensor] = {}
        self._read_only: set[Ref] = set()
        self._refs = (Ref(f"value_{number}") for number in itertools.count())
        self._own: dict[int, Ref] = {}
        """By their ids, since another recording's have the same names."""
        self._constant_refs: dict[int, tuple[Ref, torch.Tensor]] = {}
        self._inferred: dict[Hashable, tuple[Any, bool]] = {}

    def leaf(self, tensor: torch.Tensor, is_state: bool = False) -> _Traced:
        made = _Traced.of(self._new_ref(), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        if is_state:
            self._read_only.add(made.ref)
        return made

    def _new_ref(self) -> Ref:
        ref = next(self._refs)
        self._own[id(ref)] = ref
        return ref

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _Traced not in types:
            if torch_export.is_random(op):
                raise _NotPlain(f"{op} would give the same numbers in each call")
            if torch_export.writes_in_place(op):
                self._constant_refs.clear()
            return op(*args, **kwargs)
        if torch_export.op_name(op) in DROPOUTS and not torch_export.in_schema_order(op, args, kwargs)[2]:
            return args[0]
        if torch_export.writes_in_place(op):
            return self._write(op, args, kwargs)
        return self._compute(op, args, kwargs)

    def _compute(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An op that is not in the table is recorded as the simpler ones that it is made of."""
        name = torch_export.op_name(op)
        if name in TAKEN and "as_strided" not in name:
            return self._record(op, torch_export.in_schema_order(op, args, kwargs))
        with self:
            result = torch_export.decomposed(op, args, kwargs)
        if result is NotImplemented:
            raise _NotPlain(f"{op} is not in the table")
        return result

    def _record(self, op: Any, arguments: list[Any]) -> Any:
        likes, is_view = self._infer(op, arguments)
        is_several = isinstance(likes, tuple | list)
        metas = tuple(Meta(tuple(each.shape), each.dtype) for each in (likes if is_several else [likes]))
        operands, line = self.plain(arguments), torch_export.users_line()
        self.calls.append(Call(ref := self._new_ref(), torch_export.op_name(op), operands, metas, line))
        results = [_Traced.of(self._new_ref(), like) for like in likes] if is_several else [_Traced.of(ref, likes)]
        for position, result in enumerate(results):
            if is_several:
                self.calls.append(Call(result.ref, _GETITEM, [ref, position], (metas[position],), line))
            if is_view:
                result.origin, result.writes = _View(op, arguments), arguments[0].owner.writes
        return results if is_several else results[0]

    def _infer(self, op: Any, arguments: list[Any]) -> tuple[Any, bool]:
        """The results on the meta device, and whether they are views. A repeated block asks the same again."""
        key = op, _summary(arguments)
        if key not in self._inferred:
            on_meta = map_tensors((torch.Tensor, torch.device), _on_meta, arguments)
            likes = torch_export.call_op(op, on_meta)
            first = likes[0] if isinstance(likes, tuple | list) else likes
            if not isinstance(first, torch.Tensor):
                raise _NotPlain(f"{op} gives no tensor")
            self._inferred[key] = likes, isinstance(arguments[0], _Traced) and shares_memory(first, on_meta[0])
        return self._inferred[key]

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Traced:
        """An op that works in place gives a new value to its operand, and to what that is a slice of."""
        target, written = kwargs.get("out", args[0]), written_operands(op, args, kwargs)
        if len(written) != 1 or written[0] is not target or not isinstance(target, _Traced):
            raise _NotPlain(f"{op} writes to a constant")
        if target.owner.ref in self._read_only:
            raise _NotPlain(f"{op} changes the module")
        value, changed = self._value_written(op, args, kwargs), target
        if not isinstance(value, _Traced) or (value.shape, value.dtype) != (target.shape, target.dtype):
            raise _NotPlain(f"{op} writes a constant, or casts its result")
        while changed.origin:
            source, *options = changed.origin.arguments
            if changed.origin.op in _SCATTERS:
                value = self._record(_SCATTERS[changed.origin.op], [source, value, *options])
            elif changed.like.is_contiguous() and source.like.is_contiguous() and changed.numel() == source.numel():
                value = self._record(_aten.reshape.default, [value, list(source.shape)])
            else:
                raise _NotPlain(f"{op} writes through {changed.origin.op}")
            changed = source
        changed.ref = value.ref
        changed.writes += 1
        return target

    def _value_written(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of the same op in the form that writes to nothing."""
        if "out" in kwargs:
            with self:
                return op.overloadpacket(*args, **{name: each for name, each in kwargs.items() if name != "out"})
        pure = torch_export.find_op(torch_export.op_name(op).replace("_.", "."))
        if torch_export.writes_in_place(pure):
            raise _NotPlain(f"{op} has no other form")
        return self._compute(pure, args, kwargs)

    def plain(self, argument: Any) -> Any:
        """As a Call has it."""
        if isinstance(argument, tuple | list):
            return [self.plain(each) for each in argument]
        if isinstance(argument, _Traced):
            return self._current(argument)
        if isinstance(argument, torch.Tensor):
            if id(argument) not in self._constant_refs:
                self._constant_refs[id(argument)] = (ref := self._new_ref()), argument
                self.constants[ref] = argument.to(torch_export.HOST, copy=True)
            return self._constant_refs[id(argument)][0]
        return torch_export.HOST if isinstance(argument, torch.device) else argument

    def _current(self, tensor: _Traced) -> Ref:
        """A view is taken again if its memory has been written to since."""
        if id(tensor.ref) not in self._own:
            raise _NotPlain("the module has kept a tensor from an earlier call")
        if tensor.origin and tensor.writes != tensor.owner.writes:
            again = self._record(*tensor.origin)
            if not isinstance(again, _Traced):
                raise _NotPlain("one of several views is read after a write")
            tensor.ref, tensor.writes = again.ref, again.writes
        return tensor.ref


def _on_meta(item: torch.Tensor | torch.device) -> Any:
    if isinstance(item, torch.device):
        return torch.device("meta")
    return item.like if isinstance(item, _Traced) else item.to("meta")


def _summary(argument: Any) -> object:
    if isinstance(argument, tuple | list):
        return tuple(map(_summary, argument))
    if isinstance(argument, torch.Tensor):
        return type(argument) is _Traced, argument.shape, argument.stride(), argument.dtype
    return type(argument), argument


def record_module(
    module: torch.nn.Module, arguments: nesting.Template, tensors: Sequence[torch.Tensor]
) -> Capture | None:
    """None if the module is not plain, or does not take these arguments."""
    templates: list[nesting.Template] = []
    flat, recorder = FlatModule(module, arguments, templates.append), _Recorder()
    # Only in inference mode does a dispatch mode see linear layers and attention before PyTorch decomposes them.
    with torch.inference_mode():
        inputs = list(map(recorder.leaf, tensors))
        given = {each.ref: each for each in inputs}
        tensors_of_module = (*module.named_parameters(), *module.named_buffers())
        state = {name: recorder.leaf(tensor, is_state=True) for name, tensor in tensors_of_module}
        try:
            with recorder:
                leaves = torch.func.functional_call(flat, {f"module.{name}": state[name] for name in state}, (*inputs,))
            outputs = recorder.plain(leaves)
        except Exception:  # the module's own errors too, which export explains
            return None
    return Capture(
        inputs={ref: Meta(tuple(each.shape), each.dtype) for ref, each in given.items()},
        state={each.ref: name for name, each in state.items()},
        constants=recorder.constants,
        calls=recorder.calls,
        template=templates[-1],
        outputs=outputs,
        overwritten={ref: each.ref for ref, each in given.items() if each.writes},
        example=tuple(tuple(each.shape) for each in tensors),
        example_symbols={},
        conditions=[],
    )
