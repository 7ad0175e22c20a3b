"""HTTP to one server: its key, deadlines, waiting out a busy spell, and its errors as ours."""

import contextlib
import itertools
import json
import numbers
import os
import random
import time
from collections.abc import Iterator
from typing import Any

import urllib3

from meta_backend.errors import DeviceError, InputError

_KEY_VARIABLE = "META_BACKEND_API_KEY"
_CONNECT_SECONDS = 10
_KEPT_CONNECTIONS = 64
_BUSY = (429, 503)


class Connection:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urllib3.util.parse_url(url) if isinstance(url, str) else urllib3.util.Url()
        except ValueError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host or parts.auth:
            raise InputError('the url must be like "http://127.0.0.1:8000"; a key goes in api_key=')
        if not (isinstance(timeout, numbers.Real) and 0 < timeout < 1e9):
            raise InputError(f"timeout is {timeout!r}; give a number of seconds above zero")
        key = os.environ.get(_KEY_VARIABLE, "").strip() if api_key is None else api_key
        if not (isinstance(key, str) and key.isascii() and key.isprintable()):
            raise InputError("the API key must be a str of printable ASCII characters")
        self.url: str = url.rstrip("/").removesuffix("/v1")
        self._timeout: float = timeout
        self._headers: dict[str, str] = {"Authorization": f"Bearer {key}"} if key else {}
        self._pool: urllib3.PoolManager = urllib3.PoolManager(maxsize=_KEPT_CONNECTIONS)

    def read(self, path: str, body: dict[str, Any] | bytes | None = None) -> bytes:
        response = self._open(path, body)
        with self._reading(response):
            return response.read()

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[bytes]:
        """A refusal is raised at once. Dropping the iterator hangs up, which ends the server's work."""
        response = self._open(path, body)

        def chunks() -> Iterator[bytes]:
            with self._reading(response):
                yield from response.stream(None)

        return chunks()

    def _open(self, path: str, body: dict[str, Any] | bytes | None) -> urllib3.BaseHTTPResponse:
        kind = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        data, deadline = _as_json(body) if isinstance(body, dict) else body, time.monotonic() + self._timeout
        for attempt in itertools.count():
            left = max(deadline - time.monotonic(), 0.001)
            with self._reading(None):
                response = self._pool.request(
                    "GET" if body is None else "POST",
                    self.url + path,
                    body=data,
                    headers=self._headers | {"Content-Type": kind},
                    timeout=urllib3.Timeout(connect=min(left, _CONNECT_SECONDS), read=left),
                    # Once more, in case the server had closed an idle connection. Requests change nothing.
                    retries=_Reconnect(1, allowed_methods=None, respect_retry_after_header=False),
                    redirect=False,
                    preload_content=False,
                )
            if response.status == 200:
                break
            with self._reading(response):
                reason = _reason(response.read(), response.status)
            asked = response.headers.get("Retry-After", "")
            # Spread out, so that refused callers do not all come back together.
            pause = (int(asked) if asked.isdecimal() else min(2**attempt, 30)) * random.uniform(1, 1.5)
            if response.status not in _BUSY or time.monotonic() + pause > deadline:
                is_ours = response.status < 500 and response.status not in _BUSY
                raise InputError(reason) if is_ours else DeviceError(f"{self.url}: {reason}")
            time.sleep(pause)
        return response

    @contextlib.contextmanager
    def _reading(self, response: urllib3.BaseHTTPResponse | None) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.ReadTimeoutError:
            raise DeviceError(f"{self.url} did not answer in {self._timeout:g} s; raise connect's timeout") from None
        except urllib3.exceptions.HTTPError as error:
            what = "broke off its answer" if response else "cannot be reached"
            cause = getattr(error, "reason", error)
            raise DeviceError(f"{self.url} {what} ({cause}); check that the server is running") from None
        finally:
            if response:
                response.close()  # a connection that was read to its end is back in the pool by now


class _Reconnect(urllib3.Retry):
    def increment(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(error := options.get("error"), urllib3.exceptions.ReadTimeoutError):
            raise error
        return super().increment(*arguments, **options)


def _as_json(body: dict[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else dict(value) if hasattr(value, "keys") else list(value)

    try:
        return json.dumps(body, default=plain, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"an argument is not text, a finite number or a list of those: {error}") from None


def _reason(body: bytes, status: int) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return f"the answer was HTTP {status}, and not from a meta-backend server; check the url"
