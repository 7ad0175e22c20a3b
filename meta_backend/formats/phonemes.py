"""Text to phonemes, by the espeak-ng that comes with piper-tts. Both are GPL, and so an optional extra."""

import functools
import importlib.machinery
import importlib.util
import re
import threading
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meta_backend.errors import InputError, MetaBackendError, ModelFileError

# About a minute of speech. A voice attends to a whole sentence before its first sound.
_MOST_PHONEMES = 1024
_espeak_lock = threading.Lock()


@functools.cache
def _espeak() -> Any:
    """Its extension module alone: importing the package would load onnxruntime."""
    package = importlib.util.find_spec("piper")
    folders = list(package.submodule_search_locations or ()) if package else []
    if not (spec := importlib.machinery.PathFinder.find_spec("espeakbridge", folders)):
        raise MetaBackendError(
            'speaking text needs espeak-ng; run `pip install "meta-backend[speech]"`, or give phoneme ids'
        )
    module = importlib.util.module_from_spec(spec)
    module.initialize(str(Path(folders[0], "espeak-ng-data")))
    return module


def sentences(text: str, language: str) -> list[str]:
    """Each as a string with a code point for each phoneme or punctuation mark. None is without a sound."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(
            "the text is empty; give something to say" if isinstance(text, str) else "the text must be a str"
        )
    if bad := re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode at character {bad.start()}; save it as UTF-8")
    with _espeak_lock:
        espeak = _espeak()
        try:
            espeak.set_voice(language)
        except RuntimeError:
            raise ModelFileError(f"espeak-ng does not know the voice's language, {language!r}") from None
        clauses = espeak.get_phonemes(text)

    found = [""]
    for phonemes, mark, ends_sentence in clauses:
        # Brackets name the language of a foreign word.
        found[-1] += re.sub(r"\(.*?\)", "", phonemes) + mark + " " * (mark in (",", ":", ";"))
        found += [""] * bool(ends_sentence)
    pieces = [piece for each in found for piece in _bounded(unicodedata.normalize("NFD", each))]
    if not (spoken := [piece for piece in pieces if any(map(str.isalpha, piece))]):
        raise InputError(f"the text {text[:40]!r} has nothing that can be spoken; give words")
    return spoken


def _bounded(sentence: str) -> Iterator[str]:
    while len(sentence) > _MOST_PHONEMES:
        start = sentence[:_MOST_PHONEMES]
        cut = start.rfind(", ", _MOST_PHONEMES // 2) + 1 or start.rfind(" ", 1) + 1 or _MOST_PHONEMES
        yield sentence[:cut]
        sentence = sentence[cut:].lstrip()
    yield sentence
