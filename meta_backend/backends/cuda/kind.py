"""Describes NVIDIA's GPUs."""

import hashlib
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from meta_backend.backends.cuda import architecture, cuda, versions, workspace
from meta_backend.backends.cuda.collective_stream import CollectiveStream
from meta_backend.backends.device_kind import GroupTransport, ordinal_of
from meta_backend.backends.ggml.kind import GgmlGpuKind
from meta_backend.compat import ggml
from meta_backend.errors import DeviceError
from meta_backend.ir.dtypes import TensorType
from meta_backend.ir.graph import Role
from meta_backend.sharding.overlap import overlapped_peak_bytes
from meta_backend.sharding.program import CommGroup, Program

if TYPE_CHECKING:
    from meta_backend.backends.backend import Backend


class CudaKind(GgmlGpuKind):
    """ggml finds these GPUs and owns their memory, but most of their kernels are ours."""

    def open(self, device: str, host: "Backend") -> "Backend":
        from meta_backend.backends.cuda.cuda_backend import CudaBackend

        self.require_gpu(self.device_name(0))
        cuda.driver.Init(0)
        if mismatch := versions.card_mismatch(cuda.compute_capability()):
            raise DeviceError(mismatch)
        return CudaBackend(host)

    def probe_key(self, device: str) -> dict[str, str]:
        from meta_backend.backends.cuda import cuda_kernels

        digest = hashlib.sha256(cuda_kernels.source(*cuda_kernels.FILES)).hexdigest()
        own = {"gpu-kernels": digest[:16], "architecture": os.environ.get(architecture.VARIABLE, "")}
        return super().probe_key(device) | versions.installed() | own

    def scratch_bytes(self, matrices: Collection[TensorType], streamed: Collection[TensorType] = ()) -> int:
        return workspace.scratch_bytes(matrices, streamed)

    def activation_bytes(self, program: Program, own_groups: Collection[CommGroup] = ()) -> int | None:
        """Under NCCL, every collective but a send overlaps with compute."""
        if not own_groups:
            return None
        return overlapped_peak_bytes(program, lambda step: step.comm_group in own_groups and step.kind != "send")

    def has_hardware(self) -> bool:
        return bool(cuda.card_names())

    def why_unusable(self) -> str:
        cards = cuda.card_names()
        if not cards:
            return super().why_unusable()
        if not ggml.was_built_with(self.library):
            return f"{cards[0]} is present, but {super().why_unusable()}"
        if mismatch := versions.driver_mismatch():
            return f"{cards[0]} is present, but {mismatch}"
        return f"ggml cannot use {cards[0]}; its driver may be older than the toolkit that ggml-python was built with"

    def in_process_refusal(self, device: str) -> str | None:
        if ordinal_of(device):
            return "a process runs only its first CUDA GPU, which CUDA_VISIBLE_DEVICES chooses"
        return None

    def set_up_transport(self, rank: int, shares_a_card: bool, address: str | None) -> None:
        from meta_backend.backends.cuda import nccl

        nccl.configure(rank, shares_a_card, address)

    def leaves_to_host(self, device: str, weight: TensorType, role: Role) -> bool:
        """Our kernels decode every type."""
        return False


CUDA = CudaKind(
    name="cuda",
    registry=b"CUDA",
    library="cuda",
    toolkit="the CUDA toolkit",
    ray_resource="GPU",
    visibility_variable="CUDA_VISIBLE_DEVICES",
    window_factor=4,
    can_stream=True,
    packing_bytes=CollectiveStream.scratch_bytes,
    group_transport=GroupTransport(
        "NCCL", "META_BACKEND_NCCL", "try NCCL_P2P_DISABLE=1, a larger /dev/shm, or turning off the IOMMU and PCIe ACS"
    ),
)
