"""Finds the files of one part of a diffusers pipeline, in whatever the user named."""

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX, add_weights, refuse_adapter
from meta_backend.io.checkpoints.model_source import Source, locate, open_file
from meta_backend.io.hub.folder import Folder

_STEM = "diffusion_pytorch_model"


def open_part_checkpoint(source: Source, name: str, headers_only: bool = False) -> Checkpoint:
    """Read the headers of the part `name`, such as "vae". With `headers_only`, no weights are downloaded."""
    folder, file = locate(source, (PIPELINE_INDEX, CONFIG), cached_only=headers_only and _is_file(source))
    if file:
        return open_file(folder, file)
    folder = _part_folder(folder, name)
    refuse_adapter(folder)
    checkpoint = Checkpoint(str(folder), folder.json(CONFIG) or {}, folder)
    if not add_weights(checkpoint, folder, _STEM, headers_only):
        raise ModelFileError(
            f"{folder} has no {_STEM}.safetensors; name the file itself. If it is a .bin: {signature.PICKLE_ADVICE}"
        )
    return checkpoint


def _is_file(source: Source) -> bool:
    return str(source).partition("@")[0].endswith((".gguf", ".safetensors", ".sft"))


def _part_folder(folder: Folder, name: str) -> Folder:
    if (index := folder.json(PIPELINE_INDEX)) is None:
        is_within = folder.get(CONFIG) is None and folder.child(name).get(CONFIG)
        return folder.child(name) if is_within else folder
    parts = [part for part, kind in index.items() if isinstance(kind, list) and None not in kind]
    if name not in parts:
        raise ModelFileError(f"the pipeline {folder} has no {name}; its parts are {', '.join(parts)}")
    # The oldest pipelines keep their one model beside the index.
    if folder.child(name).get(CONFIG) is None and folder.get(CONFIG):
        return folder
    return folder.child(name)
