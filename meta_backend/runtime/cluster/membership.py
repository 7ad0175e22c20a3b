"""The private file that says which cluster this host is in, and holds its token."""

import contextlib
import fcntl
import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs
import pydantic

from meta_backend.errors import DeviceError, InputError
from meta_backend.runtime.cluster.network import Interface, Ports, resolve_head

_FILE_VERSION = 1
NO_CLUSTER = "this host is in no cluster; run `meta-backend cluster start` on one host, and its command on the others"


class ProcessId(NamedTuple):
    """A pid is used again, but not with the same start. Ticks since the boot do not move when the clock is set."""

    pid: int
    boot: str
    start_ticks: int

    @classmethod
    def of(cls, pid: int) -> "ProcessId | None":
        """None if that process has ended."""
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        if fields[0] == b"Z":
            return None
        return cls(pid, Path("/proc/sys/kernel/random/boot_id").read_text().strip(), int(fields[19]))

    @property
    def is_running(self) -> bool:
        return ProcessId.of(self.pid) == self


class Membership(pydantic.BaseModel, frozen=True):
    """This host's place in a cluster. `process` runs its Ray node, and all of Ray here descends from it."""

    version: Literal[1] = 1
    head: str
    ports: Ports
    interface: Interface
    token: str = pydantic.Field(repr=False)
    cache_bytes: int
    process: ProcessId | None = None

    @property
    def address(self) -> str:
        """Of Ray's head."""
        return f"{self.head}:{self.ports.first}"

    @property
    def is_head(self) -> bool:
        return self.interface.address == self.head

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.is_running

    def save(self) -> None:
        with tempfile.NamedTemporaryFile("w", dir=_folder(), delete=False) as file:  # only its owner can read it
            file.write(self.model_dump_json(indent=1))
        os.replace(file.name, _path())


def _folder() -> Path:
    """Hosts may share a home folder, so each has its own."""
    return platformdirs.user_state_path("meta-backend") / socket.gethostname()


def _path() -> Path:
    return _folder() / "cluster.json"


def log_path() -> Path:
    return _folder() / "node.log"


def read_membership() -> Membership | None:
    try:
        stored = json.loads(_path().read_bytes())
        if stored["version"] == _FILE_VERSION:
            return Membership.model_validate(stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"cannot read {_path()}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):  # pydantic's message could quote the token
        raise InputError(f"{_path()} is damaged; delete it, and start or join the cluster again") from None
    raise InputError(f"{_path()} has format version {stored['version']!r}; use the meta-backend that wrote it")


def running_membership() -> Membership:
    """Raises, with the fix, unless this host's node is running."""
    membership = read_membership()
    if membership is None:
        raise DeviceError(NO_CLUSTER)
    if not membership.is_running:
        again = f"start --interface {membership.interface.name}" if membership.is_head else f"join {membership.address}"
        raise DeviceError(
            f"this host's node has ended, as it does at a reboot or when the head is lost (see {log_path()}); "
            f"run `meta-backend cluster {again}`"
        )
    return membership


def membership_at(address: str | None) -> Membership | None:
    """This host's, if `address` is the head of its cluster and its node is running."""
    with contextlib.suppress(InputError):  # an address in another form, or a damaged file, is no concern of another Ray
        membership = read_membership()
        if address and ":" in address and membership and membership.is_running:
            return membership if resolve_head(address) == (membership.head, membership.ports) else None
    return None


def forget_membership() -> None:
    _path().unlink(missing_ok=True)


@contextlib.contextmanager
def changing_membership() -> Iterator[None]:
    """Only one command at a time may start or stop this host's node."""
    try:
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        lock = os.open(_folder() / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError as error:
        raise InputError(f"cannot write in {_folder()} ({error.strerror}); set XDG_STATE_HOME to a folder") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DeviceError("another `meta-backend cluster` command is at work on this host; wait for it") from None
        yield
    finally:
        os.close(lock)
