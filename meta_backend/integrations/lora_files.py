"""Finds a LoRA's file, and refuses one for another model before any weights load."""

import re
from pathlib import Path
from typing import Any

from diffusers.utils import convert_unet_state_dict_to_peft
from safetensors.torch import load_file

from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.model_source import Source, locate, open_file
from meta_backend.io.hub.folder import Folder

_USUAL_NAME = "pytorch_lora_weights.safetensors"
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])\.weight")


def lora_folder(source: Source) -> Folder:
    return locate(source, (_USUAL_NAME,))[0]


def lora_path(source: Source, download: bool) -> Path:
    folder, name = locate(source, (_USUAL_NAME,), cached_only=not download)
    if (path := folder.get(name or _USUAL_NAME)) is None:
        raise ModelFileError(f"{source} has no {_USUAL_NAME}; name the LoRA's file itself")
    if signature.identify(path) == signature.GGUF:
        raise ModelFileError(f"{source} is a GGUF file, but a LoRA must be a safetensors file")
    open_file(folder, path.name)  # refuses a damaged file, and a pickle
    return path


def check_lora(pipeline: Any, denoiser: str, path: Path) -> None:
    """Only the shapes of the pipeline's denoiser are read."""
    name = type(pipeline).__name__
    if not hasattr(pipeline, "load_lora_weights"):
        raise InputError(f"{name} takes no LoRA; leave out {path.name}")
    module, problem = getattr(pipeline, denoiser), f"{path} is not a LoRA for this {name}"
    try:
        converted = type(pipeline).lora_state_dict(load_file(path), unet_config=module.config)
    except Exception as error:  # diffusers' converters fail in many ways on names that they do not know
        raise InputError(f"{problem}: {str(error)[:200]}") from None
    tensors = converted[0] if isinstance(converted, tuple) else converted
    if not any("lora_A" in key for key in tensors):
        tensors = convert_unet_state_dict_to_peft(tensors)
    factors = {key: match for key in tensors if (match := _FACTOR.fullmatch(key))}
    if not factors and not any("lora" in key for key in tensors):
        raise InputError(f"{problem}: it has no low-rank factors for it")

    layers = dict(module.named_modules())
    for key, match in factors.items():
        part, _, layer = match["layer"].partition(".")
        if part.startswith("text_encoder") and getattr(pipeline, part, None) is not None:
            continue
        weight = getattr(layers.get(layer), "weight", None) if part == denoiser else None
        if weight is None:
            raise InputError(f"{problem}: it changes {match['layer']}, which the model lacks")
        axis = 1 if match["side"] == "A" else 0
        if tensors[key].shape[axis : axis + 1] != weight.shape[axis : axis + 1]:
            shapes = f"{tuple(tensors[key].shape)} does not fit the layer's {tuple(weight.shape)}"
            raise InputError(f"{problem}: in {key}, {shapes}")
