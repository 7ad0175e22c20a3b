"""The tokenizers of BERT (WordPiece), RoBERTa (byte-level BPE) and XLM-RoBERTa (Unigram).

Any of these models may come with any of them, so the files decide which it is.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gguf.constants import TokenType
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints.settings import bad_setting
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tokenizers import vocabularies
from meta_backend.io.tokenizers.tokenizer import TextTokenizer
from meta_backend.io.tokenizers.vocabularies import Piece

FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
_ROLES = ("cls_token", "sep_token", "pad_token", "unk_token", "mask_token")
_BERT_TOKENS = dict(zip(_ROLES, ("[CLS]", "[SEP]", "[PAD]", "[UNK]", "[MASK]"), strict=True))
_ROBERTA_TOKENS = dict(zip(_ROLES, ("<s>", "</s>", "<pad>", "<unk>", "<mask>"), strict=True))
# For these classes transformers takes only the vocabulary from tokenizer.json, and the rest from the config.
_CLASSES = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WORD_START, _CONTINUATION = "▁", "##"


def from_folder(folder: Folder, path: Path) -> TextTokenizer:
    """The tokenizer whose vocabulary is at `path`, with the settings that lie beside it in `folder`."""
    config = (folder.json("special_tokens_map.json") or {}) | (folder.json("tokenizer_config.json") or {})
    declared = config.get("tokenizer_class") or (folder.json("config.json") or {}).get("tokenizer_class")
    is_standard = declared is None or declared.removesuffix("Fast") in _CLASSES
    named = {role: _text(config[role]) for role in _ROLES if config.get(role)}

    is_whole = path.suffix == ".json" and path.name != "vocab.json"
    if is_whole:
        backend = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    elif is_standard:
        backend = _from_vocabulary(folder, path, named)
    else:
        reason = f"{declared} cuts text in its own way; give a tokenizer.json with tokenizer=, or pass input_ids"
        raise bad_setting(folder, "tokenizer_class", reason)

    if is_standard and (config or not is_whole):
        _configure(backend, config)
    _add_listed_tokens(backend, folder, config)
    return _wrapped(backend, named, keeps_end=config.get("truncation_side") == "left")


def from_gguf(keys: Mapping[str, Any], pieces: Sequence[Piece]) -> TextTokenizer | None:
    """`keys` are those under `tokenizer.ggml`. None if the tokenizer is of another kind."""
    config = {}
    if keys.get("model") == "bert":
        ids = {_as_word_piece(text): index for index, (text, _, _) in enumerate(pieces)}
        backend = _word_piece(ids, _BERT_TOKENS["unk_token"])
        # Older files do not say, but only a cased vocabulary has capitals.
        config["do_lower_case"] = keys.get("normalizer.lowercase", "A" not in ids)
        config["strip_accents"] = keys.get("normalizer.strip_accents")
    elif keys.get("model") == "t5":
        backend = vocabularies.unigram(pieces, vocabularies.gguf_charsmap(keys), spare_rows=0)
        config["add_prefix_space"] = keys.get("add_space_prefix", True)
    elif keys.get("model") == "gpt2" and keys.get("pre") in ("gpt-2", "roberta-bpe"):
        ids = {text: index for index, (text, _, _) in enumerate(pieces)}
        backend = vocabularies.byte_bpe(ids, keys["merges"], "gpt-2")
    else:
        return None
    _configure(backend, config)
    return _wrapped(backend, {})


def _text(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _as_word_piece(text: str) -> str:
    """llama.cpp marks the pieces that start a word, and WordPiece those that continue one."""
    if text.startswith(_WORD_START):
        return text.removeprefix(_WORD_START)
    is_special = text.startswith("[") and text.endswith("]")
    return text if is_special else _CONTINUATION + text


def _word_piece(ids: dict[str, int], unknown: str) -> Tokenizer:
    if unknown not in ids:  # tokenizers would fail only at the first word that needs it
        raise ValueError(f"its vocabulary lacks {unknown}")
    return Tokenizer(models.WordPiece(ids, unk_token=unknown))


def _from_vocabulary(folder: Folder, path: Path, named: Mapping[str, str]) -> Tokenizer:
    if path.name == "vocab.json":
        return vocabularies.byte_bpe(folder.json(path.name) or {}, vocabularies.read_merges(folder), "gpt-2")
    if path.suffix == ".txt":
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        ids = {text: index for index, text in enumerate(lines)}
        return _word_piece(ids, named.get("unk_token", _BERT_TOKENS["unk_token"]))
    return _from_sentencepiece(path)


def _from_sentencepiece(path: Path) -> Tokenizer:
    """XLM-RoBERTa puts four tokens of its own in the place of SentencePiece's three, so every id moves by one."""
    model = vocabularies.sentencepiece_model(path.read_bytes())
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
    if not is_unigram or [text for text, _, _ in pieces[:3]] != ["<unk>", "<s>", "</s>"]:
        raise ModelFileError(f"{path} is not XLM-RoBERTa's tokenizer; give the model's own with tokenizer=")
    first = [(text, 0.0, TokenType.CONTROL) for text in ("<s>", "<pad>", "</s>")]
    pieces = [*first, ("<unk>", 0.0, TokenType.UNKNOWN), *pieces[3:], ("<mask>", 0.0, TokenType.CONTROL)]
    return vocabularies.unigram(pieces, model.normalizer_spec.precompiled_charsmap, spare_rows=0)


def _configure(backend: Tokenizer, config: Mapping[str, Any]) -> None:
    """Set how text is cleaned and cut into words, from the keys of a tokenizer_config.json."""
    if isinstance(backend.model, models.WordPiece):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=config.get("strip_accents"),
            lowercase=config.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif isinstance(backend.model, models.BPE):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.get("add_prefix_space", False))
    elif isinstance(backend.model, models.Unigram):
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _add_listed_tokens(backend: Tokenizer, folder: Folder, config: Mapping[str, Any]) -> None:
    """Those that were added for fine-tuning. Older folders list them in a file of their own."""
    listed = config.get("added_tokens_decoder")
    if listed is None:
        listed = {index: {"content": text} for text, index in (folder.json("added_tokens.json") or {}).items()}
    known = _whole_tokens(backend)
    for index in sorted(listed, key=int):
        token = listed[index]
        if token["content"] not in known:
            flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
            backend.add_tokens([AddedToken(token["content"], **flags)])


def _whole_tokens(backend: Tokenizer) -> set[str]:
    return {token.content for token in backend.get_added_tokens_decoder().values()}


def _wrapped(backend: Tokenizer, named: Mapping[str, str], keeps_end: bool = False) -> TextTokenizer:
    """With the tokens that go around each text. Those that the vocabulary lacks are left out."""
    usual = _ROBERTA_TOKENS if backend.token_to_id(_BERT_TOKENS["cls_token"]) is None else _BERT_TOKENS
    wanted = {**usual, **named}
    ids = {role: index for role, text in wanted.items() if (index := backend.token_to_id(text)) is not None}
    special = {role: wanted[role] for role in ids}
    known = _whole_tokens(backend)
    vocabularies.add_whole_tokens(backend, [text for text in special.values() if text not in known])
    prefix = [ids["cls_token"]] if "cls_token" in special else []
    suffix = [ids["sep_token"]] if "sep_token" in special else []
    return TextTokenizer(backend, prefix, suffix, special, keeps_end=keeps_end)
