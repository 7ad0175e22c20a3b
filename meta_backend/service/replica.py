"""One replica: a mesh with a model on it, inside a Serve actor."""

import asyncio
import dataclasses
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from ray import serve

from meta_backend.api.mesh import Mesh
from meta_backend.compat.ray_serve import bind_grpc_like_ray
from meta_backend.errors import DeviceError, InputError, MetaBackendError
from meta_backend.io import audio_file
from meta_backend.runtime.devices import is_all
from meta_backend.runtime.ray.reservation import on_cards
from meta_backend.service.config import Limits, ModelConfig
from meta_backend.service.files import open_pipeline
from meta_backend.service.image_job import ImageJob, Pictures
from meta_backend.service.introduction import Introduction, introduce
from meta_backend.service.lanes import LANES
from meta_backend.service.placement import Placement, anywhere
from meta_backend.service.refusal import UnknownSpeaker
from meta_backend.tasks.batching import Arrays, Order
from meta_backend.tasks.loading import load
from meta_backend.tasks.model_spec import ModelSpec

if TYPE_CHECKING:
    from meta_backend.service.pipeline_runner import PipelineRunner

T = TypeVar("T")
_MOST_FAILED_WARMUPS = 3
_log = logging.getLogger("ray.serve")


class Health(NamedTuple):
    replica: str
    ready: bool
    devices: list[dict[str, Any]]
    warnings: tuple[str, ...] = ()
    """All that its mesh has warned of about the devices."""
    steps: int | None = None
    """The denoising steps that a pipeline has run."""
    progress: tuple[int, int] | None = None
    """The steps that are done of a pipeline's present request, and their total."""


class Replica:
    """Its methods return our errors rather than raise them, or Serve would log a traceback with the caller's text."""

    def __init__(self, config: ModelConfig, limits: Limits, cards: Sequence[Sequence[str]] = ()) -> None:
        bind_grpc_like_ray()
        with on_cards(cards[serve.get_replica_context().rank.rank % len(cards)] if cards else ()):
            self._mesh = Mesh(
                config.devices, grid=config.grid, threads=config.threads, ratios=config.ratios, memory=config.memory
            )
        dispatcher = self._mesh._dispatcher
        self._warnings = dispatcher.call(dispatcher.executor).warnings
        self._pipeline: PipelineRunner | None = None
        try:
            self._introduction = self._load_pipeline(config, limits) if config.is_pipeline else self._load(config)
        except BaseException:
            self._mesh.close()
            raise
        # The mesh runs calls in the order in which they come, so lanes with a thread each take turns on it.
        self._threads = [ThreadPoolExecutor(1, f"meta-backend-lane-{lane}") for lane in range(LANES)]
        self._is_warm, self._failed_warmups = True, 0
        self._warming: asyncio.Task[None] | None = None

    def __del__(self) -> None:
        if hasattr(self, "_mesh"):
            self._mesh.close()

    async def introduce(self) -> Introduction:
        return self._introduction

    async def health(self) -> Health:
        self._heal()
        devices = [dataclasses.asdict(usage) for usage in self._mesh._usage()]
        health = Health(serve.get_replica_context().replica_id.unique_id, self._is_warm, devices, tuple(self._warnings))
        if self._pipeline:
            return health._replace(steps=self._pipeline.steps, progress=self._pipeline.progress)
        return health

    async def check_health(self) -> None:
        """Serve replaces a replica that raises."""
        self._heal()
        if self._failed_warmups >= _MOST_FAILED_WARMUPS:
            raise DeviceError("the devices keep failing to start")

    async def encode(
        self, orders: Sequence[Order], wanted: Sequence[int] | None, lane: int
    ) -> list[Arrays | MetaBackendError]:
        left = threading.Event()
        try:
            return list(await self._run(self._model._encode_together, orders, wanted, left.is_set, lane=lane))
        except MetaBackendError as error:
            if len(orders) == 1:
                return [error]
            # It may be the fault of one, such as by its need for memory.
            return [(await self.encode([order], wanted, lane))[0] for order in orders]
        finally:
            left.set()

    async def encode_audio(self, data: bytes, lane: int) -> np.ndarray | MetaBackendError:
        def encode() -> np.ndarray:
            return self._model.encode(audio_file.mono_from_bytes(data, self._model.sample_rate))

        try:
            return await self._run(encode, lane=lane)
        except MetaBackendError as error:
            return error

    async def stream(self, what: Any, **options: Any) -> AsyncIterator[np.ndarray | MetaBackendError]:
        """Several streams take turns, a piece at a time."""
        try:
            if "speaker" in options:
                self._check_speaker(options["speaker"])
            pieces: Iterator[np.ndarray] = await self._run(lambda: self._model.stream(what, **options))
            while (piece := await self._run(next, pieces, None)) is not None:
                yield piece
        except MetaBackendError as error:
            yield error

    async def generate(self, job: ImageJob) -> Pictures | MetaBackendError:
        assert self._pipeline
        left = threading.Event()
        try:
            return await self._run(self._pipeline.generate, job, left.is_set)
        except MetaBackendError as error:
            return error
        finally:
            left.set()

    def _load(self, config: ModelConfig) -> Introduction:
        self._model: Any = load(config.source, self._mesh, config.policy, kernel=config.kernel, **config.spec_options)
        self._spec: ModelSpec = self._model._spec
        introduction = introduce(self._spec, self._model._model.layout, self._mesh.devices, config)
        self._warm_up()
        return introduction

    def _load_pipeline(self, config: ModelConfig, limits: Limits) -> Introduction:
        files = open_pipeline(config)  # first, because it says what is not installed
        from meta_backend.service.pipeline_runner import PipelineRunner

        self._pipeline = PipelineRunner(files, config, limits, self._mesh)
        self._warm_up()
        return self._pipeline.introduce()

    def _check_speaker(self, speaker: int | str | None) -> None:
        try:
            self._model._spec.speaker_number(speaker)
        except InputError as error:
            raise UnknownSpeaker(str(error)) from None

    async def _run(self, work: Callable[..., T], *arguments: Any, lane: int = 0) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads[lane], work, *arguments)

    def _heal(self) -> None:
        """No request comes to a server that is not ready, so nothing else would make its mesh start again."""
        self._is_warm = self._is_warm and self._mesh._is_up()
        if not self._is_warm and (self._warming is None or self._warming.done()):
            self._warming = asyncio.create_task(self._warm_again())

    async def _warm_again(self) -> None:
        try:
            await self._run(self._warm_up)
            self._is_warm, self._failed_warmups = True, 0
        except MetaBackendError as error:
            self._failed_warmups += 1
            _log.warning("the devices did not start again: %s", error)

    def _warm_up(self) -> None:
        if self._pipeline:
            self._pipeline.warm_up()
        else:
            self._spec.warm_up(self._model)


