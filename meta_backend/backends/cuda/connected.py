"""The part of a CUDA device that exchanges tensors with others."""

import functools
import uuid

from meta_backend.backends.backend import Backend
from meta_backend.backends.cuda import interop, nccl
from meta_backend.backends.cuda.collective_stream import CollectiveStream
from meta_backend.backends.cuda.cuda import driver, make
from meta_backend.collectives.interface import Communicator, HostCommunicator


class ConnectedGpu(Backend):
    """Joins collectives through NCCL if it is given a group's id, and otherwise through host memory."""

    stream: int
    """The one on which it computes."""

    def card_uuid(self) -> str:
        """As nvidia-smi prints it."""
        return f"GPU-{uuid.UUID(bytes=interop.uuid_of(make(driver.DeviceGet, 0)))}"

    def new_group_id(self) -> bytes:
        return nccl.new_group_id()

    def communicator(
        self, host: HostCommunicator, group_id: bytes | None, place: tuple[int, int], only_sends: bool
    ) -> Communicator:
        if group_id is None:
            return super().communicator(host, group_id, place, only_sends)
        return nccl.NcclCommunicator(group_id, *place, self._collective_stream, host, only_sends)

    @functools.cached_property
    def _collective_stream(self) -> CollectiveStream:
        return CollectiveStream(self.stream)
