"""The routes that say what is served, and how it is doing."""

import asyncio
from importlib import resources
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from meta_backend.service import schemas
from meta_backend.service.gateway import Gateway, TheGateway
from meta_backend.service.refusal import unavailable
from meta_backend.service.served import ServedModel

_PAGE_FILES = {"/": "text/html", "/status.js": "text/javascript", "/status.css": "text/css"}
_PAGE_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src blob: data:; "
    "media-src blob:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)

router = APIRouter()
probes = APIRouter()


@probes.get("/healthz")
async def healthz() -> dict[str, str]:
    """The server is alive, whatever its models are doing."""
    return {"status": "alive"}


@probes.get("/readyz", responses={503: schemas.ERRORS[503]})
async def readyz(gateway: TheGateway) -> dict[str, str]:
    """Every model has a warm replica that can answer."""
    models = gateway.models.values()
    # Only then are the replicas asked: while they load, that would keep the prober waiting.
    if all(model.ready for model in models):
        await asyncio.gather(*(model.refresh() for model in models))
    if waiting := sum(not model.ready for model in models):
        raise unavailable(f"{waiting} of {len(models)} models cannot answer yet")
    return {"status": "ready"}


@router.get("/v1/models", responses={status: schemas.ERRORS[status] for status in (401, 403)})
async def list_models(gateway: TheGateway) -> schemas.ModelList:
    entries = [_entry(gateway, model) for model in gateway.models.values()]
    for entry in entries:
        if entry.card and entry.card.kind == "encoder":
            entry.card = entry.card.model_copy(update={"final_norm": None})
    return schemas.ModelList(data=entries)


@router.get("/v1/models/{model:path}", responses=schemas.ERRORS)
async def get_model(model: str, gateway: TheGateway) -> schemas.ModelEntry:
    return _entry(gateway, gateway.loaded(model))


@router.get("/metrics", response_class=Response, responses=schemas.answers("For Prometheus", "text/plain"))
async def metrics(gateway: TheGateway) -> Response:
    return Response(gateway.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/status.json", include_in_schema=False)
async def status(gateway: TheGateway, plans: bool = False) -> list[dict[str, Any]]:
    """For the status page only."""
    await asyncio.gather(*(model.refresh() for model in gateway.models.values() if model.ready))
    return [
        {
            "name": model.name,
            "kind": model.introduction and model.introduction.card.kind,
            "plan": model.introduction.plan if model.introduction and plans else None,
            "ready": model.ready,
            "waiting": model.queue.waiting,
            "running": model.queue.running,
            "answered": model.answered,
            "replicas": [replica._asdict() for replica in model.replicas],
        }
        for model in gateway.models.values()
    ]


def _entry(gateway: Gateway, model: ServedModel) -> schemas.ModelEntry:
    card = model.introduction.card if model.introduction else None
    return schemas.ModelEntry(id=model.name, created=gateway.started, card=card)


def _add_page_file(path: str, media_type: str) -> None:
    content = resources.files(__package__).joinpath("page", path[1:] or "status.html").read_bytes()

    @probes.get(path, include_in_schema=False)
    async def page_file() -> Response:
        return Response(content, media_type=media_type, headers={"Content-Security-Policy": _PAGE_POLICY})


for _file in _PAGE_FILES.items():
    _add_page_file(*_file)
