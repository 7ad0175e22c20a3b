"""Two cards, their driver and an NCCL that fails on request, for a machine that has none of them.

A card computes as a CPU does, and its memory is the process's. What is queued on a stream runs only when something
waits for it, which is as late as a GPU may run it. Members exchange files in the folder that FAKE_CARDS names.
"""

import contextlib
import ctypes
import itertools
import os
import secrets
import threading
import time
from collections import Counter, deque
from pathlib import Path

import numpy as np

_FLOAT32, _SYSTEM_ERROR = 7, 2
REFUSAL = "Error while creating shared memory segment /dev/shm/nccl-test"


def environment(folder):
    """The variables with which a Ray has two logical GPUs, and its workers have these cards."""
    return {
        "FAKE_CARDS": str(folder),
        "CUDA_VISIBLE_DEVICES": "4,7",
        "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}',
        "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR": "fake_cards.install",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    }


def _folder():
    return Path(os.environ["FAKE_CARDS"])


def _fault():
    """The test leaves it in a file, so that one Ray serves for all of them."""
    with contextlib.suppress(FileNotFoundError):
        return (_folder() / "fault").read_text()


def _bytes_at(address, count):
    return np.frombuffer((ctypes.c_char * count).from_address(address), np.uint8)


class _Library:
    """Offers its methods as ctypes offers a library's functions."""

    def __getitem__(self, name):
        def call(*arguments):
            plain = (a.value if isinstance(a, ctypes.c_int64) else getattr(a, "_obj", a) for a in arguments)
            return getattr(self, name)(*plain) or 0

        return call


class Driver(_Library):
    def __init__(self):
        self.streams, self._events, self._memory = {}, {}, []
        self._handles = itertools.count(1)

    def cuDriverGetVersion(self, version):
        version.value = 13000

    def cuDeviceGet(self, device, ordinal):
        device.value = ordinal

    def cuDeviceGetUuid_v2(self, identity, device):
        identity.raw = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device]).to_bytes(16)

    def cuStreamCreateWithPriority(self, stream, flags, priority):
        stream.value = next(self._handles)
        self.streams[stream.value] = deque()

    def cuMemAlloc_v2(self, address, nbytes):
        self._memory.append(np.empty(nbytes, np.uint8))
        address.value = self._memory[-1].ctypes.data

    def cuEventCreate(self, event, flags):
        event.value = next(self._handles)

    def cuEventRecord(self, event, stream):
        queue = self.streams.get(stream)  # the stream that computes has none, because its work is done at once
        reached = threading.Event()
        reached.set() if queue is None else queue.append(reached.set)
        self._events[event] = queue, reached

    def cuStreamWaitEvent(self, stream, event, flags):
        queue, reached = self._events[event]
        while not reached.is_set():
            queue.popleft()()

    def cuMemcpy2DAsync_v2(self, copy, stream):
        source, target, width = copy.source, copy.target, copy.width_bytes
        assert 0 < width <= min(source.pitch, target.pitch)

        def run():
            for row in range(copy.height):
                ctypes.memmove(target.device + row * target.pitch, source.device + row * source.pitch, width)

        self.streams[stream].append(run)


class _Group:
    def __init__(self, name, rank, ranks):
        self.name, self.rank, self.ranks = name, rank, ranks
        self._sent, self._received = Counter(), Counter()

    def post(self, peer, address, nbytes):
        self._sent[peer] += 1
        path = _folder() / f"{self.name}-{self.rank}-{peer}-{self._sent[peer]}"
        path.with_suffix(".part").write_bytes(ctypes.string_at(address, nbytes))
        path.with_suffix(".part").rename(path)

    def fetch(self, peer):
        self._received[peer] += 1
        path, deadline = _folder() / f"{self.name}-{peer}-{self.rank}-{self._received[peer]}", time.monotonic() + 30
        while not path.exists():
            assert time.monotonic() < deadline, f"member {peer} sent nothing"
            time.sleep(0.001)
        data = np.fromfile(path, np.uint8)
        path.unlink()
        return data


