"""Models run rightly on the devices that `auto` keeps, while the others hold nothing."""

import dataclasses

import numpy as np
import pytest
from seeded_models import reference, sample_batch, seeded
from seeded_pipelines import lora_for, picture, pipeline
from support import relative_error

import meta_backend as mb
from meta_backend.runtime import replica_set
from meta_backend.sharding.search.auto import LayoutChoice


@pytest.fixture
def mesh(monkeypatch):
    """Every model keeps its policy, but without the first of three devices."""

    def without_the_first(layout, graph, resources):
        return LayoutChoice(dataclasses.replace(layout, members=(1, 2), ratios=(0, 0.6, 0.4)))

    monkeypatch.setattr(replica_set, "choose_layout", without_the_first)
    with mb.Mesh("3xcpu", threads=1, executor="inline") as started:
        yield started


def test_an_encoder(mesh, tmp_path):
    model, (ids, mask) = seeded("t5"), sample_batch()
    model.save_pretrained(tmp_path)
    wanted = reference(model, ids, mask)["last_hidden_state"]
    for policy in ("tensor", "heads", "sequence", "batch"):
        encoder = mb.load(tmp_path, mesh, policy)
        assert relative_error(encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state, wanted) < 1e-4
        assert [bool(held) for held in encoder._typical.plan.weight_bytes()] == [False, True, True]


def test_a_function_with_a_scalar_weight_and_its_explanation(mesh):
    rng = np.random.default_rng(0)
    weights = {"up": rng.normal(size=(64, 16)), "down": rng.normal(size=(16, 64)), "gain": np.float32(3)}
    run = mesh.compile(lambda w, x: mb.ops.relu(x @ w["up"].T) @ w["down"].T * w["gain"], weights, "tensor")
    for rows in (8, 1, 0):
        x = rng.normal(size=(rows, 16))
        np.testing.assert_allclose(run(x), np.maximum(x @ weights["up"].T, 0) @ weights["down"].T * 3, 1e-4, 1e-4)
    text = str(run.explain(np.ones((8, 16))))
    assert "Moves: 1" in text and "on 2" in text and "on 0 " not in text.partition("\n\n")[2]


def test_a_denoiser_with_a_lora_and_a_vae(mesh):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    lora = lora_for(theirs.transformer, "transformer")
    mb.shard_pipeline(ours, mesh, (), denoiser=True, vae=True, policy="tensor", policies={"vae": "rows"})
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora)
    assert relative_error(picture(ours, "FLUX.1"), picture(theirs, "FLUX.1")) < 1e-4
