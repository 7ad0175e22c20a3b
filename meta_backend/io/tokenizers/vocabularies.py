"""Builds tokenizers from bare vocabularies, as transformers would."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from meta_backend.io.hub.folder import Folder

Piece = tuple[str, float, int]
"""Its text, score and type."""

_SENTINELS = 100
_ENDINGS = r"'s|'t|'re|'ve|'m|'ll|'d"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n%s]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

# How each family cuts text into words, under llama.cpp's names for them.
WORD_PATTERNS = {
    "gpt-2": [],
    "smollm": [r"\p{N}"],
    "qwen2": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}" + _REST % ""],
    "llama-bpe": [rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}" + _REST % ""],
    "tekken": [rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}" + _REST % "/"],
}
_FAMILY_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "pixtral": "tekken", "deepseek-r1-qwen": "qwen2"}


def read_merges(folder: Folder) -> list[str]:
    """The merges that go with a vocab.json."""
    lines = (folder.get("merges.txt") or folder.path / "merges.txt").read_text(encoding="utf-8").split("\n")
    return [line for line in lines if line and not line.startswith("#version")]


def sentencepiece_model(data: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]


def gguf_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A GGUF's metadata, without the `tokenizer.ggml.` before a key."""
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def gguf_family(keys: Mapping[str, Any]) -> str:
    family = str(keys.get("pre"))
    return _FAMILY_ALIASES.get(family, family)


def gguf_pieces(keys: Mapping[str, Any]) -> list[Piece]:
    scores = keys.get("scores", np.zeros(len(keys["tokens"])))
    return list(zip(keys["tokens"], scores.tolist(), keys["token_type"].tolist(), strict=True))


def without_padding(pieces: Sequence[Piece]) -> list[Piece]:
    """Drop the unused pieces with which llama.cpp pads a vocabulary to the rows of the model's table."""
    kept = list(pieces)
    while kept[-1][2] == TokenType.UNUSED:
        kept.pop()
    return kept


def gguf_as_sentencepiece(keys: Mapping[str, Any]) -> bytes:
    """Rebuild the spiece.model that a T5's vocabulary was converted from."""
    pieces = without_padding(gguf_pieces(keys))
    model = sentencepiece_model(b"")
    for text, score, kind in pieces:
        model.pieces.add(piece=text, score=score, type=kind)  # the two formats number the types alike
    model.trainer_spec.byte_fallback = bool(of_type(pieces, TokenType.BYTE))
    model.normalizer_spec.precompiled_charsmap = gguf_charsmap(keys)
    model.normalizer_spec.add_dummy_prefix = keys.get("add_space_prefix", True)
    model.normalizer_spec.remove_extra_whitespaces = keys.get("remove_extra_whitespaces", False)
    return bytes(model.SerializeToString())


def gguf_charsmap(keys: Mapping[str, Any]) -> bytes:
    """SentencePiece's table for normalising text."""
    return np.asarray(keys.get("precompiled_charsmap", ())).astype(np.uint8).tobytes()


def add_whole_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in texts])
    return tokenizer


def of_type(pieces: Sequence[Piece], *types: int) -> list[str]:
    return [text for text, _, kind in pieces if kind in types]


def unigram(pieces: Sequence[Piece], charsmap: bytes, spare_rows: int = _SENTINELS) -> Tokenizer:
    types = [kind for _, _, kind in pieces]
    vocabulary = [(text, score) for text, score, _ in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, types.index(TokenType.UNKNOWN), TokenType.BYTE in types))
    if charsmap:
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    special = of_type(pieces, TokenType.CONTROL, TokenType.UNKNOWN)
    if spare_rows >= _SENTINELS and not any("<extra_id_" in text for text, _ in vocabulary):
        # transformers appends these after the SentencePiece vocabulary, last first.
        special += [f"<extra_id_{index}>" for index in reversed(range(_SENTINELS))]
    return add_whole_tokens(tokenizer, special)


def scored_bpe(pieces: Sequence[Piece], space_first: bool) -> Tokenizer:
    """SentencePiece's BPE lists no merges: it joins whichever two pieces make the one with the best score."""
    ids = {text: index for index, (text, _, _) in enumerate(pieces)}
    merges = [
        (text[:cut], text[cut:])
        for text, _, kind in sorted(pieces, key=lambda piece: -piece[1])
        if kind == TokenType.NORMAL
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    ]
    unknown = next(iter(of_type(pieces, TokenType.UNKNOWN)), None)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(" ")] * space_first, normalizers.Replace(" ", "▁")]
    )
    # Text is matched against these before its spaces are replaced.
    whole = [text for text in of_type(pieces, TokenType.CONTROL, TokenType.USER_DEFINED) if "▁" not in text]
    return add_whole_tokens(tokenizer, whole)


def byte_bpe(ids: Mapping[str, int], merges: Iterable[str], family: str) -> Tokenizer:
    """`family` is "clip", or a key of WORD_PATTERNS."""
    pairs = [(first, second) for first, second in (merge.split(" ") for merge in merges)]
    if family == "clip":
        tokenizer = Tokenizer(models.BPE(dict(ids), pairs, unk_token="<|endoftext|>", end_of_word_suffix="</w>"))
        spaces = normalizers.Replace(Regex(r"\s+"), " ")
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), spaces, normalizers.Lowercase()])
        words = pre_tokenizers.Split(Regex(_ENDINGS + r"|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"), "removed", invert=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False)])
        return tokenizer
    tokenizer = Tokenizer(models.BPE(dict(ids), pairs, ignore_merges=family in ("llama-bpe", "tekken")))
    if family == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in WORD_PATTERNS[family]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family in ("gpt-2", "smollm"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer
