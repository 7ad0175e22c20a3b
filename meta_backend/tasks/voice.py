"""Speaking with a Piper voice on a mesh."""

import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.cluster.function import input_types
from meta_backend.cluster.handle import ModelHandle
from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.models import spline
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.stages import sound_window
from meta_backend.tasks.voice_recipe import FLOW_FRAMES, SOUND_FRAMES, Speaker, VoiceRecipe
from meta_backend.tasks.windowed import Arrays, Windowed, compile_whole

_FIRST_FRAMES = 48
# Lengths are padded to multiples of these, so that few programs have to be planned.
_PHONEME_STEP, _FRAME_STEP = 32, 64
_LONGEST_PHONEME = 1000
"""In frames, over ten seconds. Only absurd noise gets there."""
_SPEEDS, _MOST_NOISE = (0.1, 10), 10


def check_delivery(speed: float, seed: int | None, *noises: float | None) -> None:
    if not (isinstance(speed, numbers.Real) and _SPEEDS[0] <= speed <= _SPEEDS[1]):
        raise InputError(f"speed is {speed!r}; it must be from {_SPEEDS[0]} to {_SPEEDS[1]}")
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise InputError(f"seed is {seed!r}; it must be a whole number, zero or more")
    if not all(noise is None or (isinstance(noise, numbers.Real) and 0 <= noise <= _MOST_NOISE) for noise in noises):
        raise InputError(f"noise_scale and noise_w are {noises}; each must be from 0 to {_MOST_NOISE}")


