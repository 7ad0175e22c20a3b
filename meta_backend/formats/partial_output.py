"""An output that is written over a long time. It takes its name only when whole, and outlives a kill."""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from meta_backend.errors import InputError
from meta_backend.formats.array_file import ArrayFile
from meta_backend.formats.output_file import write_atomically

FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 1.0


class PartialOutput:
    """OUT.partial has the output's layout. OUT.partial.json names the job, and counts the rows that are done."""

    def __init__(self, path: Path, layout: ArrayFile, job: str) -> None:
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
                f"{self._path} needs {self._layout.nbytes / 1e9:,.1f} GB, but its disk has {free / 1e9:,.1f} GB free; "
                "choose another disk, or a smaller --pad-to"
            )
        os.ftruncate(self._descriptor, self._layout.nbytes)
        os.pwrite(self._descriptor, self._layout.header, 0)

    def _resumed_rows(self, size: int) -> int:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(self._record.read_bytes())
            if (record["version"], record["job"], size) == (FORMAT_VERSION, self._job, self._layout.nbytes):
                return int(record["done"])
        raise InputError(
            f"{self._data} is the unfinished work of other prompts, options or weights; repeat that command to "
            "finish it, or delete that file to start anew"
        )

    def _save(self) -> None:
        os.fsync(self._descriptor)
        record = {"version": FORMAT_VERSION, "job": self._job, "done": self.done}
        write_atomically(self._record, lambda new: new.write_text(json.dumps(record)))
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write {self._data}: {error.strerror}; fix that, and run the command again"
            ) from None
