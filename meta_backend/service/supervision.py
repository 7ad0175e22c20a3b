"""Watches over each request for work: its size, its deadline, its caller's presence, and its metrics."""

import asyncio
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meta_backend.runtime.host_memory import return_freed_memory
from meta_backend.service.buffers import Reservation
from meta_backend.service.gateway import Gateway
from meta_backend.service.refusal import BrokenStream, Refusal, unavailable

_CALLER_LEFT = 499
_TRIM_DELAY_SECONDS = 0.25
_SLICE_BYTES = 256 << 10
_log = logging.getLogger(__name__)


class Supervision:
    def __init__(self, app: ASGIApp, gateway: Gateway, body_limits: dict[str, int]) -> None:
        self._app, self._gateway, self._body_limits = app, gateway, body_limits
        self._is_trim_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or route not in self._body_limits:
            return await self._app(scope, receive, send)
        started, state, seconds = time.monotonic(), scope.setdefault("state", {}), self._gateway.limits.request_seconds
        reservation = state["reservation"] = Reservation(self._gateway.buffers)
        exchange = _Exchange(scope, receive, send, self._body_limits[route], reservation)
        # A task of its own, so that cancelling it is not mistaken for the server cancelling us.
        work = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
        exchange.work = work
        try:
            await asyncio.wait([work], timeout=seconds)
            if not work.done():
                exchange.stop(unavailable(f"the request was not done in {seconds:g} s; send less, or try again"))
                await asyncio.wait([work], timeout=seconds)
            if not work.cancelled() and isinstance(work.exception(), BrokenStream):
                # Returning with a stream unfinished breaks the connection, so the caller knows that it is short.
                _log.warning("a stream broke off: %s", work.exception())
                exchange.status = 503
            elif not work.cancelled():
                work.result()
            elif exchange.refusal and exchange.status is None:
                await exchange.refusal.response()(scope, receive, exchange.send)
        finally:
            exchange.close()
            reservation.release()
            if not exchange.is_complete or exchange.refusal:
                self._trim_soon()
            is_over = exchange.is_complete or (work.done() and not work.cancelled())
            status = (exchange.status or 500) if is_over else 503 if exchange.refusal else _CALLER_LEFT
            self._count(state.get("model"), route, status, time.monotonic() - started)

    def _trim_soon(self) -> None:
        """malloc would keep what dropped requests held. One trim covers all that are dropped together."""

        def trim() -> None:
            self._is_trim_due = False
            return_freed_memory()

        if not self._is_trim_due:
            self._is_trim_due = True
            asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, trim)

    def _count(self, model: object, route: str, status: int, seconds: float) -> None:
        name, metrics = getattr(model, "name", ""), self._gateway.metrics
        metrics.requests.labels(name, route, status).inc()
        if status == 200:
            metrics.request_seconds.labels(name, route).observe(seconds)
            self._gateway.models[name].answered += 1


class _Exchange:
    """One request's messages to and from its caller."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, most_bytes: int, reservation: Reservation) -> None:
        self._receive, self._send, self._most_bytes, self._bytes = receive, send, most_bytes, 0
        self._reservation = reservation
        declared = Headers(scope=scope).get("content-length", "")
        self._declared = int(declared) if declared.isdecimal() else 0
        self._listening: asyncio.Task[None] | None = None
        self.work: asyncio.Future[None] | None = None
        self.status: int | None = None
        self.refusal: Refusal | None = None
        self.is_complete = False

    def stop(self, refusal: Refusal | None = None) -> None:
        self.refusal = refusal
        if self.work and not self.is_complete:
            self.work.cancel()

    def close(self) -> None:
        for task in (self.work, self._listening):
            if task:
                task.cancel()
        # A cancelled task's traceback leads back here, and that cycle would keep the body and the answer in memory.
        self.work = None
        self._listening = None

    async def receive(self) -> Message:
        try:
            if self._listening is None and (message := await self._receive_body()):
                return message
        except Refusal as refusal:
            self.stop(refusal.with_traceback(None))
        return await asyncio.Future()  # there is no more to say, and the work is cancelled when it should end

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            return await self._send(message)
        # The server buffers all that it is given. In slices, the unread rest stays here, where the deadline frees it.
        body = message.get("body", b"")
        start = 0
        while len(body) - start > _SLICE_BYTES:
            await self._send({**message, "body": bytes(body[start : start + _SLICE_BYTES]), "more_body": True})
            await asyncio.sleep(0)  # a fast reader never makes the server wait, which would shut others out
            start += _SLICE_BYTES
        await self._send({**message, "body": bytes(body[start:])})
        self.is_complete = not message.get("more_body")

    async def _receive_body(self) -> Message | None:
        """Its next piece, or None if the caller has left."""
        self._check_size(self._declared)
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self.stop()
            return None
        size = len(message.get("body", b""))
        self._bytes += size
        self._check_size(self._bytes)
        self._reservation.grow(size)
        if not message.get("more_body"):
            self._listening = asyncio.create_task(self._listen())
        return message

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._most_bytes:
            raise Refusal(413, f"the body is over the limit of {self._most_bytes} bytes; send it in parts")

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.stop()
