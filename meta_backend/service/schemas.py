"""The bodies of requests and answers. OpenAI's routes ignore fields that they do not know; ours refuse them."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from meta_backend.formats.model_card import Card
from meta_backend.service.refusal import ErrorBody

# Without fail_fast, a long list of the wrong type would make an error for each of its items.
_Items = Field(min_length=1, fail_fast=True)
Numbers = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], _Items]
Rows = Annotated[list[Numbers], _Items]
Input = str | Annotated[list[str], _Items] | Numbers | Rows
AudioFormat = Literal["wav", "pcm", "f32", "mp3", "flac", "opus"]

_MEANINGS = {
    400: "The body cannot be read",
    401: "The API key is missing or wrong",
    403: "The server has no key, and the caller is not on its host",
    404: "No such model",
    413: "The body is too large",
    422: "The request cannot be used, or is over a limit",
    429: "The queue is full; see Retry-After",
    503: "The model is loading or failed, or the request ran out of time",
}
ERRORS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody, "description": meaning} for status, meaning in _MEANINGS.items()
}


def answers(meaning: str, *media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"description": meaning, "content": {kind: {} for kind in media_types}}}


class _Request(pydantic.BaseModel, strict=True, use_attribute_docstrings=True):
    model: str | None = None
    """May be left out if only one model fits the route."""


class EncodeRequest(_Request, extra="forbid"):
    input: Input = Field(examples=["a red fox in snow"])
    """Prompts, or token ids."""
    pad_to: int | None = Field(None, ge=1, examples=[16])
    """Pad or cut to this many tokens, instead of padding to the longest prompt."""
    mask_padding: bool = True
    zero_padding: bool = False
    layers: Annotated[list[int], _Items, Field(max_length=256)] | None = Field(None, examples=[[-2]])
    """Indices of the hidden states to return."""
    attention_mask: Numbers | Rows | None = None
    """For token ids."""
    chat: bool | Annotated[dict[str, bool | int | float | str | None], Field(max_length=32)] = False
    """Put each prompt in the chat template. An object gives `system` or the template's options."""


class EmbeddingsRequest(_Request):
    input: Input = Field(examples=["a red fox in snow"])
    encoding_format: Literal["float", "base64"] | None = "float"
    dimensions: int | None = None
    """Only the model's own."""


class SpeechRequest(_Request):
    input: str = Field(min_length=1, examples=["A red fox in snow."])
    voice: str | int | None = None
    """A speaker's name or number. OpenAI's own names mean the first speaker."""
    response_format: AudioFormat = "mp3"
    """wav, pcm (16 bits at 24 kHz) and f32 (float32 at the model's rate) are streamed."""
    speed: float = Field(1.0, ge=0.1, le=10)
    seed: int | None = Field(None, ge=0)
    stream_format: Literal["audio"] = "audio"


class DecodeRequest(_Request, extra="forbid"):
    codes: Rows
    """[frames, 16]"""
    chunked: bool = False
    response_format: AudioFormat = "wav"


class Embedding(pydantic.BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class TokenUsage(pydantic.BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embeddings(pydantic.BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage


class ModelEntry(pydantic.BaseModel, use_attribute_docstrings=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "meta-backend"
    card: Card | None
    """Null while it loads."""


class ModelList(pydantic.BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelEntry]
