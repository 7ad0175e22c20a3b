"""The Qwen3-TTS 12 Hz codec on a mesh."""

import functools
import os
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meta_backend.api.handle import ModelHandle
from meta_backend.api.mesh import Mesh
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.io import audio_file
from meta_backend.models.audio.codec_settings import SAMPLE_RATE
from meta_backend.sharding.layout import Policy
from meta_backend.tasks.codec_spec import LATENT_FRAMES, SOUND_FRAMES, CodecSpec, by_book
from meta_backend.tasks.stages import sound_window
from meta_backend.tasks.windowed import Windowed, spans

_CHUNK_FRAMES, _CHUNK_CONTEXT = 300, 25
_FIRST_FRAMES = 4
# The encoder's windows, for each device.
_FEATURE_ROWS, _POINT_FRAMES = 128, 1024


class Codec(ModelHandle):
    """The Qwen3-TTS 12 Hz codec on a mesh, as `load` returns it. It turns audio into codes, and codes into audio.

    A frame is 80 ms of audio, described by 16 codes: one row number for each codebook. The encoder's weights are
    loaded when it is first used.

    Example:
        >>> with mb.Mesh("2xcpu") as mesh:
        ...     codec = mb.load("Qwen/Qwen3-TTS-Tokenizer-12Hz", mesh)
        ...     audio = codec.decode(codec.encode("clip.flac"))
    """

    sample_rate: int = SAMPLE_RATE
    """The number of samples in a second of decoded audio."""

    def __init__(self, spec: CodecSpec, mesh: Mesh, policy: Policy) -> None:
        self._spec, self._devices, decoder = spec, mesh.devices, spec.decoder
        self._model = model = mesh._shard(spec.weights, spec.input_names, policy, KernelOptions())
        model.typical = spec.typical_graph(self._devices)
        self._sound = Windowed(
            model, decoder.sound, 1, decoder.hop, {"latent": np.zeros((1, decoder.width), np.float32)}, {}
        )
        self._latent = Windowed(model, decoder.latent, 1, 1, spec.blank_codes, {})

    def __repr__(self) -> str:
        decoder = self._spec.decoder
        only = "" if self._spec.encoder else ", decoder only"
        frame = f"{decoder.books} codes for {decoder.hop} samples"
        return f"<Codec {self._spec.source!r}: {self.sample_rate} Hz, {frame}{only}, on {','.join(self._devices)}>"

    def decode(self, codes: ArrayLike, *, chunked: bool = False) -> NDArray[np.float32]:
        """Turn codes into audio.

        Args:
            codes: Integers of shape [frames, 16], as an array, nested lists or a torch tensor.
            chunked: Start afresh every 300 frames, with 25 frames of context, as qwen-tts does. By default the result
                is that of one pass over all the frames.

        Returns:
            Samples of shape [time] at `sample_rate`, within -1 and 1.

        Raises:
            InputError: The codes have another shape, are not integers, or lie outside the codebooks.

        Example:
            >>> codec.decode(np.zeros((25, 16), int)).shape
            (48000,)
        """
        return np.concatenate(list(self._pieces(self._spec.checked(codes), chunked, None)))

    def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[NDArray[np.float32]]:
        """Decode a piece at a time, so that playing can start before all of it is computed.

        The arguments and errors are those of `decode`. Bad codes are refused at once, before any iteration.

        Returns:
            Pieces of shape [time], the first of four frames. Joined, they are what `decode` returns.

        Example:
            >>> for piece in codec.stream(codes):
            ...     player.write(piece)
        """
        return self._pieces(self._spec.checked(codes), chunked, _FIRST_FRAMES)

    def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> NDArray[np.int64]:
        """Turn audio into codes. Its channels are averaged, and it is resampled to 24 kHz.

        Args:
            audio: The path of a WAV, FLAC, Ogg or MP3 file. Or samples of shape [time] or [time, channels], as an
                array or a torch tensor of floats within -1 and 1, or of integers of 8, 16 or 32 bits.
            sample_rate: That of the samples, by default 24,000. A file has its own.

        Returns:
            Codes of shape [frames, 16]. The last frame is padded if the audio does not fill it.

        Raises:
            InputError: The audio cannot be read, is empty, or has samples that are not finite.
            ModelFileError: The model's file holds only the decoder.

        Warns:
            UserWarning: The model is a GGUF file from qwen3-tts.cpp, whose encoder may have been converted wrongly.

        Example:
            >>> codec.encode(np.zeros(32000), sample_rate=16000).shape
            (25, 16)
        """
        encoder = self._spec.require_encoder()
        samples = audio_file.mono(audio, sample_rate, SAMPLE_RATE)[:, None]
        if self._spec.may_have_undivided_codebooks:
            warnings.warn(
                f"{self._spec.source} may give wrong codes: some versions of qwen3-tts.cpp's converter do not divide "
                "the encoder's codebooks by their usage, and the file does not tell which one wrote it. To be sure, "
                "encode with the Hugging Face folder or with qwentts.cpp's GGUF. Decoding is not affected",
                stacklevel=2,
            )
        to_features, to_points = self._encoding
        windows = spans(-(-len(samples) // encoder.hop), _FEATURE_ROWS * len(self._devices))
        features = np.concatenate(
            [to_features.run(lambda a, b: {"audio": samples[a:b]}, len(samples), *w, {})[0] for w in windows]
        )
        windows = spans(-(-len(features) // encoder.stride), _POINT_FRAMES * len(self._devices))
        points = (
            to_points.run(lambda a, b: {"features": features[a:b]}, len(features), *window, {}) for window in windows
        )
        return np.concatenate(list(map(encoder.quantize, points)))

    @functools.cached_property
    def _encoding(self) -> tuple[Windowed, Windowed]:
        encoder = self._spec.require_encoder()
        row = np.zeros((1, encoder.width), np.float32)
        return (
            Windowed(self._model, encoder.features, encoder.hop, 1, {"audio": row[:, :1]}, {}),
            Windowed(self._model, encoder.points, encoder.stride, 1, {"features": row}, {}),
        )

    def _pieces(self, codes: np.ndarray, chunked: bool, first: int | None) -> Iterator[np.ndarray]:
        for start, stop in spans(len(codes), _CHUNK_FRAMES if chunked else len(codes)):
            context = min(start, _CHUNK_CONTEXT)
            yield from self._one_pass(codes[start - context : stop], context, None if start else first)

    def _one_pass(self, codes: np.ndarray, skipped: int, first: int | None) -> Iterator[np.ndarray]:
        frames, size = len(codes), LATENT_FRAMES * len(self._devices)
        read = self._latent.reader(functools.partial(by_book, codes), frames, size, {}, ["latent"])
        for start, stop in spans(frames - skipped, sound_window(SOUND_FRAMES, self._devices), first):
            yield np.clip(self._sound.run(read, frames, skipped + start, skipped + stop, {})[0][:, 0], -1, 1)
