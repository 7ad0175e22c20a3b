"""The HTTP application. `meta-backend serve` runs it in its own process, and a Serve config in an ingress replica."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from meta_backend.errors import DeviceError, MetaBackendError
from meta_backend.service import audio_routes, image_routes, page_routes, status_routes, text_routes
from meta_backend.service.config import ServiceConfig, field_path
from meta_backend.service.gateway import Gateway
from meta_backend.service.guard import ASSETS, Guard, api_key
from meta_backend.service.refusal import Refusal, invalid, unavailable
from meta_backend.service.supervision import Supervision

_JSON_ROUTES = ("/v1/encode", "/v1/embeddings", "/v1/audio/speech", "/v1/audio/decode", "/v1/images/generations")
_FORMS = {
    "input": "text, a list of texts, a list of token ids or a list of such lists, and not empty",
    "attention_mask": "a list of 0 and 1, or a list of such lists",
    "chat": "true, false, or an object of texts, numbers and booleans",
    "voice": 'a speaker\'s name or number, or an object like {"id": NAME}',
}
_ADVICE = {
    "quality": "for another quality, give steps",
    "background": "the pictures have no transparency",
    "partial_images": "a picture is sent only when it is finished",
}
_CODES = {"missing": "missing_required_parameter", "extra_forbidden": "unknown_parameter"}


def create_app(config: ServiceConfig, handles: Sequence[DeploymentHandle]) -> FastAPI:
    gateway, limits, key = Gateway(config, handles), config.limits, api_key()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        agents = [asyncio.create_task(model.watch()) for model in gateway.models.values()]
        yield
        for watcher in agents:
            watcher.cancel()

    app = FastAPIOffline(
        title="meta-backend",
        version="1",
        lifespan=lifespan,
        docs_url=None,  # ours can play audio
        redoc_url=None,
        static_url=ASSETS,
        redirect_slashes=False,
    )
    # Our /openapi.json takes the place of FastAPI's, which is the same for every caller.
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", None) != app.openapi_url]
    app.state.gateway = gateway
    app.state.needs_key = key is not None
    for router in (
        text_routes.router,
        audio_routes.router,
        image_routes.router,
        status_routes.router,
        status_routes.probes,
        page_routes.router,
    ):
        app.include_router(router)
    for kind in (Refusal, MetaBackendError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    body_limits = dict.fromkeys(_JSON_ROUTES, limits.json_bytes)
    app.add_middleware(Supervision, gateway=gateway, body_limits=body_limits | {"/v1/audio/encode": limits.audio_bytes})
    open_paths = ("/healthz", "/readyz", *page_routes.OPEN_PATHS)
    app.add_middleware(Guard, key=key, allow_no_key=config.allow_no_key, open_paths=open_paths)
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _invalid_body(error.errors()[0])
    elif isinstance(error, HTTPException):
        message = f"{error.detail}; /docs describes the routes"
        code = "unknown_url" if error.status_code == 404 else None
        error = Refusal(error.status_code, message, dict(error.headers or {}), code=code)
    elif not isinstance(error, Refusal):
        error = unavailable(str(error)) if isinstance(error, DeviceError) else Refusal(422, str(error))
    return error.response()


def _invalid_body(fault: dict[str, Any]) -> Refusal:
    location = fault["loc"][1:]
    if not location or fault["type"] == "json_invalid":
        return Refusal(422, "the body must be a JSON object, sent with Content-Type: application/json")
    field = str(location[0])
    if field in _FORMS and location[1:]:  # pydantic would name only the first member of the union
        return invalid(field, f"{field} must be {_FORMS[field]}")
    advice = f"; {_ADVICE[field]}" if field in _ADVICE else ""
    return invalid(field, f"{field_path(location)}: {fault['msg']}{advice}", _CODES.get(fault["type"], "invalid_value"))
