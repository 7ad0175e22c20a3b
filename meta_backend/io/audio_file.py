"""Audio in, at any rate and in any common format; 16-bit WAV or a compressed file out."""

import contextlib
import io
import numbers
import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError
from meta_backend.ir.arrays import as_numpy

_UNKNOWN_SIZE = 0xFFFFFFFF
_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
_MOST_CHANNELS, _RATES = 32, (1000, 768000)
_BLOCK_FRAMES = 1 << 16
_OPUS_LEVEL = 0.77  # about 64 kbit/s; the default is half that
_CONTAINERS = {
    "flac": ("FLAC", "PCM_16"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
}
_ALLOWED_RATES = {
    "mp3": (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000),
    "opus": (8000, 12000, 16000, 24000, 48000),
}
OUTPUT_SUFFIXES = (".wav", *(f".{kind}" for kind in _CONTAINERS))


def mono(audio: ArrayLike | str | os.PathLike[str], rate: int | None, wanted_rate: int) -> np.ndarray:
    """A file, or samples as [time] or [time, channels], as one channel of float32."""
    if isinstance(audio, str | os.PathLike):
        if rate is not None:
            raise InputError("a file has its own sample rate; leave sample_rate out")
        audio, rate = _read(audio)
    samples = as_numpy(audio, "the audio")
    rate = wanted_rate if rate is None else rate
    if not (isinstance(rate, numbers.Integral) and _RATES[0] <= rate <= _RATES[1]):
        raise InputError(f"the sample rate is {rate!r}; it must be a whole number from {_RATES[0]} to {_RATES[1]}")
    if not samples.size or samples.ndim not in (1, 2) or samples[0].size > _MOST_CHANNELS:
        raise InputError(f"the audio has shape {samples.shape}; give some samples, as [time] or [time, channels]")
    if samples.dtype.name in ("uint8", "int8", "int16", "int32"):
        limits = np.iinfo(samples.dtype)
        samples = (samples.astype(np.float32) - (limits.min + limits.max + 1) / 2) / 2 ** (limits.bits - 1)
    if samples.dtype.kind != "f" or not np.isfinite(samples).all():
        raise InputError(f"the audio ({samples.dtype}) must be finite floats, or integers of 8, 16 or 32 bits")
    mixed = samples.reshape(len(samples), -1).mean(1, np.float32)
    if rate == wanted_rate:
        return np.asarray(mixed)
    import soxr

    resampled = np.asarray(soxr.resample(mixed, rate, wanted_rate))
    return resampled if resampled.size else np.asarray(mixed[:1])


def _read(path: str | os.PathLike[str]) -> tuple[np.ndarray, int]:
    import soundfile

    try:
        with open(path, "rb") as file:
            return soundfile.read(file, dtype="float32")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read {path} ({error.error_string}); convert it to WAV, FLAC, Ogg or MP3") from None


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        raise InputError(f"cannot read the audio ({error.error_string}); send a WAV, FLAC, Ogg or MP3 file") from None


def check_duration(data: bytes, most_seconds: float) -> None:
    """By the header of a file's bytes."""
    with _opened(data) as file:
        if (seconds := file.frames / file.samplerate) > most_seconds:
            raise InputError(f"the audio lasts {seconds:.1f} s, and the limit is {most_seconds:g} s; send it in parts")


def mono_from_bytes(data: bytes, wanted_rate: int) -> np.ndarray:
    """Mixed a block at a time, because a small compressed file can hold a great many samples."""
    with _opened(data) as file:
        blocks = []
        while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
            blocks.append(block.mean(1, np.float32))
        return mono(np.concatenate(blocks) if blocks else [], file.samplerate, wanted_rate)


def stored_rate(rate: int, kind: str) -> int:
    """The rate at which a file of `kind` holds audio of `rate`: the lowest that the format allows and loses nothing."""
    allowed = _ALLOWED_RATES.get(kind, (rate,))
    return next((each for each in allowed if each >= rate), allowed[-1])


def compressed(samples: np.ndarray, rate: int, kind: str) -> bytes:
    """A whole "flac", "mp3", "ogg" or "opus" file."""
    return compress([samples], rate, kind)[0]


def compress(pieces: Iterable[np.ndarray], rate: int, kind: str) -> tuple[bytes, int]:
    """The same from pieces, which are not kept. Returns the number of samples in the pieces too."""
    import soundfile
    import soxr

    container, subtype = _CONTAINERS[kind]
    level = _OPUS_LEVEL if kind == "opus" else None
    new_rate = stored_rate(rate, kind)
    resampler = soxr.ResampleStream(rate, new_rate, 1) if new_rate != rate else None
    buffer, count = io.BytesIO(), 0
    with soundfile.SoundFile(buffer, "w", new_rate, 1, subtype, format=container, compression_level=level) as file:
        for piece in pieces:
            count += len(piece)
            # In blocks, because libsndfile's Vorbis encoder overflows the stack on a long write.
            for start in range(0, len(piece), _BLOCK_FRAMES):
                block = np.ascontiguousarray(piece[start : start + _BLOCK_FRAMES], np.float32)
                file.write(np.clip(resampler.resample_chunk(block) if resampler else block, -1, 1))
        if resampler:
            file.write(np.clip(resampler.resample_chunk(np.zeros(0, np.float32), last=True), -1, 1))
    return buffer.getvalue(), count


def wav_header(rate: int, size: int = _UNKNOWN_SIZE) -> bytes:
    sizes = min(size + _HEADER.size - 8, _UNKNOWN_SIZE), min(size, _UNKNOWN_SIZE)
    return _HEADER.pack(b"RIFF", sizes[0], b"WAVE", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", sizes[1])


def pcm16(samples: np.ndarray) -> bytes:
    return bytes(np.rint(np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes())


def write_wav(file: IO[bytes], pieces: Iterable[np.ndarray], rate: int, can_seek: bool) -> int:
    """Each piece as it comes. Returns the number of samples. In a pipe, the header leaves the length open."""
    file.write(wav_header(rate))
    count = 0
    for piece in pieces:
        file.write(pcm16(piece))
        file.flush()
        count += len(piece)
    if can_seek:
        file.seek(0)
        file.write(wav_header(rate, 2 * count))
    return count
