"""A whole diffusers pipeline inside a replica. Importing this imports torch, so the gateway never does."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import diffusers
from PIL import Image

from meta_backend.api.mesh import Mesh
from meta_backend.errors import InputError, MetaBackendError
from meta_backend.integrations.generation import ImageGenerator
from meta_backend.integrations.image_request import EXAMPLE_PROMPT, ImageRequest
from meta_backend.integrations.pipeline_files import PipelineFiles
from meta_backend.io.outputs.model_card import PipelineCard
from meta_backend.io.outputs.png_file import png_bytes
from meta_backend.service.config import Limits, ModelConfig
from meta_backend.service.image_job import ImageJob, Pictures
from meta_backend.service.image_size import check_size, parse_size
from meta_backend.service.introduction import Introduction
from meta_backend.service.refusal import InvalidField
from meta_backend.tasks.model_spec import Capabilities

_WARM_UP_STEPS = 2  # some schedulers divide by zero with one
# Each field of a request, with the settings that it gives. One may make sense only with those before it.
_FIELDS = {
    "prompt": ("prompt", "frames"),
    "size": ("width", "height"),
    "steps": ("steps",),
    "guidance": ("guidance",),
    "negative_prompt": ("negative_prompt",),
}


class PipelineRunner:
    """One thread calls its methods. Others may read `steps` and `progress`."""

    def __init__(self, files: PipelineFiles, config: ModelConfig, limits: Limits, mesh: Mesh) -> None:
        diffusers.logging.set_verbosity_error()  # it would log the part of a caller's prompt that it cuts
        self._files = files
        own = files.defaults
        width, height = parse_size(config.size) if config.size else (own.width, own.height)
        check_size(width, height, limits.image_pixels, limits.image_side)
        steps = config.steps or min(own.steps, limits.image_steps)
        self._usual = ImageRequest(
            prompt=EXAMPLE_PROMPT if own.takes_prompt else None,
            width=width,
            height=height,
            steps=steps,
            guidance=config.guidance,
            frames=1 if own.frames else None,  # a picture is a video of one frame
        )
        checked = files.check(self._usual)
        self._card = PipelineCard(
            architecture=files.class_name,
            width=width,
            height=height,
            steps=steps,
            guidance=checked.guidance,
            size_multiple=own.multiple,
            takes_prompt=own.takes_prompt,
        )
        self._generator = ImageGenerator(files, mesh, config.policy, config.quantize, config.precision)
        self.steps = 0
        """The steps that have been run for callers."""
        self.progress: tuple[int, int] | None = None
        """The steps that are done of the request under way, and their total."""

    def warm_up(self) -> None:
        """It uses the default size, because the first call decides how the weights are split."""
        self._generator.generate(dataclasses.replace(self._usual, steps=_WARM_UP_STEPS))

    def introduce(self) -> Introduction:
        """It shows the denoiser's plan, which exists once the pipeline is warm."""
        card = self._card
        example = {"prompt": self._usual.prompt or "", "size": f"{card.width}x{card.height}", "steps": card.steps}
        return Introduction(card, self._generator.denoiser.explain().svg(), Capabilities(example))

    def generate(self, job: ImageJob, has_left: Callable[[], bool]) -> Pictures:
        """Raises at the first step after `has_left` turns true."""
        guidance = self._usual.guidance if job.request.guidance is None else job.request.guidance
        request = self._checked(dataclasses.replace(job.request, guidance=guidance, frames=self._usual.frames))
        cuts = self._files.dry_run(request).cuts
        steps_before = self.steps

        def on_step(done: int, total: int) -> None:
            self.steps = steps_before + done
            self.progress = done, total
            if has_left():
                raise MetaBackendError("the caller has left")

        try:
            files = [_file(picture, job) for picture in self._generator.pictures(request, on_step)]
        finally:
            self.progress = None
        warnings = [f"{cut.tokenizer} kept the first {cut.kept} of a prompt's {cut.tokens} tokens" for cut in cuts]
        return Pictures(files, request.seed or 0, list(dict.fromkeys(warnings)))

    def _checked(self, request: ImageRequest) -> ImageRequest:
        try:
            return self._files.check(request)
        except InputError as error:
            raise InvalidField(str(error), self._field_at_fault(request)) from None

    def _field_at_fault(self, request: ImageRequest) -> str | None:
        """The first whose addition makes the pipeline refuse."""
        settings: dict[str, Any] = {}
        for field, names in _FIELDS.items():
            settings |= {name: getattr(request, name) for name in names}
            try:
                self._files.check(ImageRequest(**settings))
            except InputError:
                return field
        return None


def _file(picture: Image.Image, job: ImageJob) -> bytes:
    if job.format == "png":
        return png_bytes(picture)
    file = io.BytesIO()
    picture.save(file, job.format, quality=job.quality)
    return file.getvalue()