def model_application(
    config: ModelConfig,
    limits: Limits,
    name: str,
    cards: Sequence[Sequence[str]] = (),
    placement: Placement | None = None,
) -> serve.Application:
    """`cards` has those of each replica, if they are not left to Ray."""
    if placement is None and is_all(config.devices):
        raise InputError(f'devices = "all" is for `meta-backend serve`; in a Serve config, list those of {config.name}')
    is_spread = config.spread and not is_all(config.devices)  # whose bundles name their hosts
    placement = placement or anywhere(config)
    config = config.model_copy(update={"devices": placement.devices})
    scaling: dict[str, Any] = {"num_replicas": config.min_replicas}
    if config.max_replicas > config.min_replicas:
        # The gateway gives each replica a second batch only while requests wait, so more than one means a backlog.
        policy = {"target_ongoing_requests": 1.25, "look_back_period_s": 5, "metrics_interval_s": 1}
        bounds = {"min_replicas": config.min_replicas, "max_replicas": config.max_replicas}
        scaling = {"autoscaling_config": bounds | policy | {"upscale_delay_s": 5, "downscale_delay_s": 300}}
    deployment: Any = serve.deployment(
        Replica,
        name=name,
        ray_actor_options={"num_cpus": 0},  # it shares the first device's bundle
        placement_group_bundles=placement.bundles,
        placement_group_strategy="STRICT_SPREAD" if is_spread else "PACK",
        max_ongoing_requests=1000,  # the gateway is what holds work back
        max_constructor_retry_count=2,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=limits.drain_seconds,
        logging_config={"enable_access_log": False},
        **scaling,
    )
    return deployment.bind(config, limits, cards)
