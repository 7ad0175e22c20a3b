"""The interface between a mesh and its workers, wherever they run."""

import abc
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from meta_backend.backends.kinds import kind_of
from meta_backend.collectives.segment import Segment
from meta_backend.errors import DeviceError, MetaBackendError
from meta_backend.runtime.devices import DeviceSpec
from meta_backend.runtime.worker import Opened
from meta_backend.sharding.program import CommGroup

START_SECONDS = 120.0
TIMEOUT_NOTE = "(raise the mesh's timeout to allow more)"
MISSED_DEADLINE = f"missed the call's deadline {TIMEOUT_NOTE}"
INTERRUPTED = "the call was interrupted, or the mesh was closed"

Calls = Mapping[int, Any]
"""For each rank, a call that `Executor.submit` has started."""


class MeshOptions(NamedTuple):
    """The arguments of `Mesh` that say how to start its workers and how long to wait for them."""

    devices: str
    address: str | None
    threads: int | None
    timeout: float
    wait: float
    retries: int
    executor: str


class WorkersLost(DeviceError):
    """A device or its host failed, so the same work may well succeed on new workers."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; the next call starts the devices again")
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkersLost, (self.cause,)


class Awaited(NamedTuple):
    """The ranks that have not yet answered a call, which is known by its deadline."""

    deadline: float
    ranks: Sequence[int]


class Executor(abc.ABC):
    """One generation of a mesh's workers, with one `Worker` for each device.

    Each worker runs the calls that it is given in order. After any failure the executor is killed whole and a new one
    is started. It is never repaired.
    """

    hosts: list[int]
    """The number of each rank's host. Hosts are numbered from 0, in the order of their first ranks."""
    threads: list[int]
    """How many threads each rank computes with."""
    hardware: list[str]
    """The name of each rank's processor or card."""
    card_uuids: list[str | None]
    """The UUID of each rank's card, where it is known."""

    def __init__(self, members: Sequence[int], names: Sequence[str]) -> None:
        self.members = tuple(members)
        """Which of the mesh's devices each rank is. Some are missing if a cluster has lost hosts."""
        self.names = list(names)
        """The name of each rank's device, such as "cpu"."""
        self.kinds = [kind_of(name) for name in names]
        """The description of each rank's kind of device."""
        self.held: dict[int, list[int]] = {}
        """For each model that is loaded, the bytes of its weights on each device."""
        self.turn_takers: dict[int, Callable[[], None]] = {}
        """The loaded models that give way to each other, each with what frees it. The last is the latest to run."""
        self.admitted: list[int] = []
        """The most memory that each device was found to have for a call. It is empty until a large call comes."""
        self.measurements: dict[object, Any] = {}
        """What profiling has found out about these workers."""
        self.segment: Segment | None = None
        """The memory that this process shares with the workers on its host, if it can."""
        self.transports: dict[CommGroup, str] = {}
        """What each group that has been connected exchanges tensors through."""
        self.warnings: list[str] = []
        """What the user has been warned of about these devices, such as a transport that could not be used.

        A mesh's executors share the list.
        """
        self.awaited: Awaited | None = None
        """What the latest `wait` was last seen to wait for. Any thread may read it."""
        self._ended: str | None = None
        self._epochs = itertools.count(1)

    @abc.abstractmethod
    def submit(self, rank: int, method: str, *arguments: Any) -> Any:
        """Start a method of one worker, and return a handle for `wait`."""

    @abc.abstractmethod
    def wait(self, calls: Calls, collective: bool = False, deadline: float | None = None) -> list[Any]:
        """Return the results of `calls`, in order. Any thread may wait.

        If the calls are `collective`, the other workers may be waiting for one that fails, so any error kills the
        executor. So does passing the `deadline`, which by default is the mesh's timeout from now.
        """

    @abc.abstractmethod
    def connect(self, comm_groups: Iterable[CommGroup]) -> None:
        """Give each group that has none its communicators."""

    @abc.abstractmethod
    def kill(self, why: str = "the devices were stopped") -> None:
        """End every worker and free its memory. Callers that are waiting are told `why`."""

    def rpc(self, rank: int, method: str, *arguments: Any) -> Any:
        """Run a method of one worker, and return its result."""
        return self.wait({rank: self.submit(rank, method, *arguments)})[0]

    def collective_rpc(self, method: str, *arguments: Any) -> list[Any]:
        """Run a method of every worker, and return the results by rank."""
        return self.wait(self._submit_to_all(method, *arguments))

    @property
    def alive(self) -> bool:
        return self._ended is None

    @property
    def is_whole(self) -> bool:
        """Whether it is alive, and no worker is known to have died since the last call."""
        return self.alive

    @property
    def pids(self) -> list[int]:
        """The id of each rank's process."""
        return [os.getpid()] * len(self.names)

    def is_local(self, rank: int) -> bool:
        """Whether a rank is on this process's host."""
        return True

    @property
    def spans_hosts(self) -> bool:
        return any(self.hosts)

    @property
    def representatives(self) -> list[int]:
        """For each rank, the first that is the same device on the same host, and so can answer for it.

        A card is known by its UUID, because Ray may give one card to devices with different names.
        """
        devices = (uuid or name for uuid, name in zip(self.card_uuids, self.names, strict=True))
        places = list(zip(self.hosts, devices, strict=True))
        return [places.index(place) for place in places]

    def next_epoch(self) -> int:
        """A number for a request, by which collectives check that their members are in step."""
        return next(self._epochs)

    def label(self, rank: int) -> str:
        """What messages call a rank."""
        return f"device {rank} ({self.names[rank]})"

    def labels(self, ranks: Iterable[int]) -> str:
        return " and ".join(map(self.label, ranks))

    def lateness(self, deadline: float) -> str | None:
        """Which devices the call with this deadline is waiting for, as an error's text. It never waits."""
        awaited = self.awaited
        if awaited is None or awaited.deadline != deadline:
            return None
        return str(WorkersLost(f"{self.labels(awaited.ranks)} {MISSED_DEADLINE}"))

    def _note_devices(self, opened: Sequence[Opened]) -> None:
        self.hardware = [each.hardware for each in opened]
        self.card_uuids = [each.card_uuid for each in opened]

    def _submit_to_all(self, method: str, *arguments: Any) -> Calls:
        return {rank: self.submit(rank, method, *arguments) for rank in range(len(self.names))}

    def _error_for(self, rank: int, cause: BaseException, collective: bool) -> MetaBackendError:
        """The error to raise for an exception in a worker. Only a refusal of ours leaves the workers usable."""
        if collective or not isinstance(cause, MetaBackendError):
            return self._fail(f"{self.label(rank)} failed: {cause}", is_final=True)
        return DeviceError(f"{self.label(rank)}: {cause}") if isinstance(cause, DeviceError) else cause

    def _fail(self, what: str, is_final: bool = False) -> DeviceError:
        """Kill the executor, and return the error to raise. A failure that is not final is worth another try."""
        self.kill(what)
        # Other callers hear the first cause, not that it ended their workers.
        return DeviceError(str(WorkersLost(what))) if is_final else WorkersLost(self._ended or what)


class Launcher(Protocol):
    """Starts a mesh's executors, and holds what outlives each of them. It is called in the dispatcher's turn."""

    def specs(self) -> list[DeviceSpec]:
        """The mesh's devices, with "auto" and "@each" resolved."""

    def launch(self) -> Executor:
        """Start workers for as many of the devices as there is room for."""

    def retire_if_outgrown(self, executor: Executor) -> None:
        """Kill an executor that lacks devices, if there is room for them again."""

    def close(self) -> None:
        """Give back what it holds. The last executor has been killed by then."""
