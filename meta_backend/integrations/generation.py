"""Makes pictures with a diffusers pipeline whose models are on a mesh. Importing this imports torch."""

import dataclasses
import hashlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from meta_backend.integrations.image_request import ImageDefaults, ImageRequest
from meta_backend.integrations.pipeline_files import PipelineFiles  # first, because it says what is not installed

# isort: split
from PIL import Image

from meta_backend.api.mesh import Mesh
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.integrations.pipeline_call import OnStep, PipelineCall
from meta_backend.integrations.pipelines import shard_pipeline, sharded_parts
from meta_backend.io.outputs.png_file import with_settings
from meta_backend.io.tensors.quantizing import check_quantize
from meta_backend.sharding.layout import Policy
from meta_backend.sharding.search.capacity import require_capacity
from meta_backend.tasks.text_encoder import TextEncoder


class ImageGenerator:
    """A pipeline on a mesh. The devices read the weights, and this process holds none.

    Any thread may call it, and one picture is made at a time.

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
        for index in range(request.count):
            yield self._picture(request, index, on_step)

    def _picture(self, request: ImageRequest, index: int, on_step: OnStep | None) -> Image.Image:
        """It is made alone, and not in a batch, so that its seed gives the same picture with any count."""

        def report(done: int, total: int) -> None:
            if on_step:
                on_step(index * total + done, request.count * total)

        seed = (request.seed or 0) + index
        with self._lock:
            frames = PipelineCall(self._pipeline, self._files.denoiser, request).run(seed, report)
        return with_settings(frames, self._record | _settings(request, seed))


def _require_room(files: PipelineFiles, mesh: Mesh, quantize: str | None) -> None:
    """The headers show that a part is too large before it is downloaded."""
    limits = mesh._shard({}, (), "mirrored", KernelOptions()).limits()
    for name, nbytes in files.least_bytes(quantize).items():
        require_capacity(name, nbytes, limits)


def _settings(request: ImageRequest, seed: int) -> dict[str, Any]:
    settings = dataclasses.asdict(request) | {"seed": seed}
    del settings["count"], settings["image"]
    return settings | {"image_sha256": None if request.image is None else hashlib.sha256(request.image).hexdigest()}
