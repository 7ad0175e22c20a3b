"""The whole service as one Serve application, for `serve run` and KubeRay."""

import re
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from meta_backend.compat.ray_serve import bind_grpc_like_ray
from meta_backend.service.config import ServiceConfig
from meta_backend.service.replica import model_application


@serve.ingress()
class Ingress:
    def __init__(self, config: ServiceConfig, *handles: DeploymentHandle) -> None:
        bind_grpc_like_ray()
        self._config, self._handles = config, handles

    def __serve_build_asgi_app__(self) -> Any:
        from meta_backend.service.app import create_app

        return create_app(self._config, self._handles)


def deployment_name(index: int, name: str) -> str:
    return f"{index}-{re.sub(r'[^A-Za-z0-9_.]+', '-', name)}"


def application(config: ServiceConfig) -> serve.Application:
    models = [
        model_application(model, config.limits, deployment_name(index, model.name))
        for index, model in enumerate(config.models)
    ]
    ingress: Any = serve.deployment(
        Ingress,
        name="gateway",
        ray_actor_options={"num_cpus": 0},
        # Beyond what the queues hold, so that it is they that refuse, and /healthz always gets in.
        max_ongoing_requests=100_000,
        graceful_shutdown_timeout_s=config.limits.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    return ingress.bind(config, *models)
