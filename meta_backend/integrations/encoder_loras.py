"""LoRAs on a sharded text encoder: peft puts them on stand-ins for its linear layers, and the devices apply them."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from meta_backend.integrations.lora_layers import AdapterWatch, active_terms, layers_of
from meta_backend.integrations.stand_ins import StandIn

if TYPE_CHECKING:
    from meta_backend.tasks.text_encoder import TextEncoder


class EncoderLoras:
    """The copies of a sharded encoder share it, and each call first gives the devices the LoRAs of its own copy."""

    def __init__(self, encoder: "TextEncoder", is_the_users: bool) -> None:
        self.encoder, self._is_the_users = encoder, is_the_users
        self._stored = encoder._spec.architecture.weights
        layers = encoder._spec.architecture.linear_layers()
        self._weight_names = {f"{name}.weight": weight for name, weight in layers.items()}
        self._lock = threading.Lock()
        self._adapters = AdapterWatch()
        self._fused: Mapping[str, StandIn] = {}

    def add_layers(self, root: torch.nn.Module, like: torch.Tensor) -> None:
        """Give `root` the linear layers, under transformers' names."""
        for name, weight in self._weight_names.items():
            *path, own_name, _ = name.split(".")
            parent = root
            for step in path:
                if step not in dict(parent.named_children()):
                    parent.add_module(step, torch.nn.Module())
                parent = parent.get_submodule(step)
            stand_in = StandIn.of(self._stored[weight], like.dtype, like.device)
            layer = torch.nn.Linear(*reversed(stand_in.shape), bias=False, device="meta")
            layer.weight = torch.nn.Parameter(stand_in, requires_grad=False)
            parent.add_module(own_name, layer)

    def fused_in(self, root: torch.nn.Module) -> dict[str, StandIn]:
        """The weights that have been changed since they were read, by transformers' names."""
        weights: dict[str, Any] = {
            f"{name}.weight": getattr(module, "weight", None) for name, module, _ in layers_of(root)
        }
        return {
            name: StandIn.of(weights[name].source, weights[name].dtype)
            for name, own in self._weight_names.items()
            if weights[name].source is not self._stored[own]
        }

    @contextlib.contextmanager
    def applied(self, root: torch.nn.Module) -> Iterator["TextEncoder"]:
        with self._lock:
            terms = {self._weight_names[name]: each for name, each in active_terms(list(layers_of(root))).items()}
            fused = self.fused_in(root)
            # An encoder from `load` must go on giving its owner the results that it did.
            if _sources(fused) != _sources(self._fused) or (terms and self._is_the_users):
                changes = {self._weight_names[name]: each.weight(name) for name, each in fused.items()}
                self.encoder, self._fused = self.encoder._loaded_again(changes), fused
                self._is_the_users, self._adapters = False, AdapterWatch()
            self._adapters.send_if_changed(terms, self.encoder._model.set_adapters)
            yield self.encoder


def _sources(weights: Mapping[str, StandIn]) -> dict[str, Any]:
    return {name: id(each.source) for name, each in weights.items()}
