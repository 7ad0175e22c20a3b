"""Finds a model's tokenizer: in its file, beside it, or wherever the user says."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from gguf.constants import TokenType
from tokenizers import Tokenizer, pre_tokenizers

from meta_backend.errors import ModelFileError
from meta_backend.io.checkpoints import signature
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.gguf_file import read_gguf
from meta_backend.io.checkpoints.model_source import Source, locate
from meta_backend.io.hub.folder import Folder
from meta_backend.io.tensors.converted_tensor import read_bytes
from meta_backend.io.tokenizers import bert_tokenizers, tekken, vocabularies
from meta_backend.io.tokenizers.tokenizer import TextTokenizer

Style = Literal["t5", "clip", "bert", "decoder"]
_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json", "tekken.json")
# ComfyUI keeps a tokenizer's file among the weights, as bytes.
TOKENIZER_TENSORS = ("spiece_model", "tekken_model", "tokenizer_json")
_SPECIAL = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding"}
_CLIP_SPECIAL = {"bos_token": "<|startoftext|>", "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
_ADVICE = "give one with tokenizer= (--tokenizer), as a hub name, a folder or a file, or pass input_ids instead of text"
_BPE = 2


def open_tokenizer(checkpoint: Checkpoint, given: Source | None, style: Style) -> TextTokenizer:
    with _blaming(given or checkpoint.source):
        found = _own(checkpoint, style) if given is None else _named(given, style)
    if found is None:
        raise ModelFileError(f"{given or checkpoint.source} has no tokenizer; {_ADVICE}")
    found.backend.no_padding()
    found.backend.no_truncation()
    if style == "decoder" or (style == "bert" and found.prefix and found.suffix):
        return found
    if style == "bert":
        raise ModelFileError(f"the tokenizer of {given or checkpoint.source} is not BERT's or RoBERTa's; {_ADVICE}")

    ends = ["</s>"] if style == "t5" else [_CLIP_SPECIAL["bos_token"], _CLIP_SPECIAL["eos_token"]]
    ids = [index for text in ends if (index := found.backend.token_to_id(text)) is not None]
    if len(ids) < len(ends):
        raise ModelFileError(f"the tokenizer of {given or checkpoint.source} is not {style.upper()}'s; {_ADVICE}")
    if style == "t5":
        # transformers imposes this on T5, whatever tokenizer.json says. It decides what spaces become.
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        found.backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return dataclasses.replace(found, prefix=ids[:-1], suffix=ids[-1:])


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        raise ModelFileError(f"{source} has a damaged tokenizer ({error!r}); {_ADVICE}") from None


def _own(checkpoint: Checkpoint, style: Style) -> TextTokenizer | None:
    if "tokenizer.ggml.tokens" in checkpoint.settings:
        return _from_gguf(checkpoint.source, checkpoint.settings, style)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(TOKENIZER_TENSORS) and style in ("t5", "decoder"):
            return _from_bytes(read_bytes(tensor))
    # A loose file without settings may lie among the files of other models.
    if not (folder := checkpoint.folder) or not checkpoint.settings:
        return None
    if folder.path.name.startswith("text_encoder"):
        beside = _from_folder(folder.sibling(folder.path.name.replace("text_encoder", "tokenizer")), style)
        return beside or _from_folder(folder, style)
    return _from_folder(folder, style)


def _files(style: Style) -> tuple[str, ...]:
    """The files that may hold the vocabulary, with the best first."""
    return bert_tokenizers.FILES if style == "bert" else _FILES


def _named(source: Source, style: Style) -> TextTokenizer | None:
    folder, name = locate(source, _files(style))
    if name and signature.identify(folder.path / name) == signature.GGUF:
        return _own(read_gguf(folder, name), style)
    return _from_folder(folder, style, name)


def _from_folder(folder: Folder, style: Style, name: str | None = None) -> TextTokenizer | None:
    if not (path := next(filter(None, map(folder.get, [name] if name else _files(style))), None)):
        return None
    if style == "bert":
        return bert_tokenizers.from_folder(folder, path)
    config, data = folder.json("tokenizer_config.json") or {}, path.read_bytes()
    if path.name == "vocab.json":
        merges = vocabularies.read_merges(folder)
        family = "clip" if style == "clip" else "qwen2" if "Qwen" in config.get("tokenizer_class", "") else "gpt-2"
        found = TextTokenizer(vocabularies.byte_bpe(folder.json(path.name) or {}, merges, family))
    else:
        found = _from_bytes(data)

    found.special |= _CLIP_SPECIAL if style == "clip" else {}
    for role, token in ((folder.json("special_tokens_map.json") or {}) | config).items():
        if role in _SPECIAL and token:
            found.special[role] = token if isinstance(token, str) else token["content"]
    added = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    known = {token.content for token in found.backend.get_added_tokens_decoder().values()}
    whole = [*(token["content"] for _, token in added), *found.special.values()]
    vocabularies.add_whole_tokens(found.backend, [text for text in whole if text not in known])
    found.keeps_end = config.get("truncation_side") == "left"
    if style == "decoder":
        found.chat_template = _chat_template(folder, config)
    if style == "decoder" and path.name in ("tokenizer.model", "vocab.json"):  # a tokenizer.json says this itself
        found.prefix = _added(found, config, "bos_token", found.prefix)
        found.suffix = _added(found, config, "eos_token", found.suffix)
    return found


def _added(tokenizer: TextTokenizer, config: Mapping[str, Any], role: str, default: list[int]) -> list[int]:
    """The ids that `add_bos_token` or `add_eos_token` asks for."""
    is_added, token_id = config.get(f"add_{role}"), tokenizer.special_id(role)
    if is_added is None or token_id is None:
        return default
    return [token_id] if is_added else []


def _from_bytes(data: bytes) -> TextTokenizer:
    """From a tokenizer.json, Mistral's tekken.json or a SentencePiece model."""
    if not data.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        return _from_sentencepiece(data)
    text = data.decode("utf-8-sig")
    if '"token_bytes"' in text and "model" not in (document := json.loads(text)):
        return tekken.read_tekken(document)
    backend = Tokenizer.from_str(text)
    backend.no_padding()
    sample = backend.encode("a")
    text_at = [index for index, added in enumerate(sample.special_tokens_mask) if not added] or [len(sample.ids)]
    return TextTokenizer(backend, sample.ids[: text_at[0]], sample.ids[text_at[-1] + 1 :])


