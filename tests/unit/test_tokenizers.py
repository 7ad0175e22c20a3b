"""Token ids from every kind of source, against transformers and SentencePiece."""

import io
import json

import pytest
import sentencepiece
import torch
from file_forms import add_vocabulary, save, save_llama_cpp_decoder, tensors_of
from seeded_models import seeded
from sentencepiece import sentencepiece_model_pb2
from support import download
from tiny_tokenizers import CORPUS, clip_tokenizer, qwen_tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import meta_backend as mb
from meta_backend.tasks.encoder_spec import EncoderSpec

TEXTS = [
    "café naïve Ångström, cafe\u0301",
    "雪の中の赤い狐 雪地里的红狐狸 여우",
    "a fox 🦊🦊 and 👩‍👩‍👧 emoji",
    "  repeated    spaces \t and\n\nlines\u00a0 ",
    " ",
    "\uff26\uff55\uff4c\uff4c width ﬁ ½ ™",
    "The Keeper ISN'T there in 20245, is he?!",
    "fill <extra_id_0> and<extra_id_99></s> <pad> [PAD32100] <|endoftext|> x",
]


def assert_same_ids(spec, tokenizer, texts=TEXTS, **options):
    (ids, mask, _), expected = spec.batch(texts), tokenizer(texts, padding=True, **options)
    assert (ids.tolist(), mask.tolist()) == (expected.input_ids, expected.attention_mask)


def only(source, names, folder):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).symlink_to(source / name)
    return folder


@pytest.mark.parametrize("source", ["tokenizer.json", "spiece.model", "gguf", "tensor", "hub", "other gguf"])
def test_t5(small, small_gguf, tmp_path, source):
    tensors = tensors_of(seeded("t5", vocab_size=32128))
    if source == "tensor":
        tensors["spiece_model"] = torch.tensor(list((small / "spiece.model").read_bytes()), dtype=torch.uint8)
    model, given = save(tensors, tmp_path / "m"), {"hub": "google/flan-t5-small", "other gguf": small_gguf}.get(source)
    if "." in source:
        model = only(small, ["config.json", "model.safetensors", source], tmp_path / "folder")
    spec = EncoderSpec(small_gguf if source == "gguf" else model, tokenizer=given)
    assert_same_ids(spec, AutoTokenizer.from_pretrained(small), [*TEXTS, ""])


@pytest.mark.parametrize("pad_token", ["<|endoftext|>", "!"])
@pytest.mark.parametrize("removed", ["tokenizer.json", "vocab.json"])
def test_clip_beside_its_folder_in_a_pipeline(tmp_path, removed, pad_token):
    seeded("clip-g").save_pretrained(tmp_path / "text_encoder_2")
    expected = clip_tokenizer(tmp_path / "tokenizer_2", pad_token)
    (tmp_path / "tokenizer_2" / removed).unlink()
    with pytest.warns(UserWarning, match=r"1 of 10 prompts were truncated to 77 tokens \(prompt 9 has"):
        assert_same_ids(EncoderSpec(tmp_path / "text_encoder_2"), expected, [*TEXTS, "", "fox " * 99], truncation=True)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return save_llama_cpp_decoder(seeded("qwen3", vocab_size=49152), tmp_path_factory.mktemp("d") / "m.gguf", "qwen3")


def bpe_metadata(tokenizer, family):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    types = [3 if index in tokenizer.added_tokens_decoder else 1 for index in range(len(tokens))]
    found = {
        "model": "gpt2",
        "pre": family,
        "tokens": tokens,
        "token_type": types,
        "merges": list(map(" ".join, merges)),
    }
    return found | {"padding_token_id": tokenizer.pad_token_id, "tokenizer.chat_template": tokenizer.chat_template}


