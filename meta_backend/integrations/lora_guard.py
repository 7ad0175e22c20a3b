"""Refuses a LoRA before any of it is applied, if it is for another model or for an encoder that cannot take it."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_peft, convert_unet_state_dict_to_peft

from meta_backend.compat.diffusers import LoraCheck, lora_parts
from meta_backend.errors import InputError
from meta_backend.integrations.lora_layers import layers_of
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.integrations.torch_encoder import ADAPTER_ADVICE, ShardedEncoder, sharded_encoders

# As diffusers, kohya-ss and ComfyUI name them.
_ENCODER_KEY = re.compile(r"(?:text_encoder(?:_(\d))?\.|(?:lora_)?te(\d)?[_.]|text_encoders\.)")
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
_ADVICE = "give a LoRA that was trained for this model"


def lora_check_for(pipeline: Any) -> LoraCheck | None:
    """A pipeline without a sharded part needs none."""
    encoders = sharded_encoders(pipeline)
    parts = {name: part for name, part in lora_parts(pipeline).items() if _has_stand_ins(part)}
    if not encoders and not parts:
        return None
    closed = {name: each for name, each in encoders.items() if name not in parts}
    has_denoiser = not parts.keys() <= encoders.keys()
    return LoraCheck(
        as_stored=lambda tensors: _check_encoder_keys(encoders, closed, tensors),
        as_converted=lambda tensors: _check_fit(pipeline, parts, has_denoiser, tensors),
    )


def _has_stand_ins(part: torch.nn.Module | None) -> bool:
    return part is not None and any(isinstance(each, StandIn) for each in part.parameters())


def _check_encoder_keys(
    sharded: Mapping[str, ShardedEncoder], closed: Mapping[str, ShardedEncoder], keys: Iterable[str]
) -> None:
    t5 = next((name for name, part in sharded.items() if part.card.architecture == "T5"), None)
    for key in keys:
        if match := _ENCODER_KEY.match(key):
            number = match[1] or match[2] or ("2" if "clip_g" in key else "1")
            numbered = "text_encoder" if number == "1" else f"text_encoder_{number}"
            # T5's number depends on the tool.
            target = t5 if re.search(r"encoder[._]block[._]", key) else numbered
            if target in closed:
                raise InputError(
                    f"this LoRA changes {target} ({key!r}), which is sharded, and takes none: it is on a server, or "
                    f"diffusers loads no LoRAs into it; {ADAPTER_ADVICE}"
                )


def _check_fit(
    pipeline: Any, parts: Mapping[str, Any], has_denoiser: bool, tensors: Mapping[str, Any]
) -> dict[str, Any]:
    known = lora_parts(pipeline).keys() | pipeline.components.keys()
    if has_denoiser and (stray := next((key for key in tensors if key.partition(".")[0] not in known), None)):
        raise InputError(f"this LoRA has {stray!r}, which is for no part of {type(pipeline).__name__}; {_ADVICE}")
    tensors = {_nested(key, parts): tensor for key, tensor in tensors.items()}
    for name, part in parts.items():
        own = {key.removeprefix(f"{name}."): each for key, each in tensors.items() if key.startswith(f"{name}.")}
        if own:
            _check_layers(name, part, _in_pefts_names(part, own))
    return tensors


def _nested(key: str, parts: Mapping[str, Any]) -> str:
    """A sharded CLIP has its layers under `text_model`, which the newer classes of transformers leave out."""
    name, _, rest = key.partition(".")
    is_flat = isinstance(parts.get(name), ShardedEncoder) and rest.startswith("encoder.layers.")
    return f"{name}.text_model.{rest}" if is_flat else key


def _in_pefts_names(part: Any, tensors: dict[str, Any]) -> Mapping[str, Any]:
    if isinstance(part, ShardedEncoder):
        return convert_state_dict_to_peft(convert_state_dict_to_diffusers(tensors))
    return tensors if "lora_A" in next(iter(tensors)) else convert_unet_state_dict_to_peft(tensors)


def _check_layers(part_name: str, part: torch.nn.Module, tensors: Mapping[str, Any]) -> None:
    weights = {name: getattr(module, "weight", None) for name, module, _ in layers_of(part)}
    for key, tensor in tensors.items():
        if not (match := _FACTOR.fullmatch(key)):
            continue
        layer, dim = match[1], 1 if match[2] == "A" else 0
        if (weight := weights.get(layer)) is None:
            raise InputError(f"this LoRA changes {layer}, which {part_name} does not have; {_ADVICE}")
        # A control LoRA widens the layer that takes the latents.
        if tensor.shape[dim] != weight.shape[dim] and (layer, dim) != ("x_embedder", 1):
            side = "inputs" if dim else "outputs"
            raise InputError(
                f"this LoRA gives {layer} of {part_name} {tensor.shape[dim]} {side}, but that has {weight.shape[dim]}; "
                f"{_ADVICE}"
            )
