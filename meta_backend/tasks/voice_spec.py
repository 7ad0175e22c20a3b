"""A Piper voice as far as it can be known without devices."""

import functools
import numbers
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.backends.matmul_kernels import KernelOptions
from meta_backend.errors import InputError, ModelFileError
from meta_backend.io.checkpoints.piper_voice import VoiceFile, is_voice, read_voice
from meta_backend.io.checkpoints.settings import bad_setting
from meta_backend.io.outputs.model_card import VoiceCard
from meta_backend.io.tokenizers import phonemes, text_breaks
from meta_backend.ir.arrays import as_numpy
from meta_backend.ir.dtypes import F32, I32, TensorType
from meta_backend.ir.ops.arguments import check_ids
from meta_backend.models.audio.vits import SPEAKER_INPUTS, Vits
from meta_backend.sharding.layout import Policy
from meta_backend.tasks.model_spec import Capabilities, ModelFiles
from meta_backend.tasks.stages import AudioSpec, Stage, sound_window

if TYPE_CHECKING:
    from meta_backend.api.mesh import Mesh
    from meta_backend.tasks.voice import Voice

Speaker = int | str | None
# For each device. The decoder's windows stay in the cache. Those of the flow are long, because its halo is wide.
SOUND_FRAMES, FLOW_FRAMES = 96, 512
_START, _GAP, _END = "^", "_", "$"
_TYPICAL_IDS, _MOST_IDS = 256, 1 << 14
# About a minute of speech. A voice attends to a whole sentence before its first sound.
_MOST_PHONEMES = 1024
MOST_PAUSE_SECONDS = 10
_SENTENCE, _DIGITS = "A red fox in snow.", "1, 2, 3."
_GREETINGS = {"hebrew": "שלום", "japanese": "こんにちは", "thai": "สวัสดี"}
"""The examples for the phoneme types that read one script."""
_EXAMPLE_LETTERS = 8


class Sentence(NamedTuple):
    """Phoneme ids that are spoken in one breath, and the seconds of silence before them."""

    ids: np.ndarray
    pause: float = 0.0


