"""Real diffusers pipelines with tiny seeded parts: with our encoders, and with their own."""

import copy
import pickle
import shutil

import diffusers
import numpy as np
import pytest
import torch
from doc_examples import run_with_stand_ins
from file_forms import save, tensors_of
from safetensors.torch import load_file
from seeded_models import seeded
from support import relative_error
from tiny_pipelines import PROMPTS, assert_same, build, clip_parts, embeddings, flux
from tiny_tokenizers import qwen_tokenizer

import meta_backend as mb

NEGATIVE = {"negative_prompt": ["", "dusk"]}
SD3 = NEGATIVE | {"prompt_2": None, "prompt_3": None}


def sharded(pipeline):
    return [name for name, part in pipeline.components.items() if type(part).__name__ == "ShardedEncoder"]


@pytest.mark.parametrize(
    ("family", "calls", "largest"),
    [
        ("Flux", [{}], "text_encoder_2"),
        ("StableDiffusion3", [SD3, SD3 | {"clip_skip": 1}], "text_encoder_3"),
        ("StableDiffusionXL", [NEGATIVE, NEGATIVE | {"clip_skip": 1}], "text_encoder_2"),
        ("Wan", [NEGATIVE], "text_encoder"),
        ("ZImage", [NEGATIVE], "text_encoder"),
        ("Flux2Klein", [{}, {"text_encoder_out_layers": (2, 9)}], "text_encoder"),
        ("QwenImage", [{}], "text_encoder"),
    ],
)
def test_encode_prompt(meshes, small, family, calls, largest):
    pipeline = build(family, small)
    expected = [embeddings(pipeline, **options) for options in calls]
    assert sharded(mb.shard_pipeline(pipeline, meshes(2), policy="tensor")) == [largest]
    everything = mb.shard_pipeline(build(family, small), meshes(2), "all", policy="tensor")
    assert sharded(everything) == [name for name in everything.components if name.startswith("text_encoder")]
    for options, theirs in zip(calls, expected, strict=True):
        assert_same(embeddings(everything, **options), theirs)


def test_stable_diffusion_1_norms_its_skipped_state(meshes):
    unused = dict.fromkeys(("vae", "unet", "scheduler", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionPipeline(**unused, **clip_parts(), requires_safety_checker=False)
    ids = pipeline.tokenizer(PROMPTS, padding="max_length", return_tensors="pt").input_ids
    with torch.no_grad():
        model = pipeline.text_encoder
        expected = model.final_layer_norm(model(ids, output_hidden_states=True).hidden_states[-2])
    options = {"device": "cpu", "num_images_per_prompt": 1, "do_classifier_free_guidance": False, "clip_skip": 1}
    assert_same(embeddings(mb.shard_pipeline(pipeline, meshes(2)), **options), [expected])


def image(pipeline, prompt=PROMPTS[0]):
    options = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "np"}
    return pipeline(prompt, generator=torch.Generator().manual_seed(0), **options).images


def test_the_same_image_also_when_offloading(meshes, small):
    expected, other = image(flux(small)), image(flux(small), PROMPTS[1])
    bound = min(1e-4, abs(other - expected).max() / 50)
    offloaded_later, offloaded_first = mb.shard_pipeline(flux(small), meshes(2), "all"), flux(small)
    np.testing.assert_allclose(image(offloaded_later), expected, atol=bound)
    for pipeline in (offloaded_later, offloaded_first):
        pipeline.enable_model_cpu_offload(device="cpu")
    for pipeline in (offloaded_later, mb.shard_pipeline(offloaded_first, meshes(2))):
        assert pipeline.text_encoder_2._hf_hook
        for _ in range(2):
            np.testing.assert_allclose(image(pipeline), expected, atol=bound)


def test_the_manuals_example(small, tmp_path):
    flux(small).save_pretrained(tmp_path)
    smaller = {'snow")': 'snow", height=16, width=16, num_inference_steps=1)'}
    smaller["flux1-dev-Q4_K_S.gguf"] = tmp_path / "transformer"
    found = run_with_stand_ins("diffusers.md-0", {"black-forest-labs/FLUX.1-dev": tmp_path} | smaller)
    assert list(mb.sharded_parts(found["pipe"])) == ["text_encoder_2", "vae", "transformer"]
    assert np.asarray(found["image"]).std() > 0


def test_an_encoder_that_was_never_loaded_or_comes_from_another_file(meshes, small, tmp_path):
    original = flux(small)
    original.save_pretrained(tmp_path / "flux")
    file = save(tensors_of(original.text_encoder_2), tmp_path / "t5xxl.safetensors")
    for encoders in (None, {"text_encoder_2": file}, {"text_encoder_2": mb.load(file, meshes(2))}):
        pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "flux", text_encoder_2=None)
        assert_same(embeddings(mb.shard_pipeline(pipeline, meshes(2), encoders)), embeddings(original))
    assert embeddings(pipeline.to(torch.bfloat16))[0].dtype == torch.bfloat16
    for encoders, message in (("vae", "this pipeline has"), ("text_encoder_2", "sharded already")):
        with pytest.raises(mb.InputError, match=message):
            mb.shard_pipeline(pipeline, meshes(2), encoders)


