"""Folders as transformers and diffusers save them."""

from collections.abc import Callable
from pathlib import Path

from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.safetensors_file import add_safetensors
from meta_backend.io.hub.folder import Folder

CONFIG, PIPELINE_INDEX = "config.json", "model_index.json"
_ADAPTER = "adapter_config.json"
_VARIANTS = ("", ".bf16", ".fp16")
_NEVER_USED = ("decoder.", "lm_head.", "language_model.lm_head.", "visual.", "vision_tower.", "multi_modal_projector.")


def encoder_folder(folder: Folder, component: str | None) -> Folder:
    """The folder itself, or a text encoder's in a diffusers pipeline."""
    if component is None and folder.get(CONFIG):
        return folder
    if (index := folder.json(PIPELINE_INDEX)) is None:
        return folder.child(component) if component else folder
    encoders = [name for name, kind in index.items() if name.startswith("text_encoder") and kind != [None, None]]
    if component in encoders or (component is None and len(encoders) == 1):
        return folder.child(component or encoders[0])
    raise InputError(f"{folder} is a pipeline; choose its encoder with component= (--component): {', '.join(encoders)}")


def read_folder(folder: Folder, accept: Callable[[Checkpoint], object], headers_only: bool) -> Checkpoint:
    """`accept` sees the settings first, so that an unsupported model is refused before its download."""
    if (settings := folder.json(CONFIG)) is None:
        raise ModelFileError(f"{folder} has no {CONFIG}; give a Hugging Face model folder or the path of a model file")
    accept(checkpoint := Checkpoint(str(folder), settings, folder))
    refuse_adapter(folder)
    if not add_weights(checkpoint, folder, "model", headers_only, skipped=_NEVER_USED):
        raise ModelFileError(
            f"{folder} has no model.safetensors. If it has pytorch_model.bin: {signature.PICKLE_ADVICE}"
        )
    return checkpoint


def refuse_adapter(folder: Folder) -> None:
    if folder.get(_ADAPTER):
        raise ModelFileError(
            f"{folder} has an adapter ({_ADAPTER}), which transformers would apply; merge it into the weights first"
        )


def add_weights(
    checkpoint: Checkpoint, folder: Folder, stem: str, headers_only: bool = False, skipped: tuple[str, ...] = ()
) -> bool:
    """Add the safetensors file of that stem, or its shards. Returns False if the folder has neither.

    A shard need not be there if all its names start with one of `skipped`.
    """

    def add(name: str) -> bool:
        if header := headers_only and folder.remote_header(name):
            for tensor, (type_name, shape) in header.items():
                checkpoint.add(tensor, type_name, shape, folder.path / name, (0, 0), 0)
        elif path := folder.get(name):
            add_safetensors(checkpoint, path)
        return bool(header or path)

    for variant in _VARIANTS:
        if add(f"{stem}{variant}.safetensors"):
            return True
        if (shards := _shards(folder, f"{stem}.safetensors.index{variant}.json", skipped)) is not None:
            if missing := next((shard for shard in shards if not add(shard)), None):
                raise ModelFileError(f"cannot read {folder}/{missing}: it is missing; download it again")
            return True
    return False


def _shards(folder: Folder, index_name: str, skipped: tuple[str, ...]) -> list[str] | None:
    if (index := folder.json(index_name)) is None:
        return None
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(f, str) and Path(f).name == f for f in shards.values()):
        raise ModelFileError(f"{folder}/{index_name} is damaged: its weight_map must name files beside it")
    return sorted({file for name, file in shards.items() if not name.startswith(skipped)})
