"""LoRAs that are loaded after sharding, against the same pipeline in diffusers and peft."""

import diffusers
import gguf
import numpy as np
import pytest
import torch
from seeded_pipelines import denoiser_of, lora_for, picture, pipeline
from support import relative_error

import meta_backend as mb
from meta_backend.runtime import device_runtime


@pytest.fixture
def loaded_shapes(monkeypatch):
    """Of each part of a weight that an inline device loads."""
    shapes, store = [], device_runtime.store

    def noting(backend, source, *others):
        shapes.append(source.type.shape)
        return store(backend, source, *others)

    monkeypatch.setattr(device_runtime, "store", noting)
    return shapes


def loras_for(pipe, seed):
    name = "unet" if "unet" in pipe.components else "transformer"
    return lora_for(denoiser_of(pipe), name, seed, 5) | lora_for(pipe.text_encoder, "text_encoder", seed, 5)


def assert_same_pictures(ours, theirs, family, unlike, **changes):
    wanted = picture(theirs, family, **changes)
    assert relative_error(wanted, unlike) > 1e-3
    assert relative_error(picture(ours, family, **changes), wanted) < 1e-4
    return wanted


@pytest.mark.parametrize(
    ("family", "devices", "policy"), [("FLUX.1", 2, "tensor"), ("FLUX.1", 3, "layers"), ("SD", 2, "rows")]
)
def test_loading_weighting_and_unloading_leave_the_weights_where_they_are(
    meshes, loaded_shapes, family, devices, policy
):
    ours, theirs = pipeline(family), pipeline(family)
    loras = [loras_for(theirs, seed) for seed in (1, 2)]
    mb.shard_pipeline(ours, meshes(devices), "text_encoder", denoiser=True, policies={"denoiser": policy})
    last = picture(ours, family)
    loaded_shapes.clear()
    runner = denoiser_of(ours).forward.runner()
    scale = {"cross_attention_kwargs" if family == "SD" else "joint_attention_kwargs": {"scale": 0.6}}
    for change, options in [
        (lambda pipe: pipe.load_lora_weights(loras[0], "a"), {}),
        (lambda pipe: (pipe.load_lora_weights(loras[1], "b"), pipe.set_adapters(["a", "b"], [0.5, -1.2])), {}),
        (lambda pipe: None, scale),
        (lambda pipe: pipe.disable_lora(), {}),
        (lambda pipe: (pipe.enable_lora(), pipe.delete_adapters("a")), {}),
        (lambda pipe: pipe.unload_lora_weights(), {}),
    ]:
        change(ours)
        change(theirs)
        assert ours.get_list_adapters() == theirs.get_list_adapters()
        last = assert_same_pictures(ours, theirs, family, last, **options)
    assert loaded_shapes and all({5, 10} & set(shape[:2]) for shape in loaded_shapes)
    assert denoiser_of(ours).forward.runner() is runner


def test_on_a_grid_and_from_before_sharding(meshes):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    plain, lora = picture(theirs, "FLUX.1"), lora_for(theirs.transformer, "transformer")
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora)
    mb.shard_pipeline(ours, meshes((2, 2)), (), denoiser=True, policy=("sequence", "tensor"))
    assert_same_pictures(ours, theirs, "FLUX.1", plain)


def test_fusing_after_sharding_applies_and_is_saved(meshes, tmp_path):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    plain, lora = picture(theirs, "FLUX.1"), loras_for(theirs, 0)
    mb.shard_pipeline(ours, meshes(2), "all", denoiser=True)
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora)
        pipe.fuse_lora(components=["transformer", "text_encoder"], lora_scale=0.7, safe_fusing=True)
    assert_same_pictures(ours, theirs, "FLUX.1", plain)
    with pytest.raises(mb.InputError, match="call unload_lora_weights first"):
        mb.unshard_pipeline(ours)
    ours.unload_lora_weights()
    assert_same_pictures(ours, theirs, "FLUX.1", plain)
    ours.save_pretrained(tmp_path)
    assert_same_pictures(diffusers.FluxPipeline.from_pretrained(tmp_path), theirs, "FLUX.1", plain)
    assert_same_pictures(mb.unshard_pipeline(ours), theirs, "FLUX.1", plain)


