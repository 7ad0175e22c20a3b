"""Text encoders from llama.cpp, as ComfyUI's nodes show them to its own loaders."""

import io

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
import transformers
from file_forms import add_vocabulary, save_gguf, save_llama_cpp_decoder, tensors_of
from huggingface_hub import hf_hub_download
from seeded_models import seeded
from sentencepiece import sentencepiece_model_pb2
from support import relative_error
from transformers.integrations.mistral.tokenizer import MistralConverter

import meta_backend as mb
from benchmarks.quick_files import write_gguf
from meta_backend.integrations.comfyui.sharded_module import MeshSettings, ModuleUse, ShardedModule
from meta_backend.integrations.comfyui.state_dicts import read_headers

TEXT = "  A red  fox, ﬁnally ① caféd 42 狐 "


@pytest.mark.parametrize("projection", ["relu", "gated-gelu"])
def test_t5_from_llama_cpp_gets_the_names_of_transformers(tmp_path, projection):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_ff=32, num_layers=2, feed_forward_proj=projection)
    tensors = transformers.T5EncoderModel(config).state_dict()
    del tensors["encoder.embed_tokens.weight"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    for architecture in ("t5encoder", "gemma3"):
        write_gguf(
            tmp_path / architecture, architecture, tensors, "F32", rename=lambda n: names.get_name(n, (".weight",))
        )
    found = read_headers(str(tmp_path / "t5encoder")).tensors
    assert found.keys() == tensors.keys()
    for name, each in found.items():
        np.testing.assert_allclose(each.real(), tensors[name], rtol=2**-8)  # the table is in BF16
    with pytest.raises(mb.ModelFileError, match="is a gemma3 model under"):
        read_headers(str(tmp_path / "gemma3"))


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("llama", "llama"), ("mistral", "mistral3"), ("qwen2.5-vl", "qwen2vl"), ("qwen3", "qwen3")],
)
def test_a_decoder_gets_the_names_and_the_rows_of_transformers(tmp_path, family, architecture):
    model = seeded(family)
    found = read_headers(str(save_llama_cpp_decoder(model, tmp_path / "model.gguf", architecture))).tensors
    found.pop("rope_freqs.weight", None)
    text_model = {name.replace("language_model.", ""): each for name, each in tensors_of(model).items()}
    expected = {
        name: each for name, each in text_model.items() if name.split(".")[1] in ("layers", "norm", "embed_tokens")
    }
    assert found.keys() == expected.keys()
    for name, each in found.items():
        assert torch.equal(each.real(), expected[name]), name


@pytest.mark.parametrize("dim", [0, 1])
def test_devices_read_their_parts_of_the_reordered_rows(tmp_path, meshes, dim):
    model = seeded("llama", num_hidden_layers=1)
    tensors = read_headers(str(save_llama_cpp_decoder(model, tmp_path / "model.gguf", "llama"))).tensors
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(3, model.config.hidden_size)
    expected = layer(x).detach().numpy()
    layer.weight = torch.nn.Parameter(tensors["model.layers.0.self_attn.q_proj.weight"], requires_grad=False)
    ShardedModule(layer, "model.gguf", MeshSettings(meshes(2), {"weight": mb.split(dim)}), ModuleUse())
    assert relative_error(layer(x).numpy(), expected) < 1e-5


@pytest.mark.parametrize("heads", [0, 5, "4"])
def test_a_wrong_number_of_heads_is_refused(tmp_path, heads):
    path = save_llama_cpp_decoder(seeded("llama"), tmp_path / "model.gguf", "llama", {"attention.head_count": heads})
    with pytest.raises(mb.ModelFileError, match=f"damaged: its 'llama.attention.head_count' is {heads}"):
        read_headers(str(path))


def with_byte_fallback():
    """A small vocabulary that spells unknown letters as UMT5's does."""
    settings = {"vocab_size": 280, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2}
    settings |= {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "normalization_rule_name": "identity"}
    lines, written = iter(["a red fox", "a fox in red snow"] * 9), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=written, **settings)
    return written.getvalue()


def of_t5():
    with open(hf_hub_download("google/flan-t5-small", "spiece.model"), "rb") as file:
        return file.read()


@pytest.mark.parametrize("make_vocabulary", [of_t5, with_byte_fallback])
def test_umt5_brings_its_tokenizer(tmp_path, make_vocabulary):
    model = sentencepiece_model_pb2.ModelProto.FromString(original := make_vocabulary())
    vocabulary = {
        "tokens": [each.piece for each in model.pieces] + ["[PAD]"],
        "scores": [each.score for each in model.pieces] + [-1e4],
        "token_type": [each.type for each in model.pieces] + [int(gguf.TokenType.UNUSED)],
        "remove_extra_whitespaces": model.normalizer_spec.remove_extra_whitespaces,
    }
    if charsmap := model.normalizer_spec.precompiled_charsmap:
        vocabulary["precompiled_charsmap"] = list(charsmap)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 9)
    bare = tmp_path / "bare.gguf"
    save_gguf(tensors_of(seeded("umt5")), bare, "F32", "t5encoder", rename=lambda n: names.get_name(n, (".weight",)))

    stored = read_headers(str(add_vocabulary(bare, tmp_path / "model.gguf", vocabulary))).tensors["spiece_model"]
    found, expected = (
        sentencepiece.SentencePieceProcessor(model_proto=each, add_eos=True)
        for each in (stored.numpy().tobytes(), original)
    )
    assert (found.encode(TEXT), len(found)) == (expected.encode(TEXT), len(expected))
    with pytest.raises(mb.ModelFileError, match="has no usable vocabulary"):
        read_headers(str(bare))


def test_mistral_brings_its_tokenizer(tmp_path):
    letters = gguf.vocab.bytes_to_unicode()
    special, longer = ["<unk>", "<s>", "</s>", "[INST]"], ["ox", "Ġf", "Ġfox", "Ã©"]
    tokens = [*special, *(letters[byte] for byte in range(256)), *longer]
    kinds = [int(gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL) for each in tokens]
    bare = save_llama_cpp_decoder(seeded("mistral"), tmp_path / "bare.gguf", "llama")
    keys = {"pre": "tekken", "tokens": tokens, "token_type": kinds, "llama.attention.head_count": 4}
    path = add_vocabulary(bare, tmp_path / "whole.gguf", keys)
    (tmp_path / "tekken.json").write_bytes(read_headers(str(path)).tensors["tekken_model"].numpy().tobytes())
    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted()
    ids = theirs.encode("[INST]a foxé", add_special_tokens=False).ids
    assert [tokens[each] for each in ids] == ["[INST]", "a", "Ġfox", "Ã©"]
