"""The registry of the kinds of model, which tells the kind that a source holds. Importing this does not import Ray."""

from pathlib import Path

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source, open_checkpoint
from meta_backend.io.checkpoints.piper_voice import is_voice
from meta_backend.models.audio import codec_names
from meta_backend.models.text.recognition import check_declared
from meta_backend.tasks.codec_spec import CodecSpec
from meta_backend.tasks.encoder_spec import EncoderSpec
from meta_backend.tasks.model_spec import ModelFiles, ModelSpec, SpecOptions
from meta_backend.tasks.voice_spec import VoiceSpec

SPECS: tuple[type[ModelSpec], ...] = (VoiceSpec, CodecSpec, EncoderSpec)
"""They are asked in this order. The text encoder is last, because it takes whatever is left, or says why it cannot."""


def open_model(source: Source, options: SpecOptions | None = None, headers_only: bool = False) -> ModelSpec:
    """The spec of whichever kind of model `source` holds. With `headers_only`, no weights are downloaded."""

    def accept(checkpoint: Checkpoint) -> bool:
        return any(kind.claims(checkpoint) for kind in SPECS)

    files = ModelFiles(source, options or SpecOptions(), accept, headers_only)
    for kind in SPECS:
        if spec := kind.detect(files):
            return spec
    raise ModelFileError(f"{source} holds no kind of model that is supported")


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