@pytest.mark.parametrize(
    ("family", "source"), [("smollm", "folder"), ("smollm", "gguf"), ("qwen2", "vocab.json"), ("qwen2", "gguf")]
)
def test_decoders_and_their_chat_templates(decoder, tmp_path, family, source):
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct") if family == "smollm" else tmp_path
    # AutoTokenizer would drop the step of SmolLM's tokenizer.json that isolates digits.
    expected = PreTrainedTokenizerFast.from_pretrained(folder) if family == "smollm" else qwen_tokenizer(folder)
    if source == "vocab.json":
        (folder / "tokenizer.json").unlink()
    if source == "gguf":
        spec = EncoderSpec(add_vocabulary(decoder, tmp_path / "m.gguf", bpe_metadata(expected, family)))
    else:
        spec = EncoderSpec(decoder, tokenizer=folder)
    assert_same_ids(spec, expected)

    user, system = {"role": "user", "content": TEXTS[0]}, {"role": "system", "content": "Be brief."}
    for chat, messages, options in (
        (True, [user], {}),
        ({"system": "Be brief.", "enable_thinking": False}, [system, user], {"enable_thinking": False}),
    ):
        ids = expected.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
        assert spec.batch(TEXTS[0], chat=chat).ids.tolist() == [ids]
    with pytest.raises(mb.InputError, match="prompt 1 has no tokens"):
        spec.batch(["a", ""])


@pytest.mark.parametrize("source", ["file", "gguf"])
def test_sentencepiece_bpe_as_in_gemma(decoder, tmp_path, source):
    options = {"byte_fallback": True, "normalization_rule_name": "identity", "user_defined_symbols": ["<turn>", "\n\n"]}
    options |= {"add_dummy_prefix": False, "remove_extra_whitespaces": False, "pad_id": 3, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(file := io.BytesIO()), model_type="bpe", vocab_size=330, **options
    )
    (tmp_path / "any name").write_bytes(file.getvalue())
    pieces = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue()).pieces
    metadata = {"model": "llama", "tokens": [p.piece for p in pieces], "scores": [p.score for p in pieces]}
    metadata |= {"token_type": [p.type for p in pieces], "add_space_prefix": False, "bos_token_id": 1}
    model = add_vocabulary(decoder, tmp_path / "m.gguf", metadata)
    spec = EncoderSpec(model, tokenizer=tmp_path / "any name" if source == "file" else None)
    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    for text in [*TEXTS[:-1], *CORPUS, "", "the<turn> fox"]:
        assert spec.batch(text).ids.tolist() == [expected.encode(text, add_bos=True)]


def test_a_wrong_tokenizer_is_refused(small, decoder, tmp_path):
    seeded("clip-l").save_pretrained(tmp_path / "clip")
    seeded("t5").save_pretrained(tmp_path / "t5")
    (tmp_path / "tokenizer.json").write_text("{}")
    for model, tokenizer, kind, message in (
        (tmp_path / "clip", small, mb.ModelFileError, "is not CLIP's"),
        (tmp_path / "t5", small, mb.InputError, "the model has only 320"),
        (tmp_path / "t5", tmp_path, mb.ModelFileError, "damaged tokenizer"),
        (tmp_path / "t5", tmp_path / "clip", mb.ModelFileError, "has no tokenizer"),
    ):
        with pytest.raises(kind, match=message):
            EncoderSpec(model, tokenizer=tokenizer).batch("lighthouse")
    with pytest.raises(mb.InputError, match="no chat template"):
        EncoderSpec(small).batch("a", chat=True)
    escaping = bpe_metadata(qwen_tokenizer(), "qwen2") | {"tokenizer.chat_template": "{{ ''.__class__.__mro__ }}"}
    with pytest.raises(mb.ModelFileError, match=r"chat template failed.*unsafe"):
        EncoderSpec(add_vocabulary(decoder, tmp_path / "m.gguf", escaping)).batch("a", chat=True)


def test_the_tokenizers_own_settings_for_added_tokens_and_truncation(tmp_path):
    seeded("qwen3").save_pretrained(tmp_path)
    qwen_tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(config | {"add_eos_token": True, "truncation_side": "left"})
    )
    with pytest.warns(UserWarning, match="truncated"):
        found = EncoderSpec(tmp_path).batch(TEXTS, pad_to=6).ids
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, padding=True, truncation=True, max_length=6)
    assert found.tolist() == expected.input_ids
