"""Piper voices: an ONNX file, of which only the weights are used, and the JSON beside it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import AliasPath, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from meta_backend.errors import ModelFileError
from meta_backend.formats import signature
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.lazy_tensor import ArrayTensor
from meta_backend.formats.model_source import Source, locate, split_revision

_VOICE_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(x_low|low|medium|high)(@.+)?")
_HUB = "rhasspy/piper-voices"
PHONEME_TABLE = "enc_p.emb.weight"


class VoiceSettings(pydantic.BaseModel):
    sample_rate: PositiveInt = Field(validation_alias=AliasPath("audio", "sample_rate"))
    language: str = Field("en-us", validation_alias=AliasPath("espeak", "voice"))
    noise_scale: NonNegativeFloat = Field(0.667, validation_alias=AliasPath("inference", "noise_scale"))
    length_scale: PositiveFloat = Field(1, validation_alias=AliasPath("inference", "length_scale"))
    noise_w: NonNegativeFloat = Field(0.8, validation_alias=AliasPath("inference", "noise_w"))
    phoneme_type: str = "espeak"
    phoneme_id_map: dict[str, Annotated[list[NonNegativeInt], Field(min_length=1)]]
    speaker_id_map: dict[str, NonNegativeInt] = {}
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
    if (document := folder.json(f"{file}.json")) is None:
        raise ModelFileError(f"{source} needs {file}.json beside it; download that too")
    try:
        settings = VoiceSettings.model_validate(document)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ModelFileError(
            f"{file}.json has a bad setting {'.'.join(map(str, fault['loc']))!r}: {fault['msg']}"
        ) from None
    checkpoint, steps = _read_onnx(folder.path / file)
    return VoiceFile(replace(checkpoint, folder=folder), steps, settings)


def _read_onnx(path: Path) -> tuple[Checkpoint, dict[str, int]]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.ModelProto.FromString(path.read_bytes()).graph
        floats = [t for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT and not t.external_data]
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in floats}
    except (DecodeError, ValueError) as error:
        raise ModelFileError(f"{path} is truncated or damaged ({error}); download it again") from None

    # The exporter renames a weight when it folds an op into it, and stores equal weights once.
    named, steps = dict(arrays), {}
    for node in graph.node:
        first, second, third = [*node.input, "", "", ""][:3]
        if node.op_type == "Identity" and first in named and node.output:
            named[node.output[0]] = named[first]
        elif node.op_type == "Gather" and first in named and second in ("input", "sid"):
            named[PHONEME_TABLE if second == "input" else "emb_g.weight"] = named[first]
        elif node.op_type == "Exp" and first in named and named[first].shape == (2, 1):
            named["dp.flows.0.logs"] = np.negative(named[first])
        elif node.op_type in ("Conv", "ConvTranspose") and second in named:
            name = third.removesuffix("bias") + "weight" if third else second
            named[name], steps[name] = named[second], _first(node, "dilations" if node.op_type == "Conv" else "strides")
    if PHONEME_TABLE not in named:
        raise ModelFileError(f"{path} is not a Piper voice: it looks up no phonemes. No other ONNX model is supported")
    tensors = {name: ArrayTensor.copy_of(name, array) for name, array in named.items() if "::" not in name}
    return Checkpoint(str(path), tensors=dict(tensors)), steps


def _first(node: Any, attribute: str) -> int:
    return max(1, next((int(each.ints[0]) for each in node.attribute if each.name == attribute and each.ints), 1))
