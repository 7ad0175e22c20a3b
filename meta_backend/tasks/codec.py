"""The Qwen3-TTS 12 Hz codec on a mesh."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.cluster.handle import ModelHandle
from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats import audio_file
from meta_backend.formats.checkpoint import Checkpoint
from meta_backend.graph.ops import check_ids
from meta_backend.models import codec_names
from meta_backend.models.qwen_codec import CodecDecoder, CodecEncoder
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.windowed import Arrays, Windowed, spans

SAMPLE_RATE = 24000
_CHUNK_FRAMES, _CHUNK_CONTEXT = 300, 25
# For each device. The transformers take long windows, because their halos are wide and their rows are cheap.
_SOUND_FRAMES, _FIRST_FRAMES, _LATENT_FRAMES, _FEATURE_ROWS, _POINT_FRAMES = 32, 4, 256, 128, 1024


class CodecRecipe:
    """A codec as far as it can be known without devices."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = found = codec_names.with_standard_names(checkpoint)
        try:
            self.decoder = CodecDecoder(found)
        except ModelFileError as error:
            unknown = codec_names.unknown_names(found)
            raise (
                ModelFileError(f"{error}. These of its tensors have no known name: {unknown}") if unknown else error
            ) from None
        has_encoder = any(name.startswith("encoder.") for name in found.names())
        self.encoder = CodecEncoder(found, self.decoder.books) if has_encoder else None

    def require_encoder(self) -> CodecEncoder:
        if self.encoder is None:
            raise ModelFileError(f"{self._checkpoint.source} has only the decoder; to encode, load the whole codec")
        return self.encoder

    def checked(self, codes: ArrayLike) -> np.ndarray:
        try:
            array = np.asarray(codes)
        except ValueError:
            raise InputError(f"codes must be [frames, {self.decoder.books}], with rows of one length") from None
        if array.shape[1:] != (self.decoder.books,) or not len(array):
            raise InputError(
                f"codes has shape {array.shape}; it must be [frames, {self.decoder.books}], with some frames"
            )
        check_ids("codes", array, self.decoder.book_size)
        return array.astype(np.int32)


def _by_book(codes: np.ndarray, start: int, stop: int) -> Arrays:
    return {f"book{index}": column for index, column in enumerate(codes[start:stop].T)}


class Codec(ModelHandle):
    """What `load` returns for the codec. The encoder's weights are loaded when it is first used."""

    sample_rate = SAMPLE_RATE

    def __init__(self, recipe: CodecRecipe, mesh: Mesh, policy: Policy) -> None:
        self._recipe, self._devices, decoder = recipe, len(mesh.devices), recipe.decoder
        books = _by_book(np.zeros((1, decoder.books), np.int32), 0, 1)
        weights = decoder.weights | (recipe.encoder.weights if recipe.encoder else {})
        self._model = model = mesh._shard(weights, [*books, "latent", "audio", "features"], policy, KernelOptions())
        self._sound = Windowed(
            model, decoder.sound, 1, decoder.hop, {"latent": np.zeros((1, decoder.width), np.float32)}, {}
        )
        self._latent = Windowed(model, decoder.latent, 1, 1, books, {})

    def decode(self, codes: ArrayLike, *, chunked: bool = False) -> np.ndarray:
        """float32 samples for [frames, 16] codes, as from one pass over all of them.

        `chunked` starts afresh every 300 frames, as the official decoder does.
        """
        return np.concatenate(list(self._pieces(self._recipe.checked(codes), chunked, None)))

    def stream(self, codes: ArrayLike, *, chunked: bool = False) -> Iterator[np.ndarray]:
        """The same in pieces, the first of them short."""
        return self._pieces(self._recipe.checked(codes), chunked, _FIRST_FRAMES)

    def encode(self, audio: ArrayLike | str | os.PathLike[str], sample_rate: int | None = None) -> np.ndarray:
        """[frames, 16] codes for an audio file, or for samples as [time] or [time, channels], by default at 24 kHz."""
        encoder, samples = self._recipe.require_encoder(), audio_file.mono(audio, sample_rate, SAMPLE_RATE)[:, None]
        to_features, to_points = self._encoding
        windows = spans(-(-len(samples) // encoder.hop), _FEATURE_ROWS * self._devices)
        features = np.concatenate(
            [to_features.run(lambda a, b: {"audio": samples[a:b]}, len(samples), *w, {})[0] for w in windows]
        )
        windows = spans(-(-len(features) // encoder.stride), _POINT_FRAMES * self._devices)
        points = (
            to_points.run(lambda a, b: {"features": features[a:b]}, len(features), *window, {}) for window in windows
        )
        return np.concatenate(list(map(encoder.quantize, points)))

    @functools.cached_property
    def _encoding(self) -> tuple[Windowed, Windowed]:
        encoder = self._recipe.require_encoder()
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
        frames, size = len(codes), _LATENT_FRAMES * self._devices
        read = self._latent.reader(functools.partial(_by_book, codes), frames, size, {}, ["latent"])
        for start, stop in spans(frames - skipped, _SOUND_FRAMES * self._devices, first):
            yield np.clip(self._sound.run(read, frames, skipped + start, skipped + stop, {})[0][:, 0], -1, 1)
