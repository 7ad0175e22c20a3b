"""Named arrays as an answer: safetensors, or JSON for a caller who asks for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from meta_backend.io.outputs.array_file import FORMAT_VERSION
from meta_backend.service.gateway import aside

BINARY, JSON = "application/octet-stream", "application/json"
_LARGE_BYTES = 4 << 20
_SAFETENSORS_TYPES = {"float32": "F32", "int64": "I64", "int32": "I32", "bool": "BOOL"}


def wants_json(request: Request) -> bool:
    """Whether Accept prefers JSON to safetensors. Wildcards count for neither."""
    weights = {}
    for item in request.headers.get("accept", "").lower().replace(" ", "").split(","):
        try:
            weights[item.partition(";")[0]] = float(item.partition(";q=")[2] or 1)
        except ValueError:
            continue
    return weights.get(JSON, 0) > weights.get(BINARY, 0)


def json_response(document: Any) -> Response:
    return Response(orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY), media_type=JSON)


async def arrays_response(request: Request, arrays: Mapping[str, np.ndarray]) -> Response:
    def build() -> Response:
        # An array that lies in Ray's object store is copied, so that a slow reader cannot fill the store.
        owned = {name: np.require(array, requirements=["C", "OWNDATA"]) for name, array in arrays.items()}
        return json_response(owned) if wants_json(request) else _Safetensors(owned)

    return await aside(sum(array.nbytes for array in arrays.values()) > _LARGE_BYTES, build)


class _Safetensors(Response):
    """Sends the arrays from where they lie. `safetensors.numpy.save` would copy them twice, while holding the GIL."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        entries: dict[str, Any] = {"__metadata__": {"version": FORMAT_VERSION}}
        self._pieces: list[bytes | memoryview] = []
        size = 0
        # The widest elements go first, so that all are aligned.
        for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
            span = [size, size + array.nbytes]
            entries[name] = {"dtype": _SAFETENSORS_TYPES[array.dtype.name], "shape": array.shape, "data_offsets": span}
            self._pieces.append(array.data.cast("B"))
            size += array.nbytes
        text = orjson.dumps(entries)
        text += b" " * (-len(text) % 8)
        header = len(text).to_bytes(8, "little") + text
        self._pieces.insert(0, header)
        if size <= _LARGE_BYTES:  # one write is quicker than several
            self._pieces = [b"".join(self._pieces)]
        super().__init__(headers={"Content-Length": str(len(header) + size)}, media_type=BINARY)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        for number, piece in enumerate(self._pieces, 1):
            await send({"type": "http.response.body", "body": piece, "more_body": number < len(self._pieces)})
