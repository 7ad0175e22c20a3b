"""The routes of voices and of the codec."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import numpy as np
import soxr
from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from meta_backend.errors import InputError
from meta_backend.formats import audio_file
from meta_backend.service import arrays, schemas
from meta_backend.service.gateway import TheGateway
from meta_backend.service.refusal import BrokenStream
from meta_backend.service.served import ServedModel

_MEDIA_TYPES = {
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "f32": arrays.BINARY,
    "mp3": "audio/mpeg",
    "flac": "audio/flac",
    "opus": "audio/ogg",
}
# OpenAI's clients take raw PCM to be at 24 kHz, and Opus lacks Piper's 22,050 Hz.
_RATES = {"pcm": 24000, "opus": 24000}
_OPENAI_VOICES = (
    "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage", "shimmer", "verse",
)  # fmt: skip
_AUDIO = schemas.answers("The audio. X-Sample-Rate gives its rate.", *_MEDIA_TYPES.values())
_FILE_BODY = {"required": True, "content": {arrays.BINARY: {"schema": {"type": "string", "format": "binary"}}}}

Pieces = AsyncGenerator[np.ndarray, None]
router = APIRouter(responses=schemas.ERRORS)


@router.post("/v1/audio/speech", response_class=Response, responses=_AUDIO)
async def speech(body: schemas.SpeechRequest, request: Request, gateway: TheGateway) -> Response:
    """Text to speech."""
    model = gateway.choose(request, body.model, "voice")
    if len(body.input) > (most := int(gateway.limits.speech_characters * min(body.speed, 1))):
        raise InputError(f"the text has {len(body.input)} characters, and the limit at this speed is {most}; split it")
    is_stock = body.voice in _OPENAI_VOICES and body.voice not in _card(model).speakers
    if isinstance(body.voice, str) and len(body.voice) > 200:
        raise InputError("voice must be a speaker's name or number")
    pieces = model.stream(body.input, speed=body.speed, speaker=None if is_stock else body.voice, seed=body.seed)
    return await _audio_response(pieces, _card(model).sample_rate, body.response_format)


@router.post("/v1/audio/decode", response_class=Response, responses=_AUDIO)
async def decode_audio(body: schemas.DecodeRequest, request: Request, gateway: TheGateway) -> Response:
    """The codec's codes to audio."""
    model, most = gateway.choose(request, body.model, "codec"), gateway.limits.audio_seconds
    card = _card(model)
    if (seconds := len(body.codes) * card.samples_per_frame / card.sample_rate) > most:
        raise InputError(f"the codes last {seconds:.1f} s, and the limit is {most:g} s; send them in parts")
    return await _audio_response(model.stream(body.codes, chunked=body.chunked), card.sample_rate, body.response_format)


@router.post(
    "/v1/audio/encode",
    response_class=Response,
    responses=schemas.answers("`codes`, [frames, 16], as safetensors or JSON", arrays.BINARY, arrays.JSON),
    openapi_extra={"requestBody": _FILE_BODY},
)
async def encode_audio(request: Request, gateway: TheGateway, model: str | None = None) -> Response:
    """The bytes of a WAV, FLAC, Ogg or MP3 file to the codec's codes."""
    codec = gateway.choose(request, model, "codec")
    with codec.queue.place():
        data = await request.body()
        await asyncio.to_thread(audio_file.check_duration, data, gateway.limits.audio_seconds)
        answer = codec.encode_audio(data)
    return await arrays.arrays_response(request, {"codes": await answer})


def _card(model: ServedModel) -> Any:
    assert model.introduction
    return model.introduction.card


async def _audio_response(pieces: Pieces, rate: int, kind: str) -> Response:
    if (wanted := _RATES.get(kind, rate)) != rate:
        pieces = _resampled(pieces, rate, wanted)
    options: dict[str, Any] = {"headers": {"X-Sample-Rate": str(wanted)}, "media_type": _MEDIA_TYPES[kind]}
    if kind in ("mp3", "flac", "opus"):  # their headers are completed last
        samples = np.concatenate([piece async for piece in pieces])
        return Response(await asyncio.to_thread(audio_file.compressed, samples, wanted, kind), **options)
    first = await anext(pieces)  # a failure up to here can still have its own status

    def packed(piece: np.ndarray) -> bytes:
        return piece.astype("<f4").tobytes() if kind == "f32" else audio_file.pcm16(piece)

    async def chunks() -> AsyncGenerator[bytes, None]:
        yield (audio_file.wav_header(rate) if kind == "wav" else b"") + packed(first)
        async for piece in pieces:
            yield packed(piece)

    return _Stream(pieces, chunks(), **options)


async def _resampled(pieces: Pieces, rate: int, wanted: int) -> Pieces:
    resampler = soxr.ResampleStream(rate, wanted, 1)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            yield resampler.resample_chunk(np.array(piece))
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


class _Stream(StreamingResponse):
    """Ends the work behind it as soon as it ends itself. Supervision is what listens for the caller leaving."""

    def __init__(self, source: Pieces, chunks: AsyncGenerator[bytes, None], **options: Any) -> None:
        super().__init__(chunks, **options)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            try:
                await self.stream_response(send)
            except Exception as error:
                raise BrokenStream(str(error)) from error
