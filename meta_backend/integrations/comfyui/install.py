"""Adds the folder of our nodes to a ComfyUI. The folder only imports them, so an upgrade of this package reaches it."""

import shutil
from pathlib import Path

from meta_backend.errors import InputError

FOLDER_NAME = "meta-backend"
_SOURCE = Path(__file__).with_name("custom_node")
_SIGNATURE = b"`meta-backend comfyui install` wrote this folder"


def install(comfyui: Path) -> Path:
    """Returns the folder that it has written. Files that the user has added to an earlier one stay."""
    custom_nodes = comfyui.expanduser() / "custom_nodes"
    if not custom_nodes.is_dir():
        raise InputError(f"{comfyui} has no folder custom_nodes; give ComfyUI's own folder, or its --base-directory")
    target = custom_nodes / FOLDER_NAME
    try:
        if target.exists() and not _is_ours(target):
            raise InputError(f"{target} exists, and was not written by this command; move it away")
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(_SOURCE, target, ignore=ignored, copy_function=shutil.copyfile, dirs_exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from None
    return target


def _is_ours(folder: Path) -> bool:
    entry = folder / "__init__.py"
    return entry.is_file() and _SIGNATURE in entry.read_bytes()
