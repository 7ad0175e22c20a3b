"""Every tensor and setting of a text encoder is used, harmless or named, and its family is known by evidence."""

import base64
import json
import warnings

import pytest
import torch
from file_forms import prefixed, save, save_llama_cpp_decoder, tensors_of
from seeded_models import reference, sample_batch, seeded
from support import relative_error
from transformers.integrations.mistral.tokenizer import MistralConverter

import meta_backend as mb

IDS, MASK = sample_batch()
pytestmark = pytest.mark.filterwarnings("ignore:.*has no settings")


def error_of(mesh, path, model):
    found = mb.load(path, mesh, "tensor").encode(input_ids=IDS, attention_mask=MASK)
    return relative_error(found.last_hidden_state, reference(model, IDS, MASK)["last_hidden_state"])


def refused(mesh, path, message, **options):
    with pytest.raises(mb.ModelFileError, match=message):
        mb.load(path, mesh, **options)


def rewrite_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mistral", "gemma3-text"])
def test_a_decoder_that_is_not_causal(meshes, tmp_path, name):
    model = seeded(name, is_causal=False)
    model.save_pretrained(tmp_path)
    assert error_of(meshes(2), tmp_path, model) < 1e-5


def test_a_gguf_that_is_not_causal(meshes, tmp_path):
    model = seeded("qwen3", is_causal=False)
    path = save_llama_cpp_decoder(model, tmp_path / "m.gguf", "qwen3", {"attention.causal": False})
    assert error_of(meshes(2), path, model) < 1e-5


def test_every_key_that_llama_cpps_converter_writes_is_accepted(meshes, tmp_path):
    model = seeded("llama")
    metadata = {"context_length": 2048, "embedding_length": 64, "feed_forward_length": 96, "vocab_size": 320}
    metadata |= {"attention.head_count_kv": 2, "attention.key_length": 16, "attention.value_length": 16}
    metadata |= {"rope.dimension_count": 16, "expert_count": 0, "expert_used_count": 0, "rope.scaling.type": "none"}
    assert error_of(meshes(2), save_llama_cpp_decoder(model, tmp_path / "m.gguf", "llama", metadata), model) < 1e-5


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.scale", 0.5),
        ("attention.temperature_scale", 0.1),
        ("attention.value_length", 8),
        ("embedding_scale", 12.0),
        ("expert_count", 8),
        ("rope.dimension_count", 8),
        ("rope.scaling.type", "yarn"),
        ("rope.scaling.attn_factor", 1.2),
        ("a_key_of_next_year", 1),
    ],
)
def test_a_gguf_key_that_is_not_supported_is_named(meshes, tmp_path, key, value):
    refused(meshes(1), save_llama_cpp_decoder(seeded("qwen3"), tmp_path / "m.gguf", "qwen3", {key: value}), repr(key))


def test_a_key_that_transformers_skips_too_gets_a_warning_and_a_tools_note_gets_none(meshes, tmp_path):
    (model := seeded("qwen3")).save_pretrained(tmp_path)
    rewrite_config(tmp_path, unsloth_fixed=True, torch_dtype="bfloat16", do_sample=True, rope_scaling=None)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error_of(meshes(1), tmp_path, model) < 1e-5
    rewrite_config(tmp_path, theta=3, attention_multiplier=0.1, auto_map={"AutoModel": "theirs.Model"})
    with pytest.warns(UserWarning) as caught:
        assert error_of(meshes(1), tmp_path, model) < 1e-5
    assert all(key in str([str(each.message) for each in caught]) for key in ("theta", "multiplier", "auto_map"))


def test_qwen3_vl_as_a_single_file_whatever_lies_beside_it(meshes, tmp_path):
    model = seeded("qwen3-vl")
    path = save(tensors_of(model), tmp_path / "encoder.safetensors")
    assert error_of(meshes(2), path, model) < 1e-5
    for config in (model.config, seeded("qwen3").config):
        config.save_pretrained(tmp_path)
        assert error_of(meshes(2), path, model) < 1e-5