def test_a_dora_is_captured_with_the_module(meshes):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    plain, layer = picture(theirs, "FLUX.1"), "transformer.proj_out"
    dora = {key: each for key, each in lora_for(theirs.transformer, "transformer").items() if key.startswith(layer)}
    dora[f"{layer}.lora_magnitude_vector.weight"] = torch.linspace(0.5, 2, 16)
    mb.shard_pipeline(ours, meshes(2), (), denoiser=True)
    for pipe in (ours, theirs):
        pipe.transformer.load_lora_adapter(dora, adapter_name="dora")
    first = assert_same_pictures(ours, theirs, "FLUX.1", plain)
    assert_same_pictures(ours, theirs, "FLUX.1", first, joint_attention_kwargs={"scale": 2})


def test_an_encoder_from_load_keeps_its_own_results(meshes, tmp_path):
    ours, theirs = pipeline("SD"), pipeline("SD")
    plain, lora = picture(theirs, "SD"), lora_for(theirs.text_encoder, "text_encoder")
    theirs.text_encoder.save_pretrained(tmp_path)
    encoder = mb.load(tmp_path, meshes(2))
    before = encoder.encode(input_ids=[[3, 4, 5]]).last_hidden_state
    mb.shard_pipeline(ours, meshes(2), {"text_encoder": encoder})
    for pipe in (ours, theirs):
        pipe.load_lora_weights(lora)
    assert_same_pictures(ours, theirs, "SD", plain)
    np.testing.assert_array_equal(encoder.encode(input_ids=[[3, 4, 5]]).last_hidden_state, before)


@pytest.mark.parametrize(
    ("type_name", "precision", "bound"), [("Q8_0", "exact", 1e-4), ("Q8_0", "default", 1e-2), ("Q4_0", "default", 1e-2)]
)
def test_two_loras_on_quantized_weights(meshes, type_name, precision, bound):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    for layer in theirs.transformer.modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features % 32 == 0:
            kind = gguf.GGMLQuantizationType[type_name]
            layer.weight.data = torch.tensor(gguf.dequantize(gguf.quantize(layer.weight.data.numpy(), kind), kind))
    # Trained LoRAs have a tiny second factor.
    loras = [lora_for(theirs.transformer, "transformer", seed) for seed in (1, 2)]
    loras[1] = {key: each * (1e-4 if "lora_B" in key else 1e4) for key, each in loras[1].items()}
    plain = picture(theirs, "FLUX.1")
    mb.shard_pipeline(ours, meshes(2), (), denoiser=True, policy="tensor", quantize=type_name, precision=precision)
    for pipe in (ours, theirs):
        for name, lora in zip("ab", loras, strict=True):
            pipe.load_lora_weights(lora, name)
        pipe.set_adapters(["a", "b"], [0.8, 1.0])
    wanted = picture(theirs, "FLUX.1")
    assert relative_error(picture(ours, "FLUX.1"), wanted) < bound < relative_error(plain, wanted) / 5


@pytest.mark.parametrize(
    ("other", "prefix", "message"),
    [
        ("SD", "unet", "for no part of FluxPipeline"),
        ("Qwen-Image", "transformer", "which transformer does not have"),
        ("narrow", "transformer", "gives proj_out of transformer 8 inputs, but that has 64"),
    ],
)
def test_a_lora_for_another_model_is_refused_whole(meshes, other, prefix, message):
    pipe = mb.shard_pipeline(pipeline("FLUX.1"), meshes(2), (), denoiser=True)
    narrow = torch.nn.ModuleDict({"proj_out": torch.nn.Linear(8, 16)})
    with pytest.raises(mb.InputError, match=message):
        pipe.load_lora_weights(lora_for(narrow if other == "narrow" else denoiser_of(pipeline(other)), prefix))
    assert not pipe.get_list_adapters()
