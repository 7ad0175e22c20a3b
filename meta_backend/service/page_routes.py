"""The status page and the docs page, with all that they fetch."""

import asyncio
from importlib import resources
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from meta_backend.service import arrays, openapi
from meta_backend.service.audio_answers import whole_file
from meta_backend.service.gateway import TheGateway
from meta_backend.service.served import ServedModel

_STATUS_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
    "media-src blob:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)
_DOCS_POLICY = _STATUS_POLICY.replace("style-src 'self'", "style-src 'self' 'unsafe-inline'")
_FILES = {
    "/": ("status.html", "text/html"),
    "/status.js": ("status.js", "text/javascript"),
    "/status.css": ("status.css", "text/css"),
    "/trials.js": ("trials.js", "text/javascript"),
    "/docs": ("docs.html", "text/html"),
    "/docs.js": ("docs.js", "text/javascript"),
}
OPEN_PATHS = (*_FILES, "/example.wav", "/openapi.json")
"""They need no key, because without one they say nothing of the models or their callers."""

# On Back, a browser would answer from its cache, and show the models as they once were.
_NEVER_CACHED = {"Cache-Control": "no-store"}
_REFRESH_SECONDS = 1
_TONE_RATE, _TONE_HERTZ = 24000, 220

router = APIRouter(include_in_schema=False)


@router.get("/status.json")
async def status(gateway: TheGateway, plans: bool = False) -> Response:
    """For the status page only."""
    # A replica that does not answer must not make the server look unreachable.
    if asking := [model.refresh() for model in gateway.models.values() if model.ready]:
        await asyncio.wait(asking, timeout=_REFRESH_SECONDS)
    answer = arrays.json_response([_state(model, gateway.instance, plans) for model in gateway.models.values()])
    answer.headers.update(_NEVER_CACHED)
    return answer


@router.get("/openapi.json")
async def describe_routes(request: Request, gateway: TheGateway) -> Response:
    models = gateway.models.values() if request.state.is_admitted else None
    root_path = request.scope.get("root_path", "").rstrip("/")
    answer = arrays.json_response(
        openapi.document(request.app.openapi(), root_path, request.app.state.needs_key, models)
    )
    answer.headers.update(_NEVER_CACHED)
    return answer


@router.get("/example.wav")
async def example_audio() -> Response:
    """A second of a fading tone, to try the codec with."""
    seconds = np.arange(_TONE_RATE) / _TONE_RATE
    tone = 0.3 * np.sin(2 * np.pi * _TONE_HERTZ * seconds) * (1 - seconds)
    return Response(whole_file(tone, _TONE_RATE, "wav"), media_type="audio/wav")


def _state(model: ServedModel, instance: str, with_plan: bool) -> dict[str, Any]:
    known = model.introduction
    return {
        "name": model.name,
        "instance": instance,
        "kind": known and known.card.kind,
        "plan": known.plan if known and with_plan else None,
        "example": known and known.capabilities.example,
        "embeds": known and known.capabilities.no_embeddings is None,
        "encodes_audio": known and known.capabilities.encodes_audio,
        "ready": model.ready,
        "waiting": model.queue.waiting,
        "running": model.queue.running,
        "answered": model.answered,
        "replicas": [replica._asdict() for replica in model.replicas],
    }


def _add_file(path: str, name: str, media_type: str) -> None:
    content = resources.files(__package__).joinpath("page", name).read_bytes()
    headers = {"Content-Security-Policy": _DOCS_POLICY if path == "/docs" else _STATUS_POLICY}

    @router.get(path)
    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers=headers)


for _path, _file in _FILES.items():
    _add_file(_path, *_file)
