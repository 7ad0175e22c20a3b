"""The bodies of requests and answers. OpenAI's routes report fields that they do not use; ours refuse them."""

from typing import Annotated, Any, Literal
from urllib.parse import quote

import pydantic
from pydantic import Field

from meta_backend.integrations.image_request import MOST_GUIDANCE
from meta_backend.io.outputs.model_card import Card
from meta_backend.service.refusal import ErrorBody
from meta_backend.tasks.voice_spec import MOST_PAUSE_SECONDS

# Without fail_fast, a long list of the wrong type would make an error for each of its items.
_Items = Field(min_length=1, fail_fast=True)
Numbers = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], _Items]
Rows = Annotated[list[Numbers], _Items]
Input = str | Annotated[list[str], _Items] | Numbers | Rows
AudioFormat = Literal["wav", "pcm", "f32", "mp3", "flac", "opus", "aac"]
ImageFormat = Literal["png", "jpeg", "webp"]
Chat = bool | Annotated[dict[str, bool | int | float | str | None], Field(max_length=32)]
_MOST_NAMED_FIELDS, _LONGEST_NAME = 16, 64
_LARGEST_SEED = 1 << 52  # JavaScript would round the seeds in an answer if they were much larger

_MEANINGS = {
    400: "The body cannot be read",
    401: "The API key is missing or wrong",
    403: "The server has no key, and the caller is not on its host",
    404: "No such model",
    413: "The body is too large",
    422: "The request cannot be used, or is over a limit",
    429: "The queue or the buffers are full; see Retry-After",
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


class _OpenAIRequest(_Request, extra="allow"):
    """OpenAI adds fields over time, and apps send them, so an unknown one is reported rather than refused."""

    user: Any = None
    """It has no effect."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients in some languages send null for each field that is not set."""
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    def ignored_fields_header(self) -> dict[str, str]:
        names = list(self.model_extra or ())[:_MOST_NAMED_FIELDS]
        quoted = [quote(name[:_LONGEST_NAME], errors="replace") for name in names if name]
        return {"X-Ignored-Fields": ", ".join(quoted)} if quoted else {}


class EncodeRequest(_Request, extra="forbid"):
    input: Input
    """Prompts, or token ids."""
    pad_to: int | None = Field(None, ge=1)
    """Pad or cut to this many tokens, instead of padding to the longest prompt."""
    mask_padding: bool = True
    zero_padding: bool = False
    layers: Annotated[list[int], _Items, Field(max_length=256)] | None = None
    """Indices of the hidden states to return."""
    attention_mask: Numbers | Rows | None = None
    """For token ids."""
    chat: Chat = False
    """Put each prompt in the chat template. An object gives `system` or the template's options."""


class EmbeddingsRequest(_OpenAIRequest):
    input: Input
    """Texts, or ids of the model's own tokenizer."""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    """Keep only the first this many numbers. A model's normalised vectors are normalised again."""
    attention_mask: Numbers | Rows | None = None
    """For token ids."""
    chat: Chat = False
    """As for /v1/encode."""


class VoiceId(pydantic.BaseModel, strict=True):
    id: str | int


class SpeechRequest(_OpenAIRequest):
    input: str = Field(min_length=1)
    voice: str | int | VoiceId | None = None
    """A speaker's name or number. OpenAI's own voices mean the default speaker."""
    response_format: AudioFormat = "mp3"
    """wav, pcm (16 bits at 24 kHz) and f32 (float32 at the model's rate) are streamed."""
    stream: bool = True
    """If false, the audio is sent when all of it is made, so a WAV header has its true length."""
    stream_format: Literal["audio", "sse"] = "audio"
    """sse sends the same bytes in base64, as `speech.audio.delta` events, and then `speech.audio.done`."""
    speed: float = Field(1.0, ge=0.1, le=10)
    seed: int | None = Field(None, ge=0)
    sentence_pause: float = Field(0.0, ge=0, le=MOST_PAUSE_SECONDS)
    """Seconds of silence between sentences."""
    line_pause: float | None = Field(None, ge=0, le=MOST_PAUSE_SECONDS)
    """Seconds of silence between paragraphs, headings and list items."""


class DecodeRequest(_Request, extra="forbid"):
    codes: Rows
    """[frames, 16]"""
    chunked: bool = False
    """Start afresh every 300 frames, as the official decoder does."""
    response_format: AudioFormat = "wav"
    stream: bool = True
    """If false, the audio is sent when all of it is made, so a WAV header has its true length."""


class ImagesRequest(_OpenAIRequest):
    model_config = pydantic.ConfigDict(json_schema_extra={"examples": [{"prompt": "a red fox in snow"}]})

    prompt: str
    n: int = Field(1, ge=1)
    """How many pictures to make."""
    size: str = Field("auto", max_length=_LONGEST_NAME)
    """WIDTHxHEIGHT, or auto for the size in the model's card."""
    steps: int | None = Field(None, ge=1)
    """The default is in the model's card."""
    guidance: float | None = Field(None, ge=0, le=MOST_GUIDANCE)
    """How closely to follow the prompt. The default is in the model's card."""
    negative_prompt: str | None = None
    """What the pictures should not show."""
    seed: int | None = Field(None, ge=0, le=_LARGEST_SEED)
    """Makes the pictures repeatable. The default is a random one, which the answer gives."""
    output_format: ImageFormat = "png"
    output_compression: int = Field(100, ge=0, le=100)
    """The quality of a jpeg or webp file."""
    stream: bool = False
    """Send each picture as an `image_generation.completed` event, when all are made."""
    response_format: Literal["b64_json"] = "b64_json"
    quality: Literal["auto", "standard"] = "auto"
    """Both leave the quality to `steps`."""
    background: Literal["auto", "opaque"] = "auto"
    partial_images: int = Field(0, ge=0, le=0)
    safety_identifier: Any = None
    """It has no effect."""


REFUSED_IMAGE_FIELDS = {
    "style": "describe the style in the prompt",
    "complexity": "give steps",
    "frame_count": "the route makes still pictures",
    "frame_duration_ms": "the route makes still pictures",
    "svg": "the formats are png, jpeg and webp",
    # People who know diffusers are likely to send these.
    "num_inference_steps": "give steps",
    "guidance_scale": "give guidance",
    "true_cfg_scale": "give guidance and negative_prompt",
    "num_images_per_prompt": "give n",
    "width": "give size",
    "height": "give size",
    "image": "the route starts from a prompt alone",
}
"""Fields that ask for other pictures than the caller would get without them, each with what to do instead."""


class Image(pydantic.BaseModel, use_attribute_docstrings=True):
    b64_json: str
    seed: int
    """With n = 1 and the same settings, it makes this picture again."""


class Images(pydantic.BaseModel, use_attribute_docstrings=True):
    created: int
    model: str
    size: str
    output_format: ImageFormat
    background: Literal["opaque"]
    steps: int
    warnings: list[str]
    """They say where a text encoder read only the start of a prompt."""
    data: list[Image]


class Embedding(pydantic.BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class TokenUsage(pydantic.BaseModel):
    prompt_tokens: int
    total_tokens: int


class Embeddings(pydantic.BaseModel, use_attribute_docstrings=True):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: TokenUsage
    truncated: list[int] = []
    """The prompts that were cut to a sentence-transformers model's length. It is left out if none was."""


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
