"""Writes results so that a failure never leaves half a file, or harms the one that was there."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from meta_backend.errors import InputError


def check_writable(path: Path, suffixes: tuple[str, ...] = (".npy", ".safetensors")) -> None:
    if path.suffix not in suffixes:
        raise InputError(f"cannot tell the format of {path}; end its name in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}; choose a file in a folder that exists and is writable")


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
            write(Path(folder, path.name))
            os.replace(Path(folder, path.name), path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error}") from None
