"""Tells which kind of model a source holds. Importing this does not import Ray."""

from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.model_source import Source, open_checkpoint
from meta_backend.formats.piper_voice import is_voice, read_voice
from meta_backend.models import codec_names
from meta_backend.models.recognition import check_declared
from meta_backend.tasks.codec_recipe import CodecRecipe
from meta_backend.tasks.voice_recipe import VoiceRecipe


def _accept(checkpoint: Checkpoint) -> None:
    if not codec_names.is_codec(checkpoint):
        check_declared(checkpoint)


def open_model(
    model: Source, component: str | None, headers_only: bool = False
) -> Checkpoint | VoiceRecipe | CodecRecipe:
    """An audio model's recipe, or else the checkpoint in which to look for a text encoder."""
    if is_voice(model):
        return VoiceRecipe(read_voice(model))
    checkpoint = open_checkpoint(model, component, _accept, headers_only)
    return CodecRecipe(checkpoint) if codec_names.is_codec(checkpoint) else checkpoint
