"""Speaking with a Piper voice on a mesh."""

import functools
import math
import numbers
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.cluster.mesh import Mesh
from meta_backend.device.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats import phonemes
from meta_backend.formats.piper_voice import VoiceFile
from meta_backend.graph.ops import check_ids
from meta_backend.models import spline
from meta_backend.models.vits import SPEAKER_INPUTS, Vits
from meta_backend.sharding.policy import Policy
from meta_backend.tasks.windowed import Arrays, Windowed, compile_whole, run_whole, spans

Speaker = int | str | None
_INPUT_NAMES = ("ids", "kept", "condition", "low", "high", *SPEAKER_INPUTS)
_START, _GAP, _END = "^", "_", "$"
_FRAMES_PER_DEVICE, _FIRST_FRAMES = 320, 48
_LONGEST_PHONEME = 1000
"""In frames, over ten seconds. Only absurd noise gets there."""
_MOST_IDS, _SPEEDS, _MOST_NOISE = 1 << 14, (0.1, 10), 10


class VoiceRecipe:
    """A voice as far as it can be known without devices."""

    def __init__(self, file: VoiceFile) -> None:
        self.settings, self.model = file.settings, Vits(file)

    def phoneme_ids(self, text: str) -> list[np.ndarray]:
        """Of each sentence. A phoneme that the voice lacks is left out."""
        known = self.settings.phoneme_id_map
        if self.settings.phoneme_type != "espeak" or not {_START, _GAP, _END} <= known.keys():
            raise ModelFileError(
                f"this voice takes {self.settings.phoneme_type!r} phonemes, not espeak's; give their ids"
            )
        marked = ([_START, *filter(known.get, each)] for each in phonemes.sentences(text, self.settings.language))
        return [self.checked([i for p in each for i in known[p] + known[_GAP]] + known[_END]) for each in marked]

    def checked(self, phoneme_ids: ArrayLike) -> np.ndarray:
        try:
            ids = np.asarray(phoneme_ids)
        except ValueError:
            ids = np.empty(0)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or not 1 <= len(ids) <= _MOST_IDS:
            raise InputError(f"phoneme_ids must be one list of 1 to {_MOST_IDS} ids")
        check_ids("phoneme_ids", ids, self.model.symbols)
        return ids.astype(np.int32)

    def speaker_number(self, speaker: Speaker) -> int:
        names, count = self.settings.speaker_id_map, self.model.speakers
        number: object = 0 if speaker is None else speaker
        if isinstance(speaker, str):
            number = names.get(speaker, int(speaker) if speaker.isdecimal() else None)
        if not (isinstance(number, numbers.Integral) and 0 <= int(number) < count):
            known = f"0 to {count - 1}, or {', '.join(list(names)[:8])}{' and more' * (len(names) > 8)}"
            raise InputError(f"there is no speaker {speaker!r}; this voice has {known if count > 1 else 'only one'}")
        return int(number)


def check_delivery(speed: float, seed: int | None, *noises: float | None) -> None:
    if not (isinstance(speed, numbers.Real) and _SPEEDS[0] <= speed <= _SPEEDS[1]):
        raise InputError(f"speed is {speed!r}; it must be from {_SPEEDS[0]} to {_SPEEDS[1]}")
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise InputError(f"seed is {seed!r}; it must be a whole number, zero or more")
    if not all(noise is None or (isinstance(noise, numbers.Real) and 0 <= noise <= _MOST_NOISE) for noise in noises):
        raise InputError(f"noise_scale and noise_w are {noises}; each must be from 0 to {_MOST_NOISE}")


