"""Hands each collective to the communicator of its lane."""

from collections.abc import Callable, Iterable

from meta_backend.collectives.interface import Communicator
from meta_backend.compat.ggml import Pointer
from meta_backend.sharding.program import Collective, Lane


class Router:
    def __init__(self) -> None:
        self.by_lane: dict[Lane, Communicator] = {}

    def begin(self, epoch: int, lanes: Iterable[Lane]) -> None:
        """Only the lanes that the request uses: the members of others may be at another request."""
        for lane in sorted(lanes):
            self.by_lane[lane].begin(epoch)

    def homes(self, step: Collective, index: int) -> tuple[int | None, int | None]:
        return self.by_lane[step.lane].homes(step, index)

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        return self.by_lane[step.lane].prepare(step, source, result)