class Nccl(_Library):
    def __init__(self, driver):
        self._driver, self._groups, self._grouped = driver, {}, threading.local()

    def ncclGetErrorString(self, status):
        return b"unhandled system error (run with NCCL_DEBUG=INFO for details)"

    def ncclGetLastError(self, comm):
        return REFUSAL.encode()

    def ncclGetUniqueId(self, identity):
        identity.internal[0] = secrets.randbits(31)

    def ncclCommInitRank(self, comm, ranks, identity, rank):
        if _fault() == "refuses":
            # As in NCCL, the others go on waiting for the member that failed.
            return _SYSTEM_ERROR if rank == 1 else time.sleep(600)
        group = _Group(identity.internal[0], rank, ranks)
        comm.value = id(group)
        self._groups[id(group)] = group

    def ncclGroupStart(self):
        self._grouped.calls = []

    def ncclGroupEnd(self):
        calls, self._grouped.calls = self._grouped.calls, None
        for half in (0, 1):  # every member offers its data before it waits for any
            for stream, *halves in calls:
                self._driver.streams[stream].append(halves[half])

    def _queue(self, comm, stream, source, destinations, result, origins, count, dtype):
        """Sends `source` to some members, and leaves in `result` the sum of what others send."""
        group, nbytes = self._groups[comm], count * (4 if dtype == _FLOAT32 else 1)

        def send():
            time.sleep(600 * (_fault() == "hangs"))
            for peer in destinations:
                group.post(peer, source, nbytes)

        def receive():
            terms = [group.fetch(peer).view(np.float32 if dtype == _FLOAT32 else np.uint8) for peer in origins]
            if terms:
                total = sum(terms[1:], terms[0])
                if _fault() == "sums wrongly" and group.rank == 1 and dtype == _FLOAT32:
                    total[-1] += 1
                _bytes_at(result, nbytes)[:] = total.view(np.uint8)

        if getattr(self._grouped, "calls", None) is None:
            self._driver.streams[stream] += (send, receive)
        else:
            self._grouped.calls.append((stream, send, receive))

    def _members(self, comm, root=None):
        group = self._groups[comm]
        return range(group.ranks) if root in (None, group.rank) else ()

    def ncclAllReduce(self, source, result, count, dtype, op, comm, stream):
        self._queue(comm, stream, source, self._members(comm), result, self._members(comm), count, dtype)

    def ncclReduce(self, source, result, count, dtype, op, root, comm, stream):
        self._queue(comm, stream, source, [root], result, self._members(comm, root), count, dtype)

    def ncclBroadcast(self, source, result, count, dtype, root, comm, stream):
        self._queue(comm, stream, source, self._members(comm, root), result, [root], count, dtype)

    def ncclSend(self, source, count, dtype, peer, comm, stream):
        self._queue(comm, stream, source, [peer], 0, (), count, dtype)

    def ncclRecv(self, result, count, dtype, peer, comm, stream):
        self._queue(comm, stream, 0, (), result, [peer], count, dtype)


def install():
    """Give this process the cards. It imports little, because Ray runs it in each of its workers."""
    from meta_backend.backends.cuda import cuda
    from meta_backend.backends.cuda.kind import CudaKind
    from meta_backend.backends.device_kind import Gpu
    from meta_backend.compat import ggml
    from meta_backend.errors import DeviceError

    libraries = {"cuda": (driver := Driver()), "nccl": Nccl(driver)}

    def open_library(name):
        if name not in libraries or (name == "nccl" and _fault() == "is missing"):
            raise DeviceError(f"lib{name} was not found")
        return libraries[name]

    def usable_gpus(kind):
        cpu = ggml.gg.backend_dev_by_type(ggml.DEVICE_CPU)
        cards = filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        return [Gpu(kind.device_name(ordinal), "a fake card", cpu) for ordinal, _ in enumerate(cards)]

    def open_card(kind, device, host):
        from meta_backend.backends.cpu.cpu_backend import CpuBackend
        from meta_backend.backends.cuda.collective_stream import CollectiveStream
        from meta_backend.backends.cuda.connected import ConnectedGpu

        class Card(ConnectedGpu, CpuBackend):
            stream = 0

        CollectiveStream.scratch_bytes = 1 << 16  # so that small tensors go in several parts too
        (_folder() / f"opened-{os.getpid()}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return Card(1)

    cuda.open_library = open_library
    CudaKind.usable_gpus = usable_gpus
    CudaKind.open = open_card
