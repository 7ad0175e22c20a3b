"""Finds the text encoder in a checkpoint by its tensors' names."""

import dataclasses
import re
from collections.abc import Sequence

from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.models.architecture import Architecture, Naming
from meta_backend.models.clip import Clip
from meta_backend.models.gemma3 import Gemma3
from meta_backend.models.llama import Llama
from meta_backend.models.t5 import T5

# Gemma has all of Llama's names, so it comes first.
ARCHITECTURES: tuple[type[Architecture], ...] = (T5, Clip, Gemma3, Llama)
_PLAIN_WORDS = ("text_encoders", "transformer", "model", "conditioner", "embedders")
_STABLE_DIFFUSION_LABELS = {
    "conditioner.embedders.0.transformer.": "clip_l",
    "conditioner.embedders.1.model.": "clip_g",
}


def check_declared(checkpoint: Checkpoint, candidates: Sequence[type[Architecture]] = ARCHITECTURES) -> None:
    if not any(checkpoint.declared in kind.MODEL_TYPES for kind in candidates):
        supported = ", ".join(name for kind in candidates for name in kind.MODEL_TYPES)
        among = "supported" if candidates[1:] else f"with the tensors of {candidates[0].NAME}, supported"
        raise ModelFileError(
            f"{checkpoint.source} has the unsupported architecture {checkpoint.declared!r}; {among}: {supported}"
        )


def recognise(checkpoint: Checkpoint, component: str | None, layers: Sequence[int] | None) -> Architecture:
    """`component` chooses among the encoders of an all-in-one file."""
    found = _encoders(checkpoint)
    if not found:
        if "general.architecture" in checkpoint.settings:
            check_declared(checkpoint)
        raise ModelFileError(
            f"{checkpoint.source} holds no text encoder that is known here "
            f"({', '.join(kind.NAME for kind in ARCHITECTURES)}); its tensors include {sorted(checkpoint.names())[:3]}"
        )
    labels = {_label(prefix): prefix for prefix in found}
    is_folder = not checkpoint.is_loose_file and "model_type" in checkpoint.settings
    if component not in labels and (len(found) > 1 or (component and not is_folder)):
        choices = ", ".join(filter(None, labels)) or "it has only one, so leave that out"
        raise InputError(f"choose an encoder of {checkpoint.source} with component= (--component): {choices}")
    prefix = labels.get(component or "", next(iter(found)))
    kind, naming = found[prefix]

    if is_folder or (naming.is_llama_cpp and checkpoint.declared):
        check_declared(checkpoint, [kind])
    elif checkpoint.declared not in kind.MODEL_TYPES or len(found) > 1:  # the settings are about something else
        kept = {key: value for key, value in checkpoint.settings.items() if key.startswith("tokenizer.")}
        checkpoint = dataclasses.replace(checkpoint, settings=kept)
    return kind(checkpoint.within(prefix), naming, layers)


def _encoders(checkpoint: Checkpoint) -> dict[str, tuple[type[Architecture], Naming]]:
    """By what their names start with."""
    found: dict[str, tuple[type[Architecture], Naming]] = {}
    names = checkpoint.names()
    for kind in ARCHITECTURES:
        for naming in kind.NAMINGS:
            marker = re.compile(rf"(?<![^.]){naming.marker}")
            for match in filter(None, map(marker.search, names)):
                found.setdefault(match.string[: match.start()], (kind, naming))
    return {prefix: encoder for prefix, encoder in found.items() if "diffusion_model" not in prefix}


def _label(prefix: str) -> str:
    words = [word for word in prefix.split(".") if word and word not in _PLAIN_WORDS]
    return _STABLE_DIFFUSION_LABELS.get(prefix, ".".join(words))
