"""Every architecture through real actors, against transformers."""

import functools

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from seeded_models import BUILDERS, VOCABULARY, reference, sample_batch, seeded
from support import download, relative_error

import meta_backend as mb
from meta_backend.sharding.planning import partition
from meta_backend.sharding.simulate import simulate
from meta_backend.tasks import token_batch
from meta_backend.tasks.encoder_spec import EncoderSpec

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, **settings):
        model, folder = seeded(name, **settings), tmp_path_factory.mktemp("model")
        model.save_pretrained(folder)
        return model, folder

    return save


def assert_equal_fields(found, expected):
    for name, array in expected.items():
        pairs = zip(getattr(found, name), array, strict=True)
        assert max(relative_error(*pair) for pair in pairs) <= 1e-4, name


@pytest.mark.parametrize(
    ("devices", "policy"), [(1, "tensor"), (2, "tensor"), (3, "tensor"), (2, "heads"), (2, "sequence")]
)
@pytest.mark.parametrize("name", BUILDERS)
def test_equals_transformers(meshes, saved, name, devices, policy):
    (model, folder), (ids, mask) = saved(name), sample_batch()
    encoder = mb.load(folder, meshes(devices), policy)
    assert_equal_fields(
        encoder.encode(input_ids=ids, attention_mask=mask, layers=range(4)), reference(model, ids, mask)
    )
    assert_equal_fields(encoder.encode(input_ids=ids, mask_padding=False, layers=range(-4, 0)), reference(model, ids))


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_smollm_equals_transformers(meshes, devices):
    found = mb.load(SMOL, meshes(devices), precision="exact").encode(
        ["a red fox in snow", "雪"], chat=True, layers=[9, -1]
    )
    expected = reference(smol(), found.input_ids, found.attention_mask)
    assert_equal_fields(found, expected | {"hidden_states": expected["hidden_states"][[9, -1]]})


@functools.cache
def smol():
    return transformers.AutoModel.from_pretrained(download(SMOL), dtype=torch.float32)


@pytest.mark.parametrize("name", ["clip-g", "gemma3"])
def test_zeroed_padding_over_several_calls_and_split_by_batch(meshes, saved, monkeypatch, name):
    monkeypatch.setattr(token_batch, "ROWS_PER_CALL", 60)
    (model, folder), (ids, mask) = saved(name), sample_batch()
    found = mb.load(folder, meshes(2), "batch").encode(
        input_ids=ids, attention_mask=mask, zero_padding=True, layers=range(4)
    )
    expected = reference(model, ids, mask)
    assert_equal_fields(found, {name: x * mask[..., None] if x.ndim > 2 else x for name, x in expected.items()})


def test_no_layer_past_the_chosen_ones_runs_or_loads(meshes, saved):
    (model, folder), (ids, _) = saved("qwen3"), sample_batch()
    expected = reference(model, ids)["hidden_states"]
    whole, shallow = mb.load(folder, meshes(2), "tensor"), mb.load(folder, meshes(2), "tensor", layers=[-2])
    assert not any(name.startswith(("model.layers.2", "model.norm")) for name in shallow._model.types)
    for found in (whole.encode(input_ids=ids, layers=[-2]), shallow.encode(input_ids=ids)):
        assert found.last_hidden_state is None
        assert relative_error(found.hidden_states, expected[-2:-1]) < 1e-4
    assert relative_error(shallow.encode(input_ids=ids, layers=[1, 0, 1]).hidden_states, expected[[1, 0, 1]]) < 1e-4
    whole._encode(whole._spec.batch(None, ids), True, False, [1], timings := [[], []])
    assert [timing.op for timing in timings[0]].count("attention") == 1
    with pytest.raises(mb.InputError, match="needs 3 layers, but only 2 were loaded"):
        shallow.encode(input_ids=ids, layers=[-1])
    for layers in ([4], [-5], [], -2, [1.5]):
        with pytest.raises(mb.InputError, match="indices from -4 to 3"):
            whole.encode(input_ids=ids, layers=layers)


def test_clip_takes_77_tokens_and_finds_its_own_padding(saved):
    spec, end = EncoderSpec(saved("clip-g")[1]), VOCABULARY - 1
    assert spec.batch(None, [[5, 6, end, end, 0]]).mask.tolist() == [[1, 1, 1, 0, 0]]
    for request in ({"input_ids": [[5] * 78]}, {"input_ids": [[5]], "pad_to": 78}):
        with pytest.raises(mb.InputError, match="from 1 to 77"):
            spec.batch(None, **request)


@pytest.mark.parametrize(
    ("name", "ratios", "queries", "keys"),
    [
        ("llama", [1, 1, 1], (32, 0, 32), (16, 0, 16)),
        ("llama", [30, 25], (32, 32), (16, 16)),
        ("one-key-head", [1, 1], (32, 32), None),
    ],
)
def test_queries_and_keys_are_cut_from_one_assignment_of_heads(saved, name, ratios, queries, keys):
    spec = EncoderSpec(saved(name)[1])
    plan = partition(spec.trace([8])[0], spec.layout("tensor", len(ratios)).with_ratios(ratios))
    q, k, v, o = (plan.placements[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkvo")
    assert q.sizes() == o.sizes() == queries
    assert k == v
    assert k == mb.MIRRORED if keys is None else k.sizes() == keys
    assert [step.kind for step in plan.collectives] == ["all_reduce"] * 7


@pytest.mark.parametrize("name", ["clip-g", "qwen3", "one-key-head", "gemma3"])
def test_random_policies(saved, name):
    (model, folder), rng, (ids, mask) = saved(name), np.random.default_rng(0), sample_batch(16)
    spec, expected = EncoderSpec(folder), reference(model, ids, mask)
    (call,) = token_batch.pack(ids, mask, [16] * 3, ids.argmax(1))
    tensors = load_file(folder / "model.safetensors") | call.inputs

    def anyhow(info, devices):
        axis = int(rng.choice([0, 1, 10]))
        sizes = rng.multinomial(info.ne[axis % 10], np.ones(devices) / devices).tolist()
        return {"axis": axis, "ne": sizes} if rng.random() < 0.5 else mb.split(0)

    for devices in [2, 3, 5] * 4:
        graph, returned = spec.trace([16] * 3)
        found = dict(zip(returned, simulate(partition(graph, spec.layout(anyhow, devices)), tensors), strict=True))
        for field in found.keys() & expected.keys():
            assert relative_error(found[field].reshape(expected[field].shape), expected[field]) < 1e-5
