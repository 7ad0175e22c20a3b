"""The routes that say what is served, and how it is doing."""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from meta_backend.service import schemas
from meta_backend.service.gateway import Gateway, TheGateway
from meta_backend.service.refusal import unavailable
from meta_backend.service.served import ServedModel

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
    """The models that this server has."""
    entries = [_entry(gateway, model) for model in gateway.models.values()]
    for entry in entries:
        if entry.card and entry.card.kind == "encoder":
            entry.card = entry.card.model_copy(update={"final_norm": None})
    return schemas.ModelList(data=entries)


@router.get("/v1/models/{model:path}", responses=schemas.ERRORS)
async def get_model(model: str, gateway: TheGateway) -> schemas.ModelEntry:
    """One model, with the card that gives its kind and sizes."""
    return _entry(gateway, gateway.find(model))


@router.get("/metrics", response_class=Response, responses=schemas.answers("For Prometheus", "text/plain"))
async def metrics(gateway: TheGateway) -> Response:
    return Response(gateway.metrics.text(), media_type=CONTENT_TYPE_LATEST)


def _entry(gateway: Gateway, model: ServedModel) -> schemas.ModelEntry:
    card = model.introduction.card if model.introduction else None
    return schemas.ModelEntry(id=model.name, created=gateway.started, card=card)
