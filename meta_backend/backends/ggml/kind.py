"""Describes the kinds of GPU that ggml's registry offers."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meta_backend.backends.device_kind import DeviceKind, Gpu
from meta_backend.compat import ggml
from meta_backend.compat.ggml import gg
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role
from meta_backend.sharding.hardware import Speed
from meta_backend.sharding.program import CommGroup, Program

if TYPE_CHECKING:
    from meta_backend.backends.backend import Backend

_MIDDLING_GPU = Speed(flops=50e12, f32_flops=15e12, bytes_per_second=500e9, weight_bytes_per_second=500e9)
# With these, ggml's Vulkan matmuls round through F16, which T5's activations overflow.
_VULKAN_SHORTCUTS = ("F16", "COOPMAT", "COOPMAT2", "BFLOAT16", "INTEGER_DOT_PRODUCT")


@dataclass(frozen=True, kw_only=True)
class GgmlGpuKind(DeviceKind):
    registry: bytes
    """The name of its backend in ggml's registry."""
    library: str
    """The name of that backend's library, and of the CMake option that builds it."""
    toolkit: str
    """What a user must install to build it."""
    is_accelerator: bool = True
    assumed_speed: Speed = _MIDDLING_GPU
    headroom_bytes: int = 400 << 20  # for its libraries' workspaces and kernels

    def open(self, device: str, host: "Backend") -> "Backend":
        from meta_backend.backends.ggml.ggml_gpu_backend import GgmlGpuBackend

        for shortcut in _VULKAN_SHORTCUTS:
            os.environ.setdefault(f"GGML_VK_DISABLE_{shortcut}", "1")
        return GgmlGpuBackend(self.require_gpu(device).handle, device, host)

    def probe_scale(self, threads: int) -> int:
        return 8

    def probe_key(self, device: str) -> dict[str, str]:
        return {"gpu": f"{self.name} {self.require_gpu(device).description}"}

    def activation_bytes(self, program: Program, own_groups: Collection[CommGroup] = ()) -> int | None:
        from meta_backend.backends.ggml.arena import arena_bytes

        return arena_bytes(program)

    def usable_gpus(self) -> list[Gpu]:
        """Loads ggml only if it was built for this kind."""
        if not ggml.was_built_with(self.library):
            return []
        ggml.quieten()
        registry = gg.backend_reg_by_name(self.registry)
        count = gg.backend_reg_dev_count(registry) if registry else 0
        handles = [gg.backend_reg_dev_get(registry, ordinal) for ordinal in range(count)]
        return [
            Gpu(self.device_name(ordinal), gg.backend_dev_description(handle).decode(), handle)
            for ordinal, handle in enumerate(handles)
        ]

    def why_unusable(self) -> str:
        if ggml.was_built_with(self.library):
            return super().why_unusable()
        return (
            f"ggml-python was built without {self.name}; install {self.toolkit} and run: "
            f'CMAKE_ARGS="-DGGML_{self.library.upper()}=ON" pip install --force-reinstall --no-deps '
            "--no-cache-dir --no-binary ggml-python ggml-python==0.0.45"
        )

    def leaves_to_host(self, device: str, weight: TensorType, role: Role) -> bool:
        """Only a GPU that is present can be asked."""
        from meta_backend.backends.backend import ggml_supports

        gpu = next((gpu for gpu in self.usable_gpus() if gpu.name == device), None)
        return gpu is not None and not ggml_supports(gpu.handle, weight, role)


ROCM = GgmlGpuKind(name="rocm", registry=b"ROCm", library="hip", toolkit="ROCm")
METAL = GgmlGpuKind(name="metal", registry=b"MTL", library="metal", toolkit="Xcode's tools")
VULKAN = GgmlGpuKind(name="vulkan", registry=b"Vulkan", library="vulkan", toolkit="the Vulkan SDK")
