"""Keeps the slices of weights that a host was sent on its disk, so that the next load need not send them.

Any trouble with a file costs a new transfer and nothing more.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meta_backend.errors import InputError
from meta_backend.io.cache_folder import cache_folder
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, FileTensor, file_stamp
from meta_backend.ir.dtypes import TensorType

LIMIT_VARIABLE = "META_BACKEND_SLICE_CACHE_BYTES"
_HEADER = struct.Struct("<8sII")
"""The magic, the format's version, and the CRC-32 of the bytes that follow."""
_MAGIC, _FILE_VERSION = b"mb-slice", 1
# A slice that was just used is never evicted. A device may be about to read it, and a model that is larger than the
# cache would otherwise push out its own start, and so never find anything.
_IN_USE_SECONDS = 600
_SPARE_DISK_BYTES = 2 << 30


@dataclass(frozen=True)
class SentSlice(ArrayTensor):
    """A part of a weight that the driver has read for a host, and the key under which to keep it there."""

    key: str


def limit_bytes() -> int:
    """Zero turns the cache off, which it is unless the node was started with a limit."""
    text = os.environ.get(LIMIT_VARIABLE) or "0"
    if not text.isdecimal():
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}; set it to a number of bytes, or unset it")
    return int(text)


def _folder() -> Path:
    return cache_folder() / "slices"


def find(key: str, type: TensorType) -> FileTensor | None:
    """The slice, if it is here and undamaged."""
    path = _folder() / key
    with contextlib.suppress(OSError), _locked():
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # the time of access says when it was last used
    with contextlib.suppress(OSError), open(path, "rb") as file:
        header, checksum = file.read(_HEADER.size), 0
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
        is_whole = file.tell() == _HEADER.size + type.dtype.nbytes(type.shape)
        if is_whole and header == _HEADER.pack(_MAGIC, _FILE_VERSION, checksum):
            return FileTensor(path, file_stamp(path), _HEADER.size, type)
        path.unlink()
    return None


def keep(slices: list[SentSlice]) -> None:
    """Store as many of them as fit within the limit, evicting those that were used longest ago."""
    with contextlib.suppress(OSError), _locked():
        entries = sorted(((path.stat(), path) for path in _folder().iterdir()), key=lambda entry: entry[0].st_atime)
        idle = [(status.st_size, path) for status, path in entries if status.st_atime < time.time() - _IN_USE_SECONDS]
        used = sum(status.st_size for status, _ in entries)
        room = min(limit_bytes() - used, shutil.disk_usage(_folder()).free - _SPARE_DISK_BYTES)
        for sent in slices:
            needed = _HEADER.size + sent.data.nbytes
            if (_folder() / sent.key).exists() or needed > room + sum(size for size, _ in idle):
                continue
            while needed > room:
                size, path = idle.pop(0)
                path.unlink()
                room += size
            _write(_folder() / sent.key, sent)
            room -= needed


def _write(path: Path, tensor: ArrayTensor) -> None:
    data, unfinished = tensor.data.reshape(-1).data, path.with_suffix(".new")
    try:
        with open(unfinished, "wb") as file:
            file.write(_HEADER.pack(_MAGIC, _FILE_VERSION, zlib.crc32(data)))
            file.write(data)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(seconds: float = 10.0) -> Iterator[None]:
    """A host's devices share the cache. Raises OSError if another holds it for too long."""
    _folder().mkdir(0o700, parents=True, exist_ok=True)
    descriptor, deadline = os.open(_folder(), os.O_RDONLY), time.monotonic() + seconds
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)
