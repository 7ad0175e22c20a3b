"""The captures of one module: in memory for other lengths, and on disk for other processes."""

import contextlib
import hashlib
import os
import pickle
import tempfile
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch

from meta_backend.compat.torch_export import autocast_types
from meta_backend.errors import InputError
from meta_backend.frontends.torch.aten import TABLE
from meta_backend.frontends.torch.capture import Capture, Sizes
from meta_backend.frontends.torch.exporting import capture_module
from meta_backend.frontends.torch.fingerprint import fingerprint
from meta_backend.frontends.torch.nesting import Template
from meta_backend.frontends.torch.recording import record_module
from meta_backend.io.cache_folder import cache_folder

VERSION = 1
"""Of the files. Raise it when a Capture's fields or their meaning change, and older files are passed over."""
MOST_CACHE_BYTES = 256 << 20
_MOST_CAPTURES = 16
_MOST_SIGNATURES = 64


class _Captures:
    """Those for arguments that differ only in their tensors' sizes."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.items = _read(path) if path else []
        self.can_vary = True


class CaptureCache:
    def __init__(self, module: torch.nn.Module, records: bool = False) -> None:
        """If it `records`, it runs the module's code for each new shape, and exports only what it cannot record."""
        self._module, self._records = module, records
        self._by_signature: dict[Hashable, _Captures] = {}
        self.exports = 0
        """How often the module has been run to capture it."""

    def get(self, arguments: Template, tensors: Sequence[torch.Tensor]) -> tuple[Capture, Sizes]:
        """The first capture has fixed sizes, which is quickest. A later one has symbols for those that have changed."""
        if self._records and (recorded := record_module(self._module, arguments, tensors)):
            return recorded, Sizes({})
        captures, shapes = self._captures_for(arguments, tensors), tuple(tuple(each.shape) for each in tensors)
        for capture in captures.items:
            if sizes := capture.sizes_for(shapes):
                return capture, sizes

        varying = {
            (index, dim)
            for earlier in captures.items
            for index, shape in enumerate(shapes)
            for dim, size in enumerate(shape)
            if size != earlier.example[index][dim] and size > 1
        }
        found = None
        if varying and captures.can_vary:
            with contextlib.suppress(InputError):  # some code needs its sizes as numbers
                found = capture_module(self._module, arguments, tensors, varying)
            captures.can_vary = found is not None and found.has_symbols
        capture = found or capture_module(self._module, arguments, tensors)
        self.exports += 1
        captures.items = [capture, *captures.items][:_MOST_CAPTURES]
        if captures.path:
            _write(captures.path, captures.items)
        return capture, Sizes(capture.example_symbols)

    def _captures_for(self, arguments: Template, tensors: Sequence[torch.Tensor]) -> _Captures:
        kinds = tuple((each.ndim, each.dtype, each.device) for each in tensors)
        signature = arguments, kinds, autocast_types()
        if signature not in self._by_signature:
            if len(self._by_signature) >= _MOST_SIGNATURES:
                del self._by_signature[next(iter(self._by_signature))]
            # The table decides which ops a capture has kept whole.
            digest = fingerprint(self._module, signature, hashlib.sha256(repr(sorted(TABLE)).encode()).digest())
            self._by_signature[signature] = _Captures(_folder() / f"{digest[:32]}.pickle" if digest else None)
        return self._by_signature[signature]


def _folder() -> Path:
    return cache_folder() / "captures"


def _read(path: Path) -> list[Capture]:
    """Any trouble with the file costs a new capture and nothing more."""
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            # Reading a pickle can run code, so it must be one that only this user could have written.
            if status.st_uid != os.getuid() or status.st_mode & 0o022 or file.readline() != _header():
                return []
            digest, data = file.read(hashlib.sha256().digest_size), file.read()
        path.touch()
        return pickle.loads(data) if hashlib.sha256(data).digest() == digest else []
    except Exception:
        return []


def _header() -> bytes:
    return f"meta-backend captures {VERSION}\n".encode()


def _write(path: Path, captures: list[Capture]) -> None:
    """Then it deletes the files that were used longest ago, until the folder is within its limit."""
    with contextlib.suppress(OSError, pickle.PicklingError, AttributeError, TypeError):
        data = pickle.dumps(captures)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            Path(folder, "new").touch(0o600)
            Path(folder, "new").write_bytes(_header() + hashlib.sha256(data).digest() + data)
            os.replace(Path(folder, "new"), path)
        total = 0
        for each in sorted(path.parent.glob("*.pickle"), key=os.path.getmtime, reverse=True):
            total += each.stat().st_size
            if total > MOST_CACHE_BYTES:
                each.unlink()
