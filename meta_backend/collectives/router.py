"""Hands each collective to the communicator of its group."""

from collections.abc import Callable, Iterable

from meta_backend.collectives.interface import AsyncCollective, AsyncCommunicator, Communicator
from meta_backend.compat.ggml import Pointer
from meta_backend.sharding.program import Collective, CommGroup


class Router:
    def __init__(self) -> None:
        self.by_group: dict[CommGroup, Communicator] = {}

    def begin(self, epoch: int, comm_groups: Iterable[CommGroup]) -> None:
        """Only the groups that the request uses: the members of others may be at another request."""
        for comm_group in sorted(comm_groups):
            self.by_group[comm_group].begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[int | None, int | None]:
        return self.by_group[step.comm_group].homes(step, index)

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.by_group[step.comm_group].prepare(step, source, result)

    def can_overlap(self, step: Collective) -> bool:
        communicator = self._asynchronous(step)
        return communicator is not None and communicator.can_overlap(step)

    def prepare_async(self, step: Collective, source: Pointer | None, result: Pointer) -> AsyncCollective:
        communicator = self._asynchronous(step)
        assert communicator
        return communicator.prepare_async(step, source, result)

    def _asynchronous(self, step: Collective) -> AsyncCommunicator | None:
        communicator = self.by_group[step.comm_group]
        return communicator if isinstance(communicator, AsyncCommunicator) else None
