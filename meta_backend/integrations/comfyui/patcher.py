"""The ModelPatcher of a model on a mesh. It carries out what nodes add to the model, or refuses it by their names."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import comfy.lora
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from comfy.weight_adapter import LoRAAdapter
from comfy_execution.utils import get_executing_context
from server import PromptServer

from meta_backend.compat.torch_export import HOST
from meta_backend.errors import InputError
from meta_backend.integrations.comfyui import loras, options
from meta_backend.integrations.comfyui.sharded_module import sharded_modules
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.runtime.adapter_weights import LowRank

_APPLIED = "meta-backend"


@dataclass
class _Applied:
    """Which patches a model has now. All the patchers of that model share it."""

    uuid: object = None
    originals: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights that merged ones have replaced."""


class MeshPatcher(ModelPatcher):
    """To ComfyUI the model takes no memory. Unloading it frees the devices."""

    node: str | None = None
    """The node that made this clone."""

    @classmethod
    def instead_of(cls, stock: Any) -> Self:
        patcher = cls(stock.model, stock.load_device, stock.offload_device)
        patcher.parent = stock  # ComfyUI may list that one as loaded
        patcher.set_attachments(_APPLIED, _Applied())
        return patcher

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        clone = super().clone(*args, **kwargs)
        clone.node = _running_node()
        return clone

    def model_size(self) -> int:
        return 0

    def load(
        self,
        device_to: Any = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        """The devices load the weights at their first call."""
        self._refuse_changes_to_code()
        applied = self.get_attachment(_APPLIED)
        if applied.uuid != self.patches_uuid:
            applied.uuid = None
            self._apply_patches(applied)
            applied.uuid = self.patches_uuid
        self.model.to(device_to)
        self.model.device = device_to
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)

    def detach(self, unpatch_all: bool = True) -> Any:
        """Without `unpatch_all`, a clone is about to take over."""
        if unpatch_all:
            for module in sharded_modules(self.model).values():
                module.sleep()
        return super().detach(unpatch_all)

    def patch_weight_to_device(
        self, key: str, device_to: Any = None, *args: Any, return_weight: bool = False, **kwargs: Any
    ) -> Any:
        """ComfyUI asks for a patched weight when it saves a model."""
        return self._merged(key).to(device_to) if return_weight else None

    def inject_model(self) -> None:
        """`load` refuses injections. ComfyUI would still make them after that, and leave them in the shared model."""

    def add_hook_patches(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            "a node such as Create Hook LoRA changes weights between steps, which the mesh cannot follow; use Load "
            "LoRA, or ComfyUI's own loader"
        )

    def _refuse_changes_to_code(self) -> None:
        prefixes = tuple(sharded_modules(self.model))
        kinds: dict[str, Callable[[Any], object]] = {
            "replaces a part of the model": lambda each: [
                k for k in each.object_patches if f"{k}.".startswith(prefixes)
            ],
            "wraps the model's weights": lambda each: each.weight_wrapper_patches,
            "injects code into the model": lambda each: each.injections,
        }
        for deed, is_done in kinds.items():
            if is_done(self):
                _refuse(_first_node_with(self, is_done) or "a node", deed)

    def _apply_patches(self, applied: _Applied) -> None:
        """Plain LoRAs run beside the weights. ComfyUI's own arithmetic merges every other patch into its weight."""
        modules, state = sharded_modules(self.model), self.model.state_dict(keep_vars=True)
        while applied.originals:
            key, original = applied.originals.popitem()
            state[key].data = original
        adapters: dict[str, dict[str, list[LowRank]]] = defaultdict(dict)
        for key in self.patches:
            prefix = next((prefix for prefix in modules if key.startswith(prefix)), None)
            if prefix is not None and (terms := self._side_terms(key)):
                adapters[prefix][key.removeprefix(prefix)] = terms
            else:
                merged = self._merged(key)
                applied.originals[key] = state[key].data
                state[key].data = merged
        for prefix, module in modules.items():
            module.set_adapters(adapters[prefix])

    def _side_terms(self, key: str) -> list[LowRank] | None:
        """None unless every patch of that weight is a plain LoRA."""
        path, _, kind = key.rpartition(".")
        layer, terms = self.model.get_submodule(path), []
        if kind != "weight" or not loras.takes_side_terms(layer):
            return None
        for strength, adapter, strength_model, window, function in self.patches[key]:
            if type(adapter) is not LoRAAdapter or strength_model != 1 or function is not None:
                return None
            up, down, alpha, *extras = adapter.weights
            if any(each is not None for each in extras):  # a middle factor, DoRA's scale, or a new shape
                return None
            scale = strength * (1 if alpha is None else alpha / len(down))
            if not (term := loras.side_term(layer.weight.shape, up, down, scale, window)):
                node = _first_node_with(self, functools.partial(_has_adapter, key, adapter))
                raise InputError(
                    f"the LoRA of {node or 'a node'} does not fit {key}, which is {tuple(layer.weight.shape)}; it is "
                    "for another model"
                )
            terms.append(term)
        return terms

    def _merged(self, key: str) -> torch.Tensor:
        path, _, kind = key.rpartition(".")
        weight = self.get_attachment(_APPLIED).originals.get(key, getattr(self.model.get_submodule(path), kind))
        real = weight.real() if isinstance(weight, StandIn) else weight
        return comfy.lora.calculate_weight(self.patches.get(key, []), real.to(HOST, torch.float32, copy=True), key)


def refuse_patches(transformer_options: dict[str, Any], patcher: Any) -> None:
    """Raise InputError if a denoiser's call has any. `patcher` is the one that is being sampled."""
    patches = options.patches_in(transformer_options)
    for patch in patches:
        if node := _first_node_with(patcher, functools.partial(_has_code, patch.code)):
            _refuse_patch(node, patch)
    # Some nodes add their patch only for one call, from a function that the sampler runs. No patcher has that one.
    if patches:
        _refuse_patch(patches[0].author, patches[0])


def _refuse_patch(node: str, patch: options.Patch) -> NoReturn:
    _refuse(node, f"runs code of its own inside the model ({patch.option})")


def _has_code(code: object, patcher: Any) -> bool:
    return any(each is code for each in options.objects_in([patcher.model_options, patcher.wrappers]))


def _has_adapter(key: str, adapter: object, patcher: Any) -> bool:
    return any(patch[1] is adapter for patch in patcher.patches.get(key, ()))


def _first_node_with(patcher: Any, is_found: Callable[[Any], object]) -> str | None:
    """A node clones the model that it is given, and then changes the clone."""
    node = None
    while isinstance(patcher, MeshPatcher) and is_found(patcher):
        node, patcher = patcher.node, patcher.parent
    return node


def _refuse(node: str, deed: str) -> NoReturn:
    raise InputError(f"{node} {deed}, which a mesh cannot carry out; remove that node, or use ComfyUI's own loader")


def _running_node() -> str | None:
    """Such as "FreeU_V2 (node 12)"."""
    if not (context := get_executing_context()):
        return None
    running, _ = PromptServer.instance.prompt_queue.get_current_queue()
    for _, prompt_id, prompt, *_ in running:
        if prompt_id == context.prompt_id and context.node_id in prompt:
            return f"{prompt[context.node_id]['class_type']} (node {context.node_id})"
    return f"node {context.node_id}"
