"""What is asked of a pipeline that makes pictures, as plain data. Importing this does not import torch."""

import math
import numbers
from dataclasses import dataclass, field
from typing import NamedTuple

from meta_backend.errors import InputError
from meta_backend.io.checkpoints.model_source import Source

EXAMPLE_PROMPT = "a red fox in snow"
MOST_SIDE = 8192
MOST_STEPS = 1000
MOST_PICTURES = 1000
MOST_FRAMES = 1001
MOST_GUIDANCE = 100
MOST_PROMPT_CHARACTERS = 32_000
MOST_IMAGE_BYTES = 64 << 20
SEEDS = 2**63
"""A seed is below this."""


@dataclass(frozen=True)
class ImageRequest:
    """The settings of some pictures. None stands for the pipeline's default.

    Raises:
        InputError: A value is of the wrong type, or beyond what any pipeline is allowed.
    """

    prompt: str | None = None
    negative_prompt: str | None = None
    width: int | None = None
    height: int | None = None
    steps: int | None = None
    guidance: float | None = None
    seed: int | None = None
    """That of the first picture. Each further picture has the next number. None draws one."""
    count: int = 1
    image: bytes | None = field(default=None, repr=False)
    """The contents of a PNG, JPEG or WebP file to start from."""
    strength: float | None = None
    """How much of `image` is made anew, above 0 and up to 1."""
    frames: int | None = None
    """The length of a video."""

    def __post_init__(self) -> None:
        _check_text("the prompt", self.prompt)
        _check_text("the negative prompt", self.negative_prompt)
        _check_whole("width", self.width, 1, MOST_SIDE)
        _check_whole("height", self.height, 1, MOST_SIDE)
        _check_whole("steps", self.steps, 1, MOST_STEPS)
        _check_whole("count", self.count or 0, 1, MOST_PICTURES)
        _check_whole("seed", self.seed, 0, SEEDS - self.count)
        _check_whole("frames", self.frames, 1, MOST_FRAMES)
        if (self.width is None) != (self.height is None):
            raise InputError("give both width and height, or neither")
        if self.guidance is not None and not (_is_number(self.guidance) and 0 <= self.guidance <= MOST_GUIDANCE):
            raise InputError(f"guidance is {self.guidance!r}; it must be from 0 to {MOST_GUIDANCE}")
        if self.strength is not None and not (_is_number(self.strength) and 0 < self.strength <= 1):
            raise InputError(f"strength is {self.strength!r}; it must be above 0, and at most 1")
        if self.strength is not None and self.image is None:
            raise InputError("strength says how much of an image to change, so it needs an image")
        if self.image is not None and not (isinstance(self.image, bytes) and len(self.image) <= MOST_IMAGE_BYTES):
            raise InputError(f"image must be the bytes of a file of at most {MOST_IMAGE_BYTES >> 20} MiB")


@dataclass(frozen=True)
class ImageDefaults:
    """What a pipeline does with a request that leaves everything out."""

    width: int
    height: int
    steps: int
    guidance: float | None
    """None if the pipeline has no guidance."""
    multiple: int | None
    """Width and height must be multiples of this. None if the pipeline makes only its default size."""
    takes_prompt: bool
    frames: int | None = None
    """None unless the pipeline makes videos."""


class Lora(NamedTuple):
    """A LoRA's safetensors file, on this machine or on the hub, and how strongly it applies."""

    source: Source
    scale: float = 1.0


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _check_whole(name: str, value: int | None, least: int, most: int) -> None:
    if value is not None and not (type(value) is int and least <= value <= most):
        raise InputError(f"{name} is {value!r}; it must be a whole number from {least} to {most:,}")


def _check_text(name: str, text: str | None) -> None:
    if text is None:
        return
    if not isinstance(text, str) or len(text) > MOST_PROMPT_CHARACTERS:
        raise InputError(f"{name} must be text of at most {MOST_PROMPT_CHARACTERS:,} characters")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} is not valid Unicode; give it in UTF-8") from None
