"""Speaking with a Piper voice on a mesh."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from meta_backend.api.function import input_types
from meta_backend.api.handle import ModelHandle
from meta_backend.api.mesh import Mesh
from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.models.audio import spline
from meta_backend.sharding.layout import Policy
from meta_backend.tasks.stages import sound_window
from meta_backend.tasks.voice_spec import FLOW_FRAMES, SOUND_FRAMES, Sentence, Speaker, VoiceSpec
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
    """A Piper voice on a mesh, as `load` returns it. It turns text, or phoneme ids, into speech.

    Audio is one channel of float32 samples at `sample_rate`, within -1 and 1. Unlike Piper's, it is not normalised.

    Example:
        >>> with mb.Mesh("2xcpu") as mesh:
        ...     voice = mb.load("en_US-john-medium", mesh)
        ...     soundfile.write("fox.wav", voice.speak("A red fox in snow."), voice.sample_rate)
    """

    def __init__(self, spec: VoiceSpec, mesh: Mesh, policy: Policy) -> None:
        self._spec, self._vits, self._devices = spec, (vits := spec.model), mesh.devices
        self._model = model = mesh._shard(spec.weights, spec.input_names, policy, KernelOptions())
        model.typical = spec.typical_graph(self._devices)
        (_, flowing, sounding), half = spec.conditions(0), np.zeros((1, vits.channels // 2), np.float32)
        self._flow = Windowed(model, vits.flow, 1, 1, {"low": half, "high": half, "mask": half[:, :1]}, flowing)
        self._sound = Windowed(model, vits.sound, 1, vits.hop, {"low": half, "high": half}, sounding)
        for stage in spec.stages(self._devices).values():
            if stage.repeatable:
                model.load(compile_whole(model, stage.function, stage.inputs))

    def __repr__(self) -> str:
        count = self._vits.speakers
        speakers = f"{count} speakers" if count > 1 else "one speaker"
        name = Path(self._spec.source).name
        return f"<Voice {name!r}: {self.sample_rate} Hz, {speakers}, on {','.join(self._devices)}>"

    @property
    def sample_rate(self) -> int:
        """The number of samples in a second of this voice's audio."""
        return self._spec.settings.sample_rate

    @property
    def speakers(self) -> dict[str, int]:
        """The number of each speaker, by name. It is empty for a voice with only one."""
        return dict(self._spec.settings.speaker_id_map)

    def speak(
        self,
        text: str,
        *,
        speed: float = 1.0,
        speaker: int | str | None = None,
        seed: int | None = None,
        sentence_pause: float = 0.0,
        line_pause: float | None = None,
    ) -> NDArray[np.float32]:
        """Speak `text`, and return all of its audio.

        Args:
            text: What to say. For an espeak voice, whatever stands in `[[ ]]` is taken as IPA phonemes.
            speed: From 0.1 to 10, where 2 is twice as fast. It does not change the pauses.
            speaker: A number, or a name in `speakers`. The default is the one that the voice's config names.
            seed: Makes the audio repeatable. One seed gives the same audio on any number of devices.
            sentence_pause: Seconds of silence between sentences, from 0 to 10.
            line_pause: Seconds of silence between paragraphs, headings and list items, from 0 to 10. Each of them
                then ends a sentence. By default only an empty line does, and it gets `sentence_pause`.

        Returns:
            The samples, of shape [time].

        Raises:
            InputError: The text has nothing to speak, or an argument is out of range.
            ModelFileError: The voice's phoneme type or language cannot be read from text.
            MetaBackendError: The `speech` extra is not installed.

        Example:
            >>> audio = voice.speak("Hello there. How are you?", sentence_pause=0.3, seed=1)
        """
        sentences = self._spec.sentences(text, sentence_pause, line_pause)
        return np.concatenate(list(self._say(sentences, speed, speaker, seed)))

    def stream(
        self,
        text: str,
        *,
        speed: float = 1.0,
        speaker: int | str | None = None,
        seed: int | None = None,
        sentence_pause: float = 0.0,
        line_pause: float | None = None,
    ) -> Iterator[NDArray[np.float32]]:
        """Speak `text` a piece at a time, so that playing can start before all of it is computed.

        The arguments and errors are those of `speak`. Bad arguments are refused at once, before any iteration.

        Returns:
            Pieces of shape [time], the first about half a second long. Joined, they are what `speak` returns.

        Example:
            >>> for piece in voice.stream(story, line_pause=0.6):
            ...     player.write(piece)
        """
        return self._stream(self._spec.sentences(text, sentence_pause, line_pause), speed, speaker, seed)

    def synthesize(
        self,
        phoneme_ids: ArrayLike,
        *,
        noise_scale: float | None = None,
        noise_w: float | None = None,
        speed: float = 1.0,
        speaker: int | str | None = None,
        seed: int | None = None,
    ) -> NDArray[np.float32]:
        """Speak one sentence of phoneme ids. This needs no phonemizer.

        Args:
            phoneme_ids: Up to 16,384 ids with Piper's start, gap and end marks, as a list, array or torch tensor.
            noise_scale: How much the sound varies, from 0 to 10. The default is the voice's own.
            noise_w: How much the phonemes' durations vary, from 0 to 10. The default is the voice's own.
            speed, speaker, seed: As for `speak`.

        Returns:
            The samples, of shape [time].

        Raises:
            InputError: An id is not one of the voice's, or an argument is out of range.

        Example:
            >>> audio = voice.synthesize([1, 0, 20, 0, 59, 0, 2], noise_scale=0, noise_w=0)
        """
        sentence = Sentence(self._spec.checked(phoneme_ids))
        return np.concatenate(list(self._say([sentence], speed, speaker, seed, noise_scale, noise_w)))

    def _run(self, graph: Callable[..., Any], inputs: Arrays) -> list[np.ndarray]:
        return self._model.run(compile_whole(self._model, graph, input_types(inputs)), inputs)

    def _stream(
        self, sentences: Iterable[Sentence], speed: float, speaker: Speaker, seed: int | None
    ) -> Iterator[np.ndarray]:
        return self._say(sentences, speed, speaker, seed, first_frames=_FIRST_FRAMES)

    def _say(
        self,
        sentences: Iterable[Sentence],
        speed: float,
        speaker: Speaker,
        seed: int | None,
        noise_scale: float | None = None,
        noise_w: float | None = None,
        first_frames: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Check the arguments now, and compute each piece of audio when it is asked for."""
        check_delivery(speed, seed, noise_scale, noise_w)
        settings = self._spec.settings
        describing, flowing, sounding = self._spec.conditions(self._spec.speaker_number(speaker))
        sound_noise = np.float32(settings.noise_scale if noise_scale is None else noise_scale)
        duration_noise = settings.noise_w if noise_w is None else noise_w
        flow_size = FLOW_FRAMES * len(self._devices)
        sound_size = sound_window(SOUND_FRAMES, self._devices)
        # All noise is drawn here, so that neither devices nor windows can change it.
        rng = np.random.default_rng(seed)

        def sentence_pieces(ids: np.ndarray, first: int | None) -> Iterator[np.ndarray]:
            padded = _padded(ids)
            statistics, condition = self._run(self._vits.describe, padded | describing)
            durations = self._durations(condition, padded["mask"], rng.standard_normal((2, len(ids))) * duration_noise)
            frames = np.repeat(np.arange(len(ids)), np.ceil(durations * settings.length_scale / speed).astype(np.int64))
            noise = rng.standard_normal((len(frames), self._vits.channels), np.float32) * sound_noise
            drawn = functools.partial(_drawn, statistics, frames, noise)
            padded_frames = len(frames) + -len(frames) % _FRAME_STEP
            read = self._flow.reader(drawn, padded_frames, flow_size, flowing, ["low", "high"])
            for piece in self._sound.in_few_shapes(read, len(frames), sound_size, first, sounding):
                yield np.tanh(piece[:, 0])

        def pieces() -> Iterator[np.ndarray]:
            for index, sentence in enumerate(sentences):
                if silence := round(sentence.pause * self.sample_rate):
                    yield np.zeros(silence, np.float32)
                yield from sentence_pieces(sentence.ids, None if index else first_frames)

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