class VoiceSpec(AudioSpec):
    input_names = ("ids", "key_mask", "mask", "kept", "condition", "low", "high", *SPEAKER_INPUTS)

    def __init__(self, file: VoiceFile) -> None:
        self.settings, self.model, self.folder = file.settings, Vits(file), file.checkpoint.folder
        self.source = file.checkpoint.source
        self.weights, self._speakers = self.model.weights, functools.lru_cache(16)(self.model.speaker_vectors)
        self._check_speakers()
        self._speakers(0)  # which asks for the last of the tensors
        file.checkpoint.refuse_unused()

    @classmethod
    def detect(cls, files: ModelFiles) -> Self | None:
        if not is_voice(files.source):
            return None
        if (component := files.options.component) is not None:
            message = f"{files.source} is a voice, which has no components, so {component!r} is not used"
            warnings.warn(message, stacklevel=4)
        return cls(read_voice(files.source))

    def card(self) -> VoiceCard:
        return VoiceCard(sample_rate=self.settings.sample_rate, speakers=dict(self.settings.speaker_id_map))

    def capabilities(self) -> Capabilities:
        return Capabilities(self._speakable_text())

    def bind(self, mesh: "Mesh", policy: Policy, options: KernelOptions) -> "Voice":
        from meta_backend.tasks.voice import Voice

        return Voice(self, mesh, policy)

    def warm_up(self, model: "Voice") -> None:
        if self.settings.phoneme_type == "espeak":
            model.speak(self._speakable_text(), seed=0)
        else:  # the package that reads its text may be missing, which each request is then told
            model.synthesize([0], seed=0)

    def _speakable_text(self) -> str:
        """espeak reads digits in every language. A voice that reads letters itself knows only its own alphabet."""
        settings = self.settings
        if settings.phoneme_type == "espeak":
            return _SENTENCE if settings.language.startswith("en") else _DIGITS
        if settings.phoneme_type in _GREETINGS:
            return _GREETINGS[settings.phoneme_type]
        letters = [symbol for symbol in settings.phoneme_id_map if symbol.isalpha() and not symbol.isupper()]
        return "".join(letters[:_EXAMPLE_LETTERS])

    def _check_speakers(self) -> None:
        """Piper cannot run a voice whose config disagrees with its weights in these ways. It may be another's."""
        count, declared = self.model.speakers, self.settings.num_speakers
        if declared is not None and (declared > 1) != (count > 1):
            raise bad_setting(f"{self.source}.json", "num_speakers", f"it is {declared}, but the weights have {count}")
        if count > 1 and self.settings.default_speaker_id >= count:
            raise bad_setting(f"{self.source}.json", "default_speaker_id", f"the speakers are 0 to {count - 1}")

    def conditions(self, speaker: int) -> list[dict[str, np.ndarray]]:
        """The speaker's inputs to `describe`, to `flow` and to `sound`."""
        vectors = self._speakers(speaker)
        return [{name: vectors[name]} if vectors else {} for name in SPEAKER_INPUTS]

    def stages(self, devices: Sequence[str]) -> dict[str, Stage]:
        vits, half = self.model, self.model.channels // 2
        describing, flowing, sounding = (
            {n: TensorType(x.shape, F32) for n, x in c.items()} for c in self.conditions(0)
        )
        text = {"ids": TensorType((_TYPICAL_IDS,), I32), "key_mask": TensorType((_TYPICAL_IDS,), F32)}
        knots = _signals(_TYPICAL_IDS, kept=1, condition=vits.duration_width, mask=1)
        return {
            "flow": Stage(vits.flow, _signals(FLOW_FRAMES * len(devices), low=half, high=half, mask=1) | flowing),
            "sound": Stage(vits.sound, _signals(sound_window(SOUND_FRAMES, devices), low=half, high=half) | sounding),
            "text": Stage(vits.describe, text | _signals(_TYPICAL_IDS, mask=1) | describing, repeatable=True),
        } | {f"durations {i}": Stage(graph, knots, repeatable=True) for i, graph in enumerate(vits.splines)}

    def sentences(self, text: str, sentence_pause: float = 0.0, line_pause: float | None = None) -> list[Sentence]:
        """What is spoken for `text`, in order. `Voice.speak` describes the pauses."""
        phonemes.check_text(text)
        _check_pause("sentence_pause", sentence_pause)
        if line_pause is not None:
            _check_pause("line_pause", line_pause)
        if lacking := {_START, _GAP, _END} - self.settings.phoneme_id_map.keys():
            raise ModelFileError(f"this voice's phoneme_id_map lacks {min(lacking)!r}; give phoneme ids, not text")
        spoken: list[Sentence] = []
        missing: set[str] = set()
        for line in [text] if line_pause is None else text_breaks.split_lines(text):
            pause = line_pause if spoken and line_pause else 0.0
            for sentence in phonemes.phonemize(line, self.settings, must_split=sentence_pause > 0):
                missing |= set(sentence) - self.settings.phoneme_id_map.keys()
                known = [phoneme for phoneme in sentence if phoneme in self.settings.phoneme_id_map]
                for index, piece in enumerate(filter(_has_sound, _bounded(known))):
                    spoken.append(Sentence(self._ids(piece), 0.0 if index else pause))
                    pause = sentence_pause
        if not spoken:
            raise InputError(f"the text {text[:40]!r} has nothing that can be spoken by this voice; give words")
        if lost := sorted(filter(str.isalnum, missing)):
            warnings.warn(f"this voice has no phoneme for {' '.join(lost[:20])}, so they are left out", stacklevel=3)
        return spoken

    def phoneme_ids(self, text: str) -> list[np.ndarray]:
        """The ids of each sentence."""
        return [sentence.ids for sentence in self.sentences(text)]

    def _ids(self, sentence: phonemes.Phonemes) -> np.ndarray:
        known = self.settings.phoneme_id_map
        ids = [number for phoneme in (_START, *sentence) for number in known[phoneme] + known[_GAP]]
        return self.checked(ids + known[_END])

    def checked(self, phoneme_ids: ArrayLike) -> np.ndarray:
        try:
            ids = as_numpy(phoneme_ids)
        except InputError:
            ids = np.empty(0)
        ids = ids[0] if ids.ndim == 2 and len(ids) == 1 else ids
        if ids.ndim != 1 or not 1 <= len(ids) <= _MOST_IDS:
            raise InputError(f"phoneme_ids must be one list of 1 to {_MOST_IDS} ids")
        check_ids("phoneme_ids", ids, self.model.symbols)
        return ids.astype(np.int32)

    def speaker_number(self, speaker: Speaker) -> int:
        names, count = self.settings.speaker_id_map, self.model.speakers
        default = self.settings.default_speaker_id if count > 1 else 0
        number: object = default if speaker is None else speaker
        if isinstance(speaker, str):
            number = names.get(speaker, int(speaker) if speaker.isdecimal() else None)
        if not (isinstance(number, numbers.Integral) and 0 <= int(number) < count):
            known = f"0 to {count - 1}, or {', '.join(list(names)[:8])}{' and more' * (len(names) > 8)}"
            raise InputError(f"there is no speaker {speaker!r}; this voice has {known if count > 1 else 'only one'}")
        return int(number)


def _check_pause(name: str, seconds: float) -> None:
    if not (isinstance(seconds, numbers.Real) and 0 <= seconds <= MOST_PAUSE_SECONDS):
        raise InputError(f"{name} is {seconds!r}; it must be from 0 to {MOST_PAUSE_SECONDS} seconds")


def _has_sound(sentence: phonemes.Phonemes) -> bool:
    return any(map(str.isalnum, "".join(sentence)))


def _bounded(sentence: phonemes.Phonemes) -> Iterator[phonemes.Phonemes]:
    """Cut an overlong sentence, at a late comma if there is one, or else at a space."""
    while len(sentence) > _MOST_PHONEMES:
        spaces = [index for index in range(1, _MOST_PHONEMES) if sentence[index] == " "]
        after_commas = [index for index in spaces if index > _MOST_PHONEMES // 2 and sentence[index - 1] == ","]
        cut = max(after_commas or spaces or [_MOST_PHONEMES])
        yield sentence[:cut]
        sentence = sentence[cut + 1 :] if spaces else sentence[cut:]
    yield sentence


def _signals(rows: int, **widths: int) -> dict[str, TensorType]:
    return {name: TensorType((rows, width), F32) for name, width in widths.items()}
