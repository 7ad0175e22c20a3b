"""Finds a model's files on another host, and points weights at the copies."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from meta_backend.errors import ModelFileError
from meta_backend.io.tensors.lazy_tensor import FileTensor, file_stamp

_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 256 << 20, 4096, 16 << 10
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_HUB_SECONDS = 3
Stamp = tuple[int, int]


class Original(NamedTuple):
    path: Path
    stamp: Stamp


class Copy(NamedTuple):
    path: Path
    stamp: Stamp
    digest: str


@functools.lru_cache(256)
def digest(path: Path, stamp: Stamp) -> str:
    """Of all of a small file, and of pieces all through a large one, which would take as long to hash as to load."""
    size, found = stamp[0], hashlib.sha256(str(stamp[0]).encode())
    step = _SAMPLE_BYTES if size <= _WHOLE_BYTES else size // _SAMPLES
    try:
        with open(path, "rb", buffering=0) as file:
            for offset in (*range(0, size, step), max(size - _SAMPLE_BYTES, 0)):
                found.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error.strerror}") from None
    return found.hexdigest()[:12]


def _from_the_hub(path: Path) -> Path | None:
    """The same revision, if `path` lies in a hub cache. A host that cannot reach the hub finds that out quickly."""
    if not (match := _IN_HUB_CACHE.search(path.as_posix())):
        return None
    import huggingface_hub as hub

    repository, revision, name = f"{match[1]}/{match[2]}", match[3], match[4]
    # What a failed connection raises depends on the version of the hub's HTTP client.
    with contextlib.suppress(Exception):
        if not isinstance(hub.try_to_load_from_cache(repository, name, revision=revision), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name, revision=revision), timeout=_HUB_SECONDS)
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    return None


def find_copy(original: Original) -> Copy | None:
    is_here = os.path.isfile(original.path) and os.access(original.path, os.R_OK)
    path = original.path if is_here else _from_the_hub(original.path)
    return Copy(path, file_stamp(path), digest(path, file_stamp(path))) if path else None


def _parts(weight: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(weight) if dataclasses.is_dataclass(weight) and hasattr(weight, "chunks") else ():
        yield field.name, getattr(weight, field.name)


def files_of(weight: Any) -> set[Original]:
    if isinstance(weight, FileTensor):
        return {Original(weight.path, weight.stamp)}
    inside = weight if isinstance(weight, tuple) else [part for _, part in _parts(weight)]
    return set().union(*map(files_of, inside))


def fingerprint(weight: Any) -> str | None:
    """The same for two weights only if they read the same bytes of the same files, and convert them alike.

    A weight that is derived by a function without a name has none.
    """
    files = sorted(digest(*original) for original in files_of(weight))
    pickler = pickle.Pickler(description := io.BytesIO(), protocol=5)
    pickler.fast = True  # otherwise the bytes would depend on which equal objects are also identical
    try:
        pickler.dump((_converters(), files, weight))
    except (pickle.PicklingError, AttributeError):
        return None
    return hashlib.sha256(description.getbuffer()).hexdigest()


@functools.cache
def _converters() -> tuple[str, ...]:
    """Stands for the code that turns a file's bytes into a weight's, some of which is in the models."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    return hashlib.sha256(sources).hexdigest(), *map(importlib.metadata.version, ("ggml-python", "gguf"))


def reading(weight: Any, copies: Mapping[Original, Copy]) -> Any:
    if isinstance(weight, FileTensor):
        copy = copies[Original(weight.path, weight.stamp)]
        return dataclasses.replace(weight, path=copy.path, stamp=copy.stamp)
    if not files_of(weight):
        return weight
    if isinstance(weight, tuple):
        return tuple(reading(each, copies) for each in weight)
    return dataclasses.replace(weight, **{name: reading(part, copies) for name, part in _parts(weight)})
