"""What the gateway and a pipeline's replica send each other."""

from typing import NamedTuple

from meta_backend.integrations.image_request import ImageRequest


class ImageJob(NamedTuple):
    request: ImageRequest
    format: str
    quality: int
    """That of a lossy format, from 0 to 100."""


class Pictures(NamedTuple):
    files: list[bytes]
    seed: int
    """That of the first picture. Each further one has the next number."""
    warnings: list[str]
