"""Collectives over real sockets on loopback. Each member is a thread, and the reference is the NumPy simulator."""

import contextlib
import json
import socket
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from meta_backend.backends.cpu.cpu_backend import CpuBackend
from meta_backend.backends.cpu.shared_memory import SharedMemoryCommunicator
from meta_backend.collectives import host_exchange, tcp
from meta_backend.collectives.across_hosts import AcrossHosts
from meta_backend.collectives.segment import Segment, new_segment
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import F32
from meta_backend.ir.graph import Value
from meta_backend.sharding.placement import Split
from meta_backend.sharding.program import Collective
from meta_backend.sharding.simulate import exchange

LAYOUTS = [[(0,), (1,)], [(0,), (1,), (2,)], [(0, 2), (1,), (3,)], [(0, 1), (2, 3)]]


class Store:
    def __init__(self):
        self.values = defaultdict(Future, {str(member): Future() for member in range(4)})

    def put(self, key, value):
        self.values[key].set_result(value)

    def wait_for(self, key):
        return self.values[key].result(30)


def on_threads(function, *arguments):
    with ThreadPoolExecutor(len(arguments[0])) as pool:
        return list(pool.map(function, *arguments))


@contextlib.contextmanager
def connected(members, timeout=30, silence=30, store=None):
    store = store or Store()
    connections = on_threads(lambda member: tcp.connect(member, members, "127.0.0.1", store), range(members))
    with contextlib.ExitStack() as sockets:
        for each in connections:
            for connection in each.values():
                sockets.enter_context(connection)
        yield [tcp.TcpGroup(each, timeout, silence) for each in connections]


@pytest.fixture(scope="module", params=LAYOUTS, ids=str)
def communicators(request):
    by_host = request.param
    ranks = sum(map(len, by_host))
    with connected(len(by_host)) as groups, new_segment() as path:
        found = {}
        for number, (here, group) in enumerate(zip(by_host, groups, strict=True)):
            for rank in here:
                local = SharedMemoryCommunicator(Segment(path, ranks), rank, 30, CpuBackend(1).combiner, here, number)
                found[rank] = AcrossHosts(rank, by_host, local, group if rank == here[0] else None)
        yield [found[rank] for rank in range(ranks)]


def random_steps(kind, members, rng, may_round):
    """Shares are uneven, in two segments, and sometimes empty."""
    width, split, counts = int(rng.choice([3, 2000])), None, ()
    sizes = rng.integers(0, 4, (members if kind == "all_to_all" else 2, members))
    sizes[0, 0] += 1
    sources = results = [(2, int(sizes.sum()), width)] * members
    if kind == "all_to_all":
        counts = tuple(map(tuple, sizes.tolist()))
        sources, results = ([(rows, width) for rows in sizes.sum(dim).tolist()] for dim in (1, 0))
    elif kind != "all_reduce":
        split = Split(1, tuple(map(tuple, sizes.tolist())))
        parts = [(2, size, width) for size in split.sizes()]
        sources, results = (parts, results) if kind == "all_gather" else (sources, parts)
    ends = [(Value(source, F32), Value(result, F32)) for source, result in zip(sources, results, strict=True)]
    return [
        Collective(kind, tuple(range(members)), *each, split, "", counts=counts, may_round=may_round) for each in ends
    ]


def run_in_place(communicator, step, source):
    """With one buffer for the source and the result, as a GPU has."""
    buffer = np.full(step.whole.nbytes // 4, np.nan, np.float32)
    buffer[: source.size] = source.ravel()
    communicator.begin(1)
    communicator.prepare_at(step, buffer.ctypes.data, buffer.ctypes.data)()
    return buffer[: step.result.nbytes // 4].reshape(step.result.shape)


@pytest.mark.parametrize("may_round", [False, True])
@pytest.mark.parametrize("kind", ["all_reduce", "reduce_scatter", "all_gather", "all_to_all"])
def test_every_collective(communicators, kind, may_round, monkeypatch):
    # A large sum then has several chunks, and a short last one.
    monkeypatch.setattr(host_exchange, "_CHUNK_ELEMENTS", 1500)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        steps = random_steps(kind, len(communicators), rng, may_round)
        sources = [1 + rng.random(step.source.shape, np.float32) for step in steps]
        found = on_threads(run_in_place, communicators, steps, sources)
        for own, expected in zip(found, exchange(list(zip(steps, sources, strict=True))), strict=True):
            np.testing.assert_allclose(own, expected, 2**-7 if may_round else 1e-6)
            if kind in ("all_reduce", "all_gather"):
                np.testing.assert_array_equal(own, found[0], "every member has the same bits")


def test_rounding_is_to_the_nearest_bf16_and_keeps_nan(communicators):
    members, part = len(communicators), np.float32([1.00391, 1.0039, -3e38, 1e-30, np.inf, np.nan, 0])
    part.view(np.uint32)[-1] = 0x7FFFFFFF  # a GPU's NaN, which adding half a unit would turn into zero
    ends = Value(part.shape, F32), Value((members * part.size,), F32)
    step = Collective("all_gather", tuple(range(members)), *ends, Split(0, ((7,) * members,)), "", may_round=True)
    expected = torch.tensor(part).bfloat16().float().repeat(members).numpy()
    for found in on_threads(run_in_place, communicators, [step] * members, [part] * members):
        np.testing.assert_array_equal(found, expected)


def test_a_peer_that_computes_for_long_is_not_taken_for_a_dead_link():
    sent, received = np.arange(8 << 20, dtype=np.int32), np.zeros(8 << 20, np.int32)
    with connected(2, silence=0.3) as (first, second), ThreadPoolExecutor(1) as pool:
        sending = pool.submit(first.exchange, {1: sent}, {})
        time.sleep(1.5)
        second.exchange({}, {0: received})
        sending.result(30)
    np.testing.assert_array_equal(received, sent)


def test_a_peer_that_is_late_gone_or_out_of_step_is_an_error():
    x = np.zeros(4)
    with connected(2, timeout=0.1) as (first, second):
        with pytest.raises(DeviceError, match=r"did not join a collective within 0\.1 s"):
            first.exchange({1: x}, {})
        second.begin(7)
        with pytest.raises(DeviceError, match="out of step"):
            second.exchange({}, {0: x})
    with connected(2) as (first, second):
        second._connections[0].close()
        with pytest.raises(tcp.PeerLost, match="another host stopped"):
            first.exchange({}, {1: x})


def test_a_caller_without_the_secret_is_dropped_and_the_port_closes_afterwards():
    class Overheard(Store):
        def put(self, key, value):
            if key == "0":
                self.address = tuple(json.loads(value)[:2])
                self.stranger = socket.create_connection(self.address, 30)
                self.stranger.sendall(bytes(35) + b"\x01")
            super().put(key, value)

    sent, received = np.ones(4), np.zeros(4)
    with connected(2, store=(store := Overheard())) as groups, store.stranger:
        on_threads(tcp.TcpGroup.exchange, groups, [{1: sent}, {}], [{}, {0: received}])
        assert store.stranger.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(store.address, 30)
    np.testing.assert_array_equal(received, sent)
