"""The driver's end of the ways by which requests and tensors reach workers that are all on its host."""

import contextlib
import weakref
from typing import Any

from meta_backend.collectives.segment import Segment
from meta_backend.runtime.card_route import CardRoute
from meta_backend.runtime.channel import Channel
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.inline import InlineExecutor
from meta_backend.runtime.messages import Ask, Control
from meta_backend.runtime.result_pool import ResultPool


class NeedsSetup(Exception):
    """The workers would have to be asked something first, on a thread that must not wait for them."""


class Link:
    """What one executor's calls share. Only the thread that has the dispatcher's turn may use it."""

    def __init__(self, in_process: bool) -> None:
        self.results = ResultPool()
        self.cards = CardRoute(in_process)
        self.busy: set[int] = set()
        """The ranks that may still be working on a request which nobody waits for. A channel could overtake it."""
        self._channels: list[Channel] | None = [] if in_process else None

    def channels(self, executor: Executor, ask: Ask) -> list[Channel]:
        """One for each rank, or none at all."""
        if self._channels is None:
            paths = ask("open_channel") if uses_channels(executor) else []
            self._channels = []
            with contextlib.suppress(OSError):  # this host has no /proc
                self._channels = [Channel(rank, each) for rank, each in enumerate(paths)]
        return self._channels

    def trim(self, ask: Ask) -> None:
        """Free the buffers that are not in use."""
        self.results.trim(ask)
        self.cards.trim(ask)


# An executor drops its segment once its workers have ended, and that frees the link's buffers too.
_links: weakref.WeakKeyDictionary[Segment, Link] = weakref.WeakKeyDictionary()


def link_of(executor: Executor) -> Link | None:
    segment = executor.segment
    if segment is None or executor.spans_hosts:
        return None
    if segment not in _links:
        _links[segment] = Link(isinstance(executor, InlineExecutor))
    return _links[segment]


def uses_channels(executor: Executor) -> bool:
    """A CPU device with several threads gets no channel.

    The channel's thread would start a second OpenMP team, and with more threads than cores OpenMP sleeps at its
    barriers, which slows every op.
    """
    return bool(link_of(executor)) and not isinstance(executor, InlineExecutor) and max(executor.threads) == 1


def asking(executor: Executor, deadline: float | None) -> Ask:
    """Without a deadline, it raises NeedsSetup in place of waiting."""

    def ask(method: str, *arguments: Any) -> list[Any]:
        if deadline is None:
            raise NeedsSetup
        calls = {rank: executor.submit(rank, "run", Control(method, arguments)) for rank in range(len(executor.names))}
        return executor.wait(calls, collective=True, deadline=deadline)

    return ask
