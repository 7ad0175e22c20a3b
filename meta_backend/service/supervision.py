"""Watches over each request for work: its size, its deadline, its caller's presence, and its metrics."""

import asyncio
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meta_backend.service.gateway import Gateway
from meta_backend.service.refusal import BrokenStream, Refusal, unavailable

_CALLER_LEFT = 499
_log = logging.getLogger(__name__)


class Supervision:
    def __init__(self, app: ASGIApp, gateway: Gateway, body_limits: dict[str, int]) -> None:
        self._app, self._gateway, self._body_limits = app, gateway, body_limits

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or route not in self._body_limits:
            return await self._app(scope, receive, send)
        started, state, seconds = time.monotonic(), scope.setdefault("state", {}), self._gateway.limits.request_seconds
        exchange = _Exchange(scope, receive, send, self._body_limits[route])
        # A task of its own, so that cancelling it is not mistaken for the server cancelling us.
        exchange.work = work = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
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
            is_over = exchange.is_complete or (work.done() and not work.cancelled())
            status = (exchange.status or 500) if is_over else 503 if exchange.refusal else _CALLER_LEFT
            self._count(state.get("model"), route, status, time.monotonic() - started)

    def _count(self, model: object, route: str, status: int, seconds: float) -> None:
        name, metrics = getattr(model, "name", ""), self._gateway.metrics
        metrics.requests.labels(name, route, status).inc()
        if status == 200:
            metrics.request_seconds.labels(name, route).observe(seconds)
            self._gateway.models[name].answered += 1


class _Exchange:
    work: asyncio.Future[None]

    def __init__(self, scope: Scope, receive: Receive, send: Send, most_bytes: int) -> None:
        self._receive, self._send, self._most_bytes, self._bytes = receive, send, most_bytes, 0
        declared = Headers(scope=scope).get("content-length", "")
        self._declared = int(declared) if declared.isdecimal() else 0
        self._listening: asyncio.Task[None] | None = None
        self.status: int | None = None
        self.refusal: Refusal | None = None
        self.is_complete = False

    def stop(self, refusal: Refusal | None = None) -> None:
        self.refusal = refusal
        if not self.is_complete:
            self.work.cancel()

    def close(self) -> None:
        self.work.cancel()
        if self._listening:
            self._listening.cancel()

    async def receive(self) -> Message:
        if self._listening is None and self._declared <= self._most_bytes:
            message = await self._receive()
            self._bytes += len(message.get("body", b""))
            if message["type"] == "http.disconnect":
                self.stop()
            elif self._bytes <= self._most_bytes:
                if not message.get("more_body"):
                    self._listening = asyncio.create_task(self._listen())
                return message
        if max(self._declared, self._bytes) > self._most_bytes:
            self.stop(Refusal(413, f"the body is over the limit of {self._most_bytes} bytes; send it in parts"))
        return await asyncio.Future()  # there is no more to say, and the work is cancelled when it should end

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif not message.get("more_body"):
            self.is_complete = True
        await self._send(message)

    async def _listen(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.stop()
