"""What BERT and RoBERTa have beyond the other encoders: their positions, heads, files and tokenizers."""

import io
import json
import warnings

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers as tf
from file_forms import prefixed, renamed, save, save_gguf, tensors_of
from seeded_models import reference, sample_batch, seeded
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import MINILM, download, relative_error
from tiny_tokenizers import CORPUS, qwen_tokenizer

import meta_backend as mb
from meta_backend.tasks.encoder_spec import EncoderSpec

IDS, MASK = sample_batch()
TEXTS = ["A red Fox, café naïve", "  the 雪 keeper ISN'T \t there 🦊 ", "", "a [MASK] or<mask> [SEP]</s> Foxglove"]
LETTERS = "abcdefghijklmnopqrstuvwxyzé"
WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "A", "Fox", "fox", "red", "雪", ",", *LETTERS]
WORD_PIECES += [f"##{letter}" for letter in LETTERS]


def assert_equal_states(found, expected):
    for name in expected.keys() - {"hidden_states"}:
        assert relative_error(getattr(found, name), expected[name]) < 1e-5, name


def assert_same_ids(spec, tokenizer):
    (ids, mask, _), expected = spec.batch(TEXTS), tokenizer(TEXTS, padding=True)
    assert (ids.tolist(), mask.tolist()) == (expected.input_ids, expected.attention_mask)


def saved(folder, name="bert", **settings):
    model = seeded(name, **settings)
    model.save_pretrained(folder)
    return model


def write_word_pieces(folder, **config):
    (folder / "vocab.txt").write_text("\n".join(WORD_PIECES) + "\n", encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_byte_pairs(folder, **config):
    qwen_tokenizer(source := folder / "source")
    kept = [token for token in json.loads((source / "vocab.json").read_text()) if not token.startswith(("<s", "<|"))]
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *kept, "<mask>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (source / "merges.txt").rename(folder / "merges.txt")
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_sentencepiece(folder, **config):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(file := io.BytesIO()), vocab_size=34, minloglevel=2, num_threads=1
    )
    (folder / "sentencepiece.bpe.model").write_bytes(file.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def test_minilm_equals_transformers_on_one_two_and_three_devices(meshes):
    folder = download(MINILM)
    tokens = tf.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="np")
    expected = reference(tf.AutoModel.from_pretrained(folder), tokens.input_ids, tokens.attention_mask)
    for devices in (1, 2, 3):
        encoder = mb.load(folder, meshes(devices), "tensor")
        assert_equal_states(encoder.encode(TEXTS), expected)
        encoder.unload()


@pytest.mark.parametrize("policy", ["tensor", "batch", "layers"])
def test_robertas_positions_skip_padding_on_either_side(meshes, tmp_path, policy):
    model = saved(tmp_path, "xlm-roberta")
    ids = np.where(MASK, IDS, model.config.pad_token_id)
    encoder, expected = mb.load(tmp_path, meshes(2), policy), reference(model, ids, MASK)
    assert_equal_states(encoder.encode(input_ids=ids, attention_mask=MASK), expected)
    expected["last_hidden_state"] *= MASK[..., None]
    assert_equal_states(encoder.encode(input_ids=ids, attention_mask=MASK, zero_padding=True), expected)
    assert encoder.encode(input_ids=ids[:2]).attention_mask.tolist() == MASK[:2].tolist()


@pytest.mark.parametrize(("name", "limit"), [("bert", 66), ("xlm-roberta", 64)])
def test_a_long_prompt_is_cut_to_the_models_positions_and_keeps_its_separator(meshes, tmp_path, name, limit):
    model = saved(tmp_path, name)
    write_word_pieces(tmp_path)
    encoder = mb.load(tmp_path, meshes(1), "mirrored")
    with pytest.warns(UserWarning, match=f"truncated to {limit} tokens"):
        found = encoder.encode("fox " * 99)
    assert found.input_ids.tolist() == [[2, *[WORD_PIECES.index("fox")] * (limit - 2), 3]]
    assert_equal_states(found, reference(model, found.input_ids))
    with pytest.raises(mb.InputError, match=f"from 1 to {limit}"):
        encoder.encode("fox", pad_to=limit + 1)


