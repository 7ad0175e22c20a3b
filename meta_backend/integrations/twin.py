"""Makes the copy of a pipeline's module that is captured, while the pipeline goes on handling the original."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from meta_backend.compat.diffusers import NOT_CAPTURED, in_stable_order
from meta_backend.compat.torch import clear_hooks, hook_ids, own_tensors
from meta_backend.compat.torch_export import version_of
from meta_backend.integrations.lora_layers import Layer
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.io.tensors.converted_tensor import Weight

_SETTINGS = frozenset({bool, int, float, str})


class Twin(NamedTuple):
    module: torch.nn.Module
    """It has no plain LoRAs, and its weights are on the meta device."""
    weights: dict[str, Weight]
    """What those stood for."""


def twin_of(layers: Sequence[Layer]) -> Twin:
    """`layers` are all those of one module. No stand-in's data is copied."""
    memo: dict[int, Any] = {}
    stand_ins = {}
    for layer in layers:
        memo |= {id(each): None for name, each in vars(layer.module).items() if _is_left_out(name, each)}
        for tensor in own_tensors(layer.module):
            if isinstance(tensor, StandIn):
                stand_ins[id(memo.setdefault(id(tensor), tensor.in_twin()))] = tensor
    for layer in layers:
        if layer.lora is not None:
            memo[id(layer.lora)] = copy.deepcopy(layer.module, memo)
    module = copy.deepcopy(layers[0].module, memo)
    for part in module.modules():
        for name in NOT_CAPTURED & vars(part).keys():
            del vars(part)[name]
    clear_hooks(module)  # they have run around the original's forward
    in_stable_order(module)
    state = [(name, each) for name, each in (*module.named_parameters(), *module.named_buffers()) if each.is_meta]
    return Twin(module, {name: stand_ins[id(each)].weight(name) for name, each in state if id(each) in stand_ins})


def _is_left_out(name: str, value: object) -> bool:
    """Equal numbers and strings may be one object, so they must stay out of a copy's memo."""
    return name in NOT_CAPTURED and type(value) not in _SETTINGS


def stamp_of(layers: Sequence[Layer]) -> list[Any]:
    """It changes when the module needs a new twin. Its plain LoRAs and its device play no part."""
    stamp: list[Any] = []
    for name, module, _ in layers:
        attributes = vars(module)
        stamp += [id(module), hook_ids(module) if name else None]
        stamp += [
            each if type(each) in _SETTINGS else type(each)
            for key, each in attributes.items()
            if key not in NOT_CAPTURED
        ]
        if isinstance(scales := attributes.get("scaling"), dict):  # an adapter that is not a plain LoRA
            stamp.append([f"{scales.get(each, 0):.9g} {each}" for each in module.active_adapters])
        stamp += map(_stamp_of_tensor, own_tensors(module))
    return stamp


class _Same:
    """Compares by identity, and keeps its object alive so that no other gets the id."""

    def __init__(self, item: object) -> None:
        self._item = item

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._item is self._item


def _stamp_of_tensor(tensor: torch.Tensor) -> Any:
    if isinstance(tensor, StandIn):
        return _Same(tensor.source), tensor.dtype
    return _Same(tensor), tensor.dtype, version_of(tensor)