def _chat_template(folder: Folder, config: Mapping[str, Any]) -> str | None:
    if path := folder.get("chat_template.jinja"):
        return path.read_text(encoding="utf-8")
    template = config.get("chat_template") or (folder.json("chat_template.json") or {}).get("chat_template")
    return {each["name"]: each["template"] for each in template}["default"] if isinstance(template, list) else template


def _from_sentencepiece(data: bytes) -> TextTokenizer:
    model = vocabularies.sentencepiece_model(data)
    pieces, trained = [(piece.piece, piece.score, piece.type) for piece in model.pieces], model.trainer_spec
    if trained.model_type != _BPE:
        return TextTokenizer(vocabularies.unigram(pieces, model.normalizer_spec.precompiled_charsmap))
    ids = {"bos_token": trained.bos_id, "eos_token": trained.eos_id, "pad_token": trained.pad_id}
    backend = vocabularies.scored_bpe(pieces, model.normalizer_spec.add_dummy_prefix)
    special = {role: pieces[index][0] for role, index in ids.items() if index >= 0}
    return TextTokenizer(backend, [trained.bos_id] if trained.bos_id >= 0 else [], [], special)


def _from_gguf(source: str, metadata: Mapping[str, Any], style: Style) -> TextTokenizer:
    keys = vocabularies.gguf_keys(metadata)
    kind, tokens = keys.get("model"), keys["tokens"]
    pieces, family = vocabularies.gguf_pieces(keys), vocabularies.gguf_family(keys)
    unsupported = f"{source} has a tokenizer of the unsupported kind {kind!r} ({family}); {_ADVICE}"
    if style == "bert":
        if found := bert_tokenizers.from_gguf(keys, pieces):
            return found
        raise ModelFileError(unsupported)
    if kind == "t5":
        pieces = vocabularies.without_padding(pieces)
        charsmap = vocabularies.gguf_charsmap(keys)
        backend = vocabularies.unigram(pieces, charsmap, spare_rows=len(tokens) - len(pieces))
    elif kind == "llama":
        backend = vocabularies.scored_bpe(pieces, keys.get("add_space_prefix", True))
    elif kind == "gpt2" and family in vocabularies.WORD_PATTERNS:
        backend = vocabularies.byte_bpe({text: index for index, text in enumerate(tokens)}, keys["merges"], family)
        vocabularies.add_whole_tokens(backend, vocabularies.of_type(pieces, TokenType.CONTROL, TokenType.USER_DEFINED))
    else:
        raise ModelFileError(unsupported)

    ids = {role: keys[f"{key}_token_id"] for role, key in _SPECIAL.items() if f"{key}_token_id" in keys}
    starts = keys.get("add_bos_token", kind == "llama" or family in ("llama-bpe", "tekken"))
    prefix, suffix = [ids["bos_token"]] if starts else [], [ids["eos_token"]] if keys.get("add_eos_token") else []
    special = {role: tokens[index] for role, index in ids.items()}
    return TextTokenizer(backend, prefix, suffix, special, keys.get("tokenizer.chat_template"))
