"""Text to phonemes, as piper-tts reads it. That package and its espeak-ng are GPL, and so an optional extra."""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import re
import textwrap
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meta_backend.errors import InputError, MetaBackendError, ModelFileError
from meta_backend.io.checkpoints.piper_voice import VoiceSettings
from meta_backend.io.tokenizers import text_breaks

Phonemes = list[str]
"""One sentence. Each item is a phoneme, a stress or punctuation mark, or a space."""

# For each phoneme type that piper-tts has a phonemizer for: its class, and the extra of piper-tts that it needs.
_PIPER_PHONEMIZERS = {
    "hebrew": ("phonemize_hebrew", "HebrewPhonemizer", ""),
    "japanese": ("phonemize_japanese", "JapanesePhonemizer", "[ja]"),
    "thai": ("phonemize_thai", "ThaiPhonemizer", "[th]"),
}
_TYPES_WITHOUT_SENTENCES = ("text", "hebrew")
_RAW_PHONEMES = re.compile(r"\[\[(.*?)\]\]")
_LANGUAGE_SWITCH = re.compile(r"\(.*?\)")
# Adding vowel marks takes memory with the square of the length: 0.4 GB for this many, and 1.4 GB for twice as many.
_MOST_ARABIC_CHARACTERS = 2000
# Neither espeak-ng nor the other phonemizers may be entered by two threads.
_lock = threading.Lock()


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise InputError("the text must be a str")
    if not text.strip():
        raise InputError("the text is empty; give something to say")
    if bad := re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode at character {bad.start()}; save it as UTF-8")


def phonemize(text: str, settings: VoiceSettings, must_split: bool = False) -> list[Phonemes]:
    """The sentences of `text`. Some phoneme types take it all as one, as in Piper, unless `must_split` is set."""
    kind = settings.phoneme_type
    if must_split and kind in _TYPES_WITHOUT_SENTENCES:
        return [sentence for part in text_breaks.split_sentences(text) for sentence in phonemize(part, settings)]
    if kind == "text":
        return [list(unicodedata.normalize("NFD", text))]
    with _lock:
        if kind == "espeak":
            return _with_raw_phonemes(text, settings)
        if kind in _PIPER_PHONEMIZERS:
            return list(_piper_tool(*_PIPER_PHONEMIZERS[kind]).phonemize(text))
    raise ModelFileError(
        f"this voice has the phoneme_type {kind!r}, and text can be spoken only with espeak, text, "
        f"{', '.join(_PIPER_PHONEMIZERS)}; make its phoneme ids with piper-tts, and give them to synthesize()"
    )


def _with_raw_phonemes(text: str, settings: VoiceSettings) -> list[Phonemes]:
    """What stands in [[ ]] is phonemes already. It joins the sentences on both sides of it."""
    first, *rest = _RAW_PHONEMES.split(text)
    sentences, before = _espeak_sentences(first, settings), first
    for raw, after in zip(rest[::2], rest[1::2], strict=True):
        left = " " if before.endswith(" ") else ""
        right = " " if after.startswith(" ") else ""
        continuation, *others = _espeak_sentences(after, settings)
        sentences[-1] += [*left, *raw.strip(), *right, *continuation]
        sentences += others
        before = after
    return sentences


def _espeak_sentences(text: str, settings: VoiceSettings) -> list[Phonemes]:
    """There is always at least one, which may be empty."""
    sentences = [""]
    for phonemes, mark, ends_sentence in _espeak_clauses(text, settings.language):
        # espeak-ng reports no mark for some, such as an ellipsis. Piper then runs two words together.
        if phonemes and sentences[-1] and not sentences[-1].endswith(" "):
            sentences[-1] += " "
        sentences[-1] += _LANGUAGE_SWITCH.sub("", phonemes) + mark
        if mark in (",", ":", ";"):
            sentences[-1] += " "
        if ends_sentence:
            sentences.append("")
    if len(sentences) > 1 and not sentences[-1]:
        sentences.pop()
    clusters = sorted(("".join(cluster) for cluster in settings.vowel_clusters or ()), key=len, reverse=True)
    phoneme = re.compile("|".join([*map(re.escape, filter(None, clusters)), "."]), re.DOTALL)
    return [phoneme.findall(unicodedata.normalize("NFD", sentence)) for sentence in sentences]


def _espeak_clauses(text: str, language: str) -> Iterator[tuple[str, str, bool]]:
    """For each clause: its phonemes, its closing mark, and whether it ends a sentence."""
    espeak = _espeak()
    try:
        espeak.set_voice(language)
    except RuntimeError:
        raise ModelFileError(f"espeak-ng does not know the voice's language, {language!r}") from None
    if language == "ar":
        text = _with_vowel_marks(text)
    *abbreviated, last = text_breaks.split_after_abbreviations(text, language)
    for part in abbreviated:
        *clauses, (phonemes, _, _) = espeak.get_phonemes(part)
        yield from clauses
        yield phonemes, "", False
    yield from espeak.get_phonemes(last)


def _with_vowel_marks(arabic: str) -> str:
    parts = textwrap.wrap(arabic, _MOST_ARABIC_CHARACTERS, expand_tabs=False, replace_whitespace=False)
    return " ".join(map(_piper_tool("tashkeel", "TashkeelDiacritizer", ""), parts))


@functools.cache
def _espeak() -> Any:
    """Piper's extension module alone, because importing the package would load ONNX Runtime."""
    package = importlib.util.find_spec("piper")
    folders = list(package.submodule_search_locations or ()) if package else []
    if not (spec := importlib.machinery.PathFinder.find_spec("espeakbridge", folders)):
        raise MetaBackendError(
            'speaking text needs espeak-ng; run `pip install "meta-backend[speech]"`, or give phoneme ids'
        )
    module = importlib.util.module_from_spec(spec)
    module.initialize(str(Path(folders[0], "espeak-ng-data")))
    return module


@functools.cache
def _piper_tool(module: str, name: str, extra: str) -> Any:
    """An instance of one of piper-tts's classes."""
    # The package loads ONNX Runtime, which would otherwise report to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return getattr(importlib.import_module(f"piper.{module}"), name)()
    except ImportError as error:
        raise MetaBackendError(
            f'speaking text with this voice needs {error.name}; run `pip install "meta-backend[speech]" '
            f'"piper-tts{extra}"`, or give phoneme ids'
        ) from None
