"""Where Gloo's members swap addresses: Ray's own key-value store, so that no further port opens for it."""

import time

from ray.experimental import internal_kv

from meta_backend.collectives.gloo import CONNECT_SECONDS, PeerLost

_NAMESPACE = "meta-backend"


class RayStore:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(f"{self._prefix}/{key}", value, namespace=_NAMESPACE)

    def wait_for(self, key: str) -> bytes:
        deadline = time.monotonic() + CONNECT_SECONDS
        while (value := internal_kv._internal_kv_get(f"{self._prefix}/{key}", namespace=_NAMESPACE)) is None:
            if time.monotonic() > deadline:
                raise PeerLost(f"another host did not join within {CONNECT_SECONDS:g} s")
            time.sleep(0.002)
        return value

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)
