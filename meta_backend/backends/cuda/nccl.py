"""Collectives between GPUs, on device memory.

They are queued on a stream of their own and have no deadline. If a peer dies or stops, the driver ends every process
of the group, and the communicator with them.
"""

import ctypes
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from meta_backend.backends.cuda.collective_stream import CollectiveStream
from meta_backend.backends.cuda.cuda import NcclId, make, nccl
from meta_backend.collectives.interface import AsyncCollective, AsyncCommunicator, HostCommunicator
from meta_backend.compat.ggml import Pointer, gg
from meta_backend.sharding.placement import Split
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


def new_group_id() -> bytes:
    """Raises DeviceError if NCCL is not installed, or cannot start."""
    nccl.GetUniqueId(ctypes.byref(identity := NcclId()))
    return bytes(identity)


class _Piece(NamedTuple):
    """Where a run of a member's share lies in one row of the whole tensor, and in one row of that member's part."""

    in_whole: int
    in_part: int
    nbytes: int


class _Share(NamedTuple):
    """A member's share of each row. A row is what one index of the dimensions before the split one selects."""

    pieces: list[_Piece]
    nbytes: int


def _shares(split: Split, unit_bytes: int) -> Iterator[_Share]:
    for ranges in split.pieces:
        pieces, in_part = [], 0
        for start, stop in ranges:
            pieces.append(_Piece(start * unit_bytes, in_part, (stop - start) * unit_bytes))
            in_part += pieces[-1].nbytes
        yield _Share(pieces, in_part)


class NcclCommunicator(AsyncCommunicator):
    """One member's end of a group. `host` joins the same members, and checks that they are at the same request."""

    def __init__(
        self, group_id: bytes, rank: int, ranks: int, stream: CollectiveStream, host: HostCommunicator, only_sends: bool
    ) -> None:
        self._rank, self._ranks = rank, ranks
        self._stream, self._host, self._only_sends = stream, host, only_sends
        handle = make(nccl.CommInitRank, ranks, NcclId.from_buffer_copy(group_id), rank)
        self._queue = (handle, stream.handle)
        """The last two arguments of each of NCCL's collectives."""

    def begin(self, epoch: int) -> None:
        self._host.begin(epoch)
        if not self._only_sends:
            self._host.meet()

    def homes(self, step: Collective, index: int) -> tuple[None, None]:
        return None, None

    def can_overlap(self, step: Collective) -> bool:
        """The start of a send blocks until the other end is there, so an earlier start would only hold work up."""
        return step.kind != "send"

    def prepare(self, step: Collective, source: Pointer | None, result: Pointer) -> Callable[[], None]:
        start, wait = self.prepare_async(step, source, result)

        def run() -> None:
            start()
            wait()

        return run

    def prepare_async(self, step: Collective, source: Pointer | None, result: Pointer) -> AsyncCollective:
        addresses = gg.get_data(source) if source else 0, gg.get_data(result)
        if step.kind == "send":
            launch = self._send
        elif step.counts:
            launch = self._all_to_all
        elif step.split:
            launch = self._gather_or_scatter
        else:
            launch = self._all_reduce
        return self._stream.beside_compute(functools.partial(launch, step, *addresses))

    def _send(self, step: Collective, source: int, result: int) -> None:
        self._host.meet(step.whole.nbytes)
        if self._rank == 0:
            nccl.Send(source, step.whole.nbytes, _BYTE, 1, *self._queue)
        else:
            nccl.Recv(result, step.whole.nbytes, _BYTE, 0, *self._queue)

    def _all_reduce(self, step: Collective, source: int, result: int) -> None:
        nccl.AllReduce(source, result, math.prod(step.whole.shape), _FLOAT32, _SUM, *self._queue)

    def _all_to_all(self, step: Collective, source: int, result: int) -> None:
        row_bytes = step.source.dtype.nbytes(step.source.shape[1:])
        nccl.GroupStart()
        for peer in range(self._ranks):
            if sent := step.counts[self._rank][peer] * row_bytes:
                nccl.Send(source, sent, _BYTE, peer, *self._queue)
            if received := step.counts[peer][self._rank] * row_bytes:
                nccl.Recv(result, received, _BYTE, peer, *self._queue)
            source += sent
            result += received
        nccl.GroupEnd()

    def _gather_or_scatter(self, step: Collective, source: int, result: int) -> None:
        """NCCL moves only contiguous memory, so rows are packed, as many at a time as the scratch memory holds."""
        assert step.split
        if not step.whole.nbytes:
            return
        shape, dim = step.whole.shape, step.split.dim
        shares = list(_shares(step.split, step.whole.dtype.nbytes(shape[dim + 1 :])))
        rows, row_bytes = math.prod(shape[:dim]), step.whole.dtype.nbytes(shape[dim:])
        gathers = step.kind == "all_gather"
        whole, part = (result, source) if gathers else (source, result)
        move_rows = self._gather_rows if gathers else self._scatter_rows
        most_rows = max(1, self._stream.scratch_bytes // row_bytes)
        for first in range(0, rows, most_rows):
            count = min(most_rows, rows - first)
            addresses = whole + first * row_bytes, part + first * shares[self._rank].nbytes
            if count == 1:
                self._move_row(gathers, shares, *addresses)
            else:
                move_rows(shares, count, row_bytes, *addresses)

    def _move_row(self, gathers: bool, shares: list[_Share], whole: int, part: int) -> None:
        """A piece at a time, because NCCL's own gather and scatter need equal shares."""
        nccl.GroupStart()
        for member, share in enumerate(shares):
            for piece in share.pieces:
                # NCCL looks at the part only on the member that owns it.
                in_part, in_whole = part + piece.in_part, whole + piece.in_whole
                if gathers:
                    nccl.Broadcast(in_part, in_whole, piece.nbytes, _BYTE, member, *self._queue)
                else:
                    nccl.Reduce(in_whole, in_part, piece.nbytes // 4, _FLOAT32, _SUM, member, *self._queue)
        nccl.GroupEnd()

    def _packed(self, shares: list[_Share], rows: int) -> list[int]:
        """The address of each member's part in the scratch memory."""
        return [self._stream.scratch + rows * sum(s.nbytes for s in shares[:member]) for member in range(self._ranks)]

    def _gather_rows(self, shares: list[_Share], rows: int, row_bytes: int, whole: int, part: int) -> None:
        parts = self._packed(shares, rows)
        parts[self._rank] = part
        nccl.GroupStart()
        for member, (share, address) in enumerate(zip(shares, parts, strict=True)):
            if share.nbytes:
                nccl.Broadcast(address, address, rows * share.nbytes, _BYTE, member, *self._queue)
        nccl.GroupEnd()
        for share, address in zip(shares, parts, strict=True):
            for in_whole, in_part, nbytes in share.pieces:
                self._stream.copy_rows(whole + in_whole, row_bytes, address + in_part, share.nbytes, nbytes, rows)

    def _scatter_rows(self, shares: list[_Share], rows: int, row_bytes: int, whole: int, part: int) -> None:
        terms = self._packed(shares, rows)
        for share, address in zip(shares, terms, strict=True):
            for in_whole, in_part, nbytes in share.pieces:
                self._stream.copy_rows(address + in_part, share.nbytes, whole + in_whole, row_bytes, nbytes, rows)
        nccl.GroupStart()
        for member, (share, address) in enumerate(zip(shares, terms, strict=True)):
            if share.nbytes:
                nccl.Reduce(address, part, rows * share.nbytes // 4, _FLOAT32, _SUM, member, *self._queue)
        nccl.GroupEnd()
