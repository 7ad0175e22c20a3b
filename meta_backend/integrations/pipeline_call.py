"""Turns a request into the arguments of a pipeline's call, and counts that call's steps."""

import contextlib
import dataclasses
import inspect
import io
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from PIL import Image, ImageOps

from meta_backend.errors import InputError
from meta_backend.integrations.image_request import MOST_SIDE, ImageRequest
from meta_backend.integrations.pipeline_building import for_images

OnStep = Callable[[int, int], object]
"""Is told how many steps are done, and of how many."""
Phase = Callable[[], contextlib.AbstractContextManager[None]]
_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP")
_NO_PROMPT = " "  # as Qwen-Image's authors give it; true CFG is off without a negative prompt
_ARGUMENTS = {
    "prompt": "prompt",
    "negative_prompt": "negative_prompt",
    "steps": "num_inference_steps",
    "strength": "strength",
    "frames": "num_frames",
}


class PipelineCall:
    """One picture of `request`, from `pipeline` or from its twin that starts from an image.

    Raises:
        InputError: The pipeline has no argument for something that the request gives.
    """

    def __init__(self, pipeline: Any, denoiser: str, request: ImageRequest) -> None:
        self.name = type(pipeline).__name__
        self.pipeline = pipeline if request.image is None else for_images(pipeline)
        if self.pipeline is None:
            raise InputError(f"{self.name} cannot start from an image; leave the image out")
        self.parameters = inspect.signature(self.pipeline.__call__).parameters
        self.arguments: dict[str, Any] = {"output_type": "pil"}
        for option, argument in _ARGUMENTS.items():
            self._give(option.replace("_", " "), argument, getattr(request, option))
        if "prompt" in self.parameters and request.prompt is None:
            raise InputError(f"{self.name} needs a prompt")

        guidance = self._give_guidance(request, getattr(pipeline, denoiser).config)
        size = (request.width, request.height) if request.width and request.height else None
        if request.image is not None:
            size = self._give_image(request.image, size)
        if size and "width" in self.parameters:
            self.arguments["width"], self.arguments["height"] = size
        self.request = dataclasses.replace(
            request,
            width=size and size[0],
            height=size and size[1],
            guidance=guidance,
            steps=self._value("num_inference_steps"),
            strength=None if request.image is None else self._value("strength"),
            frames=self._value("num_frames"),
        )
        """With the defaults that the pipeline's signature states."""

    def run(self, seed: int, on_step: OnStep, denoising: Phase = contextlib.nullcontext) -> list[Image.Image]:
        """The picture, or the frames of the video.

        `on_step` is called before the first step, and after each. All the steps run within the context of `denoising`.
        """
        # Every pipeline has a progress bar, but the oldest take no callback.
        self.pipeline.progress_bar = lambda iterable=None, total=None: _steps(iterable, total, on_step, denoising)
        try:
            (made, *_), *_ = self.pipeline(
                **self.arguments, generator=torch.Generator().manual_seed(seed), return_dict=False
            )
        finally:
            del self.pipeline.progress_bar
        return made if isinstance(made, list) else [made]

    def _value(self, argument: str) -> Any:
        parameter = self.parameters.get(argument)
        return None if parameter is None else self.arguments.get(argument, parameter.default)

    def _give(self, option: str, argument: str, value: object) -> None:
        if value is None:
            return
        if argument not in self.parameters:
            raise InputError(f"{self.name} takes no {option}; leave it out")
        self.arguments[argument] = value

    def _give_guidance(self, request: ImageRequest, denoiser_config: Any) -> float | None:
        """Where there are two scales, `guidance_scale` is only an input of a distilled denoiser."""
        argument = "guidance_scale"
        if "true_cfg_scale" in self.parameters:
            is_distilled = denoiser_config.get("guidance_embeds", False)
            if request.negative_prompt is not None or not is_distilled:
                argument = "true_cfg_scale"
        self._give("guidance", argument, request.guidance)
        guidance = self._value(argument)
        if argument == "true_cfg_scale" and guidance > 1:
            self.arguments.setdefault("negative_prompt", _NO_PROMPT)
        return None if guidance is None else float(guidance)

    def _give_image(self, data: bytes, size: tuple[int, int] | None) -> tuple[int, int]:
        """An image that is only looked at, as by an editing model, keeps its own size."""
        image = _decoded(data)
        if size and size != image.size and "strength" in self.parameters:
            image = ImageOps.fit(image, size, Image.Resampling.LANCZOS)
        self.arguments["image"] = image
        return size or image.size


class _StepCounter:
    def __init__(self, total: int, on_step: OnStep) -> None:
        self._done, self._total, self._on_step = 0, total, on_step
        on_step(0, total)

    def update(self, steps: int = 1) -> None:
        self._done = min(self._done + steps, self._total)
        self._on_step(self._done, self._total)


@contextlib.contextmanager
def _counting(total: int, on_step: OnStep, denoising: Phase) -> Iterator[_StepCounter]:
    with denoising():
        yield _StepCounter(total, on_step)


def _counted(items: Collection[Any], on_step: OnStep, denoising: Phase) -> Iterator[Any]:
    with _counting(len(items), on_step, denoising) as counter:
        for item in items:
            yield item
            counter.update()


def _steps(iterable: Any, total: int | None, on_step: OnStep, denoising: Phase) -> Any:
    """A pipeline either iterates over its progress bar, or updates it in a `with` block."""
    return _counting(total or 0, on_step, denoising) if iterable is None else _counted(iterable, on_step, denoising)


def _decoded(data: bytes) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    try:
        image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
        if max(image.size) > MOST_SIDE:
            raise ValueError(f"it is {image.width}x{image.height}, and a side may be at most {MOST_SIDE}")
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
            upright = upright.point(lambda value: value / 257)
        white = Image.new("RGBA", upright.size, "white")
        return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
    except Image.UnidentifiedImageError:
        raise InputError("the image is not a PNG, JPEG or WebP file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"the image cannot be used: {error}") from None
