"""A folder of model files, on this machine or elsewhere."""

import json
from pathlib import Path
from typing import Any, Self

from meta_backend.errors import ModelFileError


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def get(self, name: str) -> Path | None:
        """The file, if there is one. It is fetched if need be."""
        return self.path / name if (self.path / name).is_file() else None

    def child(self, name: str) -> Self:
        return type(self)(self.path / name)

    def sibling(self, name: str) -> Self:
        return type(self)(self.path.with_name(name))

    def remote_header(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]] | None:
        """The types and shapes in a safetensors file that exists, but has not been fetched."""
        return None

    def json(self, name: str) -> dict[str, Any] | None:
        if not (path := self.get(name)):
            return None
        try:
            document = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelFileError(f"cannot read {path} as JSON ({error}); download it again") from None
        if not isinstance(document, dict):
            raise ModelFileError(f"{path} is damaged: it holds no JSON object")
        return document
