"""What a caller needs to know of a model without having its files. `GET /v1/models` returns these."""

from typing import Annotated, Literal

import pydantic


class LayerNorm(pydantic.BaseModel):
    weight: list[float]
    bias: list[float]
    eps: float


class EncoderCard(pydantic.BaseModel, use_attribute_docstrings=True):
    kind: Literal["encoder"] = "encoder"
    architecture: str
    width: int
    depth: int
    """The model's layers, loaded or not."""
    layers: list[int] | None
    """The hidden states that it returns by default. No later layer is loaded."""
    projection: int | None
    """The width of `text_embeds`, if it has them."""
    max_tokens: int | None
    embedding_width: int | None = None
    """The width of the vectors of `embed` and /v1/embeddings. None if the model's modules are not supported."""
    final_norm: LayerNorm | None = None
    """CLIP's, which a pipeline with clip skip applies itself. The list of models leaves it out."""


class VoiceCard(pydantic.BaseModel):
    kind: Literal["voice"] = "voice"
    sample_rate: int
    speakers: dict[str, int]


class CodecCard(pydantic.BaseModel):
    kind: Literal["codec"] = "codec"
    sample_rate: int
    samples_per_frame: int


class PipelineCard(pydantic.BaseModel, use_attribute_docstrings=True):
    """A diffusers pipeline that makes pictures. Its numbers are those of a request that gives none."""

    kind: Literal["pipeline"] = "pipeline"
    architecture: str
    width: int
    height: int
    steps: int
    guidance: float | None
    """None if the pipeline has no guidance."""
    size_multiple: int | None
    """Width and height must be multiples of this. None if the pipeline makes only one size."""
    takes_prompt: bool


Card = Annotated[EncoderCard | VoiceCard | CodecCard | PipelineCard, pydantic.Field(discriminator="kind")]
