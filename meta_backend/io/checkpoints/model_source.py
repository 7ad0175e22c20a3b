"""Opens whatever the user named as a model."""

import os
from collections.abc import Callable
from pathlib import Path

from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.gguf_file import read_gguf
from meta_backend.io.checkpoints.model_folder import CONFIG, PIPELINE_INDEX, encoder_folder, read_folder
from meta_backend.io.checkpoints.safetensors_file import add_safetensors
from meta_backend.io.hub.folder import Folder

Source = str | os.PathLike[str]
_FILE_SUFFIXES = (".gguf", ".safetensors", ".sft", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".json", ".model")


def split_revision(name: str) -> tuple[str, str | None]:
    """A hub name may end in @REVISION: a commit, a tag or a branch."""
    plain, _, revision = name.partition("@")
    return (plain, revision) if plain and revision else (name, None)


def locate(source: Source, markers: tuple[str, ...], cached_only: bool = False) -> tuple[Folder, str | None]:
    """The folder that `source` names or is in, and if it is a file, its name. A hub folder has one of `markers`."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a hub name or a path, not {type(source).__name__}")
    if not str(source):
        raise ModelFileError("the name is empty; give a hub name, a folder or a file")
    path = Path(source).expanduser().absolute()
    if os.path.exists(path):
        return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
    name, revision = split_revision(str(source))
    is_file = Path(name).suffix in _FILE_SUFFIXES
    if not isinstance(source, str) or source.startswith(("/", ".", "~")) or (is_file and name.count("/") < 2):
        raise ModelFileError(f"there is no file or folder {path}")
    from meta_backend.io.hub.hub_folder import HubFolder

    if is_file:
        folder, _, file = name.rpartition("/")
        return HubFolder.having(folder, (file,), cached_only, revision), file
    return HubFolder.having(name, markers, revision=revision), None


def open_checkpoint(
    source: Source, component: str | None, accept: Callable[[Checkpoint], object], headers_only: bool = False
) -> Checkpoint:
    """Read the headers of a file, folder or hub model. With `headers_only`, no weights are downloaded."""
    folder, name = locate(source, (CONFIG, PIPELINE_INDEX), cached_only=headers_only)
    if name is None:
        return read_folder(encoder_folder(folder, component), accept, headers_only)
    return open_file(folder, name)


def open_file(folder: Folder, name: str) -> Checkpoint:
    path = folder.path / name
    kind = signature.identify(path)
    if kind == signature.GGUF:
        return read_gguf(folder, name)
    if kind == signature.SAFETENSORS:
        add_safetensors(
            checkpoint := Checkpoint(str(path), folder.json(CONFIG) or {}, folder, is_loose_file=True), path
        )
        return checkpoint
    advice = signature.PICKLE_ADVICE if kind == signature.PICKLE else "give a GGUF or safetensors file, or a folder"
    advice = "a Piper voice is for `meta-backend speak`" if kind == signature.ONNX else advice
    label = " is mislabelled: it" if path.suffix in (".gguf", ".safetensors") else ""
    raise ModelFileError(f"{path}{label} is {kind}; {advice}")