def test_without_modules_an_embedding_is_the_mean_and_not_the_poolers_output(meshes, tmp_path):
    states = reference(saved(tmp_path), IDS, MASK)["last_hidden_state"]
    expected = [row[real == 1].mean(0) for row, real in zip(states, MASK, strict=True)]
    found = mb.load(tmp_path, meshes(1), "mirrored").embed(input_ids=IDS, attention_mask=MASK)
    assert relative_error(found, expected) < 1e-5
    assert EncoderSpec(tmp_path).card().final_norm is None


def test_the_modules_of_bge_with_a_prompt_and_an_old_name_for_their_config(meshes, tmp_path):
    saved(base := tmp_path / "base")
    write_word_pieces(base, do_lower_case=False)
    steps = [modules.Transformer(str(base)), modules.Pooling(64, "cls"), modules.Normalize()]
    prompt = {"prompts": {"query": "Red: "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, device="cpu", **prompt).save(str(tmp_path), create_model_card=False)
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "sentence_roberta_config.json").write_text('{"max_seq_length": 12, "do_lower_case": true}')
    with pytest.warns(UserWarning, match="truncated to 12 tokens"):
        found = mb.load(tmp_path, meshes(2), "tensor").embed(TEXTS)
    assert relative_error(found, SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)) < 1e-5


def test_the_first_checkpoints_names_and_the_head_for_pretraining(meshes, tmp_path):
    model = saved(tmp_path)
    tensors = renamed(tensors_of(model), {r"Norm\.weight": "Norm.gamma", r"Norm\.bias": "Norm.beta"})
    save(prefixed(tensors, "bert.") | {"cls.predictions.bias": torch.ones(4)}, tmp_path / "model.safetensors")
    with warnings.catch_warnings(action="error", category=UserWarning):
        encoder = mb.load(tmp_path, meshes(1), "mirrored")
    assert_equal_states(encoder.encode(input_ids=IDS, attention_mask=MASK), reference(model, IDS, MASK))


