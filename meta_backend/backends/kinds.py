"""The registry of the kinds of device. Importing this loads neither native code nor Ray."""

from collections.abc import Iterable

from meta_backend.backends.cpu.kind import CPU
from meta_backend.backends.cuda.kind import CUDA
from meta_backend.backends.device_kind import DeviceKind
from meta_backend.backends.ggml.kind import METAL, ROCM, VULKAN

KINDS: dict[str, DeviceKind] = {kind.name: kind for kind in (CPU, CUDA, ROCM, METAL, VULKAN)}
"""By name. The device list "auto" takes the first kind of accelerator that is present."""
HOST_KIND: DeviceKind = CPU
"""The kind that every host has."""
RAY_GPU_KIND: DeviceKind = CUDA
"""The kind that Ray's "GPU" resource counts."""


def kind_of(device: str) -> DeviceKind:
    """The kind of the device with a name such as "cpu" or "cuda:1"."""
    return KINDS[device.partition(":")[0]]


def are_batch_invariant(devices: Iterable[str], hosts: Iterable[int]) -> bool:
    """Whether a tile of rows gets the same bits on any of these devices. Another host may have another processor."""
    return len(set(hosts)) == 1 and all(kind_of(device).is_batch_invariant for device in devices)
