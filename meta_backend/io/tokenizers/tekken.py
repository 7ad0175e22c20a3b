"""Mistral's tekken.json: a tiktoken vocabulary, which ranks strings of bytes and lists no merges."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from gguf.constants import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from meta_backend.io.tokenizers import vocabularies
from meta_backend.io.tokenizers.tokenizer import TextTokenizer

# The first files list no special tokens, and mean these.
_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}


def read_tekken(document: Mapping[str, Any]) -> TextTokenizer:
    """The special tokens take the first ids, and the ranked tokens follow."""
    config = document["config"]
    special = _special_tokens(document)
    ranked = sorted(document["vocab"], key=lambda token: token["rank"])[: config["default_vocab_size"] - len(special)]
    letters = bytes_to_unicode()
    texts = [base64.b64decode(token["token_bytes"]).decode("latin-1").translate(letters) for token in ranked]

    ids = {text: index for index, text in enumerate([*special, *texts])}
    backend = Tokenizer(models.BPE(ids, _merges(texts), ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    vocabularies.add_whole_tokens(backend, special)
    return TextTokenizer(backend, prefix=[ids[_ROLES["bos_token"]]], special=dict(_ROLES))


def as_tekken(pieces: Sequence[vocabularies.Piece]) -> dict[str, Any]:
    """The document that a GGUF's vocabulary was converted from."""
    count = [kind for _, _, kind in pieces].index(TokenType.NORMAL)
    texts = [text for text, _, _ in pieces]
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    encoded = [base64.b64encode(bytes(byte_of[letter] for letter in text)).decode() for text in texts[count:]]
    (pattern,) = vocabularies.WORD_PATTERNS["tekken"]
    return {
        "config": {"pattern": pattern, "default_vocab_size": len(texts), "default_num_special_tokens": count},
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(texts[:count])],
        "vocab": [{"rank": rank, "token_bytes": each} for rank, each in enumerate(encoded)],
    }


def _special_tokens(document: Mapping[str, Any]) -> list[str]:
    listed = {token["rank"]: token["token_str"] for token in document.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    return [named.get(rank, f"<SPECIAL_{rank}>") for rank in range(document["config"]["default_num_special_tokens"])]


def _merges(texts: list[str]) -> list[tuple[str, str]]:
    """tiktoken joins whichever two neighbours make the token of the lowest rank."""
    ranks = {text: rank for rank, text in enumerate(texts)}
    merges = []
    for text in texts:
        halves = [(text[:cut], text[cut:]) for cut in range(1, len(text))]
        known = [(left, right) for left, right in halves if left in ranks and right in ranks]
        merges += sorted(known, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))
    return merges
