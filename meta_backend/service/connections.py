"""Drops callers who stall. Uvicorn alone waits for ever for the end of a request, and for an answer to be read."""

import asyncio
import contextlib
import socket
import struct
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_GRACE_SECONDS = 1  # so that a caller who still reads gets the 503
_MOST_HEADER_BYTES = 1 << 20
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class BoundedConnection(HttpToolsProtocol):
    """It is reset if, `request_seconds` after a request began, that is still arriving or its answer is still unread."""

    def __init__(self, request_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self._seconds = request_seconds + _GRACE_SECONDS
        self._timer: asyncio.TimerHandle | None = None
        self._is_receiving = False
        self._header_bytes: int | None = None
        """None once the headers are complete."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_request()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_receiving or self._header_bytes == 0:  # the first bytes of a request
            self._begin_request()
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.send_400_response(f"The headers are over the limit of {_MOST_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_receiving = False
        super().on_message_complete()

    def _begin_request(self) -> None:
        self._is_receiving = True
        self._header_bytes = 0
        self._check_in(self._seconds)

    def _check_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(seconds, self._reset_if_stalled)

    def _reset_if_stalled(self) -> None:
        if not (self._is_receiving or self.transport.get_write_buffer_size()):
            self._check_in(self._seconds)
            return
        with contextlib.suppress(OSError):  # without this, the kernel would keep what is unsent
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.transport.abort()
