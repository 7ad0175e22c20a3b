"""The service in the command's own process. Serve runs the replicas, but HTTP skips its proxy, which costs 8 ms."""

import asyncio
import contextlib
import functools
import gc
import logging
import re
import signal
import socket
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

import ray
import uvicorn
from ray import serve
from ray.serve.handle import DeploymentHandle

from meta_backend.backends.gpus import require_devices
from meta_backend.compat.patching import variables
from meta_backend.compat.ray import without_crash_handler
from meta_backend.errors import DeviceError
from meta_backend.runtime.devices import parse_devices
from meta_backend.runtime.ray.reservation import bundles_for
from meta_backend.runtime.ray.session import ray_session, uses_users_ray
from meta_backend.service.app import create_app
from meta_backend.service.cards import Cards, assign_cards
from meta_backend.service.config import ServiceConfig
from meta_backend.service.connections import BoundedConnection
from meta_backend.service.gateway import Gateway
from meta_backend.service.ingress import deployment_name
from meta_backend.service.placement import for_command
from meta_backend.service.replica import model_application
from meta_backend.service.served import ServedModel

_OWN_SERVE: dict[str, Any] = {"logging_config": {"log_level": "WARNING", "enable_access_log": False}}
# Each turn of the controller's loop takes a core from a device, whose other threads then wait for it.
# Our own Ray inherits this. As a runtime environment, it would make every replica and device import Ray twice.
_OWN_VARIABLES = {"RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4"}
_STATUS_SECONDS = 2.0  # each look at Serve's status costs this process several milliseconds for each model
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs


def run_server(config: ServiceConfig, listener: socket.socket, address: str | None, ready: Callable[[], None]) -> None:
    """Returns after SIGTERM or SIGINT, once the requests that it had accepted are answered."""
    # A command that was killed leaves its applications behind. By these names, the next on that port takes them over.
    port = listener.getsockname()[1]
    names = [f"meta-backend-{port}-{deployment_name(index, model.name)}" for index, model in enumerate(config.models)]
    with contextlib.ExitStack() as stack:
        with without_crash_handler(), variables(_OWN_VARIABLES):
            stack.enter_context(ray_session(1, address))
        handles = stack.enter_context(_deployed(config, names))
        app = create_app(config, handles)
        protocol: Any = functools.partial(BoundedConnection, config.limits.request_seconds)
        server = _Server(
            uvicorn.Config(
                app,
                log_level="warning",
                access_log=False,
                server_header=False,
                http=protocol,
                ws="none",
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=round(config.limits.drain_seconds),
            )
        )

        async def main() -> None:
            starting = asyncio.create_task(_await_models(app.state.gateway, names, config.limits.start_seconds, ready))
            starting.add_done_callback(server.stop_if_failed)
            await server.serve([listener])
            if not starting.cancel():
                starting.result()

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
            runner.run(main())


class _Server(uvicorn.Server):
    def stop_if_failed(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self.should_exit = True

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own would raise the signal again afterwards, before Ray has been stopped."""
        yield


@contextlib.contextmanager
def _deployed(config: ServiceConfig, names: list[str]) -> Iterator[list[DeploymentHandle]]:
    is_shared = uses_users_ray()
    cards: list[list[Cards]] = [[] for _ in config.models]
    if not is_shared:
        _check_room(config)
        cards = assign_cards(config.models, int(ray.cluster_resources().get("GPU", 0)))
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled", **({} if is_shared else _OWN_SERVE))
    targets = [
        serve.RunTarget(
            model_application(model, config.limits, "model", by_replica, for_command(model)), name, route_prefix=None
        )
        for model, name, by_replica in zip(config.models, names, cards, strict=True)
    ]
    try:
        yield serve.run_many(targets, wait_for_applications_running=False)
    finally:
        for name in names if is_shared else ():
            serve.delete(name, _blocking=False)
        deadline = time.monotonic() + config.limits.drain_seconds
        while is_shared and serve.status().applications.keys() & set(names) and time.monotonic() < deadline:
            time.sleep(0.1)


def _check_room(config: ServiceConfig) -> None:
    """Our own Ray never grows, so a replica that does not fit now never will."""
    require_devices(name for model in config.models for name in parse_devices(model.devices))
    needed = sum(
        model.min_replicas * bundle.get("GPU", 0)
        for model in config.models
        for bundle in bundles_for(model.devices, model.gpu_share)
    )
    if spread := next((m for m in config.models if m.spread and bundles_for(m.devices)[1:]), None):
        raise DeviceError(f"{spread.name} is to be spread over several hosts; give --address, or leave `spread` out")
    if needed > (present := ray.cluster_resources().get("GPU", 0)) + 1e-6:
        raise DeviceError(f"the models need {needed:g} GPUs, and there are {present:g}; lower their gpu_share")


async def _await_models(gateway: Gateway, names: list[str], seconds: float, ready: Callable[[], None]) -> None:
    deadline, models = time.monotonic() + seconds, dict(zip(names, gateway.models.values(), strict=True))
    while waiting := [name for name, model in models.items() if not model.ready]:
        applications = (await asyncio.to_thread(serve.status)).applications
        for name in waiting:
            if (found := applications.get(name)) is None:
                raise DeviceError(f"{models[name].name} did not start: its Serve application was deleted")
            said = next((each.message for each in found.deployments.values() if each.message), found.message)
            if found.status == "DEPLOY_FAILED":
                raise DeviceError(f"{models[name].name} did not start: {_last_error(said)}")
            if time.monotonic() > deadline:
                raise DeviceError(f"{models[name].name} did not start in limits.start_seconds, {seconds:g} s. {said}")
            # Our own Ray has room, so there it only means a slow start. It is shown once for each text.
            if "to be scheduled" in said and uses_users_ray():
                warnings.warn(f"{models[name].name} is waiting for room on the cluster. {said}", stacklevel=1)
        await _until_ready(models.values(), _STATUS_SECONDS)
    gc.collect()
    gc.freeze()  # or each full collection would walk all that Ray and Serve imported
    ready()


async def _until_ready(models: Collection[ServedModel], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not all(model.ready for model in models) and time.monotonic() < deadline:
        await asyncio.sleep(0.1)


def _last_error(traceback: str) -> str:
    ours = re.findall(r"^meta_backend\.errors\.\w+: (.*)", traceback, re.MULTILINE)
    return str(ours[-1]) if ours else traceback
