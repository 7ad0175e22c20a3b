"""Runs collectives whose results are known. Some boards pass garbage between cards without any error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from meta_backend.backends.backend import Backend
from meta_backend.backends.executable import Executable
from meta_backend.collectives.router import Router
from meta_backend.ir.dtypes import F32, Shape
from meta_backend.ir.graph import Value
from meta_backend.ir.ranges import take_ranges
from meta_backend.sharding.placement import Split
from meta_backend.sharding.program import Collective, CollectiveKind, CommGroup, Program

# NCCL has one protocol for small messages and another for large ones.
_SMALL, _LARGE = 1 << 10, 1 << 20


class _Case(NamedTuple):
    """What one member gives to a collective, and what it must get."""

    kind: CollectiveKind
    given: np.ndarray
    expected: np.ndarray
    split: Split | None = None
    counts: tuple[tuple[int, ...], ...] = ()


def wrong_collectives(backend: Backend, peers: Router, comm_group: CommGroup, rank: int, epoch: int) -> list[str]:
    """The kinds of collective that gave this member a wrong result. Every member must call this."""
    group, only_sends = comm_group
    member = group.index(rank)
    had_arena = backend.arena_bytes() > 0
    wrong: list[str] = []
    for case in [_send(member)] if only_sends else _cases(member, len(group)):
        source, result = Value(case.given.shape, F32), Value(case.expected.shape, F32)
        step = Collective(case.kind, group, source, result, case.split, "", counts=case.counts)
        program = Program({"x": source}, {}, [step], {0: result} if result.nbytes else {})
        peers.begin(epoch, [comm_group])
        results = Executable(backend, program, {}, peers).run({"x": case.given}).results
        if result.nbytes and not np.array_equal(results[0], case.expected):
            wrong.append(case.kind)
    if not had_arena:
        backend.release_arena()
    return list(dict.fromkeys(wrong))


def _pattern(seed: int, shape: Shape) -> np.ndarray:
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(1, 1 << 10, shape, np.int16).astype(np.float32)


def _total(members: int, shape: Shape) -> np.ndarray:
    return sum((_pattern(member, shape) for member in range(1, members)), _pattern(0, shape))


def _send(member: int) -> _Case:
    sent, nothing = _pattern(0, (_LARGE,)), np.empty(0, np.float32)
    return _Case("send", sent, nothing) if member == 0 else _Case("send", nothing, sent)


def _cases(member: int, members: int) -> Iterator[_Case]:
    for size in (_SMALL, _LARGE):
        yield _Case("all_reduce", _pattern(member, (size,)), _total(members, (size,)))

    # Uneven shares of an inner dimension, in two segments.
    split = Split(1, (tuple(range(1, members + 1)), (5,) * members))
    shape, own = (67, sum(split.sizes()), 33), split.ranges(member)
    yield _Case("all_gather", take_ranges(_pattern(0, shape), 1, own), _pattern(0, shape), split)
    yield _Case("reduce_scatter", _pattern(member, shape), take_ranges(_total(members, shape), 1, own), split)

    everyone = range(members)
    counts = tuple(tuple(1 + origin + 2 * destination for destination in everyone) for origin in everyone)

    def rows(origin: int, destination: int) -> np.ndarray:
        return _pattern(origin * members + destination, (counts[origin][destination], _SMALL))

    sent = np.concatenate([rows(member, peer) for peer in everyone])
    yield _Case("all_to_all", sent, np.concatenate([rows(peer, member) for peer in everyone]), counts=counts)
