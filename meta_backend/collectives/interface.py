"""What a device needs from a way of exchanging tensors."""

from collections.abc import Callable
from typing import Protocol

from meta_backend.sharding.program import Collective


class Communicator(Protocol):
    def begin(self, epoch: int) -> None:
        """Start a request. Every rank gives the same number, and no two requests share one."""

    def prepare(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        """A function that runs `step` from the address `source` to the address `result`."""
