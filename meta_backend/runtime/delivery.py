"""Gets weights to hosts that share no disk with the driver."""

from collections.abc import Iterable

import numpy as np

from meta_backend.errors import ModelFileError
from meta_backend.io.tensors.converted_tensor import read_bytes
from meta_backend.io.tensors.file_copies import Copy, Original, digest, files_of, fingerprint, reading
from meta_backend.io.tensors.lazy_tensor import ArrayTensor, Loadable
from meta_backend.runtime.executor import Executor
from meta_backend.runtime.slice_cache import SentSlice


class Delivery:
    def __init__(self, executor: Executor, weights: Iterable[Loadable]) -> None:
        self._executor, self._copies = executor, dict[int, dict[Original, Copy]]()
        remote_hosts = {host for rank, host in enumerate(executor.hosts) if not executor.is_local(rank)}
        firsts = sorted(map(executor.hosts.index, remote_hosts))
        originals = sorted(set[Original]().union(*map(files_of, weights))) if firsts else []
        answers = executor.wait({rank: executor.submit(rank, "find_files", originals) for rank in firsts})
        caching = executor.wait({rank: executor.submit(rank, "caches_slices") for rank in firsts})
        self._caching_hosts = {executor.hosts[rank] for rank, caches in zip(firsts, caching, strict=True) if caches}
        for rank, found in zip(firsts, answers, strict=True):
            self._copies[executor.hosts[rank]] = copies = {
                o: copy for o, copy in zip(originals, found, strict=True) if copy
            }
            for original, copy in copies.items():
                if copy.digest != digest(*original):
                    raise ModelFileError(
                        f"the host of {executor.label(rank)} has a different {copy.path}: {copy.stamp[0]:,} bytes with "
                        f"digest {copy.digest}, against the driver's {original.stamp[0]:,} and {digest(*original)}. "
                        "Replace it, or delete it so that the driver sends the weights"
                    )

    def to(self, rank: int, part: Loadable) -> Loadable:
        """`part` as that device can read it: from its host's copy or cache, or else as bytes from the driver."""
        host = self._executor.hosts[rank]
        copies = self._copies.get(host)
        if copies is None:
            return part
        if files_of(part) <= copies.keys():
            return reading(part, copies)
        key = fingerprint(part) if host in self._caching_hosts else None
        if key is None:
            return _in_memory(part)
        cached: Loadable | None = self._executor.rpc(rank, "find_slice", key, part.type)
        return cached or SentSlice(part.type, _in_memory(part).data, key)


def _in_memory(part: Loadable) -> ArrayTensor:
    return ArrayTensor.from_bytes(np.frombuffer(read_bytes(part), np.uint8), part.type.shape, part.type.dtype)
