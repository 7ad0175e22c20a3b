"""Moves and sums arrays between hosts. Hosts are numbered by their place in the group."""

import math
from collections.abc import Sequence

import numpy as np

from meta_backend.collectives.tcp import TcpGroup
from meta_backend.compat.ggml import gg
from meta_backend.ir.dtypes import BF16, Shape

_ALIGNMENT = 64
# A smaller sum is bound by latency, so it goes to every host whole, in one exchange instead of two.
_LEAST_SCATTERED_BYTES = 1 << 15
# A sum takes this many elements of every term at a time, so that what it widens and adds up stays in the cache.
_CHUNK_ELEMENTS = 1 << 16


class _Scratch:
    """Memory for one exchange at a time. New memory would cost a page fault for each 4 KB, every time."""

    def __init__(self) -> None:
        self._memory, self._used = np.empty(0, np.uint8), 0

    def clear(self) -> None:
        self._used = 0

    def take(self, shape: Shape, dtype: np.dtype | type) -> np.ndarray:
        start, nbytes = self._used, math.prod(shape) * np.dtype(dtype).itemsize
        self._used += nbytes + -nbytes % _ALIGNMENT
        if self._used > self._memory.size:
            self._memory = np.empty(2 * self._used, np.uint8)
        return self._memory[start : start + nbytes].view(dtype).reshape(shape)


class HostExchange:
    """With `in_bf16`, floats travel as BF16. A host's own are rounded too, so that all hosts get the same bits.

    The arrays that it returns last until its next call.
    """

    def __init__(self, host: int, hosts: int, tcp: TcpGroup) -> None:
        self.tcp, self._host, self._hosts = tcp, host, hosts
        self._others = [each for each in range(hosts) if each != host]
        self._scratch = _Scratch()

    def all_to_all(self, offered: Sequence[np.ndarray], shapes: Sequence[Shape], in_bf16: bool) -> list[np.ndarray]:
        """Send `offered[h]` to each host h. Returns what each has sent to this one, which has those `shapes`."""
        return self._unpacked(self._packed_all_to_all(offered, shapes, in_bf16), in_bf16)

    def all_gather(self, part: np.ndarray, shapes: Sequence[Shape], in_bf16: bool) -> list[np.ndarray]:
        """Returns every host's part. They have those `shapes`."""
        return self._unpacked(self._packed_all_gather(part, shapes, in_bf16), in_bf16)

    def reduce_scatter(self, terms: Sequence[np.ndarray], out: np.ndarray, in_bf16: bool) -> None:
        """`terms` has this host's term of each host's part. `out` is contiguous."""
        self._add(self._packed_all_to_all(terms, [out.shape] * self._hosts, in_bf16), out)

    def all_reduce(self, term: np.ndarray, out: np.ndarray, in_bf16: bool) -> None:
        """Both are contiguous, and may be the same."""
        if self._hosts == 2 or term.nbytes < _LEAST_SCATTERED_BYTES:
            self._add(self._packed_all_gather(term, [term.shape] * self._hosts, in_bf16), out)
            return
        terms, sums = (np.array_split(each.reshape(-1), self._hosts) for each in (term, out))
        self.reduce_scatter(terms, sums[self._host], in_bf16)
        gathered = self._packed_all_gather(sums[self._host], [each.shape for each in sums], in_bf16)
        for place, arrived in zip(sums, gathered, strict=True):
            place[...] = _as_f32(arrived, place)

    def _packed_all_to_all(
        self, offered: Sequence[np.ndarray], shapes: Sequence[Shape], in_bf16: bool
    ) -> list[np.ndarray]:
        self._scratch.clear()
        return self._swap([self._packed(each, in_bf16) for each in offered], shapes)

    def _packed_all_gather(self, part: np.ndarray, shapes: Sequence[Shape], in_bf16: bool) -> list[np.ndarray]:
        self._scratch.clear()
        return self._swap([self._packed(part, in_bf16)] * self._hosts, shapes)

    def _swap(self, packed: Sequence[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
        """Returns what each host has sent, still packed: in BF16 if it travelled in that."""
        own = packed[self._host]
        incoming = {host: self._scratch.take(shapes[host], own.dtype) for host in self._others}
        self.tcp.exchange({host: packed[host] for host in self._others}, incoming)
        return [incoming.get(host, own) for host in range(self._hosts)]

    def _packed(self, array: np.ndarray, in_bf16: bool) -> np.ndarray:
        """A contiguous copy, since the result may be written where the source lies."""
        return self._rounded(array) if in_bf16 else self._copied(array)

    def _copied(self, array: np.ndarray) -> np.ndarray:
        copy = self._scratch.take(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _rounded(self, array: np.ndarray) -> np.ndarray:
        if not array.flags.c_contiguous:
            array = self._copied(array)
        rounded = self._scratch.take(array.shape, np.uint16)
        if array.size:
            gg.quantize_chunk(BF16.ggml_type, array.ctypes.data, rounded.ctypes.data, 0, 1, array.size, None)
        return rounded

    def _unpacked(self, arrived: list[np.ndarray], in_bf16: bool) -> list[np.ndarray]:
        return [_as_f32(each, self._scratch.take(each.shape, np.float32)) for each in arrived] if in_bf16 else arrived

    def _add(self, arrived: Sequence[np.ndarray], out: np.ndarray) -> None:
        """Sum the hosts' packed terms into `out`, in F32 and in the hosts' order."""
        assert out.flags.c_contiguous
        first, *others = (each.reshape(-1) for each in arrived)
        sums, room = out.reshape(-1), self._scratch.take((_CHUNK_ELEMENTS,), np.float32)
        with np.errstate(all="ignore"):
            for start in range(0, sums.size, _CHUNK_ELEMENTS):
                chunk = slice(start, start + _CHUNK_ELEMENTS)
                total = _as_f32(first[chunk], sums[chunk])
                for other in others:
                    total = np.add(total, _as_f32(other[chunk], room[: total.size]), out=sums[chunk])


def _as_f32(arrived: np.ndarray, room: np.ndarray) -> np.ndarray:
    """What travelled in F32 is returned as it is. BF16 is widened into `room`. Both arrays are contiguous."""
    if arrived.dtype == np.float32:
        return arrived
    gg.bf16_to_fp32_row(arrived.ctypes.data, room.ctypes.data, arrived.size)
    return room
