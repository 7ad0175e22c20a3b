"""Saves a pipeline that has sharded encoders, with transformers' own encoders in their places.

diffusers would leave a sharded encoder out, and strike it from model_index.json: the folder would no longer load.
"""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import transformers
from accelerate import init_empty_weights
from diffusers import DiffusionPipeline

from meta_backend.compat.torch import module_that_saves_nothing
from meta_backend.errors import InputError
from meta_backend.integrations.torch_encoder import ModuleWeights, ShardedEncoder, sharded_encoders

_VARIANTS = (None, "bf16", "fp16")


def unsharded(pipeline: Any, target: Path) -> Any:
    """The pipeline, or a copy of it that diffusers can save. Nothing is written until every encoder has been found."""
    sharded = sharded_encoders(pipeline)
    if not sharded:
        return pipeline
    result = copy.copy(pipeline)
    result.register_modules(**{name: _module_to_save(name, encoder, target) for name, encoder in sharded.items()})
    return result


def _module_to_save(name: str, encoder: ShardedEncoder, target: Path) -> Any:
    origin = encoder.origin
    if origin.weights:
        return _with_fused(_rebuilt(origin.weights), encoder)
    kind = _stored_class(origin.pipeline_files, origin.name)
    if kind is None:
        raise InputError(
            f"{name} is sharded from a file or a server, and its pipeline has no encoder of its own to save, so "
            f"nothing was written; save before shard_pipeline, or set pipe.{name} = None to save the other parts"
        )
    assert origin.pipeline_files
    if origin.is_replacement:
        warnings.warn(
            f"{name} is saved as it is in {origin.pipeline_files}, not as its sharded replacement; give that to "
            "shard_pipeline again after loading",
            stacklevel=1,
        )
    stored = Path(origin.pipeline_files, origin.name)
    is_own_folder = stored.exists() and (target / name).exists() and stored.samefile(target / name)
    if is_own_folder and encoder.fused_weights() and not origin.is_replacement:
        raise InputError(f"a LoRA is fused into {name}, whose files the devices are reading; save to another folder")
    if is_own_folder:
        # It keeps its entry in model_index.json, and its files are left alone: the devices may be reading them.
        return module_that_saves_nothing(kind)
    module = _loaded(kind, origin.pipeline_files, origin.name)
    return module if origin.is_replacement else _with_fused(module, encoder)


def own_encoder(encoder: ShardedEncoder) -> Any:
    """What the pipeline had before this took its place. One that a file replaced is read from the pipeline's again."""
    origin = encoder.origin
    if hasattr(encoder, "peft_config"):
        raise InputError(f"{origin.name} has LoRAs, which would be lost; call unload_lora_weights first")
    if not origin.was_loaded:
        return None
    if origin.weights:
        return _with_fused(_rebuilt(origin.weights), encoder).eval().to(encoder.device, encoder.dtype)
    if (kind := _stored_class(origin.pipeline_files, origin.name)) is None:
        raise InputError(f"the pipeline has no files of its own {origin.name}; assign one to pipe.{origin.name} first")
    return _loaded(kind, str(origin.pipeline_files), origin.name).to(encoder.device, encoder.dtype)


def _with_fused(module: Any, encoder: ShardedEncoder) -> Any:
    layers = getattr(module, "text_model", module)
    for name, tensor in encoder.fused_weights().items():
        weight = layers.get_parameter(name.removeprefix("text_model."))
        weight.data = tensor.to(weight)
    return module


def _rebuilt(weights: ModuleWeights) -> Any:
    with init_empty_weights():  # it keeps the buffers that no state_dict has
        module = weights.kind(weights.config)
    module.load_state_dict(weights.tensors, assign=True)
    module.tie_weights()
    if weights.generation_config is not None:
        module.generation_config = weights.generation_config
    return module


def _stored_class(pipeline_files: str | None, name: str) -> Any:
    """The class that the pipeline's model_index.json gives for an encoder, or None."""
    if not pipeline_files or os.path.isfile(pipeline_files):
        return None
    try:
        library, class_name = DiffusionPipeline.load_config(pipeline_files).get(name, (None, None))
    except (OSError, ValueError):
        return None
    return getattr(transformers, class_name, None) if library == "transformers" else None


def _loaded(kind: Any, pipeline_files: str, name: str) -> Any:
    failures = []
    for variant in _VARIANTS:
        try:
            return kind.from_pretrained(pipeline_files, subfolder=name, variant=variant, dtype="auto")
        except OSError as error:
            failures.append(error)
    raise InputError(
        f"cannot read {name} from {pipeline_files} to save it, so nothing was written ({failures[0]}); set "
        f"pipe.{name} = None to save the other parts"
    )
