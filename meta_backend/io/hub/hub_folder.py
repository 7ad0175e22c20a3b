"""Folders on the Hugging Face hub. Each file is fetched when it is first needed, and all from one revision.

A file is absent only if the hub says so, now or in an answer that the cache remembers. Any other failure is an error,
with one exception: while the hub cannot be asked at all, a model in the cache is taken as it is, with a warning.
"""

import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Self

import huggingface_hub
from huggingface_hub import constants

from meta_backend.errors import ModelFileError
from meta_backend.io.hub.folder import Folder
from meta_backend.io.hub.hub_errors import describe_failure, is_missing_file

Header = dict[str, tuple[str, tuple[int, ...]]]
# These are asked for only when another file says that they exist.
_NEVER_OPTIONAL = re.compile(r".*(-\d+-of-\d+\.\w+|\.onnx\.json)")
# A folder needs one file of each kind, under any of these names.
_WEIGHTS = re.compile(r".*\.(safetensors|gguf)")
_VOCABULARY = re.compile(r"(tokenizer|tekken|vocab)\.json|(tokenizer|spiece|sentencepiece\.bpe)\.model|vocab\.txt")


def _split(name: str) -> tuple[str, PurePosixPath]:
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        raise ModelFileError(f"{name!r} is not a file or folder here, nor a hub name such as google/flan-t5-base")
    return "/".join(parts[:2]), PurePosixPath(*parts[2:])


def _is_cached(repository: str, file: str, revision: str | None) -> bool:
    return isinstance(huggingface_hub.try_to_load_from_cache(repository, file, revision=revision), str)


class _Snapshot:
    """One commit of a repository in the hub's cache. All the folders of a model share one.

    Its requests catch every exception, because their types depend on the library's HTTP client and downloader.
    """

    def __init__(self, repository: str, path: Path, known_file: str, hub_answers: bool) -> None:
        self.repository, self.path = repository, path
        self.failure: str | None = None
        """The message about the last file that could not be fetched."""
        self._known_file, self._hub_answers = known_file, hub_answers
        self._why_offline: str | None = None
        self._has_warned = False

    def fetch(self, file: str) -> None:
        """Bring `file` into the cache, if the repository has it."""
        if self._can_ask_for(file):
            try:
                huggingface_hub.hf_hub_download(self.repository, file, revision=self.path.name)
            except Exception as error:
                self._raise_unless_missing(file, error)

    def header(self, file: str) -> Header | None:
        if not self._can_ask_for(file):
            return None
        try:
            header = huggingface_hub.parse_safetensors_file_metadata(self.repository, file, revision=self.path.name)
        except Exception as error:
            self._raise_unless_missing(file, error)
            return None
        return {name: (entry.dtype, tuple(entry.shape)) for name, entry in header.tensors.items()}

    def _raise_unless_missing(self, file: str, error: Exception) -> None:
        if not is_missing_file(error):
            self.failure = f"cannot fetch {self.repository}/{file}: {describe_failure(error, self.repository)}"
            raise ModelFileError(self.failure) from error

    def _can_ask_for(self, file: str) -> bool:
        """False if the hub said before that it lacks `file`, or cannot be asked and the model may do without."""
        remembered = huggingface_hub.try_to_load_from_cache(self.repository, file, revision=self.path.name)
        if remembered is huggingface_hub._CACHED_NO_EXIST:
            return False
        if not (self._hub_answers or self._why_offline):
            self._check_hub()
        if self._hub_answers:
            return True
        if self._is_needed(file):
            message = f"{self.repository}/{file} is not in the hub's cache, and {self._why_offline}"
            if not constants.HF_HUB_OFFLINE:  # offline by choice, a model may still be served without its tokenizer
                self.failure = message
            raise ModelFileError(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self.repository} is read from the hub's cache, which may lack optional files such as {file}, "
                f"because {self._why_offline}",
                stacklevel=1,
            )
        return False

    def _check_hub(self) -> None:
        """One request for a file that exists. A download would try again and again before it gave up."""
        url = huggingface_hub.hf_hub_url(self.repository, self._known_file, revision=self.path.name)
        try:
            huggingface_hub.get_hf_file_metadata(url)
        except Exception as error:
            self._why_offline = describe_failure(error, self.repository)
        else:
            self._hub_answers = True

    def _is_needed(self, file: str) -> bool:
        """Whether the cache is plainly incomplete without `file`."""
        path = self.path / file
        if _NEVER_OPTIONAL.fullmatch(path.name):
            return True
        if path.name == "tokenizer_config.json":  # nearly every tokenizer has one, and it changes the ids
            return not constants.HF_HUB_OFFLINE
        beside = [each.name for each in path.parent.glob("*")]
        kinds = [kind for kind in (_WEIGHTS, _VOCABULARY) if kind.fullmatch(path.name)]
        return bool(beside) and any(not any(map(kind.fullmatch, beside)) for kind in kinds)


class HubFolder(Folder):
    def __init__(self, snapshot: _Snapshot, inside: PurePosixPath) -> None:
        super().__init__(snapshot.path / inside)
        self._snapshot, self._inside = snapshot, inside

    @classmethod
    def having(cls, name: str, files: tuple[str, ...], cached_only: bool = False, revision: str | None = None) -> Self:
        """`name` is OWNER/REPOSITORY, with or without a path inside. Any one of `files` there fixes the revision."""
        repository, inside = _split(name)
        label = f"{name}@{revision}" if revision else name
        problem = f"{label!r} is not a file or folder here, and could not be fetched from the hub"
        candidates = [str(inside / file) for file in files]
        try:
            cached = [file for file in candidates if _is_cached(repository, file, revision)]
        except (OSError, ValueError) as error:
            raise ModelFileError(f"{problem}: {describe_failure(error, repository)}") from error
        if cached_only and not cached:
            raise ModelFileError(f"{label!r} is not a file or folder here, nor downloaded; run `meta-backend fetch`")

        # The library falls back on a cached file when the hub fails, so those go first.
        for file in dict.fromkeys(cached + candidates):
            try:
                path = huggingface_hub.hf_hub_download(
                    repository, file, revision=revision, local_files_only=cached_only
                )
            except Exception as error:
                if not is_missing_file(error):
                    raise ModelFileError(f"{problem}: {describe_failure(error, repository)}") from error
            else:
                root = Path(path).parents[file.count("/")]
                return cls(_Snapshot(repository, root, file, hub_answers=file not in cached), inside)
        raise ModelFileError(f"{problem}: it has no {' or '.join(files)}")

    def __str__(self) -> str:
        return str(self._snapshot.repository / self._inside)

    @property
    def commit(self) -> str:
        """What to pin the model to. There is none once a file has failed to arrive, even an optional one."""
        self.check_complete()
        return self._snapshot.path.name

    def check_complete(self) -> None:
        """Raise again the hub's failure to send any of the model's files, which a caller may have taken for damage."""
        if self._snapshot.failure:
            raise ModelFileError(self._snapshot.failure)

    def get(self, name: str) -> Path | None:
        if not super().get(name):
            self._snapshot.fetch(str(self._inside / name))
        return super().get(name)

    def child(self, name: str) -> Self:
        return type(self)(self._snapshot, self._inside / name)

    def sibling(self, name: str) -> Self:
        return type(self)(self._snapshot, self._inside.parent / name)

    def remote_header(self, name: str) -> Header | None:
        return None if super().get(name) else self._snapshot.header(str(self._inside / name))
