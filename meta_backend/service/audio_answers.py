"""Audio as an answer: in each format, whole or streamed, as bytes or as server-sent events."""

import asyncio
import base64
import contextlib
import importlib.util
import io
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np
import soxr
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from meta_backend.io import audio_file
from meta_backend.service.arrays import BINARY
from meta_backend.service.events import EVENTS, event
from meta_backend.service.refusal import BrokenStream, invalid

MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "f32": BINARY,
    "flac": "audio/flac",
    "opus": "audio/ogg",
    "aac": "audio/aac",
}
_STREAMED = ("wav", "pcm", "f32")  # the others are encoded from the whole audio
_OPENAI_RATE = 24000
# OpenAI's clients take raw PCM to be at its rate. Opus lacks Piper's 22,050 Hz, and AAC lacks other voices' rates.
_AT_OPENAI_RATE = ("pcm", "opus", "aac")
_EVENT_BYTES = 24 << 10  # some clients read lines of at most 64 KiB

Pieces = AsyncGenerator[np.ndarray, None]
Chunks = AsyncGenerator[bytes, None]


async def audio_answer(
    pieces: Pieces, rate: int, kind: str, stream: bool = True, usage: Mapping[str, int] | None = None
) -> Response:
    """With `usage`, the answer is OpenAI's speech events, of which the last carries it."""
    if kind == "aac" and not importlib.util.find_spec("av"):
        raise invalid("response_format", "aac needs PyAV; run `pip install av` on the server, or ask for mp3")
    if kind in _AT_OPENAI_RATE and rate != _OPENAI_RATE:
        pieces = _resampled(pieces, rate, _OPENAI_RATE)
        rate = _OPENAI_RATE
    if kind == "mp3":
        headers = {"X-Sample-Rate": str(audio_file.stored_rate(rate, kind))}
    else:
        headers = {"X-Sample-Rate": str(rate)}

    is_streamed = stream and kind in _STREAMED
    # A failure up to here can still have its own status.
    if is_streamed:
        first = _packed(await anext(pieces), kind)
        if kind == "wav":
            first = audio_file.wav_header(rate) + first
    else:
        samples = np.concatenate([piece async for piece in pieces])
        first = await asyncio.to_thread(whole_file, samples, rate, kind)

    async def chunks() -> Chunks:
        yield first
        async for piece in pieces:
            yield _packed(piece, kind)

    if usage is not None:
        return _Stream(pieces, _events(chunks(), usage), headers=headers, media_type=EVENTS)
    if is_streamed:
        return _Stream(pieces, chunks(), headers=headers, media_type=MEDIA_TYPES[kind])
    return Response(first, headers=headers, media_type=MEDIA_TYPES[kind])


def whole_file(samples: np.ndarray, rate: int, kind: str) -> bytes:
    """A WAV file's header has its true length."""
    if kind == "aac":
        return _aac(samples, rate)
    if kind not in _STREAMED:
        return audio_file.compressed(samples, rate, kind)
    data = _packed(samples, kind)
    return audio_file.wav_header(rate, len(data)) + data if kind == "wav" else data


def _packed(samples: np.ndarray, kind: str) -> bytes:
    return samples.astype("<f4").tobytes() if kind == "f32" else audio_file.pcm16(samples)


def _aac(samples: np.ndarray, rate: int) -> bytes:
    av = importlib.import_module("av")  # it is optional
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="adts") as file:
        track = file.add_stream("aac", rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = rate
        file.mux(track.encode(frame))
        file.mux(track.encode(None))
    return buffer.getvalue()


async def _resampled(pieces: Pieces, rate: int, wanted: int) -> Pieces:
    resampler = soxr.ResampleStream(rate, wanted, 1)
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            yield resampler.resample_chunk(np.array(piece))
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


async def _events(chunks: Chunks, usage: Mapping[str, int]) -> Chunks:
    async for chunk in chunks:
        for start in range(0, len(chunk), _EVENT_BYTES):
            yield event(type="speech.audio.delta", audio=base64.b64encode(chunk[start : start + _EVENT_BYTES]).decode())
    yield event(type="speech.audio.done", usage=usage)


class _Stream(StreamingResponse):
    """Ends the work behind it as soon as it ends itself. Supervision is what listens for the caller leaving."""

    def __init__(self, source: Pieces, chunks: Chunks, **options: Any) -> None:
        super().__init__(chunks, **options)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            try:
                await self.stream_response(send)
            except Exception as error:
                raise BrokenStream(str(error)) from error
