"""Models named on the Hugging Face hub. Only the files that an encoder needs are fetched."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from meta_backend.errors import ModelFileError
from meta_backend.formats import huggingface_folder, signature
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.huggingface_folder import CONFIG, INDEX, WEIGHTS


def _fetch(name: str, folder: Path, file: str) -> bool:
    """The folder is named after the commit, which keeps all files to one revision."""
    try:
        return bool((folder / file).exists() or huggingface_hub.hf_hub_download(name, file, revision=folder.name))
    except errors.EntryNotFoundError:
        return False


def read_hub(name: str, accept: Callable[[Checkpoint], object], headers_only: bool) -> Checkpoint:
    """`accept` sees the settings first, so that an unsupported model is refused before its download."""
    try:
        folder = Path(huggingface_hub.hf_hub_download(name, CONFIG)).parent
        checkpoint = huggingface_folder.read_settings(folder)
        checkpoint.source = name
        accept(checkpoint)

        if not (folder / WEIGHTS).exists():
            _fetch(name, folder, INDEX)
        files = huggingface_folder.weight_files(folder)
        if headers_only and not all((folder / file).exists() for file in files):
            for file in files:
                header = huggingface_hub.parse_safetensors_file_metadata(name, file, revision=folder.name)
                for tensor, entry in header.tensors.items():
                    checkpoint.add(tensor, entry.dtype, tuple(entry.shape), folder / file, (0, 0), 0)
            return checkpoint
        for file in files:
            if not _fetch(name, folder, file):
                raise ModelFileError(
                    f"cannot get {file} of {name}: either the hub is out of reach, or the model has only "
                    f"pytorch_model.bin ({signature.PICKLE_ADVICE})"
                )
        if not headers_only and not _fetch(name, folder, "tokenizer.json"):
            _fetch(name, folder, "spiece.model")
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelFileError(
            f"{name!r} is not a file or folder here, and could not be fetched from the hub as a model: {reason}"
        ) from error
    checkpoint = huggingface_folder.read_folder(folder)
    checkpoint.source = name
    return checkpoint
