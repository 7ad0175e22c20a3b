"""What a device needs from a way of exchanging tensors."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

from meta_backend.compat.ggml import Pointer
from meta_backend.sharding.program import Collective


class Communicator(Protocol):
    def begin(self, epoch: int) -> None:
        """Start a request. Every rank gives the same number, and no two requests share one."""

    def homes(self, step: Collective, index: int) -> tuple[int | None, int | None]:
        """Addresses at which the source and the result of a group's `index`th collective in a request need no copy.

        They are free from the end of the collective before until the start of the one after.
        """

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        """A function that runs `step` between two ggml tensors. An empty source has none."""


class AsyncCollective(NamedTuple):
    """A collective in two halves. Between them, nothing may write its source or touch its result."""

    start: Callable[[], None]
    wait: Callable[[], None]


class AsyncCommunicator(abc.ABC):
    """The further base of a communicator whose collectives can run while the device computes."""

    @abc.abstractmethod
    def can_overlap(self, step: Collective) -> bool:
        """Whether `step` may start early and be awaited late. If so, it must have no `homes`."""

    @abc.abstractmethod
    def prepare_async(self, step: Collective, source: Pointer | None, result: Pointer) -> AsyncCollective:
        """As `prepare`. Every member starts its collectives in the same order, but may wait for them in any."""


class HostCommunicator(Communicator, Protocol):
    """One that works on host memory, through which a GPU's can go."""

    def prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """As `prepare`, between two addresses, which may be the same."""

    def meet(self, size: int = 0) -> None:
        """Wait for every member to be at the same step of the same request."""
