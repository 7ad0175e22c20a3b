"""Piper voices: an ONNX file, of which only the weights are used, and the JSON beside it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AliasPath, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source, locate, split_revision
from meta_backend.io.checkpoints.piper_onnx import read_onnx
from meta_backend.io.checkpoints.settings import Settings, read_settings

_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)(@.+)?")
_HUB = "rhasspy/piper-voices"


class VoiceSettings(Settings):
    """A voice's .onnx.json."""

    # Piper needs hop_length only to time phonemes, and never reads the others when it speaks.
    HARMLESS = ("audio.quality", "dataset", "hop_length", "language", "num_symbols", "piper_version")

    sample_rate: PositiveInt = Field(validation_alias=AliasPath("audio", "sample_rate"))
    language: str = Field("en-us", validation_alias=AliasPath("espeak", "voice"))
    noise_scale: NonNegativeFloat = Field(0.667, validation_alias=AliasPath("inference", "noise_scale"))
    length_scale: PositiveFloat = Field(1, validation_alias=AliasPath("inference", "length_scale"))
    noise_w: NonNegativeFloat = Field(0.8, validation_alias=AliasPath("inference", "noise_w"))
    phoneme_type: str = "espeak"
    phoneme_id_map: dict[str, Annotated[list[NonNegativeInt], Field(min_length=1)]]
    num_speakers: NonNegativeInt | None = None
    speaker_id_map: dict[str, NonNegativeInt] = Field(default={})
    default_speaker_id: NonNegativeInt = 0
    vowel_clusters: list[list[str] | str] | None = None
    """Runs of espeak-ng's phonemes that the voice takes as one, such as a diphthong."""


@dataclass(frozen=True)
class VoiceFile:
    checkpoint: Checkpoint
    """Under the names that the weights had in PyTorch."""
    steps: Mapping[str, int]
    """The dilation of each convolution, or the stride if it is transposed."""
    settings: VoiceSettings


def is_voice(source: Source) -> bool:
    if isinstance(source, str | Path) and Path(source).expanduser().is_file():
        return signature.identify(Path(source).expanduser()) == signature.ONNX
    return split_revision(str(source))[0].endswith(".onnx") or bool(_VOICE_NAME.fullmatch(str(source)))


def read_voice(source: Source) -> VoiceFile:
    if (name := _VOICE_NAME.fullmatch(str(source))) and not Path(source).exists():
        source = f"{_HUB}/{name[2]}/{name[1]}/{name[3]}/{name[4]}/{name[1]}-{name[3]}-{name[4]}.onnx{name[5] or ''}"
    folder, file = locate(source, ("config.json",))
    if file is None or (kind := signature.identify(folder.path / file)) != signature.ONNX:
        found = "a folder" if file is None else kind
        raise ModelFileError(
            f"{source} is {found}; give a Piper voice's .onnx file, or its name, such as en_US-john-medium"
        )
    # The weights come first, because they tell whether this is a voice at all.
    checkpoint, steps = read_onnx(folder.path / file)
    if (document := folder.json(f"{file}.json")) is None:
        raise ModelFileError(f"{source} needs {file}.json beside it; download that too")
    # Most voices have an empty phoneme_map. piper-tts applies none, so one with entries is reported as not used.
    if not document.get("phoneme_map"):
        document.pop("phoneme_map", None)
    settings = read_settings(VoiceSettings, document, f"{file}.json")
    return VoiceFile(replace(checkpoint, folder=folder), steps, settings)