def lora(layer, inputs, outputs, names=("lora_A", "lora_B")):
    generator = torch.Generator().manual_seed(0)
    shapes = dict(zip(names, [(2, inputs), (outputs, 2)], strict=True))
    return {f"{layer}.{name}.weight": torch.randn(shape, generator=generator) for name, shape in shapes.items()}


FOR_DENOISER = lora("transformer.transformer_blocks.0.attn.to_q", 32, 32)
FOR_CLIP = lora("text_encoder.text_model.encoder.layers.0.self_attn.q_proj", 64, 64)
FOR_T5 = lora("text_encoder_2.encoder.block.0.layer.0.SelfAttention.q", 64, 64)


@pytest.mark.parametrize(
    "keys",
    [
        FOR_T5,
        lora("lora_te3_encoder_block_0_layer_0_SelfAttention_q", 64, 64, ("lora_down", "lora_up")),
        lora(
            "text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q", 64, 64, ("lora_down", "lora_up")
        ),
    ],
    ids=["t5", "kohya", "comfy"],
)
def test_a_lora_for_a_sharded_t5_is_refused_whole(meshes, small, tmp_path, keys):
    pipeline = mb.shard_pipeline(flux(small), meshes(2), "all")
    with pytest.raises(mb.InputError, match=r"this LoRA changes text_encoder.*fuse_lora"):
        pipeline.load_lora_weights(save(FOR_DENOISER | keys, tmp_path / "lora.safetensors"))
    assert not pipeline.get_active_adapters()


def test_adapters_that_are_fused_first_or_loaded_later_apply(meshes, small):
    plain, adapted = embeddings(flux(small)), flux(small)
    adapted.load_lora_weights(FOR_DENOISER | FOR_CLIP)
    expected = embeddings(adapted)
    assert relative_error(expected[1].numpy(), plain[1].numpy()) > 1e-2
    with pytest.raises(mb.InputError, match="still separate"):
        mb.shard_pipeline(adapted, meshes(2), "all")
    assert not sharded(adapted)
    adapted.fuse_lora(components=["text_encoder"])
    adapted.unload_lora_weights()
    assert_same(embeddings(mb.shard_pipeline(adapted, meshes(2), "all")), expected)

    for encoders in ("text_encoder_2", "all"):
        later = mb.shard_pipeline(flux(small), meshes(2), encoders)
        later.load_lora_weights(FOR_DENOISER | FOR_CLIP)
        assert_same(embeddings(later), expected)


def test_textual_inversion_applies_before_and_is_refused_after(meshes, small):
    pipeline = flux(small)
    pipeline.load_textual_inversion({"lighthouse": torch.ones(64)})
    expected, tokens = embeddings(pipeline), len(pipeline.tokenizer)
    assert_same(embeddings(mb.shard_pipeline(pipeline, meshes(2), "all")), expected)
    with pytest.raises(mb.InputError, match="textual inversion cannot change a sharded encoder"):
        pipeline.load_textual_inversion({"<new>": torch.ones(64)})
    assert len(pipeline.tokenizer) == tokens