def test_a_classifier_gets_a_warning_and_an_unknown_head_an_error(tmp_path):
    model = tf.BertForSequenceClassification(seeded("bert").config)
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"its head \('classifier.bias', 'classifier.weight'\) is not run"):
        EncoderSpec(tmp_path)
    save(prefixed(tensors_of(model.bert), "bert.") | {"linear.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    with pytest.raises(mb.ModelFileError, match=r"unexpected tensor 'linear\.weight'"):
        EncoderSpec(tmp_path)


@pytest.mark.parametrize("model_type", ["mpnet", "distilbert", "electra"])
def test_a_relative_is_refused_by_name(tmp_path, model_type):
    sizes = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tf.AutoModel.from_config(tf.AutoConfig.for_model(model_type, **sizes, embedding_size=16)).save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(mb.ModelFileError, match=f"unsupported architecture '{model_type}'"):
            EncoderSpec(source)


def test_settings_that_are_missing_or_wrong_are_refused(tmp_path):
    saved(tmp_path, "roberta")
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in (
        ({"position_embedding_type": "relative_key"}, "'position_embedding_type'"),
        ({"pad_token_id": 65}, "'pad_token_id': positions start after it"),
        ({"model_type": "bert"}, "mislabelled.*start with 'roberta.'"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(mb.ModelFileError, match=message):
            EncoderSpec(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(mb.ModelFileError, match=r"put its config\.json beside it"):
        EncoderSpec(tmp_path / "model.safetensors")


def test_a_bert_without_settings_does_not_hide_the_other_encoder_of_a_file(tmp_path):
    tensors = prefixed(tensors_of(seeded("bert")), "text_encoders.clip.transformer.bert.")
    tensors |= prefixed(tensors_of(seeded("t5")), "text_encoders.mt5.transformer.")
    assert EncoderSpec(save(tensors, tmp_path / "m")).card().architecture == "T5"


TOKENIZERS = [
    ("bert", write_word_pieces, {}),
    ("bert", write_word_pieces, {"do_lower_case": False}),
    ("bert", write_word_pieces, {"strip_accents": False, "tokenize_chinese_chars": False}),
    ("roberta", write_byte_pairs, {}),
    ("roberta", write_byte_pairs, {"add_prefix_space": True}),
    ("xlm-roberta", write_sentencepiece, {}),
]


@pytest.mark.parametrize(("name", "write", "config"), TOKENIZERS)
def test_a_bare_vocabulary_and_its_tokenizer_json(tmp_path, name, write, config):
    saved(tmp_path, name, num_hidden_layers=1, vocab_size=400)
    write(tmp_path, **config)
    expected = tf.AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(EncoderSpec(tmp_path), expected)
    expected.save_pretrained(tmp_path / "whole")
    assert_same_ids(EncoderSpec(tmp_path, tokenizer=tmp_path / "whole"), expected)


def test_added_tokens_and_a_config_that_overrules_tokenizer_json(tmp_path):
    saved(tmp_path, num_hidden_layers=1)
    write_word_pieces(tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"foxglove": len(WORD_PIECES)}))
    assert_same_ids(EncoderSpec(tmp_path), tokenizer := tf.AutoTokenizer.from_pretrained(tmp_path))
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert_same_ids(EncoderSpec(tmp_path), tf.AutoTokenizer.from_pretrained(tmp_path))


def test_a_tokenizer_of_another_kind_is_refused(tmp_path):
    saved(tmp_path, num_hidden_layers=1)
    write_word_pieces(tmp_path, tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(mb.ModelFileError, match="'tokenizer_class': BertJapaneseTokenizer cuts text in its own way"):
        EncoderSpec(tmp_path).batch("fox")
    write_word_pieces(tmp_path, unk_token="<unknown>")
    with pytest.raises(mb.ModelFileError, match=r"damaged tokenizer.*lacks <unknown>"):
        EncoderSpec(tmp_path).batch("fox")
    qwen_tokenizer(tmp_path / "qwen")
    with pytest.raises(mb.ModelFileError, match="is not BERT's or RoBERTa's"):
        EncoderSpec(tmp_path, tokenizer=tmp_path / "qwen")


def gguf_vocabulary(tokenizer):
    """The keys under `tokenizer.ggml`, as llama.cpp's converter writes them."""
    document = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = [3 if token in tokenizer.all_special_tokens else 1 for token in tokens]
    if document["type"] == "BPE":
        keys = {"model": "gpt2", "pre": "roberta-bpe", "merges": list(map(" ".join, document["merges"]))}
    elif document["type"] == "Unigram":
        types[tokenizer.unk_token_id] = 2
        keys = {"model": "t5", "scores": [score for _, score in document["vocab"]]}
    else:
        keys = {"model": "bert"}
        tokens = [token[2:] if token[:2] == "##" else token if token[0] == "[" else f"▁{token}" for token in tokens]
    return keys | {"tokens": tokens, "token_type": types}


def save_llama_cpp_bert(model, tokenizer, path):
    """Its converter leaves out the pooler and RoBERTa's first positions, and stores a lone token type as a vector."""
    config, tensors = model.config, tensors_of(model.base_model)
    tensors = {name: tensor.squeeze() for name, tensor in tensors.items() if not name.startswith("pooler")}
    skipped = 0 if config.model_type == "bert" else config.pad_token_id + 1
    tensors["embeddings.position_embeddings.weight"] = tensors["embeddings.position_embeddings.weight"][skipped:]
    settings = {"block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings - skipped}
    settings |= {"embedding_length": config.hidden_size, "feed_forward_length": config.intermediate_size}
    settings |= {"attention.head_count": config.num_attention_heads, "attention.causal": False, "pooling_type": 2}
    settings |= {"attention.layer_norm_epsilon": config.layer_norm_eps}
    metadata = {f"bert.{key}": value for key, value in settings.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in gguf_vocabulary(tokenizer).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    save_gguf(tensors, path, "F32", "bert", metadata, lambda name: names.get_name(name, (".weight", ".bias")))
    return path


@pytest.mark.parametrize(("name", "write", "config"), [TOKENIZERS[1], TOKENIZERS[3], TOKENIZERS[5]])
def test_llama_cpps_files(meshes, tmp_path, name, write, config):
    model = saved(tmp_path, name, num_hidden_layers=2, vocab_size=400)
    write(tmp_path, **config)
    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path)
    path = save_llama_cpp_bert(model, tokenizer, tmp_path / "m.gguf")
    tokens = tokenizer(TEXTS, padding=True, return_tensors="np")
    expected = reference(model, tokens.input_ids, tokens.attention_mask)["last_hidden_state"][:, 0]
    assert relative_error(mb.load(path, meshes(2), "tensor").embed(TEXTS), expected) < 1e-5
