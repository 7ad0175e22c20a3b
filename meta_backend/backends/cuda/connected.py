"""The part of a CUDA device that exchanges tensors with others."""

from meta_backend.backends.backend import Backend
from meta_backend.backends.cuda import nccl
from meta_backend.collectives.interface import Communicator, HostCommunicator


class ConnectedGpu(Backend):
    """Joins collectives through NCCL if it can, and otherwise through host memory."""

    stream: int
    """The one on which it computes."""

    def new_group_id(self) -> bytes | None:
        return nccl.new_group_id()

    def communicator(
        self, host: HostCommunicator, group_id: bytes | None, place: tuple[int, int], only_sends: bool
    ) -> Communicator:
        staged = super().communicator(host, group_id, place, only_sends)
        return nccl.NcclCommunicator(group_id, *place, self.stream, host, staged, only_sends) if group_id else staged
