"""Makes pictures with a diffusers pipeline whose models are on a mesh. Importing this imports torch."""

import dataclasses
import functools
import hashlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from meta_backend.integrations.image_request import ImageDefaults, ImageRequest
from meta_backend.integrations.pipeline_files import PipelineFiles  # first, because it says what is not installed

# isort: split
from PIL import Image

from meta_backend.api.mesh import Mesh
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.integrations.flight import Flight
from meta_backend.integrations.pipeline_call import OnStep, PipelineCall
from meta_backend.integrations.pipelines import shard_pipeline, sharded_parts
from meta_backend.integrations.sharded_forward import ShardedForward, sharded_forward
from meta_backend.io.outputs.png_file import with_settings
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.sharding.demand import ONE_CALL, Demand
from meta_backend.sharding.layout import Policy
from meta_backend.sharding.search.capacity import require_capacity
from meta_backend.tasks.text_encoder import TextEncoder


class ImageGenerator:
    """A pipeline on a mesh. The devices read the weights, and this process holds none.

    Any thread may call it, and one request is served at a time. Its pictures are made together where that is faster.

    Args:
        files: The pipeline. Whatever of it is not downloaded yet is downloaded now.
        mesh: The devices.
        policy: How to split the denoiser. The other parts are split as `auto` finds best.
        quantize, precision: As for `shard_pipeline`.

    Raises:
        InputError: An option cannot be used, or a LoRA does not fit.
        DeviceError: The devices cannot hold a part.
    """

    def __init__(
        self,
        files: PipelineFiles,
        mesh: Mesh,
        policy: Policy = "auto",
        quantize: str | None = None,
        precision: str = "default",
    ) -> None:
        options = KernelOptions(precision)
        check_quantize(quantize)
        _require_room(files, mesh, quantize)
        files.fetch()
        if "safety_checker" in files.folder.parts:
            warnings.warn(f"the safety checker of {files.folder.source} is not run", stacklevel=2)
        self._files, self._lock = files, threading.Lock()
        self._record = files.names() | {"quantize": quantize, "precision": precision}
        self._pipeline = pipeline = files.weightless_pipeline()
        for name in files.sources:
            setattr(pipeline, name, None)
        encoders: dict[str, Any] = {name: encoder.source for name, encoder in files.encoders.items()}
        for name, encoder in files.encoders.items():
            if encoder.component:  # a file's name alone does not say which of its encoders is meant
                encoders[name] = TextEncoder(encoder.spec(quantize, precision), mesh, "auto", options, takes_turns=True)
        shard_pipeline(
            pipeline,
            mesh,
            encoders,
            denoiser=files.sources[files.denoiser] or True,
            vae="vae" in files.sources and (files.sources["vae"] or True),
            policies={"denoiser": policy},
            quantize=quantize,
            precision=precision,
        )
        adapters = [f"lora_{index}" for index in range(len(files.loras))]
        for adapter, path in zip(adapters, files.lora_paths, strict=True):
            pipeline.load_lora_weights(str(path.parent), weight_name=path.name, adapter_name=adapter)
        if adapters:
            pipeline.set_adapters(adapters, [lora.scale for lora in files.loras])

    @property
    def defaults(self) -> ImageDefaults:
        return self._files.defaults

    @property
    def denoiser(self) -> Any:
        """The sharded denoiser, whose `explain()` shows its plan."""
        return sharded_parts(self._pipeline)[self._files.denoiser]

    def check(self, request: ImageRequest) -> ImageRequest:
        """As `PipelineFiles.check`. It does not wait for a picture that is being made."""
        return self._files.check(request)

    def generate(self, request: ImageRequest, on_step: OnStep | None = None) -> list[Image.Image]:
        """Make `request.count` pictures. `png_bytes` saves each with its settings, and a video is an animated image.

        Args:
            request: It is checked first.
            on_step: Is given the steps that are done and their total, over all the pictures. It is called before each
                picture's first step and after every step, and may raise to stop the work.

        Raises:
            InputError: The pipeline cannot honour the request.
            DeviceError: The work does not fit in memory, or the devices failed.
        """
        return list(self.pictures(request, on_step))

    def pictures(self, request: ImageRequest, on_step: OnStep | None = None) -> Iterator[Image.Image]:
        """Like `generate`, but gives each picture as soon as it is made."""
        request = self.check(request)
        with self._lock:
            demand = self._demand(request)
        for first in range(0, request.count, demand.callers):
            indices = range(first, min(first + demand.callers, request.count))
            yield from self._made_together(request, indices, demand._replace(callers=len(indices)), on_step)

    @property
    def _forward(self) -> ShardedForward:
        forward = sharded_forward(getattr(self._pipeline, self._files.denoiser))
        assert forward
        return forward

    def _demand(self, request: ImageRequest) -> Demand:
        """How many pictures to have in flight, and the guidance branches of each."""
        devices = len(self._forward.options.mesh.devices)
        if devices == 1:
            return ONE_CALL
        run = self._files.dry_run(request)
        most = Demand(min(request.count, devices), run.branch_calls)
        return most._replace(callers=self._forward.useful_pictures(*run.step[0], most)) if most.callers > 1 else most

    def _made_together(
        self, request: ImageRequest, indices: range, demand: Demand, on_step: OnStep | None
    ) -> Iterator[Image.Image]:
        """They are no batch, so that a seed gives the same picture with any count."""

        def report(done: int, total: int) -> None:
            if on_step:
                on_step(indices[0] * total + len(indices) * done, request.count * total)

        seeds = [(request.seed or 0) + index for index in indices]
        call_of = functools.partial(PipelineCall, denoiser=self._files.denoiser, request=request)
        with self._lock:
            self._forward.demand = demand
            if len(seeds) == 1:
                made: Iterable[list[Image.Image]] = [call_of(self._pipeline).run(seeds[0], report)]
            else:
                made = Flight(self._pipeline, call_of, seeds, report).run()
        for seed, frames in zip(seeds, made, strict=True):
            yield with_settings(frames, self._record | _settings(request, seed))


def _require_room(files: PipelineFiles, mesh: Mesh, quantize: str | None) -> None:
    """The headers show that a part is too large before it is downloaded."""
    limits = mesh._shard({}, (), "mirrored", KernelOptions()).limits()
    for name, nbytes in files.least_bytes(quantize).items():
        require_capacity(name, nbytes, limits)


def _settings(request: ImageRequest, seed: int) -> dict[str, Any]:
    settings = dataclasses.asdict(request) | {"seed": seed}
    del settings["count"], settings["image"]
    return settings | {"image_sha256": None if request.image is None else hashlib.sha256(request.image).hexdigest()}
