"""The Qwen3-TTS 12 Hz codec on a mesh."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.cluster.handle import ModelHandle
from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.formats import audio_file
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.codec_recipe import LATENT_FRAMES, SOUND_FRAMES, CodecRecipe, by_book
from meta_backend.tasks.stages import sound_window
from meta_backend.tasks.windowed import Windowed, spans

SAMPLE_RATE = 24000
_CHUNK_FRAMES, _CHUNK_CONTEXT = 300, 25
_FIRST_FRAMES = 4
# The encoder's windows, for each device.
_FEATURE_ROWS, _POINT_FRAMES = 128, 1024


class Codec(ModelHandle):
    """What `load` returns for the codec. The encoder's weights are loaded when it is first used."""

    sample_rate = SAMPLE_RATE

    def __init__(self, recipe: CodecRecipe, mesh: Mesh, policy: Policy) -> None:
        self._recipe, self._devices, decoder = recipe, mesh.devices, recipe.decoder
        self._model = model = mesh._shard(recipe.weights, recipe.input_names, policy, KernelOptions())
        model.typical = recipe.stages(self._devices)["sound"].graph(model.types)
        self._sound = Windowed(
            model, decoder.sound, 1, decoder.hop, {"latent": np.zeros((1, decoder.width), np.float32)}, {}
        )
        self._latent = Windowed(model, decoder.latent, 1, 1, recipe.blank_codes, {})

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
        frames, size = len(codes), LATENT_FRAMES * len(self._devices)
        read = self._latent.reader(functools.partial(by_book, codes), frames, size, {}, ["latent"])
        for start, stop in spans(frames - skipped, sound_window(SOUND_FRAMES, self._devices), first):
            yield np.clip(self._sound.run(read, frames, skipped + start, skipped + stop, {})[0][:, 0], -1, 1)
