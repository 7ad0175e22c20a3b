"""Proves that each pair of a mesh's devices exchanges tensors correctly, and times the exchange."""

import itertools
import statistics
from typing import Any, NamedTuple

from meta_backend.runtime.executor import Executor

_SMALL_BYTES, _LARGE_BYTES = 4, 16 << 20


class PairReport(NamedTuple):
    ranks: tuple[int, int]
    names: tuple[str, str]
    card_uuids: tuple[str | None, str | None]
    transport: str
    wrong: list[str]
    """The kinds of collective that got a known answer wrong."""
    latency_seconds: float
    bytes_per_second: float
    """The size of a large tensor, over the time that its all-reduce takes."""


def check_pairs(executor: Executor) -> list[PairReport]:
    """One pair at a time, through the transport that a model would use."""
    return [_check(executor, pair) for pair in itertools.combinations(range(len(executor.names)), 2)]


def _check(executor: Executor, pair: tuple[int, int]) -> PairReport:
    def on_both(method: str, *arguments: Any) -> list[Any]:
        epoch = executor.next_epoch()
        calls = {rank: executor.submit(rank, method, *arguments, epoch) for rank in pair}
        return list(itertools.chain(*executor.wait(calls, collective=True)))

    def seconds_for(nbytes: int) -> float:
        return float(statistics.median(on_both("time_exchange", pair, nbytes)))

    comm_groups = [(pair, False), (pair, True)]
    executor.connect(comm_groups)
    wrong = [kind for comm_group in comm_groups for kind in on_both("check_group", comm_group)]
    first, second = pair
    return PairReport(
        pair,
        (executor.names[first], executor.names[second]),
        (executor.card_uuids[first], executor.card_uuids[second]),
        executor.transports[pair, False],
        list(dict.fromkeys(wrong)),
        seconds_for(_SMALL_BYTES),
        _LARGE_BYTES / seconds_for(_LARGE_BYTES),
    )
