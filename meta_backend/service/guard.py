"""Who may call: holders of the API key, or without one, programs on this host."""

import hashlib
import hmac
import ipaddress
import os
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from meta_backend.errors import InputError
from meta_backend.service.refusal import Refusal

KEY_VARIABLE = "META_BACKEND_API_KEY"
ASSETS = "/assets"


def api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} must be printable ASCII, to fit in a header")
    return key or None


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _digest(key: str) -> bytes:
    """Of one length, so that a comparison does not give away the key's."""
    return hashlib.sha256(key.encode()).digest()


class Guard:
    """Anyone may fetch `open_paths`. Their routes learn from `state.is_admitted` whether the caller may know more."""

    def __init__(self, app: ASGIApp, key: str | None, allow_no_key: bool, open_paths: Collection[str]) -> None:
        self._app, self._digest, self._allow_no_key = app, _digest(key) if key else None, allow_no_key
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            refusal = self._refusal(scope)
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if refusal and not (path in self._open_paths or path.startswith(f"{ASSETS}/")):
                return await refusal.response()(scope, receive, send)
            scope.setdefault("state", {})["is_admitted"] = refusal is None
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        if self._digest:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if hmac.compare_digest(_digest(given.strip()), self._digest) and scheme.lower() == "bearer":
                return None
            message = f"the API key is missing or wrong; send `Authorization: Bearer KEY`, or set {KEY_VARIABLE}"
            return Refusal(401, message, {"WWW-Authenticate": "Bearer"})
        if self._allow_no_key or _is_local(scope, headers):
            return None
        return Refusal(403, f"without a key this server answers only its own host; set {KEY_VARIABLE} on it")


def _is_local(scope: Scope, headers: Headers) -> bool:
    """A page from elsewhere also connects from loopback, through its reader's browser. Host and Origin give it away."""
    host = headers.get("host", "localhost")
    try:
        named, origin = urlsplit(f"//{host}").hostname, urlsplit(headers.get("origin", f"//{host}")).netloc
    except ValueError:
        return False
    return is_loopback((scope.get("client") or [None])[0]) and is_loopback(named) and origin == host
