"""Whole pipelines on a GPU, against diffusers on the CPU."""

import pytest
import torch
from seeded_pipelines import FAMILIES, lora_for, picture, pipeline
from support import relative_error
from test_gpu import needing

import meta_backend as mb

pytestmark = [pytest.mark.gpu, needing("cuda")]
WHOLE = {"denoiser": True, "vae": True, "precision": "exact"}


@pytest.fixture(scope="module")
def card():
    with mb.Mesh("cuda:0", executor="inline") as mesh:
        yield mesh


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_diffusers(card, family):
    pipe = pipeline(family)
    wanted = picture(pipe, family, num_inference_steps=3)  # from its second run on, a step is replayed
    mb.shard_pipeline(pipe, card, "all", **WHOLE)
    assert relative_error(picture(pipe, family, num_inference_steps=3), wanted) < 1e-4


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "DDPM"])  # its own code fails in BF16
def test_every_family_in_bf16_is_as_near_to_diffusers_as_rounding_allows(card, family):
    pipe = pipeline(family).to(torch.bfloat16)
    wanted = picture(pipe, family, num_inference_steps=3)
    mb.shard_pipeline(pipe, card, (), denoiser=True, vae=True)
    assert relative_error(picture(pipe, family, num_inference_steps=3), wanted) < 3e-2


@pytest.mark.parametrize("devices", ["cuda:0,cuda:0", "cuda:0,cpu"])
def test_loras_and_other_prompts_on_two_actors(devices):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    lora = lora_for(theirs.transformer, "transformer") | lora_for(theirs.text_encoder, "text_encoder")
    with mb.Mesh(devices, threads=2, ratios=[1, 1]) as mesh:
        mb.shard_pipeline(ours, mesh, "all", policy="tensor", policies={"vae": "rows"}, **WHOLE)
        for change in (lambda pipe: None, lambda pipe: pipe.load_lora_weights(lora)):
            change(ours)
            change(theirs)
            for prompt in ("a fox", "snow"):
                pictures = (picture(pipe, "FLUX.1", prompt=prompt) for pipe in (ours, theirs))
                assert relative_error(*pictures) < 1e-4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and torch built for it")
@pytest.mark.parametrize("family", ["SD", "Wan"])
def test_a_pipeline_that_is_moved_to_the_gpu_takes_no_weights_there(card, family):
    pipe = pipeline(family)
    wanted = picture(pipe, family)
    before = torch.cuda.memory_allocated()
    mb.shard_pipeline(pipe, card, "all", **WHOLE).to("cuda")
    assert torch.cuda.memory_allocated() - before < 10_000
    assert relative_error(picture(pipe, family), wanted) < 1e-4
    pipe.enable_model_cpu_offload()
    assert relative_error(picture(pipe, family), wanted) < 1e-4
