"""Measures an executor's devices and links for the cost model."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from meta_backend.backends.autotune.probe import Case
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.runtime.executor import Executor
from meta_backend.sharding.hardware import Hardware, Link, Speed

T = TypeVar("T")
_FRESH_SECONDS = 30.0
# A device that is slower than its like may only be disturbed, for seconds, and its share lasts as long as the model.
_SECOND_LOOKS, _PAUSE_SECONDS = 4, 0.5
# Like devices that differ by less are taken as equal: a noisy measurement would only unbalance them.
_NOISE = 1.15
_SMALLEST_BYTES, _LARGEST_BYTES, _LOCAL_BYTES, _ENOUGH_SECONDS = 1 << 18, 1 << 24, 1 << 20, 0.02
# With more hosts, only the links to the first are timed.
_MOST_HOSTS_IN_PAIRS = 5
_SHARED_MEMORY_BYTES_PER_SECOND, _STORED_BYTES = 4e9, 1 << 17


def _remembered(executor: Executor, key: object, measure: Callable[[], T]) -> T:
    if key not in executor.measurements or time.monotonic() > executor.measurements[key][0] + _FRESH_SECONDS:
        found = measure()
        executor.measurements[key] = time.monotonic(), found
    return executor.measurements[key][1]


def _evened(found: Sequence[Speed], builds: Sequence[object], noise: float = _NOISE) -> list[Speed]:
    def typical(build: object) -> Speed:
        alike = (speed for speed, each in zip(found, builds, strict=True) if each == build)
        return Speed(*map(statistics.median, zip(*alike, strict=True)))

    pairs = zip(found, map(typical, builds), strict=True)
    return [usual if noise**-0.5 < own.flops / usual.flops < noise**0.5 else own for own, usual in pairs]


def speeds(executor: Executor, work: Mapping[Case, float], options: KernelOptions) -> list[Speed]:
    """All at once, as they will run."""

    def measure() -> list[Speed]:
        for rank in set(executor.representatives):  # the probe first, so that it disturbs nothing
            executor.rpc(rank, "rank_kernels", set(work) or {Case("F32", "medium")}, options)
        builds = list(zip(executor.hardware, executor.threads, strict=True))

        def timed() -> list[Speed]:
            """Like devices on one host differ only by the scheduler's luck."""
            places = list(zip(builds, executor.hosts, strict=True))
            return _evened(executor.collective_rpc("time_work", dict(work), options), places, math.inf)

        found = timed()
        for _ in range(_SECOND_LOOKS):
            if len(set(_evened(found, builds))) <= len(set(builds)):
                break
            time.sleep(_PAUSE_SECONDS)
            found = list(map(max, found, timed()))
        return _evened(found, builds)

    return _remembered(executor, (frozenset(work), options), measure)


def speeds_if_unequal(executor: Executor, work: Mapping[Case, float], options: KernelOptions) -> list[Speed]:
    """Like devices on one host are taken as equal without being timed, and then the list is empty."""
    may_differ = len(set(executor.hardware)) > 1 or executor.spans_hosts
    return speeds(executor, work, options) if work and may_differ else []


def _link(seconds_for: Callable[[int], float], largest: int) -> Link:
    latency, nbytes = seconds_for(4), _SMALLEST_BYTES
    while (seconds := seconds_for(nbytes)) < _ENOUGH_SECONDS and nbytes < largest:
        nbytes *= 4
    return Link(latency, nbytes / max(seconds - latency, seconds / 4))


def _between(executor: Executor, pair: tuple[int, int]) -> Link:
    def seconds_for(nbytes: int) -> float:
        epoch = executor.next_epoch()
        calls = {rank: executor.submit(rank, "time_exchange", pair, nbytes, epoch) for rank in pair}
        samples = [each for both in executor.wait(calls, collective=True) for each in both]
        # A network lets a first burst through too fast; on one host, only a busy core makes a sample differ.
        return float(min(samples) if is_local or nbytes < _SMALLEST_BYTES else statistics.median(samples))

    executor.connect([(pair, False)])
    is_local = executor.hosts[pair[0]] == executor.hosts[pair[1]] and not executor.kinds[pair[0]].is_accelerator
    return _link(seconds_for, _LOCAL_BYTES if is_local else _LARGEST_BYTES)


def _to_driver(executor: Executor, rank: int) -> Link:
    def once(nbytes: int) -> float:
        start = time.perf_counter()
        executor.rpc(rank, "blank", nbytes)
        return time.perf_counter() - start

    def seconds_for(nbytes: int) -> float:
        return statistics.median(once(nbytes) for _ in range(3))

    # Between hosts a result goes through Ray's object store, which has a toll that a small reply does not pay.
    stored = _STORED_BYTES if executor.spans_hosts or not executor.is_local(rank) else 4
    if executor.is_local(rank):
        return Link(seconds_for(stored), _SHARED_MEMORY_BYTES_PER_SECOND)
    link = _link(seconds_for, _LARGEST_BYTES)
    return link._replace(seconds=max(link.seconds, seconds_for(stored) - stored / link.bytes_per_second))


def _links(executor: Executor) -> tuple[dict[tuple[int, int], Link], dict[int, Link]]:
    ranks = {host: [rank for rank, each in enumerate(executor.hosts) if each == host] for host in executor.hosts}
    links = {(host, host): _between(executor, (on[0], on[1])) for host, on in ranks.items() if on[1:]}
    for a, b in itertools.combinations(ranks, 2):
        if a == 0 or len(ranks) <= _MOST_HOSTS_IN_PAIRS:
            links[a, b] = _between(executor, (ranks[a][0], ranks[b][0]))
        else:
            links[a, b] = min(links[0, a], links[0, b], key=lambda link: link.bytes_per_second)
    return links, {host: _to_driver(executor, on[0]) for host, on in ranks.items()}


def profile_hardware(executor: Executor, work: Mapping[Case, float], options: KernelOptions) -> Hardware:
    links = _remembered(executor, "links", functools.partial(_links, executor))
    is_accelerator = [kind.is_accelerator for kind in executor.kinds]
    return Hardware("measured", executor.names, is_accelerator, executor.hosts, speeds(executor, work, options), *links)