COPIES = {
    "from_pipe": lambda pipeline: diffusers.FluxImg2ImgPipeline.from_pipe(pipeline),
    "auto": lambda pipeline: diffusers.AutoPipelineForInpainting.from_pipe(pipeline),
    "components": lambda pipeline: diffusers.FluxPipeline(**pipeline.components),
    "assigned": lambda pipeline: with_encoders_of(pipeline, load_flux(pipeline.name_or_path, text_encoder_2=None)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.fixture(scope="module")
def saved_flux(small, tmp_path_factory):
    """The folder of a pipeline, and its embeddings. The tokenizer is tiny, because T5's own is slow to save."""
    folder, pipeline = tmp_path_factory.mktemp("flux"), flux(small)
    pipeline.register_modules(text_encoder_2=seeded("t5"), tokenizer_2=qwen_tokenizer())
    pipeline.save_pretrained(folder)
    return folder, embeddings(pipeline)


def load_flux(folder, **options):
    return diffusers.FluxPipeline.from_pretrained(folder, **options)


def with_encoders_of(source, pipeline):
    pipeline.text_encoder, pipeline.text_encoder_2 = source.text_encoder, source.text_encoder_2
    return pipeline


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def saved_tensors(folder):
    files = list(folder.glob("*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_of_a_pipeline_behaves_as_the_original(meshes, saved_flux, tmp_path, way):
    folder, expected = saved_flux
    original = mb.shard_pipeline(load_flux(folder), meshes(2), "all")
    other = COPIES[way](original)
    assert_same(embeddings(other), expected)
    with pytest.raises(mb.InputError, match="this LoRA changes text_encoder"):
        other.load_lora_weights(FOR_DENOISER | FOR_T5)
    assert not other.get_active_adapters()
    other.save_pretrained(tmp_path)
    assert_same(embeddings(load_flux(tmp_path)), expected)

    other.load_lora_weights(FOR_DENOISER, "style")
    assert other.get_active_adapters() == ["style"]
    assert original.get_active_adapters() == ([] if way in ("assigned", "deepcopy") else ["style"])
    other.load_lora_weights(FOR_CLIP, "words")
    assert relative_error(embeddings(other)[1].numpy(), expected[1].numpy()) > 1e-2
    assert_same(embeddings(original), expected if way == "deepcopy" else embeddings(other))


def test_a_copy_with_an_unsharded_encoder_takes_its_lora(meshes, saved_flux):
    folder, expected = saved_flux
    other = copy.copy(mb.shard_pipeline(load_flux(folder), meshes(2), "all"))
    other.text_encoder = seeded("clip-l")
    other.load_lora_weights(FOR_CLIP)
    assert relative_error(embeddings(other)[1].numpy(), expected[1].numpy()) > 1e-2


def test_pickling_is_refused_by_name(meshes, saved_flux):
    pipeline = mb.shard_pipeline(load_flux(saved_flux[0]), meshes(2))
    for part in (pipeline, pipeline.components, pipeline.text_encoder_2):
        with pytest.raises(mb.InputError, match="text_encoder_2 is sharded, so it cannot be pickled"):
            pickle.dumps(part)
    with pytest.raises(mb.InputError, match="call save_pretrained on its pipeline"):
        pipeline.text_encoder_2.save_pretrained("nowhere")


@pytest.mark.parametrize("unloaded", [{}, {"text_encoder_2": None}], ids=["loaded", "never loaded"])
def test_saving_over_its_own_folder_and_elsewhere(meshes, saved_flux, tmp_path, unloaded):
    folder, expected = shutil.copytree(saved_flux[0], tmp_path / "own"), saved_flux[1]
    pipeline = mb.shard_pipeline(load_flux(folder, **unloaded), meshes(2), "all")
    for target in (folder, tmp_path / "other"):
        pipeline.save_pretrained(target)
        assert_same(embeddings(load_flux(target)), expected)
    assert sharded(pipeline) == ["text_encoder", "text_encoder_2"]
    pipeline.text_encoder_2._handle.encoder.sleep()  # so that it reads its files again
    assert_same(embeddings(pipeline), expected)


@pytest.mark.parametrize("options", [{"variant": "fp16"}, {"safe_serialization": False, "max_shard_size": "200KB"}])
def test_saving_writes_what_the_unsharded_pipeline_would(meshes, saved_flux, tmp_path, options):
    pipeline = load_flux(saved_flux[0])
    pipeline.load_lora_weights(FOR_CLIP)
    pipeline.fuse_lora(components=["text_encoder"])
    pipeline.unload_lora_weights()
    pipeline.save_pretrained(tmp_path / "before", **options)
    mb.shard_pipeline(pipeline, meshes(2), "all", quantize="q8_0").save_pretrained(tmp_path / "after", **options)
    before, after = contents(tmp_path / "before"), contents(tmp_path / "after")
    assert before.keys() == after.keys()
    assert all(before[file] == after[file] for file in before if file.name in ("config.json", "model_index.json"))
    for name in ("text_encoder", "text_encoder_2"):
        ours, theirs = (saved_tensors(tmp_path / when / name) for when in ("after", "before"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_saved_language_model_keeps_what_was_never_sharded(meshes, small, tmp_path):
    pipeline = build("QwenImage", small)
    model = pipeline.text_encoder
    model.generation_config.max_new_tokens = 7
    mb.shard_pipeline(pipeline, meshes(2)).save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path / "text_encoder")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert saved.generation_config.max_new_tokens == 7


def test_saving_an_encoder_from_another_file(meshes, saved_flux, tmp_path):
    folder, expected = shutil.copytree(saved_flux[0], tmp_path / "own"), saved_flux[1]
    other = {"text_encoder_2": save(tensors_of(seeded("t5", num_layers=1)), tmp_path / "t5.safetensors")}
    pipeline = mb.shard_pipeline(load_flux(folder), meshes(2), other)
    with pytest.warns(UserWarning, match="not as its sharded replacement"):
        pipeline.save_pretrained(folder)
    assert_same(embeddings(load_flux(folder)), expected)

    without_files = mb.shard_pipeline(diffusers.FluxPipeline(**load_flux(folder).components), meshes(2), other)
    before = contents(folder)
    with pytest.raises(mb.InputError, match="nothing was written"):
        without_files.save_pretrained(folder)
    with pytest.raises(mb.InputError, match="nothing was written"):
        without_files.save_pretrained(tmp_path / "new")
    assert contents(folder) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("own", ["loaded", "in its files", "unknown"])
@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("t5", {"d_model": 32}, "is 64 wide, but .* is 32"),
        ("clip-l", {}, "must be T5, but .* is CLIP"),
        ("qwen3", {}, "must be T5, but .* is Llama"),
        ("umt5", {"vocab_size": 2560}, "vocabulary of 320 tokens, but .* has 2,560"),
    ],
    ids=["width", "clip", "decoder", "vocabulary"],
)
def test_an_encoder_that_does_not_fit_is_refused_at_once(meshes, saved_flux, tmp_path, own, name, settings, message):
    seeded(name, **settings).save_pretrained(tmp_path)
    pipeline = load_flux(saved_flux[0], **({} if own == "loaded" else {"text_encoder_2": None}))
    if own == "unknown":
        pipeline = diffusers.FluxPipeline(**pipeline.components)
    for source in [tmp_path, mb.load(tmp_path, meshes(2))] if own == "loaded" else [tmp_path]:
        with pytest.raises(mb.InputError, match=f"text_encoder_2 of FluxPipeline .*{message}"):
            mb.shard_pipeline(pipeline, meshes(2), {"text_encoder": None, "text_encoder_2": source})
    assert not sharded(pipeline)


@pytest.mark.parametrize(
    ("family", "slot", "name", "settings", "message"),
    [
        ("StableDiffusionXL", "text_encoder_2", "clip-g", {"projection_dim": 8}, "projects to 24, but .* to 8"),
        ("Flux2Klein", "text_encoder", "qwen3", {}, "is read at layer 27, but .* has 3"),
        ("ZImage", "text_encoder", "gemma3", {}, "must be Llama, but .* is Gemma 3"),
    ],
    ids=["projection", "depth", "kind"],
)
def test_other_misfits_are_refused_at_once(meshes, small, tmp_path, family, slot, name, settings, message):
    seeded(name, **settings).save_pretrained(tmp_path)
    with pytest.raises(mb.InputError, match=message):
        mb.shard_pipeline(build(family, small), meshes(2), {slot: tmp_path})


@pytest.mark.parametrize("family", ["QwenImageEdit", "QwenImageEditPlus", "QwenImageEditInpaint"])
def test_a_pipeline_that_gives_its_encoder_images_is_refused_at_once(meshes, small, family):
    pipeline = getattr(diffusers, f"{family}Pipeline")(**build("QwenImage", small).components, processor=None)
    with pytest.raises(mb.InputError, match="is given an image with each prompt"):
        mb.shard_pipeline(pipeline, meshes(2))
    assert not sharded(pipeline)