class Voice:
    """What `load` returns for a Piper voice. Samples are float32, within -1 and 1, and not normalised."""

    def __init__(self, recipe: VoiceRecipe, mesh: Mesh, policy: Policy) -> None:
        self._recipe, self._vits, self._window = recipe, (vits := recipe.model), _FRAMES_PER_DEVICE * len(mesh.devices)
        self._model = model = mesh._shard(vits.weights, _INPUT_NAMES, policy, KernelOptions())
        self._speakers = functools.lru_cache(16)(vits.speaker_vectors)
        describing, sounding = self._conditions(0)
        half = np.zeros((1, vits.channels // 2), np.float32)
        self._sound = Windowed(model, vits.sound, 1, vits.hop, {"low": half, "high": half}, sounding)
        model.load(compile_whole(model, vits.describe, {"ids": np.zeros(1, np.int32), **describing}))
        for knots in vits.splines:
            shapes = {"kept": (1, 1), "condition": (1, vits.duration_width)}
            model.load(
                compile_whole(model, knots, {name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
            )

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
        return self._say(self._recipe.phoneme_ids(text), speed, speaker, seed, None, None, _FIRST_FRAMES)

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

    def sleep(self) -> None:
        """Give the devices' memory back. The next call loads the weights again."""
        self._model.sleep()

    def unload(self) -> None:
        """Free the weights on every device. Dropping the last reference does the same."""
        self._model.unload()

    def _conditions(self, speaker: int) -> tuple[Arrays, Arrays]:
        """The speaker's inputs to `describe`, and to `sound`."""
        vectors = self._speakers(speaker)
        describing = {name: x for name, x in vectors.items() if name == SPEAKER_INPUTS[0]}
        return describing, {name: x for name, x in vectors.items() if name not in describing}

    def _say(
        self, sentences: Sequence[np.ndarray], speed: float, speaker: Speaker, seed: int | None,
        noise_scale: float | None, noise_w: float | None, first: int | None,
    ) -> Iterator[np.ndarray]:  # fmt: skip
        check_delivery(speed, seed, noise_scale, noise_w)
        own, (describing, sounding) = self._recipe.settings, self._conditions(self._recipe.speaker_number(speaker))
        sound_noise, duration_noise = (
            (own.noise_scale if noise_scale is None else noise_scale),
            (own.noise_w if noise_w is None else noise_w),
        )

        def pieces() -> Iterator[np.ndarray]:
            # All noise is drawn here, so that neither devices nor windows can change it.
            rng = np.random.default_rng(seed)
            for index, ids in enumerate(sentences):
                statistics, condition = run_whole(self._model, self._vits.describe, {"ids": ids, **describing})
                durations = self._durations(condition, rng.standard_normal((2, len(ids))) * duration_noise)
                frames = np.repeat(np.arange(len(ids)), np.ceil(durations * own.length_scale / speed).astype(np.int64))
                noise = rng.standard_normal((len(frames), self._vits.channels), np.float32) * np.float32(sound_noise)
                read = functools.partial(_latent, statistics, frames, noise)
                for start, stop in spans(len(frames), self._window, None if index else first):
                    yield np.tanh(self._sound.run(read, len(frames), start, stop, sounding)[0][:, 0])

        return pieces()

    def _durations(self, condition: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """In frames. Each spline moves one of two channels, as the other one says."""
        vits, (moved, kept) = self._vits, noise
        for knots in vits.splines:
            (parameters,) = run_whole(
                self._model, knots, {"kept": kept.astype(np.float32)[:, None], "condition": condition}
            )
            moved, kept = kept, spline.invert(moved, parameters, vits.duration_width)
        logarithms = (kept - vits.duration_mean) * np.exp(-vits.duration_log_scale)
        if not np.isfinite(logarithms).all():
            raise ModelFileError(
                "the voice gave durations that are not numbers, so its file is damaged; download it again"
            )
        return np.asarray(np.exp(np.minimum(logarithms, math.log(_LONGEST_PHONEME))))


def _latent(statistics: np.ndarray, frames: np.ndarray, noise: np.ndarray, start: int, stop: int) -> Arrays:
    mean, log_scale = np.split(statistics[frames[start:stop]], 2, 1)
    return dict(zip(("low", "high"), np.split(mean + noise[start:stop] * np.exp(log_scale), 2, 1), strict=True))
