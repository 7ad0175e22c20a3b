"""A Piper voice as far as it can be known without devices."""

import functools
import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from meta_backend.errors import InputError, ModelFileError
from meta_backend.formats import phonemes
from meta_backend.formats.piper_voice import VoiceFile
from meta_backend.graph.dtypes import F32, I32, TensorType
from meta_backend.graph.ops import check_ids
from meta_backend.models.vits import SPEAKER_INPUTS, Vits
from meta_backend.tasks.stages import Stage, sound_window

Speaker = int | str | None
# For each device. The decoder's windows stay in the cache. Those of the flow are long, because its halo is wide.
SOUND_FRAMES, FLOW_FRAMES = 96, 512
_START, _GAP, _END = "^", "_", "$"
_TYPICAL_IDS, _MOST_IDS = 256, 1 << 14


class VoiceRecipe:
    input_names = ("ids", "key_mask", "mask", "kept", "condition", "low", "high", *SPEAKER_INPUTS)

    def __init__(self, file: VoiceFile) -> None:
        self.settings, self.model, self.folder = file.settings, Vits(file), file.checkpoint.folder
        self.weights, self._speakers = self.model.weights, functools.lru_cache(16)(self.model.speaker_vectors)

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


def _signals(rows: int, **widths: int) -> dict[str, TensorType]:
    return {name: TensorType((rows, width), F32) for name, width in widths.items()}
