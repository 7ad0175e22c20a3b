"""`connect`, and the stand-ins for local models that it returns."""

import io
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np
import pydantic
import safetensors.numpy
from numpy.typing import ArrayLike

from meta_backend.client.connection import Connection
from meta_backend.errors import InputError
from meta_backend.formats import audio_file
from meta_backend.formats.encoding import Encoding
from meta_backend.formats.model_card import Card, CodecCard, EncoderCard, VoiceCard

C = TypeVar("C")


def connect(url: str, model: str | None = None, *, api_key: str | None = None, timeout: float = 600.0) -> Any:
    """A model that `meta-backend serve` runs, with the calls of a local one. Any thread may use it.

    `model` may be left out if there is only one. `api_key` is by default META_BACKEND_API_KEY. While the
    server is busy or loading, a call waits and tries again, for at most `timeout` seconds.
    """
    connection = Connection(url, api_key, timeout)
    try:
        if model is None:
            names = [entry["id"] for entry in json.loads(connection.read("/v1/models"))["data"]]
            if len(names) != 1:
                raise InputError(f"{connection.url} serves {names}; choose one with model=")
            (model,) = names
        entry = json.loads(connection.read(f"/v1/models/{quote(str(model))}"))
        card: Any = pydantic.TypeAdapter(Card).validate_python(entry["card"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{connection.url} is not a meta-backend server, or is a newer one; check the url") from None
    return {"encoder": RemoteEncoder, "voice": RemoteVoice, "codec": RemoteCodec}[card.kind](connection, model, card)


class _Remote(Generic[C]):
    def __init__(self, connection: Connection, name: str, card: C) -> None:
        self._connection, self._name, self._card = connection, name, card

    def __repr__(self) -> str:
        return f"connect({self._connection.url!r}, {self._name!r})"

    def _samples(self, path: str, **request: Any) -> Iterator[np.ndarray]:
        return _floats(self._connection.stream(path, request | {"model": self._name, "response_format": "f32"}))


class RemoteEncoder(_Remote[EncoderCard]):
    def encode(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        pad_to: int | None = None,
        mask_padding: bool = True,
        zero_padding: bool = False,
        layers: Sequence[int] | None = None,
        chat: bool | Mapping[str, Any] = False,
    ) -> Encoding:
        """As a local encoder's."""
        if (prompts is None) == (input_ids is None) or not isinstance(prompts, Iterable | None):
            raise InputError("give either prompts (a string or a list of them), or input_ids with an optional mask")
        texts = [prompts] if isinstance(prompts, str) else list(prompts if prompts is not None else ())
        if not all(isinstance(text, str) for text in texts):
            raise InputError("a prompt is not a str; ids go in input_ids=")
        request = {
            "model": self._name,
            "input": texts if input_ids is None else input_ids,
            "attention_mask": attention_mask,
            "pad_to": pad_to,
            "mask_padding": bool(mask_padding),
            "zero_padding": bool(zero_padding),
            "layers": layers,
            "chat": chat,
        }
        arrays = safetensors.numpy.load(self._connection.read("/v1/encode", request))
        result = Encoding(**{field.name: arrays[field.name] for field in fields(Encoding) if field.name in arrays})
        if cut := int(result.truncated.sum()):
            count, tokens = result.input_ids.shape
            fix = "the model takes no more" if tokens == self._card.max_tokens else "raise pad_to to keep them whole"
            warnings.warn(f"{cut} of {count} prompts were truncated to {tokens} tokens; {fix}", stacklevel=2)
        return result


class RemoteVoice(_Remote[VoiceCard]):
    @property
    def sample_rate(self) -> int:
        return self._card.sample_rate

    @property
    def speakers(self) -> dict[str, int]:
        return dict(self._card.speakers)

    def speak(
        self, text: str, *, speed: float = 1.0, speaker: int | str | None = None, seed: int | None = None
    ) -> np.ndarray:
        """As a local voice's."""
        return np.concatenate(list(self.stream(text, speed=speed, speaker=speaker, seed=seed)))

    def stream(
        self, text: str, *, speed: float = 1.0, speaker: int | str | None = None, seed: int | None = None
    ) -> Iterator[np.ndarray]:
        return self._samples("/v1/audio/speech", input=text, speed=speed, voice=speaker, seed=seed)


class RemoteCodec(_Remote[CodecCard]):
    @property
    def sample_rate(self) -> int:
        return self._card.sample_rate

    def decode(self, codes: ArrayLike, *, chunked: bool = False) -> np.ndarray:
        """As a local codec's."""
        return np.concatenate(list(self.stream(codes, chunked=chunked)))

    def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[np.ndarray]:
        return self._samples("/v1/audio/decode", codes=codes, chunked=bool(chunked))

    def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> np.ndarray:
        """A file is read here, and its bytes are sent."""
        if isinstance(audio, str | os.PathLike) and sample_rate is None:
            try:
                data = Path(audio).read_bytes()
            except OSError as error:
                raise InputError(f"cannot read {audio}: {error.strerror}") from None
        else:
            import soundfile

            samples, buffer = audio_file.mono(audio, sample_rate, self.sample_rate), io.BytesIO()
            soundfile.write(buffer, samples, self.sample_rate, "FLOAT", format="WAV")
            data = buffer.getvalue()
        answer = self._connection.read(f"/v1/audio/encode?model={quote(self._name)}", data)
        return safetensors.numpy.load(answer)["codes"]


def _floats(chunks: Iterator[bytes]) -> Iterator[np.ndarray]:
    """A proxy may cut the stream anywhere, even inside a sample."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        count = len(data) // 4
        rest = data[4 * count :]
        if count:
            yield np.frombuffer(data, "<f4", count).copy()
