"""One vector for each prompt, against sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from file_forms import save_llama_cpp_decoder
from safetensors.numpy import load_file
from seeded_models import reference, sample_batch, seeded
from sentence_models import WIDTH, modules, save_sentence_model
from sentence_transformers import SentenceTransformer
from support import relative_error

import meta_backend as mb
from meta_backend.cli.main import main

TEXTS = ["a red fox in the snow", "Fox", "the old lighthouse's keeper isn't THERE in 2024, at dusk! "]
PROMPT = {"prompts": {"query": "find the fox: ", "document": ""}, "default_prompt_name": "query"}


def random_norm():
    norm = modules.LayerNorm(WIDTH)
    for parameter in norm.parameters():
        parameter.data.normal_()
    return norm


def every_activation():
    kinds = (torch.nn.Identity, torch.nn.ReLU, torch.nn.GELU, torch.nn.SiLU, torch.nn.Sigmoid)
    return [modules.Dense(WIDTH, WIDTH, activation_function=kind(), use_residual=True) for kind in kinds]


MODELS = {
    "last token, dense, normalised": dict,
    "every pooling": lambda: {
        "pooling": ("max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean", "lasttoken"),
        "steps": [],
    },
    "every step": lambda: {
        "pooling": "mean",
        "steps": [
            *every_activation(),
            random_norm(),
            modules.Dropout(),
            modules.Dense(WIDTH, 8, False, use_residual=True),
        ],
    },
    "a prompt, and shortened": lambda: PROMPT | {"truncate_dim": 10},
    "a prompt that is not pooled": lambda: (
        PROMPT | {"pooling": ("weightedmean", "cls"), "steps": [], "include_prompt": False}
    ),
    "a chat template": lambda: PROMPT | {"chat": True, "pooling": "mean"},
}


def assert_same_vectors(found, expected):
    assert found.dtype == np.float32
    assert max(map(relative_error, found, expected)) < 1e-5
    assert len(found) == len(expected)


@pytest.mark.parametrize("name", MODELS)
def test_equals_sentence_transformers(meshes, tmp_path, name):
    theirs = save_sentence_model(tmp_path / "model", **MODELS[name]())
    assert_same_vectors(mb.load(tmp_path / "model", meshes(2), "tensor").embed(TEXTS), theirs.encode(TEXTS))


def test_a_folder_of_an_old_version_with_a_length_limit_and_lower_case(meshes, tmp_path):
    save_sentence_model(folder := tmp_path / "model", steps=[modules.Normalize()])
    flags = {"word_embedding_dimension": WIDTH, "pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags | {"pooling_mode_mean_tokens": False}))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 9, "do_lower_case": true}')
    (folder / "2_Normalize/config.json").unlink(missing_ok=True)
    with pytest.warns(UserWarning, match="1 of 3 prompts were truncated to 9 tokens"):
        found = mb.load(folder, meshes(1)).embed(TEXTS)
    assert_same_vectors(found, SentenceTransformer(str(folder), device="cpu").encode(TEXTS))


def test_the_command(tmp_path, capsys):
    theirs = save_sentence_model(tmp_path / "model", **PROMPT)
    command = ["encode", str(tmp_path / "model"), *TEXTS, "--embed", "--devices", "cpu"]
    assert main([*command, "-o", str(tmp_path / "out.safetensors")]) == 0
    assert_same_vectors(load_file(tmp_path / "out.safetensors")["embeddings"], theirs.encode(TEXTS))
    assert main([*command, "--no-mask-padding", "-o", str(tmp_path / "out.npy")]) == 2
    assert "--no-mask-padding does not go with --embed" in capsys.readouterr().err


@pytest.mark.parametrize(("pooling_type", "pooled"), [(0, np.s_[:]), (2, np.s_[:1]), (3, np.s_[-1:])])
def test_a_gguf_is_pooled_as_it_says_and_otherwise_averaged(meshes, tmp_path, pooling_type, pooled):
    model, (ids, mask) = seeded("qwen3"), sample_batch()
    path = save_llama_cpp_decoder(model, tmp_path / "m.gguf", "qwen3", {"pooling_type": pooling_type})
    states = reference(model, ids, mask)["last_hidden_state"]
    expected = [row[real == 1][pooled].mean(0) for row, real in zip(states, mask, strict=True)]
    found = mb.load(path, meshes(1)).embed(input_ids=torch.tensor(ids), attention_mask=torch.tensor(mask).bool())
    assert_same_vectors(found, expected)


def test_what_is_not_supported_is_named_and_hidden_states_still_work(meshes, tmp_path):
    save_sentence_model(folder := tmp_path / "model")
    listed = json.loads((folder / "modules.json").read_text())
    changes = [
        ("modules.json", [*listed, {"path": "4", "type": "theirs.Normalize"}], "has the module 'theirs.Normalize'"),
        ("modules.json", listed[:1], "starts with Transformer"),
        ("modules.json", {}, "modules.json is damaged"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "'pooling_mode"),
        ("1_Pooling/config.json", {"skip_first": True}, "unsupported setting 'skip_first'"),
        ("2_Dense/config.json", {"out_features": 24, "bias": False}, "unexpected tensor 'linear.bias'"),
        ("2_Dense/config.json", {"out_features": 24, "activation_function": "torch.nn.Mish"}, "'activation_function'"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "'module_input_name'"),
        ("sentence_bert_config.json", {"query_expansion": {"length": 32}}, "'query_expansion'"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "'model_type'"),
    ]
    for name, document, message in changes:
        before = (folder / name).read_text()
        (folder / name).write_text(json.dumps(document))
        encoder = mb.load(folder, meshes(1))
        with pytest.raises(mb.ModelFileError, match=message):
            encoder.embed("a fox")
        assert encoder.encode("a fox").last_hidden_state.shape[-1] == WIDTH
        (folder / name).write_text(before)
