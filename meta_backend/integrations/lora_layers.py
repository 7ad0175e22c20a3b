"""Reads the LoRAs that peft has put into a module, so that the devices can apply them beside the weights."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from meta_backend.compat.torch import own_modules
from meta_backend.compat.torch_export import version_of
from meta_backend.frontends.torch.module_state import view_of


class Layer(NamedTuple):
    name: str
    """As it was before peft came."""
    module: torch.nn.Module
    lora: Any
    """The layer of peft's that wraps it, if that is a plain LoRA."""


class Term(NamedTuple):
    """It adds `scale * up @ down` to a weight."""

    down: torch.Tensor
    up: torch.Tensor
    scale: float


def layers_of(module: torch.nn.Module, name: str = "") -> Iterator[Layer]:
    """Every submodule, seen through plain LoRAs. Any other adapter, such as a DoRA, counts as part of the module."""
    base = module.base_layer if _is_plain_lora(module) else module
    yield Layer(name, base, None if base is module else module)
    for own_name, child in own_modules(base):
        yield from layers_of(child, f"{name}.{own_name}" if name else own_name)


def _is_plain_lora(layer: Any) -> bool:
    if "lora_variant" not in vars(layer) or layer.lora_variant or any(layer.lora_bias.values()):
        return False
    base = layer.base_layer
    if isinstance(base, torch.nn.Conv2d):
        return base.groups == 1 and base.padding_mode == "zeros" and base.dilation == (1, 1)
    return isinstance(base, torch.nn.Linear)


def active_terms(layers: list[Layer]) -> dict[str, list[Term]]:
    """What peft's layers would add now, by the name of each weight."""
    terms = {f"{layer.name}.weight": _terms_of(layer.lora) for layer in layers if layer.lora is not None}
    return {name: each for name, each in terms.items() if each}


def _terms_of(lora: Any) -> list[Term]:
    if lora.disable_adapters and lora.merged:
        lora.unmerge()
    if lora.disable_adapters or lora.merged:
        return []
    names = [name for name in lora.active_adapters if name in lora.lora_A and lora.scaling[name]]
    return [Term(lora.lora_A[name].weight, lora.lora_B[name].weight, lora.scaling[name]) for name in names]


class AdapterWatch:
    """Tells whether a module's LoRAs have changed since they were sent to the devices."""

    def __init__(self) -> None:
        self._stamp: Hashable = ()
        self._sent: object = None
        """Keeps the tensors alive, so that no others get their addresses."""

    def send_if_changed(self, terms: Mapping[str, list[Term]], send: Any) -> None:
        stamp = tuple((name, *map(_stamp_of, each)) for name, each in terms.items())
        if stamp != self._stamp:
            from meta_backend.runtime.adapter_weights import LowRank  # a pipeline with served encoders needs no ggml

            views = {
                name: [LowRank(view_of(name, down), view_of(name, up), scale) for down, up, scale in each]
                for name, each in terms.items()
            }
            send(views)
            self._stamp = stamp
            self._sent = [(term.down.detach(), term.up.detach()) for each in terms.values() for term in each]


def _stamp_of(term: Term) -> Hashable:
    """diffusers multiplies and divides the scale around each call, which changes its last digits."""
    return f"{term.scale:.9g}", *((each.data_ptr(), version_of(each)) for each in (term.down, term.up))
