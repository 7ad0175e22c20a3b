"""What the routes share: the models, the limits and the metrics."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from ray.serve.handle import DeploymentHandle

from meta_backend.service.buffers import Buffers
from meta_backend.service.config import ServiceConfig
from meta_backend.service.metrics import Metrics
from meta_backend.service.refusal import Refusal, invalid, unavailable
from meta_backend.service.served import ServedModel

T = TypeVar("T")
KINDS = {"encoder": "a text encoder", "voice": "a voice", "codec": "a codec", "pipeline": "a whole pipeline"}
_OPENAI_MODELS = {
    "encoder": re.compile(r"text-embedding-.+"),
    "voice": re.compile(r"tts-1(-.+)?|gpt-.+-tts(-.+)?"),
    "pipeline": re.compile(r"(gpt-image|chatgpt-image|dall-e)-.+"),
}


class Gateway:
    def __init__(self, config: ServiceConfig, handles: Sequence[DeploymentHandle]) -> None:
        self.limits = config.limits
        self.buffers = Buffers(config.limits.buffer_bytes)
        self.metrics = Metrics(self.buffers)
        self.started = int(time.time())
        self.instance = secrets.token_hex(8)
        """Tells an open status page that the server has been restarted."""
        self.models = {
            model.name: ServedModel(model, config.limits, handle, self.metrics)
            for model, handle in zip(config.models, handles, strict=True)
        }
        self.metrics.models += self.models.values()

    def find(self, name: str) -> ServedModel:
        """The name of one of OpenAI's models stands for the only model of its kind, unless a model has that name."""
        if name in self.models:
            return self._loaded(name)
        message = f"there is no model {name[:200]!r}; this server has {list(self.models)}"
        if kind := next((kind for kind, pattern in _OPENAI_MODELS.items() if pattern.fullmatch(name[:200])), None):
            fitting = self._names_of(kind)
            if len(fitting) == 1:
                return self.models[fitting[0]]
            if fitting:
                message += f". Ask for one of {fitting}, or give one of them this `name` in the config"
        raise Refusal(404, message, param="model", code="model_not_found")

    def choose(self, request: Request, name: str | None, kind: str) -> ServedModel:
        """Without a name, the only model of that kind."""
        if name is None:
            fitting = self._names_of(kind)
            if not fitting:
                raise invalid("model", f"no model here is {KINDS[kind]}", "model_not_found")
            if len(fitting) > 1:
                raise invalid("model", f"give model, one of {fitting}", "missing_required_parameter")
            (name,) = fitting
        model = request.state.model = self.find(name)
        if model.kind != kind:
            raise invalid("model", f"{model.name} is {KINDS[model.kind]}, but this route needs {KINDS[kind]}")
        return model

    def _loaded(self, name: str) -> ServedModel:
        if self.models[name].introduction is None:
            raise unavailable(f"{name} is still loading; /readyz says when it is done")
        return self.models[name]

    def _names_of(self, kind: str) -> list[str]:
        return [name for name in self.models if self._loaded(name).kind == kind]


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway)]


async def aside(is_large: bool, work: Callable[..., T], *arguments: Any) -> T:
    """Large work goes to a thread, so that other requests are answered meanwhile. For the rest that costs more."""
    return await asyncio.to_thread(work, *arguments) if is_large else work(*arguments)
