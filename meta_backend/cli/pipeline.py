"""The diffusers pipeline that a command's flags ask for. Only `open_pipeline` imports torch."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from meta_backend.errors import InputError, ModelFileError
from meta_backend.integrations.image_request import Lora
from meta_backend.integrations.pipeline_folder import PipelineFolder
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX
from meta_backend.io.checkpoints.model_source import locate
from meta_backend.io.checkpoints.piper_voice import is_voice
from meta_backend.io.hub.folder import Folder

if TYPE_CHECKING:
    from meta_backend.integrations.pipeline_files import PipelineFiles

_PIPELINE_FLAGS = (
    "pipeline",
    "denoiser",
    "text_encoder",
    "vae",
    "lora",
    "size",
    "frames",
    "steps",
    "guidance",
    "count",
)
_ENCODER_FLAGS = ("component", "layers", "tokens", "batch", "config")
_MARKERS = (CONFIG, PIPELINE_INDEX)


def pipeline_flag(arguments: argparse.Namespace) -> str | None:
    """The first flag given that only a whole pipeline takes. Raises InputError if another is only for an encoder."""
    flag = _first_given(arguments, _PIPELINE_FLAGS)
    if flag and (other := _first_given(arguments, _ENCODER_FLAGS)):
        raise InputError(f"{flag} is for a whole pipeline, so it does not go with {other}; leave one out")
    return flag


def means_pipeline(arguments: argparse.Namespace, model: str) -> bool:
    """Whether `plan` or `fetch` is to take all of `model`. A pipeline with one text encoder stands for that encoder."""
    if pipeline_flag(arguments):
        return True
    if _first_given(arguments, _ENCODER_FLAGS) or not _is_pipeline(model):
        return False
    folder = PipelineFolder(model)
    if folder.denoiser and len(folder.encoders) == 1:
        print(f"note: this is only the text encoder of {model}; add --pipeline for all of it", file=sys.stderr)
        return False
    return folder.denoiser is not None


def open_pipeline(arguments: argparse.Namespace, model: str, download: bool = True) -> "PipelineFiles":
    PipelineFolder(model)  # a wrong name is refused before the slow imports
    # Their logs speak of arguments that a command's user never sees, and what matters is checked here.
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from meta_backend.integrations.pipeline_files import PipelineFiles
    except ImportError as error:
        raise InputError(str(error)) from None
    loras = [Lora(*each) for each in getattr(arguments, "lora", None) or ()]
    return PipelineFiles(model, arguments.denoiser, arguments.text_encoder or (), arguments.vae, loras, download)


def _first_given(arguments: argparse.Namespace, names: tuple[str, ...]) -> str | None:
    values = {name: getattr(arguments, name, None) for name in names}
    given = [name for name, value in values.items() if value is not None and value is not False]
    return f"--{given[0].replace('_', '-')}" if given else None


def _is_pipeline(model: str) -> bool:
    """Of a model that is cached and is no pipeline, the hub is asked nothing."""
    if is_voice(model) or model.partition("@")[0].endswith((".gguf", ".safetensors", ".sft")):
        return False
    try:
        folder, file = locate(model, _MARKERS, cached_only=True)
    except ModelFileError:
        folder, file = locate(model, _MARKERS)
    config = Folder(folder.path).json(CONFIG) or {}
    return not file and "model_type" not in config and folder.get(PIPELINE_INDEX) is not None
