"""An output that is written over a long time. It takes its name only when whole, and outlives a kill."""

import contextlib
import errno
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.filesize import decimal

from meta_backend.errors import InputError
from meta_backend.io.checkpoints.settings import Settings, differing_keys, named
from meta_backend.io.outputs.array_file import ArrayFile
from meta_backend.io.outputs.output_file import write_atomically

FORMAT_VERSION = 2
"""Version 1 is the same without "settings"."""
_SECONDS_BETWEEN_SAVES = 1.0


class JobIdentity(NamedTuple):
    """What must be the same for the rows of two runs to belong in one output, on whichever devices."""

    digest: str
    """Of the tokens, the options and the weights."""
    settings: Mapping[str, Any]
    """The model's settings, as its files have them."""
    kind: type[Settings] = Settings
    """Tells which of them may differ."""
    resumes_version_1: bool = True
    """False for a model that was computed wrongly while version 1 was written."""


class PartialOutput:
    """OUT.partial has the output's layout. OUT.partial.json names the job, and counts the rows that are done."""

    def __init__(self, path: Path, layout: ArrayFile, job: JobIdentity) -> None:
        self._path, self._layout, self._job = path, layout, job
        self._data, self._record = (path.with_name(f"{path.name}.partial{end}") for end in ("", ".json"))
        self._saved_at, self._finished, self.done = 0.0, False, 0
        with self._writing():
            self._descriptor = os.open(self._data, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._claim()
            except BaseException:
                os.close(self._descriptor)
                raise

    def write(self, rows: list[int], arrays: dict[str, np.ndarray]) -> None:
        with self._writing():
            for name in self._layout.arrays:
                self._layout.write_rows(self._descriptor, name, rows, arrays[name])
            self.done += len(rows)
            if time.monotonic() > self._saved_at + _SECONDS_BETWEEN_SAVES:
                self._save()

    def finish(self) -> None:
        with self._writing():
            os.fsync(self._descriptor)
            os.replace(self._data, self._path)
            self._finished = True
            self._record.unlink(missing_ok=True)

    def close(self) -> None:
        """Keep what there is to resume from, and leave nothing otherwise."""
        if not self._finished:
            with contextlib.suppress(OSError, InputError):
                self._save() if self.done else self._data.unlink()
        os.close(self._descriptor)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another process is writing {self._path}; wait for it, or choose another output"
            ) from None
        size = os.fstat(self._descriptor).st_size
        if size and self._record.exists():
            self.done = self._resumed_rows(size)
            return
        self._record.unlink(missing_ok=True)
        os.ftruncate(self._descriptor, 0)
        if self._layout.nbytes > (free := shutil.disk_usage(self._path.parent).free):
            self._data.unlink()
            raise InputError(
                f"{self._path} needs {decimal(self._layout.nbytes)}, but its disk has {decimal(free)} free; "
                "choose another disk, or a smaller --pad-to"
            )
        os.ftruncate(self._descriptor, self._layout.nbytes)
        os.pwrite(self._descriptor, self._layout.header, 0)

    def _resumed_rows(self, size: int) -> int:
        try:
            record = json.loads(self._record.read_bytes())
            version, done = record["version"], int(record["done"])
            is_same_job = (record["job"], size) == (self._job.digest, self._layout.nbytes)
            settings = self._job.settings if version == 1 else dict(record["settings"])
        except (ValueError, KeyError, TypeError):
            raise self._cannot_resume(f"has a damaged record, {self._record.name}; delete") from None

        if version not in (1, FORMAT_VERSION):
            raise self._cannot_resume("was begun by a newer meta-backend; finish it with that one, or delete")
        if not is_same_job:
            raise self._cannot_resume(
                "is the unfinished work of other prompts, options or weights; repeat that command to finish it, "
                "or delete"
            )
        if changed := differing_keys(settings, self._job.settings, self._job.kind):
            raise self._cannot_resume(
                f"is the unfinished work of a model with another value of {named(changed)}; restore that to finish "
                "it, or delete"
            )
        if version == 1 and not self._job.resumes_version_1:
            raise self._cannot_resume("was begun by an older meta-backend, which computed this model wrongly; delete")
        return done

    def _cannot_resume(self, reason: str) -> InputError:
        return InputError(f"{self._data} {reason} that file to start anew")

    def _save(self) -> None:
        os.fsync(self._descriptor)
        record = {"version": FORMAT_VERSION, "job": self._job.digest, "settings": self._job.settings, "done": self.done}
        write_atomically(self._record, lambda new: new.write_text(json.dumps(record)))
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            sizes = room_note(error, self._path.parent, self._layout.nbytes)
            raise InputError(
                f"cannot write {self._data}: {error.strerror}{sizes}; fix that, and run the command again to resume"
            ) from None


def room_note(error: OSError, folder: Path, needed: int) -> str:
    """For a message about `error`: the sizes, if it is for lack of room."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return ""
    return f" (it takes at least {decimal(needed)}, and its disk has {decimal(shutil.disk_usage(folder).free)} free)"
