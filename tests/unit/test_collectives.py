"""The shared-memory collectives, with a thread for each rank."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meta_backend as mb
from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.shared_memory import SharedMemoryCommunicator
from meta_backend.collectives import segment
from meta_backend.collectives.segment import Segment, new_segment
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Value
from meta_backend.sharding.program import Collective


def group(ranks, timeout=20):
    with new_segment() as path:
        return [
            SharedMemoryCommunicator(Segment(path, ranks), r, timeout, CpuBackend(1).combiner) for r in range(ranks)
        ]


def all_reduce(member, ranks, data, epoch=1):
    result, value = np.empty_like(data), Value(data.shape, F32)
    step = Collective("all_reduce", tuple(range(ranks)), value, value, None, "")
    member.begin(epoch)
    member.prepare_at(step, data.ctypes.data, result.ctypes.data)()
    return result


def test_every_rank_gets_the_same_bits_as_sizes_change():
    members, rng = group(3), np.random.default_rng(0)
    rounds = [rng.standard_normal((3, size), np.float32) for size in rng.integers(1, 100_000, 200)]

    def work(rank):
        return [all_reduce(members[rank], 3, terms[rank], epoch) for epoch, terms in enumerate(rounds)]

    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(work, range(3)):
            for found, terms in zip(results, rounds, strict=True):
                np.testing.assert_array_equal(found, terms[0] + terms[1] + terms[2])


def test_ranks_on_different_requests_are_never_summed():
    members = group(2)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(all_reduce, members[rank], 2, np.ones(4, np.float32), epoch=rank) for rank in range(2)]
    for peer, call in zip((1, 0), calls, strict=True):
        with pytest.raises(mb.DeviceError, match=f"device {peer} is out of step"):
            call.result()


def test_a_wait_yields_the_core_and_ends_at_its_deadline():
    member, before = group(2, timeout=1)[0], time.thread_time()
    with pytest.raises(mb.DeviceError, match="device 1 did not join a collective within 1 s"):
        all_reduce(member, 2, np.ones(4, np.float32))
    assert time.thread_time() - before < 0.2


@pytest.mark.parametrize("has_memfd", [True, False])
def test_a_limit_on_file_sizes_is_met_or_named(monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.setattr(segment, "nameless_file", lambda: -1)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200 << 20, before[1]))
    try:
        with new_segment() as path:
            writer, reader = Segment(path, 2), Segment(path, 2)
        sizes = (10, 3 << 20, 70_000, 1 << 20)
        for size in sizes:
            writer.outbox(0, size)[:size], writer.outbox(1, size)[:size] = size % 251, 252
            assert (reader.outbox(1, size)[:size] == 252).all()
            assert (reader.outbox(0, size)[:size] == size % 251).all()
        with pytest.raises(mb.DeviceError, match="raise `ulimit -f`"):
            writer.inbox(200 << 20)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not os.path.exists(path) or has_memfd
