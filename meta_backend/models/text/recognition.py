"""Finds the text encoder in a checkpoint by its tensors' names."""

import dataclasses
import glob
import re
import warnings
from collections.abc import Sequence

from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.settings import matches, named
from meta_backend.io.tokenizers.tokenizer_source import TOKENIZER_TENSORS
from meta_backend.models.text.architecture import Architecture, Naming
from meta_backend.models.text.bert import Bert
from meta_backend.models.text.clip import Clip
from meta_backend.models.text.encoder_settings import text_document, text_model_type
from meta_backend.models.text.gemma3 import Gemma3
from meta_backend.models.text.llama import Llama
from meta_backend.models.text.t5 import T5

# Gemma has all of Llama's names, so it comes first.
ARCHITECTURES: tuple[type[Architecture], ...] = (T5, Clip, Gemma3, Llama, Bert)
_PLAIN_WORDS = ("text_encoders", "transformer", "model", "conditioner", "embedders")
_STABLE_DIFFUSION_LABELS = {
    "conditioner.embedders.0.transformer.": "clip_l",
    "conditioner.embedders.1.model.": "clip_g",
}

# transformers nests a text model under these names, and puts its heads and its vision tower beside it.
_WRAPPERS = re.compile(r"((?<![^.])(model|transformer|language_model|text_model|bert|roberta)\.)*")
# Tensors that cannot change a hidden state, by their names within the wrappers.
_HEADS = ("*_head.*", "output.*", "score.*", "classifier.*", "cls.*", "qa_outputs.*", "mtp.*", "logit_*")
_PROJECTIONS = ("text_projection", "custom_text_proj.*", "text_embedding_projection.*")
_OTHER_HALVES = ("decoder.*", "dec.*", "visual*", "vision_*", "multi_modal_projector.*", "image_newline", "v.*", "mm.*")
_PIPELINE_PARTS = ("diffusion_model.*", "vae.*", "first_stage_model.*")
_HARMLESS = (*_HEADS, *_PROJECTIONS, *_OTHER_HALVES, *TOKENIZER_TENSORS, *_PIPELINE_PARTS)


def check_declared(checkpoint: Checkpoint, candidates: Sequence[type[Architecture]] = ARCHITECTURES) -> None:
    """Refuse a checkpoint whose settings name an architecture that is not among `candidates`."""
    _check_type(checkpoint, checkpoint.declared, candidates)
    _check_type(checkpoint, text_model_type(checkpoint), candidates)


def _check_type(checkpoint: Checkpoint, model_type: str | None, candidates: Sequence[type[Architecture]]) -> None:
    supported = [name for kind in candidates for name in kind.MODEL_TYPES]
    if model_type not in supported:
        among = "supported" if candidates[1:] else f"with the tensors of {candidates[0].NAME}, supported"
        raise ModelFileError(
            f"{checkpoint.source} has the unsupported architecture {model_type!r} in {_type_key(checkpoint)!r}; "
            f"{among}: {', '.join(supported)}"
        )


def _type_key(checkpoint: Checkpoint) -> str:
    return "general.architecture" if checkpoint.is_gguf else "model_type"


def recognise(checkpoint: Checkpoint, component: str | None, layers: Sequence[int] | None) -> Architecture:
    """`component` chooses among the encoders of an all-in-one file."""
    found = _encoders(checkpoint)
    if not found:
        if checkpoint.declared:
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

    encoder = checkpoint.within(prefix)
    if is_folder or (naming.is_llama_cpp and checkpoint.declared):
        _check_settings_fit(encoder, kind, naming)
    elif len(found) > 1 or not _settings_count(encoder, kind, naming):
        kept = {key: value for key, value in checkpoint.settings.items() if key.startswith("tokenizer.")}
        encoder = dataclasses.replace(encoder, settings=kept)
    architecture = kind(encoder, naming, layers)
    _refuse_unused(architecture, [other for other in found if other != prefix])
    _warn_of_task_head(architecture)
    return architecture


