"""Tensors that take the place of a sharded part's weights, so that diffusers and peft can go on handling the part."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from meta_backend.compat.torch import WrapperTensor, map_tensors, shares_memory, written_operands
from meta_backend.compat.torch_export import HOST
from meta_backend.frontends.torch.module_state import named_state, view_of
from meta_backend.io.tensors.converted_tensor import Weight, read_floats
from meta_backend.io.tensors.lazy_tensor import MissingTensor
from meta_backend.io.tensors.views import with_rows
from meta_backend.ir.dtypes import F32, TensorType

_aten = torch.ops.aten
# A module's `to` makes these calls, and in inference mode they arrive here whole.
_STEPS_OF_A_MOVE = (_aten.to, _aten._has_compatible_shallow_copy_type)
_ZERO = torch.zeros(())


@dataclasses.dataclass
class _Cell:
    """What a stand-in shares with its aliases. A write gives it a new source, and never changes the old one."""

    source: Weight | torch.Tensor


class StandIn(WrapperTensor):
    """It has a weight's shape, and any type and device, but holds no memory of its own.

    `to` only changes what it claims to be. A copy reads nothing, and a look-up reads only its rows.
    Any other op reads the whole weight, from its file or from the CPU.
    """

    _cell: _Cell

    @classmethod
    def of(cls, source: Weight | torch.Tensor, dtype: torch.dtype, device: torch.device | str = HOST) -> Self:
        shape = source.shape if isinstance(source, torch.Tensor) else source.type.shape
        return cls._sharing(_Cell(source), shape, dtype, device)

    @classmethod
    def blank(cls, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """For a weight that is yet to be loaded. Until then it is zeros."""
        return cls.of(_ZERO.expand(shape), dtype)

    @property
    def is_blank(self) -> bool:
        source = self._cell.source
        return isinstance(source, torch.Tensor) and shares_memory(source, _ZERO)

    def mark_as_missing(self, message: str) -> None:
        """From now on, reading it raises ModelFileError with that message."""
        self._cell.source = MissingTensor(TensorType(tuple(self.shape), F32), message)

    @classmethod
    def _sharing(cls, cell: _Cell, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Self:
        made = cls.without_data(shape, dtype, device)
        made._cell = cell
        return made

    @property
    def source(self) -> Weight | torch.Tensor:
        return self._cell.source

    def weight(self, name: str) -> Weight:
        """What the devices load."""
        source = self._cell.source
        return view_of(name, source) if isinstance(source, torch.Tensor) else source

    def in_twin(self) -> torch.Tensor:
        """What a copy for capturing has in its place. A buffer in memory may be a table, which must be a constant."""
        meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(meta, requires_grad=False)
        return self.source.to(self.dtype) if isinstance(self.source, torch.Tensor) else meta

    def real(self) -> torch.Tensor:
        source = self._cell.source
        tensor = source if isinstance(source, torch.Tensor) else torch.tensor(read_floats(source))
        return tensor.to(self.device, self.dtype)

    @property
    def data(self) -> torch.Tensor:
        return self._sharing(self._cell, self.shape, self.dtype, self.device)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        other = new if isinstance(new, StandIn) else StandIn.of(new.detach().cpu(), new.dtype, new.device)
        self.take_description_of(other)
        self._cell = other._cell

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = self.real().clone()
        changed[index] = value
        self._cell.source = changed.detach().cpu()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        twin = StandIn.of(self.source, self.dtype, self.device)
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def __repr__(self, **options: Any) -> str:
        return f"<a sharded weight of {tuple(self.shape)}, as {self.dtype} on {self.device}>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls) and (result := _without_reading(op, args, kwargs)) is not None:
            return result
        written = {id(each): each for each in written_operands(op, args, kwargs) if isinstance(each, cls)}
        copies = {key: each.real().clone() for key, each in written.items()}
        args, kwargs = map_tensors(
            cls, lambda each: copies[id(each)] if id(each) in copies else each.real(), (args, kwargs)
        )
        result = op(*args, **kwargs)
        for key, each in written.items():
            each._cell.source = copies[key].cpu()
        return next((each for key, each in written.items() if result is copies[key]), result)


def _without_reading(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of an op on a stand-in, or None if that takes all of its data."""
    first: StandIn = args[0]
    if op in (_aten.detach.default, _aten.alias.default):
        return first.data
    if op.overloadpacket in _STEPS_OF_A_MOVE:
        return op.decompose(*args, **kwargs)
    if op is _aten._to_copy.default and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
        return StandIn.of(first.source, dtype, kwargs.get("device") or first.device)
    if op is _aten.copy_.default and isinstance(args[1], StandIn) and first.is_blank and first.shape == args[1].shape:
        first._cell.source = args[1].source
        return first
    if isinstance(source := first.source, torch.Tensor):
        return None
    if op is _aten.clone.default:
        return StandIn.of(source, first.dtype, first.device)
    if op is _aten.embedding.default and args[1].numel():
        ids, places = args[1].unique(return_inverse=True)
        if ids[0] >= 0 and ids[-1] < len(first):
            rows = with_rows(source, tuple((row, row + 1) for row in ids.tolist()))
            return StandIn.of(rows, first.dtype, first.device).real()[places]
    return None


def put_stand_ins(module: torch.nn.Module) -> None:
    """Give the module's float tensors stand-ins, but for its LoRAs. The data of those on a GPU moves to the CPU."""

    def stand_in(name: str, tensor: torch.Tensor) -> torch.Tensor | None:
        # Another library's quantized tensor stays, to be refused by name.
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_floating_point()
        if not is_plain or ".lora_" in name:
            return None
        return StandIn.of(tensor.detach().cpu(), tensor.dtype, tensor.device)

    _replace_tensors(module, stand_in)


def remove_stand_ins(module: torch.nn.Module) -> None:
    """Give the module real tensors again. Those that are in a file are read now."""
    _replace_tensors(module, lambda name, tensor: tensor.real() if isinstance(tensor, StandIn) else None)


def _replace_tensors(module: torch.nn.Module, replacement: Callable[[str, torch.Tensor], torch.Tensor | None]) -> None:
    """Those for which `replacement` gives None stay. Tied tensors stay tied."""
    made: dict[int, torch.Tensor | None] = {}
    for name, tensor in list(named_state(module)):
        if id(tensor) not in made:
            new = replacement(name, tensor)
            is_parameter = new is not None and isinstance(tensor, torch.nn.Parameter)
            made[id(tensor)] = torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
        if made[id(tensor)] is not None:
            path, _, own_name = name.rpartition(".")
            setattr(module.get_submodule(path), own_name, made[id(tensor)])
