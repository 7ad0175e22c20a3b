"""Folders as transformers saves them: config.json and one or several safetensors files."""

import json
from pathlib import Path
from typing import Any

import safetensors

from meta_backend.errors import ModelFileError
from meta_backend.formats import signature, tokenizer
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.formats.lazy_tensor import file_stamp

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def read_settings(folder: Path) -> Checkpoint:
    """A checkpoint with no tensors yet."""
    if not (folder / CONFIG).exists():
        raise ModelFileError(f"{folder} has no {CONFIG}; give a Hugging Face model folder or the path of a GGUF file")
    return Checkpoint(str(folder), "huggingface", _read_json(folder / CONFIG), lambda: tokenizer.from_folder(folder))


def read_folder(folder: Path, single_file: Path | None = None) -> Checkpoint:
    checkpoint = read_settings(folder)
    for path in [single_file] if single_file else [folder / name for name in weight_files(folder)]:
        if not path.exists() and any(folder.glob("pytorch_model*.bin")):
            raise ModelFileError(f"{folder} has only pytorch_model.bin; {signature.PICKLE_ADVICE}")
        _add_safetensors(checkpoint, path)
    return checkpoint


def weight_files(folder: Path) -> list[str]:
    """The files that hold the encoder. Shards with nothing but a decoder need not be there."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    shards = _read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(f, str) and Path(f).name == f for f in shards.values()):
        raise ModelFileError(f"{folder / INDEX} is damaged: its weight_map must name files beside it")
    return sorted({file for name, file in shards.items() if not name.startswith(("decoder.", "lm_head."))})


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelFileError(f"cannot read {path} as JSON ({error}); download it again") from None
    if not isinstance(document, dict):
        raise ModelFileError(f"{path} is damaged: it holds no JSON object")
    return document


def _add_safetensors(checkpoint: Checkpoint, path: Path) -> None:
    if (kind := signature.identify(path)) != signature.SAFETENSORS:
        raise ModelFileError(f"{path} is mislabelled: it is {kind}, not {signature.SAFETENSORS}")
    stamp = file_stamp(path)
    try:
        # The library checks sizes and offsets, but does not reveal the offsets.
        with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
    except safetensors.SafetensorError as error:
        raise ModelFileError(f"{path} is truncated or damaged ({error}); download it again") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start = 8 + header_bytes + entry["data_offsets"][0]
        checkpoint.add(name, entry["dtype"], tuple(entry["shape"]), path, stamp, start)