def _check_settings_fit(encoder: Checkpoint, kind: type[Architecture], naming: Naming) -> None:
    """For settings that certainly belong to these tensors."""
    check_declared(encoder, [kind])
    if evidence := kind.contradiction(encoder, naming):
        raise ModelFileError(
            f"{encoder.source} is mislabelled: its {_type_key(encoder)!r} is {encoder.declared!r}, but it {evidence}; "
            "give it the settings of its own model"
        )


def _settings_count(encoder: Checkpoint, kind: type[Architecture], naming: Naming) -> bool:
    """Whether the settings that lie beside a loose file are its own, and not those of another model."""
    model_type = text_model_type(encoder)
    if model_type in kind.MODEL_TYPES:
        return not kind.contradiction(encoder, naming)
    is_supported = any(model_type in other.MODEL_TYPES for other in ARCHITECTURES)
    if model_type and not is_supported and _has_declared_sizes(encoder, naming):
        _check_type(encoder, model_type, [kind])  # many architectures have Llama's names, and compute something else
    return False


def _has_declared_sizes(encoder: Checkpoint, naming: Naming) -> bool:
    document = text_document(encoder)
    table = encoder.tensors.get(f"{encoder.prefix}{naming.names['tokens']}.weight")
    return table is not None and table.type.shape == (document.get("vocab_size"), document.get("hidden_size"))


def _refuse_unused(architecture: Architecture, other_encoders: Sequence[str]) -> None:
    """Each tensor of the encoder's model must be used or harmless. An all-in-one file holds other models too."""
    encoder = architecture.checkpoint
    model = re.sub(_WRAPPERS.pattern + "$", "", encoder.prefix)
    others = tuple(other for other in other_encoders if not encoder.prefix.startswith(other))

    def is_harmless(name: str) -> bool:
        if not name.startswith(model) or name.startswith(others):
            return True
        inner = name.removeprefix(model)
        wrappers = _WRAPPERS.match(inner)
        return matches(inner[wrappers.end() :] if wrappers else inner, _HARMLESS)

    spare = [glob.escape(encoder.prefix) + pattern for pattern in architecture.spare_tensors()]
    encoder.used.update(filter(is_harmless, (*encoder.tensors, *encoder.unsupported)))
    encoder.refuse_unused(spare)


def _warn_of_task_head(architecture: Architecture) -> None:
    """The hidden states are right without it, but whoever loads a classifier may expect its scores."""
    encoder = architecture.checkpoint
    head = [name for name in (*encoder.tensors, *encoder.unsupported) if matches(name, architecture.TASK_HEADS)]
    if head:
        warnings.warn(
            f"{encoder.source} is a classifier or a cross-encoder, and its head ({named(sorted(head))}) is not run. "
            "You get the hidden states under it, and no scores; for embeddings, use a model that was trained for them",
            stacklevel=2,
        )


def _encoders(checkpoint: Checkpoint) -> dict[str, tuple[type[Architecture], Naming]]:
    """By what their names start with."""
    found: dict[str, tuple[type[Architecture], Naming]] = {}
    names = checkpoint.names()
    for kind in ARCHITECTURES:
        for naming in kind.NAMINGS:
            marker = re.compile(rf"(?<![^.]){naming.marker}")
            for match in filter(None, map(marker.search, names)):
                found.setdefault(match.string[: match.start()], (kind, naming))
    found = {prefix: encoder for prefix, encoder in found.items() if "diffusion_model" not in prefix}
    # A file of several encoders has no settings for them, so one that needs settings is no choice there.
    return {prefix: encoder for prefix, encoder in found.items() if not encoder[0].NEEDS_SETTINGS} or found


def _label(prefix: str) -> str:
    words = [word for word in prefix.split(".") if word and word not in _PLAIN_WORDS]
    return _STABLE_DIFFUSION_LABELS.get(prefix, ".".join(words))
