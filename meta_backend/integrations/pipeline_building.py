"""Builds diffusers' own pipeline from a folder, with no weights. No code from the folder is ever run."""

import inspect
from collections.abc import Mapping
from typing import Any

import accelerate
import diffusers
import torch
import transformers

from meta_backend.errors import MetaBackendError, ModelFileError
from meta_backend.integrations.pipeline_folder import PipelineFolder

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
LEFT_OUT = ("safety_checker", "feature_extractor", "image_encoder", "image_processor")
"""Parts that no picture needs, where the pipeline calls them optional."""


def pipeline_class(folder: PipelineFolder) -> Any:
    """Refuses a pipeline that needs a part which cannot run on a mesh."""
    kind = _named_class(folder, "diffusers", folder.class_name, "the pipeline")
    if not issubclass(kind, diffusers.DiffusionPipeline) or not folder.denoiser or "scheduler" not in folder.parts:
        raise ModelFileError(f"{folder.source} makes no pictures: it needs a transformer or a unet, and a scheduler")
    usable = {"scheduler", "vae", folder.denoiser, *folder.encoders, *folder.tokenizers}
    usable |= set(LEFT_OUT) & set(kind._optional_components)
    if others := sorted(folder.parts.keys() - usable):
        raise ModelFileError(
            f"{folder.source} needs its {others[0]}, but only text encoders, one denoiser and a VAE are supported; "
            "load it with diffusers, and call shard_pipeline"
        )
    return kind


def part_class(folder: PipelineFolder, name: str) -> Any:
    library, class_name = folder.parts[name]
    return _named_class(folder, library, class_name, name)


def meta_module(kind: Any, config: Mapping[str, Any]) -> Any:
    """Its parameters are on the meta device. Its buffers are real, since no file holds some of them."""
    with accelerate.init_empty_weights(include_buffers=False):
        return kind.from_config(dict(config)).eval()


def weightless_module(kind: Any, config: Mapping[str, Any]) -> Any:
    """Its parameters all lie on a single zero, so a pipeline takes it for a module on the CPU."""
    module = meta_module(kind, config)
    zero = torch.zeros(())
    for layer in module.modules():
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, torch.nn.Parameter(zero.expand(parameter.shape), requires_grad=False))
    return module


def build_pipeline(folder: PipelineFolder, models: Mapping[str, Any]) -> Any:
    """The pipeline with its own scheduler and tokenizers, these `models`, and None for every other part."""
    kind = pipeline_class(folder)
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    arguments: dict[str, Any] = {each.name: None for each in parameters if each.default is each.empty}
    arguments |= {each.name: folder.settings[each.name] for each in parameters if each.name in folder.settings}
    if any(each.name == "requires_safety_checker" for each in parameters):
        arguments["requires_safety_checker"] = False
    try:
        arguments["scheduler"] = part_class(folder, "scheduler").from_config(folder.config("scheduler"))
        for name in folder.tokenizers:
            path = folder.tokenizer(name).path
            arguments[name] = part_class(folder, name).from_pretrained(path, trust_remote_code=False)
        pipeline = kind(**arguments | dict(models))
    except MetaBackendError:
        raise
    except Exception as error:  # the libraries raise many types for a file that they cannot read
        raise ModelFileError(f"cannot build {folder.source} ({error}); its files may be damaged") from error
    pipeline.register_to_config(_name_or_path=str(folder.root.path))
    return pipeline


def for_images(pipeline: Any) -> Any:
    """A pipeline with the same parts that starts from an image, or None if diffusers has none."""
    if "image" in inspect.signature(pipeline.__call__).parameters:
        return pipeline
    kind = getattr(diffusers, type(pipeline).__name__.removesuffix("Pipeline") + "Img2ImgPipeline", None)
    if kind is None:
        return None
    known = {**pipeline.config, **pipeline.components}
    return kind(**{name: known[name] for name in inspect.signature(kind.__init__).parameters if name in known})


def _named_class(folder: PipelineFolder, library: str, name: object, role: str) -> Any:
    kind = getattr(_LIBRARIES[library], name, None) if library in _LIBRARIES and isinstance(name, str) else None
    if not isinstance(kind, type):
        raise ModelFileError(
            f"{folder.source} names {name!r} of {library!r} as {role}, which the installed diffusers and transformers "
            "lack; code from a model's folder is never run, so upgrade them or use another model"
        )
    return kind
