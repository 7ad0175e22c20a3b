"""Fetches what a model's replicas will read. Importing this imports neither Ray nor torch."""

import importlib.util
from typing import TYPE_CHECKING

from meta_backend.errors import InputError, MetaBackendError, ModelFileError
from meta_backend.integrations.image_request import Lora
from meta_backend.integrations.pipeline_folder import PipelineFolder, pinned_name
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX
from meta_backend.io.checkpoints.model_source import locate
from meta_backend.service.config import ModelConfig
from meta_backend.tasks.model_spec import SpecOptions
from meta_backend.tasks.registry import open_model

if TYPE_CHECKING:
    from meta_backend.integrations.pipeline_files import PipelineFiles

_MARKERS = (PIPELINE_INDEX, CONFIG, "pytorch_lora_weights.safetensors")
"""A folder on the hub that holds a pipeline, one of its parts or a LoRA has one of these."""
_PIPELINE_PACKAGES = ("accelerate", "diffusers", "torch", "transformers")


def fetch_model(model: ModelConfig) -> str:
    """Refuses a model that could not load. Returns its source, pinned to a commit if it is on the hub."""
    if model.is_pipeline:
        return open_pipeline(model).fetch()[0]
    spec = open_model(model.source, SpecOptions(**model.spec_options))
    spec.fetch_extras(model.source)
    return pinned_name(model.source, spec.folder) if spec.folder else model.source


def pin_model(model: ModelConfig) -> None:
    """Pin its hub names to commits, so that later replicas load the same weights. This never imports torch."""
    if model.is_pipeline:
        _pin_pipeline(model)
        return
    try:
        model.source = fetch_model(model)
    except (InputError, ModelFileError) as error:
        if model.component is None and _is_pipeline(model.source):
            error.add_note('to serve its pictures, add --pipeline, or kind = "pipeline" in a config')
        raise


def open_pipeline(model: ModelConfig) -> "PipelineFiles":
    """This imports torch."""
    _require_pipeline_packages(model)
    from meta_backend.integrations.pipeline_files import PipelineFiles

    encoders = [(each.component, each.source) if each.component else each.source for each in model.text_encoders]
    loras = [Lora(each.source, each.scale) for each in model.loras]
    return PipelineFiles(model.source, model.denoiser, encoders, model.vae, loras)


def _pin_pipeline(model: ModelConfig) -> None:
    """Only diffusers can tell whether the files fit together, so that is left to the replica."""
    _require_pipeline_packages(model)
    model.source = PipelineFolder(model.source).pinned
    model.denoiser = model.denoiser and _pinned(model.denoiser)
    model.vae = model.vae and _pinned(model.vae)
    for each in (*model.text_encoders, *model.loras):
        each.source = _pinned(each.source)


def _pinned(source: str) -> str:
    return pinned_name(source, locate(source, _MARKERS)[0])


def _is_pipeline(source: str) -> bool:
    try:
        PipelineFolder(source)
    except MetaBackendError:
        return False
    return True


def _require_pipeline_packages(model: ModelConfig) -> None:
    for package in _PIPELINE_PACKAGES:
        if importlib.util.find_spec(package) is None:
            raise MetaBackendError(f'{model.name} needs {package}; run `pip install "meta-backend[diffusers]"`')
