"""Bounds the memory that all requests together hold, in their bodies and their answers."""

from meta_backend.service.refusal import Refusal


class Buffers:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.reserved_bytes = 0


class Reservation:
    """One request's part of the buffers, from its first byte until its answer is read or dropped."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._bytes = 0

    def grow(self, nbytes: int) -> None:
        """A request may take half of what the others leave, so that there is always room for a smaller one."""
        others = self._buffers.reserved_bytes - self._bytes
        if others and self._bytes + nbytes > (self._buffers.most_bytes - others) / 2:
            message = (
                f"other requests hold {others} of the server's {self._buffers.most_bytes} buffer_bytes; "
                "send less, or try again after Retry-After seconds"
            )
            raise Refusal(429, message, {"Retry-After": "1"})
        self._bytes += nbytes
        self._buffers.reserved_bytes += nbytes

    def release(self) -> None:
        self._buffers.reserved_bytes -= self._bytes
        self._bytes = 0
