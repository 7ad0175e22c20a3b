"""Tells which kind of model a source holds. Importing this does not import Ray."""

import warnings
from pathlib import Path

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.checkpoints.piper_voice import is_voice, read_voice
from meta_backend.models.audio import codec_names
from meta_backend.models.text.recognition import check_declared
from meta_backend.tasks.codec_spec import CodecSpec
from meta_backend.tasks.voice_spec import VoiceSpec


def _accept(checkpoint: Checkpoint) -> None:
    if not codec_names.is_codec(checkpoint):
        check_declared(checkpoint)


def open_encoder(model: Source, component: str | None) -> Checkpoint:
    """For a caller that needs a text encoder. An audio model is refused before it is downloaded."""

    def refuse_codec(checkpoint: Checkpoint) -> None:
        if codec_names.is_codec(checkpoint):
            raise ModelFileError(
                f"{model} is an audio codec, not a text encoder; use `meta-backend encode-audio` or `decode-audio`"
            )

    def accept(checkpoint: Checkpoint) -> None:
        refuse_codec(checkpoint)
        check_declared(checkpoint)

    if is_voice(model) and not Path(model).expanduser().exists():
        raise ModelFileError(f"{model} names a Piper voice, not a text encoder; use `meta-backend speak`")
    checkpoint = open_checkpoint(model, component, accept)
    refuse_codec(checkpoint)
    return checkpoint


def open_model(model: Source, component: str | None, headers_only: bool = False) -> Checkpoint | VoiceSpec | CodecSpec:
    """An audio model's spec, or else the checkpoint in which to look for a text encoder."""
    if is_voice(model):
        if component is not None:
            warnings.warn(f"{model} is a voice, which has no components, so {component!r} is not used", stacklevel=3)
        return VoiceSpec(read_voice(model))
    checkpoint = open_checkpoint(model, component, _accept, headers_only)
    return CodecSpec(checkpoint) if codec_names.is_codec(checkpoint) else checkpoint