@pytest.mark.parametrize(("name", "other"), [("qwen3", "llama"), ("qwen3", "mistral"), ("qwen2.5-vl", "llama")])
def test_the_config_of_another_architecture_does_not_count(meshes, tmp_path, name, other):
    wide_heads = {"hidden_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1, "rms_norm_eps": 1e-6}
    wide_heads["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    model = seeded(name, **wide_heads if name == "qwen2.5-vl" else {})
    path = save(tensors_of(model), tmp_path / "model.safetensors")
    seeded(other).config.save_pretrained(tmp_path)
    assert error_of(meshes(2), path, model) < 1e-5
    refused(meshes(1), tmp_path, "mislabelled: its 'model_type' is .* but it has the tensor")


def test_an_unsupported_architecture_with_familiar_tensors_is_refused(meshes, tmp_path):
    seeded("qwen3").save_pretrained(tmp_path)
    rewrite_config(tmp_path, model_type="exaone4")
    refused(meshes(1), tmp_path / "model.safetensors", "unsupported architecture 'exaone4'")
    seeded("mistral").save_pretrained(tmp_path)
    rewrite_config(tmp_path, text_config={"model_type": "ministral3"})
    refused(meshes(1), tmp_path, "unsupported architecture 'ministral3'")


def save_hollow_decoder(path, vocabulary, width, hidden):
    """One layer of zeros, which take no room on the disk."""
    shapes = {"embed_tokens": (vocabulary, width), "layers.0.mlp.down_proj": (width, hidden)}
    shapes |= {f"layers.0.mlp.{part}_proj": (hidden, width) for part in ("gate", "up")}
    shapes |= {f"layers.0.self_attn.{part}_proj": (width, width) for part in "qkvo"}
    shapes |= {f"layers.0.{norm}_layernorm": (width,) for norm in ("input", "post_attention")}
    header, size = {}, 0
    for name, shape in shapes.items():
        span = [size, size := size + 2 * torch.Size(shape).numel()]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + size)
    return path


@pytest.mark.parametrize(
    ("sizes", "name"),
    [((131072, 3072, 9216), "Ministral 3B"), ((131072, 5120, 14336), "NeMo"), ((128256, 2048, 8192), "Llama 3.2 1B")],
)
def test_a_relative_with_other_settings_is_not_taken_for_the_known_model(meshes, tmp_path, sizes, name):
    path = save_hollow_decoder(tmp_path / "m", *sizes)
    refused(meshes(1), path, f"{name}, not of .*put its config.json beside it", layers=[1])


@pytest.mark.parametrize(
    ("name", "prefix", "stray"),
    [
        ("qwen3", "", "model.embed_tokens_extra.weight"),
        ("qwen3", "", "prompt_embeddings"),
        ("qwen3", "", "model.norm.bias"),
        ("qwen3", "text_encoders.qwen3_4b.transformer.", "text_encoders.qwen3_4b.soft_prompt"),
        ("t5", "", "encoder.embed_tokens.lora_embedding_A"),
        ("clip-g", "", "text_model.head.weight"),
        ("clip-g", "", "text_projection.bias"),
    ],
)
def test_a_stray_tensor_outside_the_layers_is_named(meshes, tmp_path, name, prefix, stray):
    tensors = prefixed(tensors_of(seeded(name)), prefix) | {stray: torch.ones(4)}
    refused(meshes(1), save(tensors, tmp_path / "m"), f"unexpected tensor '{stray}'")


def test_heads_buffers_and_other_models_beside_the_encoder_are_harmless(meshes, tmp_path):
    model = seeded("qwen3")
    beside = ("lm_head.weight", "score.weight", "v_head.summary.bias", "model.rotary_emb.inv_freq", "vae.conv.bias")
    tensors = tensors_of(model) | {name: torch.ones(4) for name in beside}
    assert error_of(meshes(1), save(tensors, tmp_path / "m"), model) < 1e-5


def test_an_adapter_beside_the_weights_is_named(meshes, tmp_path):
    seeded("qwen3").save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    refused(meshes(1), tmp_path, "has an adapter .* merge it")


def tekken():
    """A tokenizer in Mistral's format, with the bytes and a few longer tokens."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"ox", b" f", b"fo", b" fox", b"re", b"red", "é".encode(), b"ed"]
    vocabulary = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    config = {"pattern": r" ?\p{L}+|\p{N}|[^\s\p{L}\p{N}]+|\s+", "version": "v7", "num_vocab_tokens": len(pieces)}
    return {
        "config": config | {"default_vocab_size": len(pieces) + 9, "default_num_special_tokens": 10},
        "vocab": [token | {"token_str": None} for token in vocabulary],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }


def test_flux_2s_encoder_with_its_tokenizer_inside_and_its_last_layers_left_out(meshes, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = seeded("mistral", **sizes, head_dim=128, vocab_size=131072, rms_norm_eps=1e-5, num_hidden_layers=31)
    tensors = {
        name.replace("language_model.", ""): tensor
        for name, tensor in tensors_of(model).items()
        if "language_model." in name and ".30." not in name and not name.endswith("model.norm.weight")
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken()))
    tensors["tekken_model"] = torch.tensor(list((tmp_path / "tekken.json").read_bytes()), dtype=torch.uint8)
    encoder = mb.load(save(tensors, tmp_path / "m"), meshes(1))

    text = "[INST]a red fox, foxed café 42[/INST]"
    found = encoder.encode(text, layers=[10, 20, 30])
    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted().encode(text, add_special_tokens=False)
    assert found.input_ids.tolist() == [[1, *theirs.ids]]
    expected = reference(model.model.language_model, found.input_ids)["hidden_states"]
    assert relative_error(found.hidden_states, expected[[10, 20, 30]]) < 1e-5
    assert relative_error(encoder.encode(text).hidden_states, expected[[30]]) < 1e-5
