"""Describes CPU devices."""

import math
from typing import TYPE_CHECKING

from meta_backend.backends.device_kind import DeviceKind
from meta_backend.sharding.hardware import Speed

if TYPE_CHECKING:
    from meta_backend.backends.backend import Backend


class CpuKind(DeviceKind):
    def open(self, device: str, host: "Backend") -> "Backend":
        return host

    def probe_scale(self, threads: int) -> int:
        return min(math.ceil(threads / 2), 4)


_ONE_CORE = Speed(flops=100e9, f32_flops=80e9, bytes_per_second=15e9, weight_bytes_per_second=15e9)

CPU = CpuKind(name="cpu", is_accelerator=False, assumed_speed=_ONE_CORE, is_batch_invariant=True)
