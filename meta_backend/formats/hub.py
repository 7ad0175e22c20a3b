"""Folders on the Hugging Face hub. Each file is fetched when it is first needed, and all from one revision."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Self

import huggingface_hub
from huggingface_hub import errors

from meta_backend.errors import ModelFileError
from meta_backend.formats.folder import Folder


@contextlib.contextmanager
def _reaching(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ModelFileError(
            f"{name!r} is not a file or folder here, and could not be fetched from the hub: {reason}"
        ) from error


def _split(name: str) -> tuple[str, PurePosixPath]:
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        raise ModelFileError(f"{name!r} is not a file or folder here, nor a hub name such as google/flan-t5-base")
    return "/".join(parts[:2]), PurePosixPath(*parts[2:])


class HubFolder(Folder):
    def __init__(self, repository: str, snapshot: Path, inside: PurePosixPath) -> None:
        super().__init__(snapshot / inside)
        self._repository, self._snapshot, self._inside = repository, snapshot, inside

    @classmethod
    def having(cls, name: str, files: tuple[str, ...], cached_only: bool = False, revision: str | None = None) -> Self:
        """`name` is OWNER/REPOSITORY, with or without a path inside. The first of `files` there fixes the revision."""
        repository, inside = _split(name)
        with _reaching(f"{name}@{revision}" if revision else name):
            for file in files:
                try:
                    path = huggingface_hub.hf_hub_download(
                        repository, str(inside / file), revision=revision, local_files_only=cached_only
                    )
                except errors.EntryNotFoundError:
                    if file == files[-1]:
                        raise
                else:
                    break
        return cls(repository, Path(path).parents[len((inside / file).parts) - 1], inside)

    def __str__(self) -> str:
        return str(self._repository / self._inside)

    @property
    def commit(self) -> str:
        return self._snapshot.name

    def get(self, name: str) -> Path | None:
        if not super().get(name):
            with _reaching(f"{self}/{name}"), contextlib.suppress(errors.EntryNotFoundError):
                huggingface_hub.hf_hub_download(
                    self._repository, str(self._inside / name), revision=self._snapshot.name
                )
        return super().get(name)

    def child(self, name: str) -> Self:
        return type(self)(self._repository, self._snapshot, self._inside / name)

    def sibling(self, name: str) -> Self:
        return type(self)(self._repository, self._snapshot, self._inside.parent / name)

    def remote_header(self, name: str) -> dict[str, tuple[str, tuple[int, ...]]] | None:
        with _reaching(f"{self}/{name}"), contextlib.suppress(errors.EntryNotFoundError):
            if not super().get(name):
                file, revision = str(self._inside / name), self._snapshot.name
                header = huggingface_hub.parse_safetensors_file_metadata(self._repository, file, revision=revision)
                return {tensor: (entry.dtype, tuple(entry.shape)) for tensor, entry in header.tensors.items()}
        return None
