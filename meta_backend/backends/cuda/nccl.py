"""Collectives between GPUs, on device memory.

They are queued on the device's stream and have no deadline of their own. If a peer dies or stops,
the driver ends every process of the group, and the communicator with them.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable

import psutil

from meta_backend.backends.cuda.cuda import NcclId, driver, make, nccl
from meta_backend.collectives.interface import Communicator, HostCommunicator
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.errors import DeviceError
from meta_backend.sharding.program import Collective

_BYTE, _FLOAT32, _SUM = 1, 7, 0


def configure(rank: int, shares_a_card: bool, address: str | None) -> None:
    """Call before anything else of NCCL. `address` is this host's, if the mesh has others."""
    interfaces = (name for name, each in psutil.net_if_addrs().items() if any(a.address == address for a in each))
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={next(interfaces, 'lo')}")
    if address is None:
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if shares_a_card:
        # NCCL refuses two ranks on one card, unless it believes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"meta-backend-{rank}"


def new_group_id() -> bytes | None:
    """None if NCCL is not installed."""
    try:
        nccl.GetUniqueId(ctypes.byref(identity := NcclId()))
    except DeviceError:
        return None
    return bytes(identity)


class NcclCommunicator:
    def __init__(
        self,
        group_id: bytes,
        rank: int,
        ranks: int,
        stream: int,
        host: HostCommunicator,
        staged: Communicator,
        only_sends: bool,
    ) -> None:
        self._rank, self._ranks, self._stream, self._host, self._staged = rank, ranks, stream, host, staged
        self._only_sends = only_sends
        self._handle = make(nccl.CommInitRank, ranks, NcclId.from_buffer_copy(group_id), rank)
        self._prove()

    def begin(self, epoch: int) -> None:
        self._host.begin(epoch)
        if not self._only_sends:
            self._host.meet()

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        if step.split and math.prod(step.whole.shape[: step.split.dim]) > 1:  # NCCL moves only contiguous pieces
            return self._staged.prepare(step, source, result)
        return self._prepare_at(step, gg.get_data(source) if source else 0, gg.get_data(result))

    def _prepare_at(self, step: Collective, source: int, result: int) -> Callable[[], None]:
        tail, split, shape = (self._handle, self._stream), step.split, step.whole.shape
        if step.kind == "send":

            def hand_over() -> None:
                self._host.meet(step.whole.nbytes)
                move, address = (nccl.Recv, result) if self._rank else (nccl.Send, source)
                move(address, step.whole.nbytes, _BYTE, 1 - self._rank, *tail)

            return hand_over
        if step.counts:
            return functools.partial(self._exchange, step, source, result)
        if split is None:
            return lambda: nccl.AllReduce(source, result, math.prod(shape), _FLOAT32, _SUM, *tail)
        row_bytes = step.whole.dtype.nbytes(shape[split.dim + 1 :])

        def run() -> None:
            # A piece at a time, because NCCL's own gather and scatter need equal shares.
            nccl.GroupStart()
            for member in range(self._ranks):
                in_part = 0
                for start, stop in split.ranges(member):
                    nbytes, in_whole = (stop - start) * row_bytes, start * row_bytes
                    if step.kind == "all_gather":
                        nccl.Broadcast(source + in_part, result + in_whole, nbytes, _BYTE, member, *tail)
                    else:
                        nccl.Reduce(source + in_whole, result + in_part, nbytes // 4, _FLOAT32, _SUM, member, *tail)
                    in_part += nbytes if member == self._rank else 0
            nccl.GroupEnd()

        return run

    def _exchange(self, step: Collective, source: int, result: int) -> None:
        row_bytes = step.source.dtype.nbytes(step.source.shape[1:])
        nccl.GroupStart()
        for peer in range(self._ranks):
            if sent := step.counts[self._rank][peer] * row_bytes:
                nccl.Send(source, sent, _BYTE, peer, self._handle, self._stream)
            if received := step.counts[peer][self._rank] * row_bytes:
                nccl.Recv(result, received, _BYTE, peer, self._handle, self._stream)
            source += sent
            result += received
        nccl.GroupEnd()

    def _prove(self) -> None:
        """Some boards pass garbage between cards without any error, so start with a sum that is known."""
        values = (ctypes.c_float * 4096)(*[self._rank + 1] * 4096)
        memory, size = make(driver.MemAlloc_v2, ctypes.sizeof(values)), ctypes.sizeof(values)
        driver.MemcpyHtoDAsync_v2(memory, values, size, self._stream)
        nccl.AllReduce(memory, memory, len(values), _FLOAT32, _SUM, self._handle, self._stream)
        driver.StreamSynchronize(self._stream)
        driver.MemcpyDtoH_v2(values, memory, size)
        driver.MemFree_v2(memory)
        if set(values) != {self._ranks * (self._ranks + 1) / 2}:
            raise DeviceError("NCCL got a known sum wrong; set NCCL_P2P_DISABLE=1, or turn off the IOMMU and PCIe ACS")
