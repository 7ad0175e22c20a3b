"""The routes of voices and of the codec."""

import asyncio
import io
import re
from typing import Any

import soundfile
from fastapi import APIRouter, Request, Response

from meta_backend.errors import InputError
from meta_backend.io import audio_file
from meta_backend.service import arrays, schemas
from meta_backend.service.audio_answers import MEDIA_TYPES, audio_answer
from meta_backend.service.events import EVENTS
from meta_backend.service.gateway import TheGateway
from meta_backend.service.refusal import UnknownSpeaker, checking, invalid
from meta_backend.service.served import ServedModel

_OPENAI_VOICES = re.compile("alloy|ash|ballad|cedar|coral|echo|fable|marin|nova|onyx|sage|shimmer|verse|voice_.+")
_LONGEST_NAME = 200
_CHARACTERS_PER_SECOND = 15
# It finds every end of a sentence, in any script, and some other punctuation too.
_MAY_END_A_SENTENCE = re.compile(r"[^\w ,'\u2019-]+(?!$)")
_BYTES_PER_SAMPLE = 4
_AUDIO = "The audio, in the format that `response_format` names, whatever Accept says. X-Sample-Rate gives its rate."
_FILE_BODY = {"required": True, "content": {arrays.BINARY: {"schema": {"type": "string", "format": "binary"}}}}

router = APIRouter(responses=schemas.ERRORS)


@router.post(
    "/v1/audio/speech", response_class=Response, responses=schemas.answers(_AUDIO, *MEDIA_TYPES.values(), EVENTS)
)
async def speech(body: schemas.SpeechRequest, request: Request, gateway: TheGateway) -> Response:
    """Text to speech, as OpenAI's route."""
    model = gateway.choose(request, body.model, "voice")
    rate = _card(model).sample_rate
    seconds = _checked_seconds(body, gateway.limits.speech_characters)
    request.state.reservation.grow(int(seconds * rate) * _BYTES_PER_SAMPLE)
    options = body.model_dump(include={"speed", "seed", "sentence_pause", "line_pause"})
    pieces = model.stream(body.input, seconds, speaker=_speaker(body.voice, model), **options)
    # A voice has no tokens, but OpenAI's last event must count some.
    usage = {"input_tokens": len(body.input), "output_tokens": 0, "total_tokens": len(body.input)}
    try:
        answer = await audio_answer(
            pieces, rate, body.response_format, body.stream, usage if body.stream_format == "sse" else None
        )
    except InputError as error:
        raise invalid("voice" if isinstance(error, UnknownSpeaker) else "input", str(error)) from None
    answer.headers.update(body.ignored_fields_header())
    return answer


@router.post("/v1/audio/decode", response_class=Response, responses=schemas.answers(_AUDIO, *MEDIA_TYPES.values()))
async def decode_audio(body: schemas.DecodeRequest, request: Request, gateway: TheGateway) -> Response:
    """The codec's codes to audio."""
    model, most = gateway.choose(request, body.model, "codec"), gateway.limits.audio_seconds
    card = _card(model)
    samples = len(body.codes) * card.samples_per_frame
    if (seconds := samples / card.sample_rate) > most:
        raise invalid("codes", f"the codes last {seconds:.1f} s, and the limit is {most:g} s; send them in parts")
    request.state.reservation.grow(samples * _BYTES_PER_SAMPLE)
    pieces = model.stream(body.codes, seconds, chunked=body.chunked)
    with checking("codes"):
        return await audio_answer(pieces, card.sample_rate, body.response_format, body.stream)


@router.post(
    "/v1/audio/encode",
    response_class=Response,
    responses=schemas.answers("`codes`, [frames, 16], as safetensors or JSON", arrays.BINARY, arrays.JSON),
    openapi_extra={"requestBody": _FILE_BODY},
)
async def encode_audio(request: Request, gateway: TheGateway, model: str | None = None) -> Response:
    """The bytes of a WAV, FLAC, Ogg or MP3 file to the codec's codes. To try it, save [this tone](example.wav)."""
    codec = gateway.choose(request, model, "codec")
    codec.queue.check_room()
    data = await request.body()  # with no place in the queue, or slow senders could fill it
    with codec.queue.place():
        seconds = await asyncio.to_thread(_checked_duration, data, gateway.limits.audio_seconds)
        answer = codec.encode_audio(data, seconds)
    return await arrays.arrays_response(request, {"codes": await answer})


def _card(model: ServedModel) -> Any:
    assert model.introduction
    return model.introduction.card


def _speaker(voice: str | int | schemas.VoiceId | None, model: ServedModel) -> str | int | None:
    speaker = voice.id if isinstance(voice, schemas.VoiceId) else voice
    if not isinstance(speaker, str) or speaker in _card(model).speakers:
        return speaker
    if len(speaker) > _LONGEST_NAME:
        raise invalid("voice", "voice must be a speaker's name or number")
    return None if _OPENAI_VOICES.fullmatch(speaker) else speaker


def _checked_seconds(body: schemas.SpeechRequest, most_characters: int) -> float:
    """About how long the speech will last. Pauses count as the characters that could be spoken in them."""
    characters = len(body.input)
    most = int(most_characters * min(body.speed, 1))
    if characters > most:
        message = f"the text has {characters} characters, and the limit at this speed is {most}; split it"
        raise invalid("input", message, "string_above_max_length")
    silence = body.sentence_pause * len(_MAY_END_A_SENTENCE.findall(body.input))
    silence += (body.line_pause or 0) * (len(body.input.splitlines()) - 1)
    if characters + silence * _CHARACTERS_PER_SECOND > most:
        message = (
            f"the text has {characters} characters, its pauses count as {silence * _CHARACTERS_PER_SECOND:.0f} more, "
            f"and the limit at this speed is {most}; split it, or shorten the pauses"
        )
        raise invalid("input", message, "string_above_max_length")
    return characters / _CHARACTERS_PER_SECOND / body.speed + silence


def _checked_duration(data: bytes, most_seconds: float) -> float:
    audio_file.check_duration(data, most_seconds)
    return float(soundfile.info(io.BytesIO(data)).duration)
