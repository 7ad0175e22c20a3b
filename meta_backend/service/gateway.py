"""What the routes share: the models, the limits and the metrics."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from ray.serve.handle import DeploymentHandle

from meta_backend.service.config import ServiceConfig
from meta_backend.service.metrics import Metrics
from meta_backend.service.refusal import Refusal, unavailable
from meta_backend.service.served import ServedModel

T = TypeVar("T")
_KINDS = {"encoder": "a text encoder", "voice": "a voice", "codec": "a codec"}


class Gateway:
    def __init__(self, config: ServiceConfig, handles: Sequence[DeploymentHandle]) -> None:
        self.limits, self.metrics, self.started = config.limits, Metrics(), int(time.time())
        self.models = {
            model.name: ServedModel(model, config.limits, handle, self.metrics)
            for model, handle in zip(config.models, handles, strict=True)
        }
        self.metrics.models += self.models.values()

    def loaded(self, name: str) -> ServedModel:
        if name not in self.models:
            raise Refusal(404, f"there is no model {name[:200]!r}; this server has {list(self.models)}")
        if self.models[name].introduction is None:
            raise unavailable(f"{name} is still loading; /readyz says when it is done")
        return self.models[name]

    def choose(self, request: Request, name: str | None, kind: str) -> ServedModel:
        """Without a name, the only model of that kind."""
        if name is None:
            fitting = [each for each in self.models if _kind(self.loaded(each)) == kind]
            if len(fitting) != 1:
                raise Refusal(422, f"give model, one of {fitting}" if fitting else f"no model here is {_KINDS[kind]}")
            (name,) = fitting
        model = request.state.model = self.loaded(name)
        if _kind(model) != kind:
            raise Refusal(422, f"{name} is {_KINDS[_kind(model)]}, but this route needs {_KINDS[kind]}")
        return model


def _kind(model: ServedModel) -> str:
    assert model.introduction
    return model.introduction.card.kind


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]


async def aside(is_large: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Large work goes to a thread, so that other requests are answered meanwhile. For the rest that costs more."""
    return await asyncio.to_thread(work, *arguments) if is_large else work(*arguments)
