"""Where the hosts of a group swap addresses: Ray's own key-value store, so that no further port opens for it."""

import time

from meta_backend.collectives.tcp import CONNECT_SECONDS, PeerLost
from meta_backend.compat.ray import store_clear, store_get, store_put


class RayStore:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def put(self, key: str, value: bytes) -> None:
        store_put(f"{self._prefix}/{key}", value)

    def wait_for(self, key: str) -> bytes:
        deadline = time.monotonic() + CONNECT_SECONDS
        while (value := store_get(f"{self._prefix}/{key}")) is None:
            if time.monotonic() > deadline:
                raise PeerLost(f"another host did not join within {CONNECT_SECONDS:g} s")
            time.sleep(0.002)
        return value

    def clear(self) -> None:
        store_clear(self._prefix)
