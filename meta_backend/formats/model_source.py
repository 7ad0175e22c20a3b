"""Opens whatever the user named as a model."""

import os
from collections.abc import Callable
from pathlib import Path

from meta_backend.errors import ModelFileError
from meta_backend.formats import signature
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.gguf_file import read_gguf
from meta_backend.formats.huggingface_folder import CONFIG, read_folder

_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx")


def open_checkpoint(
    source: str | os.PathLike[str], accept: Callable[[Checkpoint], object], headers_only: bool = False
) -> Checkpoint:
    """Read the headers of a file, folder or hub model. With `headers_only`, no weights are downloaded."""
    path = Path(source).expanduser().absolute()
    if not str(source):
        raise ModelFileError("the model's name is empty; give a hub name, a folder or a GGUF file")
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        if not isinstance(source, str) or source.startswith(("/", ".", "~")) or path.suffix in _FILE_SUFFIXES:
            raise ModelFileError(f"there is no file or folder {path}")
        from meta_backend.formats.hub import read_hub

        return read_hub(source, accept, headers_only)

    kind = signature.identify(path)
    if kind == signature.GGUF:
        return read_gguf(path)
    if kind == signature.SAFETENSORS and (path.parent / CONFIG).exists():
        return read_folder(path.parent, single_file=path)
    label = " is mislabelled: it" if path.suffix == ".gguf" else ""
    advice = {signature.SAFETENSORS: f"put the model's {CONFIG} beside it", signature.PICKLE: signature.PICKLE_ADVICE}
    raise ModelFileError(f"{path}{label} is {kind}; {advice.get(kind, 'give a GGUF file or a Hugging Face folder')}")
