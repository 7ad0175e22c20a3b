"""A model as the gateway sees it: a queue in front of a Serve deployment."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import numpy as np
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from meta_backend.errors import DeviceError
from meta_backend.service import parts
from meta_backend.service.batcher import Batcher
from meta_backend.service.config import Limits, ModelConfig
from meta_backend.service.image_job import ImageJob, Pictures
from meta_backend.service.introduction import Introduction
from meta_backend.service.lanes import SHORT_AUDIO_SECONDS, lane_of
from meta_backend.service.metrics import Metrics
from meta_backend.service.replica import Health
from meta_backend.tasks.batching import Arrays, Order

_POLL_SECONDS, _ANSWER_SECONDS = 2.0, 10.0
_STREAMS_PER_REPLICA = 4
_SERVE_ERRORS = (RayError, RayServeException)
_log = logging.getLogger(__name__)


class ServedModel:
    def __init__(self, config: ModelConfig, limits: Limits, handle: DeploymentHandle, metrics: Metrics) -> None:
        self.config, self.name, self._handle, self._metrics = config, config.name, handle, metrics
        self.introduction: Introduction | None = None
        """None until a replica has loaded."""
        self.replicas: list[Health] = []
        self.answered = 0
        observe = metrics.queue_seconds.labels(self.name).observe
        self.queue = Batcher(limits.queue, config.batch_tokens, self._may_start, observe)
        self._asking: asyncio.Task[None] | None = None
        self._streams: Any = None
        self._warned: set[str] = set()

    @property
    def ready(self) -> bool:
        return self.introduction is not None and any(replica.ready for replica in self.replicas)

    @property
    def kind(self) -> str:
        """It is known only once the model has loaded."""
        assert self.introduction
        return self.introduction.card.kind

    async def watch(self) -> None:
        while True:
            await self.refresh()
            await asyncio.sleep(_POLL_SECONDS if self.ready else _POLL_SECONDS / 10)

    def refresh(self) -> asyncio.Future[None]:
        """Callers share one round of questions to the replicas."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask())
        return asyncio.shield(self._asking)

    def encode(self, order: Order, wanted: Sequence[int] | None) -> asyncio.Future[Any]:
        states = tuple(wanted or ())
        tokens = int(parts.tokens_by_prompt(order).sum())
        lane = lane_of(tokens, self.config.batch_tokens)
        run = self._encode if tokens <= self.config.batch_tokens else self._encode_in_parts
        return self.queue.submit(functools.partial(run, states, lane), order, lane, tokens, states)

    def encode_audio(self, data: bytes, seconds: float) -> asyncio.Future[Any]:
        lane = lane_of(seconds, SHORT_AUDIO_SECONDS)

        async def run(jobs: list[bytes]) -> list[Any]:
            return [await self._call("encode_audio", *jobs, lane)]

        return self.queue.submit(run, data, lane)

    def generate(self, job: ImageJob) -> asyncio.Future[Pictures]:
        """All take the first lane, because a pipeline keeps the state of one picture and cannot take turns."""

        async def run(jobs: list[ImageJob]) -> list[Any]:
            return [await self._call("generate", *jobs)]

        with self.queue.place():
            return self.queue.submit(run, job, lane=0)

    async def stream(self, what: Any, seconds: float, **options: Any) -> AsyncGenerator[np.ndarray, None]:
        """About `seconds` of audio. Pieces are kept until they are read, so a slow listener holds up no device."""
        pieces: asyncio.Queue[np.ndarray | None] = asyncio.Queue()

        async def run(_: list[None]) -> list[None]:
            self._streams = self._streams or self._handle.options(stream=True)
            with _answering(self._streams.stream.remote(what, **options)) as response:
                async for piece in response:
                    if isinstance(piece, Exception):
                        raise piece
                    pieces.put_nowait(piece)
            return [None]

        with self.queue.place():
            done = self.queue.submit(run, None, lane_of(seconds, SHORT_AUDIO_SECONDS))
        done.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            await done
        finally:
            done.cancel()

    def _may_start(self, running: int, is_full: bool) -> bool:
        """An encoder's requests wait here, where they can still join a batch, rather than at a busy replica."""
        replicas = max(1, len(self.replicas))
        can_scale = self.config.min_replicas < self.config.max_replicas
        if self.config.is_pipeline:
            return running < (2 if can_scale else 1) * replicas
        if self.introduction and self.introduction.capabilities.batched_by is None:
            return running < _STREAMS_PER_REPLICA * replicas
        # A second batch hides the trip to the replica, and is how Serve's autoscaler learns of a backlog.
        return running < (2 if is_full or can_scale else 1) * replicas

    async def _encode(self, wanted: tuple[int, ...], lane: int, orders: list[Order]) -> Any:
        self._metrics.batch_size.labels(self.name).observe(sum(len(order.batch.ids) for order in orders))
        return await self._call("encode", orders, wanted, lane)

    async def _encode_in_parts(self, wanted: tuple[int, ...], lane: int, orders: list[Order]) -> list[Arrays]:
        """A batch at a time, so that other lanes get their turns, and every replica gets a share."""
        (order,) = orders
        remaining = parts.split(order, self.config.batch_tokens)
        whole: Arrays = {}

        async def feed() -> None:
            for place, part in remaining:
                (found,) = await self._encode(wanted, lane, [part])
                if isinstance(found, Exception):
                    raise found
                parts.put(whole, len(order.batch.ids), place, found)

        # One more than there are replicas, which hides the trip to them.
        feeders = [asyncio.create_task(feed()) for _ in range(max(1, len(self.replicas)) + 1)]
        try:
            await asyncio.gather(*feeders)
            return [dict(whole)]
        finally:
            for feeder in feeders:
                feeder.cancel()
            whole.clear()  # an exception's traceback would keep the arrays until the next garbage collection

    async def _call(self, method: str, *arguments: Any) -> Any:
        """If its replica dies, the work goes once to another. More tries would let one request kill them all."""
        with contextlib.suppress(_ReplicaDied), _answering(getattr(self._handle, method).remote(*arguments)) as answer:
            return await answer
        with _answering(getattr(self._handle, method).remote(*arguments)) as answer:
            return await answer

    async def _ask(self) -> None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                answers = await self._handle.broadcast("health").results_async(return_exceptions=True)
            self.replicas = [answer for answer in answers if isinstance(answer, Health)]
            self._pass_warnings_on()
            if self.replicas and self.introduction is None:
                async with asyncio.timeout(6 * _ANSWER_SECONDS):
                    self.introduction = await self._call("introduce")
        except (TimeoutError, DeviceError, *_SERVE_ERRORS):
            self.replicas = []
        self.queue.dispatch()

    def _pass_warnings_on(self) -> None:
        """A replica's own output goes to a file of Ray's, where nobody would look."""
        for message in (message for replica in self.replicas for message in replica.warnings):
            if message not in self._warned:
                self._warned.add(message)
                _log.warning("%s: %s", self.name, message)


class _ReplicaDied(DeviceError):
    pass


@contextlib.contextmanager
def _answering(response: Any) -> Iterator[Any]:
    try:
        yield response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except RayActorError:
        raise _ReplicaDied("the replica died, and is being replaced; try again") from None
    except _SERVE_ERRORS as error:
        _log.error("a replica failed: %s", error)
        kind = type(error.cause if isinstance(error, RayTaskError) else error).__name__
        raise DeviceError(f"the replica failed with {kind}; the server's log has the details") from None
