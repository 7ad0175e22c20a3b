"""Checks that each host has the memory to pin the weights that its devices stream."""

from collections.abc import Sequence

from meta_backend.errors import DeviceError
from meta_backend.runtime.executor import Executor
from meta_backend.sharding.footprint import Footprint


def require_pinnable(executor: Executor, before: Sequence[Footprint], after: Sequence[Footprint]) -> None:
    """Raise DeviceError if a host cannot pin the weights that its devices are about to stream.

    `before` is what the devices hold already, and is empty if they hold nothing.
    """
    for host in dict.fromkeys(executor.hosts):
        ranks = [rank for rank, each in enumerate(executor.hosts) if each == host]
        pinned = on_cpus = 0
        for rank in ranks:
            pinned += after[rank].streamed_bytes - (before[rank].streamed_bytes if before else 0)
            if not executor.kinds[rank].is_accelerator:
                on_cpus += after[rank].total_bytes - (before[rank].total_bytes if before else 0)
        if not pinned:
            continue
        available = executor.rpc(ranks[0], "pinnable_bytes") - on_cpus
        if pinned > available:
            where = f" on the host of {executor.label(ranks[0])}" if executor.spans_hosts else ""
            raise DeviceError(
                f"the model does not fit: {pinned / 1e6:,.1f} MB of its weights would have to be streamed from host "
                f"memory, of which {max(available, 0) / 1e6:,.1f} MB is free{where}. Free some memory, add a device, "
                "or use a quantized file"
            )
