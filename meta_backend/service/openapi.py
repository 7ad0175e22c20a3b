"""The OpenAPI document, with examples that the models of this server take as they are."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from meta_backend.service import arrays
from meta_backend.service.gateway import KINDS
from meta_backend.service.served import ServedModel

_KIND_OF_ROUTE = {
    "/v1/encode": "encoder",
    "/v1/embeddings": "encoder",
    "/v1/audio/speech": "voice",
    "/v1/audio/decode": "codec",
    "/v1/audio/encode": "codec",
    "/v1/images/generations": "pipeline",
}
_PROBES = ("/healthz", "/readyz")
# They name no model, so they work wherever only one fits the route. That of pictures is in its schema.
_ANONYMOUS_BODIES: dict[str, dict[str, Any]] = {
    "/v1/encode": {"input": "a red fox in snow"},
    "/v1/embeddings": {"input": "a red fox in snow"},
    "/v1/audio/speech": {"input": "A red fox in snow."},
    "/v1/audio/decode": {"codes": [[0] * 16] * 2},
}


def document(
    routes: Mapping[str, Any], root_path: str, needs_key: bool, models: Iterable[ServedModel] | None
) -> dict[str, Any]:
    """`routes` is what FastAPI generates. `models` is None for a caller who may not learn what is served."""
    result = copy.deepcopy(dict(routes))
    paths = result["paths"]
    if root_path:
        result["servers"] = [{"url": root_path}]
    if needs_key:
        _declare_key(result)
    paths["/v1/audio/encode"]["post"]["requestBody"]["content"][arrays.BINARY]["examples"] = {
        "tone": {"externalValue": f"{root_path}/example.wav"}
    }
    if models is None:
        for path, body in _ANONYMOUS_BODIES.items():
            _json_body(paths[path]["post"])["examples"] = {"example": {"value": body}}
        return result

    models = list(models)
    _name_models(paths["/v1/models/{model}"]["get"], models)
    for path in _KIND_OF_ROUTE:
        operation = paths[path]["post"]
        fitting = [model for model in models if _fits(model, path)]
        if not fitting:
            _mark_unserved(operation, path, is_loading=not all(model.introduction for model in models))
        elif path == "/v1/audio/encode":
            _name_models(operation, fitting)
        else:
            _json_body(operation)["examples"] = {model.name: {"value": _body(model)} for model in fitting}
    return result


def _fits(model: ServedModel, path: str) -> bool:
    known = model.introduction
    if known is None or model.kind != _KIND_OF_ROUTE[path]:
        return False
    if path == "/v1/embeddings":
        return known.capabilities.no_embeddings is None
    return known.capabilities.encodes_audio or path != "/v1/audio/encode"


def _body(model: ServedModel) -> dict[str, Any]:
    assert model.introduction
    example = model.introduction.capabilities.example
    if model.kind == "pipeline":
        return {"model": model.name, **example}
    return {"model": model.name, "codes" if model.kind == "codec" else "input": example}


def _json_body(operation: dict[str, Any]) -> dict[str, Any]:
    return operation["requestBody"]["content"][arrays.JSON]


def _name_models(operation: dict[str, Any], models: list[ServedModel]) -> None:
    (parameter,) = operation["parameters"]
    parameter["examples"] = {model.name: {"value": model.name} for model in models}


def _mark_unserved(operation: dict[str, Any], path: str, is_loading: bool) -> None:
    """The docs page offers no "Try it out" for such a route."""
    needed = f"needs {KINDS[_KIND_OF_ROUTE[path]]}"
    state = "the models are still loading" if is_loading else "no model here can answer it"
    operation["summary"] += f" ({needed}; {state})"
    operation["x-unserved"] = True
    for content in operation["requestBody"]["content"].values():
        content.pop("examples", None)


def _declare_key(result: dict[str, Any]) -> None:
    result["info"]["description"] = "Press Authorize and give the API key. The examples then name this server's models."
    result["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in result["paths"].items():
        if path not in _PROBES:
            for operation in operations.values():
                operation["security"] = [{"key": []}]