class Voice(ModelHandle):
    """What `load` returns for a Piper voice. Samples are float32, within -1 and 1, and not normalised."""

    def __init__(self, recipe: VoiceRecipe, mesh: Mesh, policy: Policy) -> None:
        self._recipe, self._vits, self._devices = recipe, (vits := recipe.model), mesh.devices
        self._model = model = mesh._shard(recipe.weights, recipe.input_names, policy, KernelOptions())
        model.typical = recipe.stages(self._devices)["sound"].graph(model.types)
        (_, flowing, sounding), half = recipe.conditions(0), np.zeros((1, vits.channels // 2), np.float32)
        self._flow = Windowed(model, vits.flow, 1, 1, {"low": half, "high": half, "mask": half[:, :1]}, flowing)
        self._sound = Windowed(model, vits.sound, 1, vits.hop, {"low": half, "high": half}, sounding)
        for stage in recipe.stages(self._devices).values():
            if stage.repeatable:
                model.load(compile_whole(model, stage.function, stage.inputs))

    @property
    def sample_rate(self) -> int:
        return self._recipe.settings.sample_rate

    @property
    def speakers(self) -> dict[str, int]:
        """Their names and numbers. Empty for a voice with only one."""
        return dict(self._recipe.settings.speaker_id_map)

    def speak(self, text: str, *, speed: float = 1.0, speaker: Speaker = None, seed: int | None = None) -> np.ndarray:
        """One `seed` gives the same audio on any number of devices, and the same as `stream`."""
        return np.concatenate(list(self._say(self._recipe.phoneme_ids(text), speed, speaker, seed, None, None, None)))

    def stream(
        self, text: str, *, speed: float = 1.0, speaker: Speaker = None, seed: int | None = None
    ) -> Iterator[np.ndarray]:
        """The audio in pieces, the first of them short. Bad arguments are refused at once."""
        return self._stream(self._recipe.phoneme_ids(text), speed, speaker, seed)

    def synthesize(
        self,
        phoneme_ids: ArrayLike,
        *,
        noise_scale: float | None = None,
        noise_w: float | None = None,
        speed: float = 1.0,
        speaker: Speaker = None,
        seed: int | None = None,
    ) -> np.ndarray:
        """`noise_scale` varies the sound and `noise_w` the durations. By default they are the voice's own."""
        sentence = self._recipe.checked(phoneme_ids)
        return np.concatenate(list(self._say([sentence], speed, speaker, seed, noise_scale, noise_w, None)))

    def _run(self, graph: Callable[..., Any], inputs: Arrays) -> list[np.ndarray]:
        return self._model.run(compile_whole(self._model, graph, input_types(inputs)), inputs)

    def _stream(
        self, sentences: Sequence[np.ndarray], speed: float, speaker: Speaker, seed: int | None
    ) -> Iterator[np.ndarray]:
        return self._say(sentences, speed, speaker, seed, None, None, _FIRST_FRAMES)

    def _say(
        self, sentences: Sequence[np.ndarray], speed: float, speaker: Speaker, seed: int | None,
        noise_scale: float | None, noise_w: float | None, first: int | None,
    ) -> Iterator[np.ndarray]:  # fmt: skip
        check_delivery(speed, seed, noise_scale, noise_w)
        own, (describing, flowing, sounding) = (
            self._recipe.settings,
            self._recipe.conditions(self._recipe.speaker_number(speaker)),
        )
        sound_noise, duration_noise = (
            (own.noise_scale if noise_scale is None else noise_scale),
            (own.noise_w if noise_w is None else noise_w),
        )

        def pieces() -> Iterator[np.ndarray]:
            # All noise is drawn here, so that neither devices nor windows can change it.
            rng = np.random.default_rng(seed)
            for index, ids in enumerate(sentences):
                padded = _padded(ids)
                statistics, condition = self._run(self._vits.describe, padded | describing)
                durations = self._durations(
                    condition, padded["mask"], rng.standard_normal((2, len(ids))) * duration_noise
                )
                frames = np.repeat(np.arange(len(ids)), np.ceil(durations * own.length_scale / speed).astype(np.int64))
                noise = rng.standard_normal((len(frames), self._vits.channels), np.float32) * np.float32(sound_noise)
                drawn, padded_frames = (
                    functools.partial(_drawn, statistics, frames, noise),
                    len(frames) + -len(frames) % _FRAME_STEP,
                )
                read = self._flow.reader(
                    drawn, padded_frames, FLOW_FRAMES * len(self._devices), flowing, ["low", "high"]
                )
                window = sound_window(SOUND_FRAMES, self._devices)
                for piece in self._sound.in_few_shapes(read, len(frames), window, None if index else first, sounding):
                    yield np.tanh(piece[:, 0])

        return pieces()

    def _durations(self, condition: np.ndarray, mask: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """In frames. Each spline moves one of two channels, as the other one says."""
        vits, (moved, kept) = self._vits, noise
        for knots in vits.splines:
            column = np.pad(kept, (0, len(mask) - len(kept))).astype(np.float32)[:, None]
            (parameters,) = self._run(knots, {"kept": column, "condition": condition, "mask": mask})
            moved, kept = kept, spline.invert(moved, parameters[: len(moved)], vits.duration_width)
        logarithms = (kept - vits.duration_mean) * np.exp(-vits.duration_log_scale)
        if not np.isfinite(logarithms).all():
            raise ModelFileError(
                "the voice gave durations that are not numbers, so its file is damaged; download it again"
            )
        return np.asarray(np.exp(np.minimum(logarithms, math.log(_LONGEST_PHONEME))))


def _padded(ids: np.ndarray) -> dict[str, np.ndarray]:
    padded = np.pad(ids, (0, -len(ids) % _PHONEME_STEP))
    real = np.arange(len(padded)) < len(ids)
    return {"ids": padded, "key_mask": np.where(real, 0, np.float32(-np.inf)), "mask": real.astype(np.float32)[:, None]}


def _drawn(statistics: np.ndarray, frames: np.ndarray, noise: np.ndarray, start: int, stop: int) -> Arrays:
    """`frames` has the phoneme of each. Past their end there is padding."""
    mean, log_scale = np.split(statistics[frames[start:stop]], 2, 1)
    latent = np.pad(mean + noise[start:stop] * np.exp(log_scale), ((0, stop - start - len(mean)), (0, 0)))
    low, high = np.split(latent, 2, 1)
    return {"low": low, "high": high, "mask": (np.arange(start, stop) < len(frames)).astype(np.float32)[:, None]}
