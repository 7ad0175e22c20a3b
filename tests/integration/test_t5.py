"""T5 through real actors, against transformers."""

import functools

import numpy as np
import pytest
from support import (
    WEIGHT_TYPES,
    download,
    quantized_bytes,
    relative_error,
    repeated_rows,
    save_seeded_t5,
    transformers_encoder,
    transformers_states,
    transformers_with_gguf_weights,
    write_gguf,
)
from transformers import AutoTokenizer

import meta_backend as mb
from meta_backend.tasks import token_batch

PROMPTS = ["a red fox in snow", "", "An oil painting of a lighthouse at dusk, seen from a small boat on a rough sea."]


@functools.cache
def reference(name):
    return transformers_encoder(download(name))


@functools.lru_cache(maxsize=3)
def expected_states(model, ids, mask):
    """Neighbouring tests ask for the same states, on other devices."""
    return transformers_states(model, ids, mask)


def hashable(matrix):
    return tuple(map(tuple, matrix.tolist()))


def assert_matches(result, model, masked=True):
    expected = expected_states(model, hashable(result.input_ids), hashable(result.attention_mask) if masked else None)
    assert result.last_hidden_state.dtype == np.float32
    assert max(map(relative_error, result.last_hidden_state, expected)) <= 1e-4


@pytest.mark.parametrize("devices", [1, 2, 3, 4])
@pytest.mark.parametrize("name", ["google/flan-t5-small", "google/flan-t5-base"])
def test_flan_t5_equals_transformers(ray_meshes, name, devices):
    encoder = mb.load(name, ray_meshes(devices), policy="tensor")
    assert_matches(encoder.encode(PROMPTS), reference(name))
    assert_matches(encoder.encode(PROMPTS[:1], pad_to=256), reference(name))
    assert_matches(encoder.encode(PROMPTS[:1], pad_to=256, mask_padding=False), reference(name), masked=False)


@pytest.mark.parametrize(
    ("grid", "policy"), [(3, "heads"), (3, "sequence"), ((2, 2), ("heads", "tensor")), ((2, 2), ("batch", "heads"))]
)
def test_heads_with_fewer_tokens_than_devices_and_on_a_grid(meshes, small, grid, policy):
    encoder = mb.load(small, meshes(grid), policy)
    for prompts in ([""], PROMPTS):
        assert_matches(encoder.encode(prompts), reference("google/flan-t5-small"))


@pytest.mark.parametrize(
    ("devices", "policy"),
    [(2, "batch"), (5, "batch"), (2, "mirrored"), (7, "auto"), (3, mb.split(-1)), (2, {"input_ids": mb.split(0)})],
)
def test_other_policies_and_more_devices_than_heads(meshes, small, devices, policy):
    assert_matches(mb.load(small, meshes(devices), policy).encode(PROMPTS), reference("google/flan-t5-small"))


def test_t5_1_0_with_relu(meshes):
    assert_matches(mb.load("google-t5/t5-small", meshes(3), "tensor").encode(PROMPTS), reference("google-t5/t5-small"))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16"},
        {"dtype": "bfloat16", "shard_size": "10KB"},
        {"num_heads": 64, "d_kv": 3},
        {"family": "UMT5"},
        {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 40},
    ],
    ids=str,
)
def test_seeded_checkpoints(meshes, tmp_path, options):
    encoder = mb.load(save_seeded_t5(tmp_path, **options), meshes(3), "tensor", precision="exact")
    ids = np.random.default_rng(0).integers(1, 96, size=(2, 300))
    ids[1, 20:] = 0
    assert_matches(encoder.encode(input_ids=ids), transformers_encoder(tmp_path))


@pytest.fixture(scope="module")
def quantizer(small):
    """Half of the model is its table of tokens. Only the rows that PROMPTS look up need their own values."""
    vocabulary = reference("google/flan-t5-small").config.vocab_size
    tokens = np.unique(AutoTokenizer.from_pretrained(small)(PROMPTS, padding=True).input_ids)

    def quantize(array, type_name):
        if len(array) != vocabulary:
            return quantized_bytes(array, type_name)
        data = repeated_rows(array, type_name)
        data[tokens] = quantized_bytes(array[tokens], type_name)
        return data

    return quantize


