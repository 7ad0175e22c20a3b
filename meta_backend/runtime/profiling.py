"""Measures an executor's devices and links for the cost model."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from meta_backend.backends.autotune.probe import Case
from meta_backend.backends.matmul_kernels import KERNELS, KernelOptions
from meta_backend.ir.dtypes import WEIGHT_TYPES, DType
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.link import uses_channels
from meta_backend.sharding.hardware import PCIE_BYTES_PER_SECOND, Hardware, Link
from meta_backend.sharding.speeds import (
    Pool,
    Speed,
    concurrent_speeds,
    ranks_by_place,
    total_speed,
    usual_host_bandwidth,
)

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
# A whole call through a channel takes about this part of the time of an empty call through Ray.
_CHANNEL_TIME = 0.4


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


class _Sharers(NamedTuple):
    """The CPU devices of one host, or the actors on one card."""

    ranks: list[int]
    cores: int | None
    """Those that the CPU devices have between them."""
    at_once: float
    """How many of the devices can work at full speed at the same time."""


def _sharers(executor: Executor) -> list[_Sharers]:
    allowed, found = executor.collective_rpc("allowed_cores"), []
    for ranks in ranks_by_place(executor.representatives):
        first = ranks[0]
        if executor.kinds[first].is_accelerator:
            found.append(_Sharers(ranks, None, 1))
            continue
        is_pinned = any(allowed[rank].cores != allowed[first].cores for rank in ranks)
        cores = sum(len(allowed[rank].cores) for rank in ranks) if is_pinned else allowed[first].usable
        found.append(_Sharers(ranks, cores, min(max(cores / executor.threads[first], 1), len(ranks))))
    return found


def _pool(sharers: _Sharers, speeds: Sequence[Speed]) -> Pool:
    own = [speeds[rank] for rank in sharers.ranks]
    together = total_speed(own).times(sharers.at_once / len(own))
    if sharers.cores:
        # A CPU's bandwidth is timed within its cache, but weights come from the memory that all the cores share.
        bandwidth = max(usual_host_bandwidth(sharers.cores), *(speed.weight_bytes_per_second for speed in own))
        together = together._replace(weight_bytes_per_second=min(together.weight_bytes_per_second, bandwidth))
    return Pool(sharers.ranks, together, sharers.cores)


def _speeds_and_pools(
    executor: Executor, work: Mapping[Case, float], options: KernelOptions
) -> tuple[list[Speed], list[Pool]]:
    """Devices are timed all at once, as they will run, unless they would have to take turns.

    A short timing of those would show only the scheduler's luck, so as many as fit are timed and stand for the rest.
    """

    def measure() -> tuple[list[Speed], list[Pool]]:
        for rank in set(executor.representatives):  # the probe first, so that it disturbs nothing
            executor.rpc(rank, "rank_kernels", set(work) or {Case("F32", "medium")}, options)
        builds = list(zip(executor.hardware, executor.threads, strict=True))
        sharers = _sharers(executor)
        timed_ranks = [rank for each in sharers for rank in each.ranks[: int(each.at_once)]]

        def timed() -> list[Speed]:
            """Like devices on one host differ only by the scheduler's luck."""
            calls = {rank: executor.submit(rank, "time_work", dict(work), options) for rank in sorted(timed_ranks)}
            places = [(builds[rank], executor.hosts[rank]) for rank in calls]
            by_rank = dict(zip(calls, _evened(executor.wait(calls), places, math.inf), strict=True))
            return [by_rank[first] for first in executor.representatives]

        found = timed()
        for _ in range(_SECOND_LOOKS):
            if len(set(_evened(found, builds))) <= len(set(builds)):
                break
            time.sleep(_PAUSE_SECONDS)
            found = list(map(max, found, timed()))
        speeds = _evened(found, builds)
        return speeds, [_pool(each, speeds) for each in sharers]

    return _remembered(executor, (frozenset(work), options), measure)


def speeds_if_unequal(executor: Executor, work: Mapping[Case, float], options: KernelOptions) -> list[Speed]:
    """Like devices on one host are taken as equal without being timed, and then the list is empty."""
    may_differ = len(set(executor.hardware)) > 1 or executor.spans_hosts
    return concurrent_speeds(*_speeds_and_pools(executor, work, options)) if work and may_differ else []


def rounded_types(executor: Executor, work: Mapping[Case, float], options: KernelOptions) -> frozenset[DType]:
    """The types of weight whose kernels are coarse on every device. On one host they do not matter, so it has none."""
    if not executor.spans_hosts:
        return frozenset()
    rankings = [executor.rpc(rank, "rank_kernels", set(work), options) for rank in set(executor.representatives)]
    finer = {case.type for each in rankings for case, order in each.items() if not KERNELS[order[0]].is_coarse}
    return frozenset(WEIGHT_TYPES[case.type] for case in work if case.type not in finer)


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
        # A GPU copies straight into the memory of the caller's arrays.
        is_direct = executor.kinds[rank].is_accelerator and not executor.spans_hosts
        rate = PCIE_BYTES_PER_SECOND if is_direct else _SHARED_MEMORY_BYTES_PER_SECOND
        return Link(seconds_for(stored) * (_CHANNEL_TIME if uses_channels(executor) else 1), rate)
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
    speeds, pools = _speeds_and_pools(executor, work, options)
    return Hardware("measured", executor.names, is_accelerator, executor.hosts, speeds, pools, *links)
