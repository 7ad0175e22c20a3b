"""Finds where a text breaks for a listener: which dots end no sentence, and which line breaks call for a pause."""

import functools
import itertools
import re

# These come before a name. Those under "" count in every language.
_TITLES = {
    "": "Dr Prof Mr Mrs Ms St vs",
    "de": "Hr Fr Dipl Ing z.B d.h bzw vgl",
    "en": "Mx Messrs Mt Ft Rev Fr Hon Pres Gov Sen Rep Gen Col Maj Capt Lt Sgt Adm Cmdr e.g i.e cf",
    "es": "Sr Sra Srta Dra Lic Ing Sta",
    "fr": "M MM Mme Mlle Pr Ste",
    "it": "Sig Dott Avv Ing",
    "nl": "Dhr Mevr Drs Ir dhr mevr dr prof",
    "pt": "Sr Sra Srta Dra Eng",
}
_BEFORE_NUMBERS = "No Nos Nr Fig Vol Ch Eq Art p pp ca approx Jan Feb Mar Apr Aug Sep Sept Oct Nov Dec"
_STREETS = ("Dr", "St")
# Before one of these, the dot of a street or a capital does end a sentence: "on Elm St. Then we left".
_SENTENCE_OPENERS = re.compile(
    r"(The|A|An|I|It|He|She|We|They|You|This|That|These|Those|There|Then|But|And|So|If|In|On|At|As|When|What|Why|How"
    r"|Where|My|His|Her|Our|Their|Your|Now|Yes|Please)\b(?!\.)"
)
# A word such as "Dr" or "e.g" with its dot, and the next word of the same paragraph.
_DOTTED_WORD = re.compile(r"(?<![\w.])([^\W\d_]+(?:\.[^\W\d_]+)*)\.(?=[^\S\n]*+\n?[^\S\n]*+(?<=\s)(\w+\.?))")
_INITIALS = re.compile(r"\w(\.\w)*")
_BULLET = re.compile(r"\s*[-*+•\u2013]\s+")
_NUMBERED_ITEM = re.compile(r"\s*\d{1,3}[.)]\s")
_FINISHED = re.compile(r"[.!?:…。؟]\W*$")
_WRAPPED_COLUMNS = 50


def split_after_abbreviations(text: str, language: str) -> list[str]:
    """Cut `text` after each dot that closes a title or an initial, and so ends no sentence."""
    cuts = [match.end() for match in _DOTTED_WORD.finditer(text) if _is_abbreviation(match, language)]
    return [text[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(text)])]


def split_sentences(text: str) -> list[str]:
    """Cut `text` after each sentence, for the voices whose phonemizer does not."""
    sentences = [""]
    for part in split_after_abbreviations(text, ""):
        first, *others = re.split(r"(?<=[.!?])\s+", part)
        sentences[-1] += first
        sentences += others
    return sentences


def split_lines(text: str) -> list[str]:
    """The paragraphs, headings and list items of `text`, without their bullets. Wrapped lines are joined again."""
    blocks: list[str] = []
    previous = ""
    for line in text.splitlines():
        bullet = _BULLET.match(line)
        starts_item = bullet or _NUMBERED_ITEM.match(line)
        was_wrapped = len(previous) >= _WRAPPED_COLUMNS and not _FINISHED.search(previous[-8:])
        if was_wrapped and not starts_item:
            blocks[-1] += f" {line}"
        elif line.strip():
            blocks.append(line[bullet.end() :] if bullet else line)
        previous = line.strip()
    return blocks


@functools.lru_cache(16)
def _titles(language: str) -> set[str]:
    return {*_TITLES[""].split(), *_TITLES.get(language.partition("-")[0], "").split()}


def _is_abbreviation(match: re.Match[str], language: str) -> bool:
    word, following = match.groups()
    if following[0].isdigit():
        return word in _BEFORE_NUMBERS.split()
    if not following[0].isupper():
        return False
    opens_sentence = _SENTENCE_OPENERS.match(following)
    if word in _titles(language):
        return not (opens_sentence and word in _STREETS)
    if opens_sentence or word == "I" or not (word.isupper() and _INITIALS.fullmatch(word)):
        return False
    # One capital may be a word, as in "vitamin C.". It is an initial if it stands among names or other initials.
    before = match.string[max(match.start() - 30, 0) : match.start()].split()
    is_one_of_several = len(word) > 1 or (len(following) == 2 and following.endswith("."))
    return is_one_of_several or not before or before[-1][0].isupper()
