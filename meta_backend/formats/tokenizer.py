"""T5's tokenizer, from tokenizer.json, a SentencePiece model or a GGUF's metadata."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf.constants import TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from meta_backend.errors import InputError, ModelFileError

_SENTINELS = 100
_USE_IDS = "pass input_ids instead of text"


class TextTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        # transformers imposes this on T5, whatever tokenizer.json says. It decides what spaces become.
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        self._tokenizer = tokenizer

    def encode(self, prompts: Sequence[str]) -> list[list[int]]:
        """The ids of each prompt, without an end token."""
        for index, prompt in enumerate(prompts):
            if not isinstance(prompt, str):
                raise InputError(f"prompt {index} is {type(prompt).__name__}, not str; ids go in input_ids=")
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"prompt {index} is not valid Unicode at character {error.start}") from None
        # One at a time: a batch would start a thread pool on the cores that the devices are using.
        return [self._tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]


def from_folder(folder: Path) -> TextTokenizer:
    path = next((path for name in ("tokenizer.json", "spiece.model") if (path := folder / name).exists()), None)
    if path is None:
        raise ModelFileError(f"{folder} has neither tokenizer.json nor spiece.model; add one, or {_USE_IDS}")
    try:
        return TextTokenizer(Tokenizer.from_file(str(path))) if path.suffix == ".json" else _from_sentencepiece(path)
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelFileError(f"{path} is damaged ({error}); download it again, or {_USE_IDS}") from None


def _from_sentencepiece(path: Path) -> TextTokenizer:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    return _unigram(pieces, model.normalizer_spec.precompiled_charsmap, sentinels=True)


def from_gguf(source: str, metadata: Mapping[str, Any]) -> TextTokenizer:
    kind = metadata.get("tokenizer.ggml.model")
    if kind != "t5":
        found = "no tokenizer" if kind is None else f"a tokenizer of the unsupported kind {kind!r}"
        raise ModelFileError(f"{source} has {found}; {_USE_IDS}")
    try:
        tokens, scores, types = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "scores", "token_type"))
        pieces = list(zip(tokens, scores.tolist(), types.tolist(), strict=True))
        while pieces[-1][2] == TokenType.UNUSED:
            pieces.pop()
        charsmap = np.asarray(metadata.get("tokenizer.ggml.precompiled_charsmap", ())).astype(np.uint8).tobytes()
        return _unigram(pieces, charsmap, sentinels=len(tokens) - len(pieces) >= _SENTINELS)
    except Exception as error:
        raise ModelFileError(f"{source} has a damaged tokenizer ({error!r}); convert it again, or {_USE_IDS}") from None


def _unigram(pieces: list[tuple[str, float, int]], charsmap: bytes, sentinels: bool) -> TextTokenizer:
    types = [kind for _, _, kind in pieces]
    vocabulary = [(text, score) for text, score, _ in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, types.index(TokenType.UNKNOWN), TokenType.BYTE in types))
    if charsmap:
        tokenizer.normalizer = normalizers.Precompiled(charsmap)
    special = [text for text, _, kind in pieces if kind in (TokenType.CONTROL, TokenType.UNKNOWN)]
    if sentinels and not any("<extra_id_" in text for text, _ in vocabulary):
        # transformers appends these after the SentencePiece vocabulary, last first.
        special += [f"<extra_id_{index}>" for index in reversed(range(_SENTINELS))]
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    return TextTokenizer(tokenizer)
