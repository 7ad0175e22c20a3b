"""`connect`, and the stand-ins for local models that it returns."""

import base64
import io
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload
from urllib.parse import quote

import numpy as np
import pydantic
import safetensors.numpy
from numpy.typing import ArrayLike

from meta_backend.client.connection import Connection
from meta_backend.errors import InputError
from meta_backend.io import audio_file
from meta_backend.io.outputs.encoding import Encoding
from meta_backend.io.outputs.model_card import Card, CodecCard, EncoderCard, VoiceCard


def connect(url: str, model: str | None = None, *, api_key: str | None = None, timeout: float = 600.0) -> "RemoteModel":
    """Connect to a model that `meta-backend serve` runs. Any thread may use the result.

    Args:
        url: The server's address, such as "http://127.0.0.1:8000".
        model: The model's name. It may be left out if the server has only one.
        api_key: The server's key. The default is META_BACKEND_API_KEY.
        timeout: The most seconds that a call waits, and tries again, while the server is busy or loading.

    Returns:
        A `RemoteEncoder`, a `RemoteVoice` or a `RemoteCodec`, with the calls of the local model.

    Raises:
        InputError: The url, the key or the model's name is wrong, or the model is a whole pipeline.
        DeviceError: The server cannot be reached, or stays busy.

    Example:
        >>> encoder = mb.connect("http://127.0.0.1:8000", "google/flan-t5-base")
        >>> encoder.encode("a red fox").last_hidden_state.shape
        (1, 6, 768)
    """
    connection = Connection(url, api_key, timeout)
    try:
        if model is None:
            names = [entry["id"] for entry in json.loads(connection.read("/v1/models"))["data"]]
            if len(names) != 1:
                raise InputError(f"{connection.url} serves {names}; choose one with model=")
            (model,) = names
        entry = json.loads(connection.read(f"/v1/models/{quote(str(model))}"))
        name = entry["id"]  # `model` may be one of OpenAI's names for it
        card: Any = pydantic.TypeAdapter(Card).validate_python(entry["card"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{connection.url} is not a meta-backend server, or is a newer one; check the url") from None
    if card.kind == "pipeline":
        raise InputError(f"{name} makes pictures; call `images.generate` of OpenAI's client at {connection.url}/v1")
    kind: Any = {"encoder": RemoteEncoder, "voice": RemoteVoice, "codec": RemoteCodec}[card.kind]
    return kind(connection, name, card)


class _Remote:
    def __init__(self, connection: Connection, name: str, card: Any) -> None:
        self._connection, self._name, self._card = connection, name, card

    def _described(self, facts: str) -> str:
        return f"<{type(self).__name__} {self._name!r} at {self._connection.url}: {facts}>"

    def _samples(self, path: str, **request: Any) -> Iterator[np.ndarray]:
        return _floats(self._connection.stream(path, request | {"model": self._name, "response_format": "f32"}))


class RemoteEncoder(_Remote):
    """A text encoder on a server, as `connect` returns it.

    Each call raises `InputError` if the server refuses it, and `DeviceError` if the server is away or stays busy.
    """

    _card: EncoderCard

    def __repr__(self) -> str:
        return self._described(f"{self._card.architecture}, {self._card.depth} layers, width {self._card.width}")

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
        """Encode `prompts`, or `input_ids` with an optional `attention_mask`.

        Args:
            pad_to: Pad or cut each row to this many tokens. The default is the longest row.
            mask_padding: No token attends to padding.
            zero_padding: The padding's own hidden states are zeros.
            layers: Indices into transformers' `hidden_states`.
            chat: Put each prompt in the chat template. A dict gives `system` or the template's options.

        Returns:
            The `Encoding` that a local encoder would give.

        Example:
            >>> encoder.encode(["a red fox"], pad_to=256).last_hidden_state.shape
            (1, 256, 768)
        """
        request = {
            "model": self._name,
            "input": _input(prompts, input_ids),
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

    def embed(
        self,
        prompts: str | Iterable[str] | None = None,
        *,
        input_ids: ArrayLike | None = None,
        attention_mask: ArrayLike | None = None,
        chat: bool | Mapping[str, Any] = False,
    ) -> np.ndarray:
        """Make one vector of each prompt, as a local encoder does. The arguments are those of `encode`.

        A sentence-transformers model cuts a prompt that is too long, with a warning. Any other model refuses it.

        Returns:
            float32 [prompts, dimensions].

        Example:
            >>> encoder.embed(["a red fox", "snow"]).shape
            (2, 768)
        """
        request = {
            "model": self._name,
            "input": _input(prompts, input_ids),
            "attention_mask": attention_mask,
            "chat": chat,
            "encoding_format": "base64",
        }
        answer = json.loads(self._connection.read("/v1/embeddings", request))
        vectors = [np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in answer["data"]]
        if cut := len(answer.get("truncated", ())):
            warnings.warn(f"{cut} of {len(vectors)} prompts were truncated; the model takes no more", stacklevel=2)
        return np.stack(vectors)


class RemoteVoice(_Remote):
    """A Piper voice on a server, as `connect` returns it.

    Each call raises `InputError` if the server refuses it, and `DeviceError` if the server is away or stays busy.
    """

    _card: VoiceCard

    def __repr__(self) -> str:
        speakers = f"{len(self.speakers)} speakers" if len(self.speakers) > 1 else "one speaker"
        return self._described(f"{self.sample_rate} Hz, {speakers}")

    @property
    def sample_rate(self) -> int:
        """The samples in each second of the audio."""
        return self._card.sample_rate

    @property
    def speakers(self) -> dict[str, int]:
        """The speakers' names and numbers. It is empty for a voice with only one."""
        return dict(self._card.speakers)

    def speak(
        self,
        text: str,
        *,
        speed: float = 1.0,
        speaker: int | str | None = None,
        seed: int | None = None,
        sentence_pause: float = 0.0,
        line_pause: float | None = None,
    ) -> np.ndarray:
        """Turn `text` into speech.

        Args:
            speed: How fast it is spoken, from 0.1 to 10.
            speaker: A name or a number from `speakers`. The default is the voice's own.
            seed: One seed always gives the same audio.
            sentence_pause: Seconds of silence between sentences, from 0 to 10.
            line_pause: Seconds of silence between paragraphs, headings and list items, from 0 to 10.

        Returns:
            float32 samples at `sample_rate`.

        Example:
            >>> soundfile.write("fox.wav", voice.speak("A red fox."), voice.sample_rate)
        """
        pieces = self.stream(
            text, speed=speed, speaker=speaker, seed=seed, sentence_pause=sentence_pause, line_pause=line_pause
        )
        return np.concatenate(list(pieces))

    def stream(
        self,
        text: str,
        *,
        speed: float = 1.0,
        speaker: int | str | None = None,
        seed: int | None = None,
        sentence_pause: float = 0.0,
        line_pause: float | None = None,
    ) -> Iterator[np.ndarray]:
        """The audio of `speak`, in pieces as they are made. Dropping the iterator ends the server's work."""
        pauses = {"sentence_pause": sentence_pause, "line_pause": line_pause}
        return self._samples("/v1/audio/speech", input=text, speed=speed, voice=speaker, seed=seed, **pauses)


class RemoteCodec(_Remote):
    """The Qwen3-TTS codec on a server, as `connect` returns it.

    Each call raises `InputError` if the server refuses it, and `DeviceError` if the server is away or stays busy.
    """

    _card: CodecCard

    def __repr__(self) -> str:
        return self._described(f"{self.sample_rate} Hz, {self._card.samples_per_frame} samples in a frame")

    @property
    def sample_rate(self) -> int:
        """The samples in each second of the audio."""
        return self._card.sample_rate

    def decode(self, codes: ArrayLike, *, chunked: bool = False) -> np.ndarray:
        """Turn codes into audio.

        Args:
            codes: Integers of shape [frames, 16].
            chunked: Start afresh every 300 frames, as the official decoder does.

        Returns:
            float32 samples at `sample_rate`.

        Example:
            >>> samples = codec.decode(codec.encode("clip.wav"))
        """
        return np.concatenate(list(self.stream(codes, chunked=chunked)))

    def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[np.ndarray]:
        """The audio of `decode`, in pieces as they are made. Dropping the iterator ends the server's work."""
        return self._samples("/v1/audio/decode", codes=codes, chunked=bool(chunked))

    def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> np.ndarray:
        """Turn audio into codes.

        Args:
            audio: Samples as [time] or [time, channels], or the path of a file on this machine.
            sample_rate: The rate of the samples. The default is the codec's own. A file states its rate itself.

        Returns:
            Integers of shape [frames, 16].

        Example:
            >>> codec.encode(np.zeros(48000)).shape
            (25, 16)
        """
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


if TYPE_CHECKING:
    # Only the server knows a model's kind, so type checkers are shown the calls of all three.

    class _EncodingOrCodes(Encoding, np.ndarray):
        """What `encode` gives for one string, which is a prompt to an encoder and a path to the codec."""

    class RemoteModel(RemoteEncoder, RemoteVoice, RemoteCodec):
        """What `connect` returns: a `RemoteEncoder`, a `RemoteVoice` or a `RemoteCodec`."""

        _card: Any

        @overload
        def encode(self, prompts: str | np.ndarray, /) -> _EncodingOrCodes: ...
        @overload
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
        ) -> Encoding: ...
        @overload
        def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> np.ndarray: ...
        def encode(self, *arguments: Any, **options: Any) -> Any: ...

        @overload
        def stream(
            self,
            text: str,
            *,
            speed: float = 1.0,
            speaker: int | str | None = None,
            seed: int | None = None,
            sentence_pause: float = 0.0,
            line_pause: float | None = None,
        ) -> Iterator[np.ndarray]: ...
        @overload
        def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[np.ndarray]: ...
        def stream(self, *arguments: Any, **options: Any) -> Any: ...

else:
    RemoteModel = RemoteEncoder | RemoteVoice | RemoteCodec


def _input(prompts: str | Iterable[str] | None, input_ids: ArrayLike | None) -> Any:
    """The `input` field of a request."""
    if (prompts is None) == (input_ids is None) or not isinstance(prompts, Iterable | None):
        raise InputError("give either prompts (a string or a list of them), or input_ids with an optional mask")
    if prompts is None:
        return input_ids
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not all(isinstance(text, str) for text in texts):
        raise InputError("a prompt is not a str; ids go in input_ids=")
    return texts


def _floats(chunks: Iterator[bytes]) -> Iterator[np.ndarray]:
    """A proxy may cut the stream anywhere, even inside a sample."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        count = len(data) // 4
        rest = data[4 * count :]
        if count:
            yield np.frombuffer(data, "<f4", count).copy()