@pytest.mark.parametrize("type_name", WEIGHT_TYPES)
def test_gguf_equals_transformers_on_the_dequantized_weights(meshes, small, quantizer, tmp_path, type_name):
    architecture = "t5" if type_name == "F16" else "t5encoder"
    path = write_gguf(small, tmp_path / "model.gguf", type_name, architecture, quantizer)
    exact = mb.load(path, meshes(3), "tensor", precision="exact").encode(PROMPTS)
    assert_matches(exact, transformers_with_gguf_weights(small, path))
    bound = {"F32": 1e-5, "F16": 1e-3, "BF16": 1e-2}.get(type_name, 3e-2)
    for devices in (1, 2):
        encoder = mb.load(path, meshes(devices), "tensor")
        default = encoder.encode(input_ids=exact.input_ids, attention_mask=exact.attention_mask)
        assert relative_error(default.last_hidden_state, exact.last_hidden_state) < bound
    path.unlink()


@pytest.fixture(scope="module")
def encoder(meshes, small):
    return mb.load(small, meshes(2), "tensor")


@pytest.mark.parametrize("prompt", ["fox", ""])
@pytest.mark.parametrize("mask_padding", [True, False])
@pytest.mark.parametrize("zero_padding", [True, False])
def test_masking_and_zeroing_are_separate_options(encoder, prompt, mask_padding, zero_padding):
    found = encoder.encode(prompt, pad_to=8, mask_padding=mask_padding, zero_padding=zero_padding)
    mask = found.attention_mask
    expected = transformers_states(reference("google/flan-t5-small"), found.input_ids, mask if mask_padding else None)
    assert mask.tolist() == (found.input_ids != 0).tolist()
    assert relative_error(found.last_hidden_state, expected * mask[..., None] if zero_padding else expected) < 1e-4


def test_masks_with_left_padding_holes_and_distinct_masked_tokens(encoder):
    ids, mask = np.random.default_rng(0).integers(3, 30000, size=(4, 200)), np.ones((4, 200), int)
    mask[0, :150] = mask[1, 5:90] = mask[2, 4:] = mask[3, 4:] = 0
    ids[3, 160:] = 0
    assert_matches(encoder.encode(input_ids=ids, attention_mask=mask), reference("google/flan-t5-small"))


def test_ids_give_what_their_text_gave(encoder):
    first = encoder.encode(PROMPTS)
    ragged = [row[mask == 1].tolist() for row, mask in zip(first.input_ids, first.attention_mask, strict=True)]
    for ids in (first.input_ids, ragged):
        np.testing.assert_array_equal(encoder.encode(input_ids=ids).last_hidden_state, first.last_hidden_state)


def test_a_large_batch_takes_several_calls_and_keeps_its_order(encoder, monkeypatch):
    monkeypatch.setattr(token_batch, "ROWS_PER_CALL", 60)
    assert_matches(encoder.encode(PROMPTS * 3), reference("google/flan-t5-small"))


def test_masked_padding_is_not_computed(encoder):
    def attention_rows(**options):
        timings = [[], []]
        encoder._encode(encoder._spec.batch(["fox"], pad_to=512), timings=timings, **options)
        return round((next(t.flops for t in timings[0] if t.op == "attention") / (4 * 192)) ** 0.5)

    tokens = encoder.encode("fox").input_ids.size
    assert attention_rows(mask_padding=True, zero_padding=True) == tokens
    assert attention_rows(mask_padding=True, zero_padding=False) == tokens + 91
    assert attention_rows(mask_padding=False, zero_padding=False) == 512


def test_truncation_keeps_the_end_token_and_warns(encoder):
    with pytest.warns(UserWarning, match="1 of 3 prompts were truncated to 12 tokens"):
        found = encoder.encode(PROMPTS, pad_to=12)
    assert found.input_ids[2].tolist() == [*encoder.encode(PROMPTS[2]).input_ids[0, :11], 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either prompts"),
        ({"prompts": "a", "input_ids": [1]}, "either prompts"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["a", None]}, "prompt 1 is NoneType"),
        ({"prompts": "\ud800"}, "not valid Unicode"),
        ({"prompts": "a", "pad_to": 0}, "pad_to is 0"),
        ({"prompts": "a", "pad_to": 10**9}, "pad_to is 1000000000"),
        ({"input_ids": [[5, 32128]]}, "holds 32128.*0 to 32127"),
        ({"input_ids": [[-1]]}, "holds -1"),
        ({"input_ids": [[1.5]]}, "must be integers"),
        ({"input_ids": [[]]}, "at least one token"),
        ({"input_ids": [[3, 4, 1]], "pad_to": 2}, "more than pad_to"),
        ({"input_ids": [[3, 1]], "attention_mask": [[1]]}, "shape of input_ids"),
        ({"input_ids": [[3, 1]], "attention_mask": [[0, 0]]}, "hides every token"),
    ],
)
def test_bad_requests(encoder, arguments, message):
    with pytest.raises(mb.InputError, match=message):
        encoder.encode(**arguments)
