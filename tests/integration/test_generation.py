"""Pictures from a pipeline's files on a mesh, against diffusers itself."""

import functools
import io
import json
import shutil
import warnings

import diffusers
import numpy as np
import pytest
import seeded_pipelines
import torch
from file_forms import as_open_clip, prefixed, save, tensors_of
from PIL import Image
from safetensors.torch import save_file
from seeded_models import seeded
from seeded_pipelines import FAMILIES, PROMPT, denoiser_of, lively, lora_for

import meta_backend as mb
from meta_backend.integrations.generation import ImageGenerator
from meta_backend.integrations.image_request import ImageRequest, Lora
from meta_backend.integrations.pipeline_call import PipelineCall
from meta_backend.integrations.pipeline_files import PipelineFiles
from meta_backend.io.outputs.png_file import png_bytes, settings_of, with_settings

SMALL = {"width": 32, "height": 32, "steps": 2}
SMALL_CALL = {"width": 32, "height": 32, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(family):
        path = tmp_path_factory.mktemp("pipeline") / family
        seeded_pipelines.pipeline(family).save_pretrained(path)
        return path

    return saved


@pytest.fixture(scope="module")
def files(folder):
    return functools.cache(lambda family: PipelineFiles(folder(family)))


@pytest.fixture(scope="module")
def generator(files, meshes):
    return functools.cache(lambda family: ImageGenerator(files(family), meshes(2), precision="exact"))


def reference(pipe, seed, **arguments):
    return pipe(**arguments, generator=torch.Generator().manual_seed(seed), output_type="pil")[0][0]


def assert_same(found, expected):
    """Rounding to bytes may fall either way for a few values."""
    difference = np.abs(np.asarray(found, int) - np.asarray(expected, int))
    assert np.asarray(expected).std() > 5
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def noise_image(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_each_picture_is_diffusers_own_for_its_seed(generator):
    steps = []
    request = ImageRequest(PROMPT, "dusk", guidance=3, seed=7, count=2, **SMALL)
    pictures = generator("SD").generate(request, lambda done, total: steps.append((done, total)))
    pipe = seeded_pipelines.pipeline("SD")
    for seed, picture in enumerate(pictures, 7):
        assert_same(
            picture, reference(pipe, seed, prompt=PROMPT, negative_prompt="dusk", guidance_scale=3, **SMALL_CALL)
        )
    assert steps == [(0, 4), (1, 4), (2, 4), (2, 4), (3, 4), (4, 4)]


def test_a_png_has_all_that_makes_it_again(generator, folder):
    second = generator("SD").generate(ImageRequest("a föx", count=2, steps=2))[1]
    data = png_bytes(second)
    settings = settings_of(Image.open(io.BytesIO(data)))
    assert (settings["version"], settings["model"], settings["guidance"]) == (1, "SD", 7.5)
    assert str(folder("SD").parent).encode() not in data
    names = ("prompt", "negative_prompt", "width", "height", "steps", "guidance", "seed")
    (again,) = generator("SD").generate(ImageRequest(**{name: settings[name] for name in names}))
    assert png_bytes(again) == data


def test_a_caller_stops_the_work_at_a_step(generator):
    seen = []

    def stop(done, total):
        seen.append(done)
        if done == 1:
            raise TimeoutError

    request = ImageRequest(PROMPT, seed=0, **SMALL)
    with pytest.raises(TimeoutError):
        generator("SD").generate(request, stop)
    assert seen == [0, 1]
    expected = reference(seeded_pipelines.pipeline("SD"), 0, prompt=PROMPT, **SMALL_CALL)
    assert_same(generator("SD").generate(request)[0], expected)


def test_an_image_is_turned_upright_and_fitted_to_the_size(generator):
    start, exif = noise_image(32, 32), Image.Exif()
    exif[0x0112] = 6  # as a camera that is held upright writes
    wide = Image.new("RGB", (48, 32))
    wide.paste(start, (8, 0))
    data = encoded(wide.transpose(Image.Transpose.ROTATE_90), exif=exif)
    request = ImageRequest(PROMPT, width=32, height=32, steps=4, seed=1, image=data, strength=0.5)
    steps = []
    (picture,) = generator("SD").generate(request, lambda done, total: steps.append(total))
    pipe = diffusers.StableDiffusionImg2ImgPipeline(
        **seeded_pipelines.pipeline("SD").components, requires_safety_checker=False
    )
    assert_same(picture, reference(pipe, 1, prompt=PROMPT, image=start, strength=0.5, num_inference_steps=4))
    assert set(steps) == {2}


def test_a_video_is_an_animated_png():
    pipe = seeded_pipelines.pipeline("Wan")
    request = ImageRequest(PROMPT, width=16, height=16, steps=1, frames=5, guidance=1)
    video = with_settings(PipelineCall(pipe, "transformer", request).run(0, lambda done, total: None), {"frames": 5})
    call = {"width": 16, "height": 16, "num_inference_steps": 1, "num_frames": 5, "guidance_scale": 1}
    expected = reference(pipe, 0, prompt=PROMPT, **call)
    saved = Image.open(io.BytesIO(png_bytes(video)))
    assert (saved.n_frames, settings_of(saved)["frames"]) == (5, 5)
    for index, frame in enumerate(expected):
        saved.seek(index)
        assert_same(saved, frame)


def test_files_take_their_places_and_loras_their_scales(folder, meshes, tmp_path):
    pipe = seeded_pipelines.pipeline("FLUX.1")
    torch.manual_seed(1)
    for name in ("transformer", "vae", "text_encoder_2"):
        lively(getattr(pipe, name)).save_pretrained(tmp_path / name)
    loras = [Lora(tmp_path / "ink.safetensors", 0.5), Lora(tmp_path / "oil.safetensors", -1)]
    for seed, lora in enumerate(loras):
        save_file(lora_for(pipe.transformer, "transformer", seed), lora.source)
    for lora in loras:
        pipe.load_lora_weights(lora.source, adapter_name=lora.source.stem)
    pipe.set_adapters(["ink", "oil"], [0.5, -1])
    denoiser = tmp_path / "transformer" / "diffusion_pytorch_model.safetensors"

    files = PipelineFiles(folder("FLUX.1"), denoiser, [tmp_path / "text_encoder_2"], tmp_path / "vae", loras)
    request = ImageRequest(PROMPT, "dusk", guidance=2, seed=0, **SMALL)
    (picture,) = ImageGenerator(files, meshes(2), "tensor", precision="exact").generate(request)
    assert_same(picture, reference(pipe, 0, prompt=PROMPT, negative_prompt="dusk", true_cfg_scale=2, **SMALL_CALL))
    assert settings_of(picture)["loras"][0] == {"file": "ink.safetensors", "scale": 0.5}


@pytest.mark.filterwarnings("ignore:.*has no settings")
def test_the_encoders_of_an_all_in_one_file_find_their_places(folder, meshes, tmp_path):
    pipe = seeded_pipelines.pipeline("SDXL")
    # A file with no config is taken for OpenAI's CLIP, which these then are.
    like_openai = {"num_attention_heads": 1, "hidden_act": "quick_gelu", "eos_token_id": 2}
    pipe.text_encoder, pipe.text_encoder_2 = seeded("clip-l", **like_openai), seeded("clip-g", **like_openai)
    first = prefixed(tensors_of(lively(pipe.text_encoder)), "conditioner.embedders.0.transformer.")
    second = prefixed(as_open_clip(tensors_of(lively(pipe.text_encoder_2))), "conditioner.embedders.1.model.")
    save(first | second, tmp_path / "all.safetensors")
    files = PipelineFiles(folder("SDXL"), text_encoders=[tmp_path / "all.safetensors"])
    sharded = ImageGenerator(files, meshes(2), precision="exact")._pipeline
    for found, expected in zip(sharded.encode_prompt(PROMPT), pipe.encode_prompt(PROMPT), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def shapes(nest):
    if isinstance(nest, dict):
        return {key: shapes(value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [shapes(each) for each in nest]
    return (nest.shape, nest.dtype) if torch.is_tensor(nest) else nest


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dry_run_finds_the_calls_that_diffusers_makes(files, family):
    pipe, calls = seeded_pipelines.pipeline(family), []
    denoiser_of(pipe).register_forward_pre_hook(lambda _, *call: calls.append(shapes(call)), with_kwargs=True)
    if family == "DDPM":
        request, call = ImageRequest(steps=1), {}
    else:
        frames = 5 if family == "Wan" else None
        request, call = (
            ImageRequest(PROMPT, width=48, height=32, steps=1, frames=frames),
            {"prompt": PROMPT, "width": 48, "height": 32},
        )
        call |= {"Wan": {"num_frames": 5}, "Qwen-Image": {"negative_prompt": " "}}.get(family, {})
    made = reference(pipe, 0, num_inference_steps=1, **call)
    run = files(family).dry_run(request)
    assert [shapes(each) for each in run.step] == calls
    frames = made if isinstance(made, list) else [made]
    assert (run.width, run.height, run.frames) == (*frames[0].size, len(frames))


@pytest.mark.parametrize("family", ["SD", "SDXL", "SD3", "FLUX.1", "FLUX.2", "Z-Image", "Qwen-Image"])
def test_an_image_gives_the_size(files, family):
    checked = files(family).check(ImageRequest(PROMPT, image=encoded(noise_image(96, 64), "JPEG")))
    assert (checked.width, checked.height) == (96, 64)
    assert files(family).check(checked) == checked


@pytest.mark.parametrize(
    ("family", "options", "calls", "distilled"),
    [
        ("FLUX.1", {"guidance": 5}, 1, 5),
        ("FLUX.1", {"guidance": 5, "negative_prompt": "dusk"}, 2, 3.5),
        ("Qwen-Image", {}, 2, None),
        ("Qwen-Image", {"guidance": 1}, 1, None),
    ],
)
def test_guidance_goes_to_the_argument_that_has_an_effect(files, family, options, calls, distilled):
    step = files(family).dry_run(files(family).check(ImageRequest(PROMPT, **options, **SMALL))).step
    assert len(step) == calls
    assert step[0].kwargs["guidance"] == distilled


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("DDPM", {}, "DDPMPipeline takes no prompt"),
        ("DDPM", {"prompt": None, "guidance": 3}, "takes no guidance"),
        ("DDPM", {"prompt": None, "width": 32, "height": 32}, "makes only 16x16"),
        ("DDPM", {"prompt": None, "image": b""}, "cannot start from an image"),
        ("SD", {"prompt": None}, "needs a prompt"),
        ("SD", {"width": 36, "height": 30}, "multiples of 8; give a size such as 32x32"),
        ("SD", {"negative_prompt": "dusk", "guidance": 1}, "negative prompt has no effect"),
        ("SD", {"guidance": 0.5}, "guidance of 0.5 has no effect"),
        ("SD", {"frames": 5}, "takes no frames"),
        ("SD", {"image": b"GIF89a"}, "not a PNG, JPEG or WebP"),
        ("SD", {"image": encoded(noise_image(32, 32))[:200]}, "image cannot be used"),
        ("SD", {"image": encoded(noise_image(33, 32))}, "the image is 33x32"),
        ("SD", {"image": encoded(noise_image(32, 32)), "strength": 0.1, "steps": 4}, "none of the 4 steps"),
        ("SD", {"strength": 0.5}, "needs an image"),
        ("SD", {"steps": 0}, "steps is 0"),
        ("SD", {"seed": 2**63 - 1, "count": 2}, "seed is"),
        ("SD", {"guidance": float("nan")}, "guidance is nan"),
        ("SD", {"width": 32}, "both width and height"),
        ("SD", {"prompt": "\udcff"}, "not valid Unicode"),
        ("SD3", {"width": 100, "height": 32}, "at most 96 pixels"),
        ("Z-Image", {"width": 32, "height": 132}, "at most 128 pixels"),
        ("Wan", {"width": 528, "height": 32}, "at most 512 pixels"),
        ("FLUX.1", {"width": 34, "height": 32}, "multiples of 4"),
        ("FLUX.1", {"negative_prompt": "dusk"}, "negative prompt has no effect"),
        ("FLUX.2", {"negative_prompt": "dusk"}, "takes no negative prompt"),
        ("FLUX.2", {"image": encoded(noise_image(64, 64)), "strength": 0.5}, "takes no strength"),
        ("Wan", {"frames": 6}, "5 frames instead of 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(files, family, options, message):
    with pytest.raises(mb.InputError, match=message):
        files(family).check(ImageRequest(**{"prompt": PROMPT} | options))


def test_a_distilled_pipeline_has_no_guidance(folder, tmp_path):
    edit_json(shutil.copytree(folder("FLUX.2"), tmp_path / "klein") / "model_index.json", is_distilled=True)
    files = PipelineFiles(tmp_path / "klein")
    assert files.defaults.guidance is None
    assert files.check(files.check(ImageRequest(PROMPT))).guidance is None
    with pytest.raises(mb.InputError, match="guidance of 4 has no effect"):
        files.check(ImageRequest(PROMPT, guidance=4))


@pytest.mark.parametrize(("family", "kept"), [("SD", 77), ("Z-Image", 512), ("Qwen-Image", 546)])
def test_a_prompt_that_is_cut_gives_a_warning(files, family, kept):
    long = "dusk " * 400 + PROMPT * 30
    with pytest.warns(UserWarning, match=f"the negative prompt has .* text_encoder reads the first {kept}$"):
        files(family).check(ImageRequest(PROMPT, long, **SMALL))
    with warnings.catch_warnings(action="error", category=UserWarning):
        files(family).check(ImageRequest(PROMPT, "dusk", **SMALL))


def test_files_of_another_model_are_refused(folder, tmp_path):
    flux, sd = folder("FLUX.1"), folder("SD")
    with pytest.raises(mb.MetaBackendError, match=r"SD/unet"):
        PipelineFiles(flux, denoiser=sd / "unet" / "diffusion_pytorch_model.safetensors")
    with pytest.raises(mb.InputError, match=r"must be CLIP, but .* is T5"):
        PipelineFiles(sd, text_encoders=[flux / "text_encoder_2"])
    with pytest.raises(mb.InputError, match="fits text_encoder and text_encoder_2; say which"):
        PipelineFiles(folder("SD3"), text_encoders=[folder("SD3") / "text_encoder"])
    with pytest.raises(mb.InputError, match="has no text_encoder_2"):
        PipelineFiles(sd, text_encoders={"text_encoder_2": sd / "text_encoder"})
    with pytest.raises(mb.InputError, match="are for text_encoder; give only one"):
        PipelineFiles(sd, text_encoders=[sd / "text_encoder", flux / "text_encoder"])
    with pytest.raises(mb.InputError, match="has no VAE"):
        PipelineFiles(folder("DDPM"), vae=sd / "vae")
    seeded("t5", d_model=96).save_pretrained(tmp_path / "wide")
    with pytest.raises(mb.InputError, match=r"is 64 wide, but .* is 96"):
        PipelineFiles(flux, text_encoders=[tmp_path / "wide"])


def test_a_lora_for_another_model_is_refused(folder, tmp_path):
    path = tmp_path / "lora.safetensors"
    save_file(lora_for(seeded_pipelines.pipeline("SD").unet, "unet"), path)
    for family, message in [
        ("SDXL", "does not fit|which the model lacks"),
        ("FLUX.1", "not a LoRA for"),
        ("DDPM", "takes no LoRA"),
    ]:
        with pytest.raises(mb.InputError, match=message):
            PipelineFiles(folder(family), loras=[Lora(path)])
    with pytest.raises(mb.InputError, match="not a LoRA for"):
        PipelineFiles(folder("SD"), loras=[Lora(folder("SD") / "vae" / "diffusion_pytorch_model.safetensors")])


def test_a_lora_of_kohyas_is_checked_too(folder, tmp_path):
    layer = "lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn2_to_k"
    tensors = {"lora_down.weight": torch.ones(4, 64), "lora_up.weight": torch.ones(64, 4), "alpha": torch.tensor(2.0)}
    save_file(prefixed(tensors, f"{layer}."), tmp_path / "lora.safetensors")
    PipelineFiles(folder("SD"), loras=[Lora(tmp_path / "lora.safetensors")])
    with pytest.raises(mb.InputError, match=r"\(4, 64\) does not fit the layer's \(64, 128\)"):
        PipelineFiles(folder("SDXL"), loras=[Lora(tmp_path / "lora.safetensors")])


@pytest.mark.parametrize(
    "entry",
    [{"_class_name": ["own", "Own"]}, {"unet": ["own", "Own"]}, {"scheduler": ["own", "Own"]}],
    ids=lambda entry: next(iter(entry)),
)
def test_code_in_the_folder_is_never_run(folder, tmp_path, entry):
    copy = shutil.copytree(folder("DDPM"), tmp_path / "pipeline")
    for place in (copy, copy / "unet", copy / "scheduler"):
        (place / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(copy / "model_index.json", **entry)
    with pytest.raises(mb.ModelFileError, match="never run"):
        PipelineFiles(copy)
    assert not (tmp_path / "ran").exists()


def test_a_safety_checker_is_left_out_with_a_warning_and_other_parts_are_refused(folder, meshes, tmp_path):
    copy = shutil.copytree(folder("SD"), tmp_path / "pipeline")
    edit_json(copy / "model_index.json", safety_checker=["stable_diffusion", "StableDiffusionSafetyChecker"])
    with pytest.warns(UserWarning, match="safety checker .* is not run"):
        ImageGenerator(PipelineFiles(copy), meshes(1))
    edit_json(copy / "model_index.json", controlnet=["diffusers", "ControlNetModel"])
    with pytest.raises(mb.ModelFileError, match="needs its controlnet"):
        PipelineFiles(copy)
