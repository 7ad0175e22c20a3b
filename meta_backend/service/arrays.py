"""Named arrays as an answer: safetensors, or JSON for a caller who asks for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
from starlette.requests import Request
from starlette.responses import Response

from meta_backend.formats.array_file import FORMAT_VERSION
from meta_backend.service.gateway import aside

BINARY, JSON = "application/octet-stream", "application/json"
_LARGE_BYTES = 4 << 20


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
        whole = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        if wants_json(request):
            return json_response(whole)
        return Response(safetensors.numpy.save(whole, {"version": FORMAT_VERSION}), media_type=BINARY)

    return await aside(sum(array.nbytes for array in arrays.values()) > _LARGE_BYTES, build)
