"""Whole pipelines on a mesh, against diffusers itself."""

import copy
import functools
import pickle
import warnings
from collections import Counter
from pathlib import Path

import diffusers
import numpy as np
import PIL.Image
import psutil
import pytest
import torch
from huggingface_hub import hf_hub_download
from seeded_pipelines import FAMILIES, denoiser_of, lively, picture, pipeline
from support import relative_error

import meta_backend as mb
from meta_backend.backends.kinds import kind_of
from meta_backend.runtime.device_runtime import Runtime
from meta_backend.sharding.hardware import assumed
from meta_backend.sharding.layout import Layout
from meta_backend.sharding.search.auto import fastest_layout

pytestmark = pytest.mark.filterwarnings("error:the devices lack")
IMAGE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
MASK = PIL.Image.fromarray(np.tri(32, dtype=np.uint8) * 255)


@functools.cache
def expected(family):
    return picture(pipeline(family), family)


def shard(pipe, mesh, encoders=(), **options):
    return mb.shard_pipeline(pipe, mesh, encoders, **{"denoiser": True, "vae": True} | options)


def assert_close(found, wanted):
    assert found.shape == wanted.shape
    assert wanted.std() > 0.02
    assert relative_error(found, wanted) < 1e-4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(family):
        pipeline(family).save_pretrained(path := tmp_path_factory.mktemp("pipeline"))
        return path

    return folder


def load(folder, **parts):
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder, **parts)
    pipe.set_progress_bar_config(disable=True)
    return pipe


# `auto` would leave parts of this size on one device.
@pytest.mark.parametrize(("devices", "policy"), [(1, "auto"), (2, "tensor"), (3, "sequence")])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_diffusers(meshes, family, devices, policy):
    pipe = pipeline(family)
    has_vae = family != "DDPM"
    policies = {"denoiser": policy} | ({"vae": "rows"} if has_vae else {})
    shard(pipe, meshes(devices), "all" if devices == 2 else (), policies=policies)
    assert_close(picture(pipe, family), expected(family))
    parts = {name: part for name, part in mb.sharded_parts(pipe).items() if not name.startswith("text_encoder")}
    assert len(parts) == 1 + has_vae
    for part in parts.values():
        plan = str(part.explain())
        assert "Left in PyTorch" not in plan
        assert ("Nothing moves" in plan) == (devices == 1)


@pytest.mark.parametrize("devices", [1, 2, 3])
def test_a_real_ddpm_makes_diffusers_pictures(meshes, ddpm_pictures, devices):
    folder, wanted = ddpm_pictures
    pipe = shard(load(folder, unet=None), meshes(devices))
    found = picture(pipe, "DDPM", num_inference_steps=4)
    assert -10 * np.log10(np.mean((found - wanted) ** 2)) > 50


@pytest.fixture(scope="module")
def ddpm_pictures():
    files = ("model_index.json", "config.json", "scheduler_config.json", "diffusion_pytorch_model.safetensors")
    (folder,) = {Path(hf_hub_download("google/ddpm-cifar10-32", file)).parent for file in files}
    return folder, picture(load(folder), "DDPM", num_inference_steps=4)


@pytest.mark.parametrize("family", ["SD", "FLUX.1"])
def test_image_to_image_inpainting_several_images_and_callbacks(meshes, family):
    def dim_the_prompt(pipe, step, timestep, tensors):
        tensors["prompt_embeds"].mul_(0.5)  # in place, which the devices must notice
        return tensors | {"latents": tensors["latents"] + 0.1}

    def pictures(pipe):
        edit = {"image": IMAGE, "strength": 1.0}
        callback = {"callback_on_step_end": dim_the_prompt}
        callback["callback_on_step_end_tensor_inputs"] = ["latents", "prompt_embeds"]
        return [
            picture(diffusers.AutoPipelineForImage2Image.from_pipe(pipe), family, **edit | {"strength": 0.5}),
            picture(diffusers.AutoPipelineForInpainting.from_pipe(pipe), family, **edit, mask_image=MASK),
            picture(pipe, family, num_images_per_prompt=2),
            picture(pipe, family, **callback),
        ]

    ours = shard(pipeline(family), meshes(2), policies={"denoiser": "tensor", "vae": "rows"})
    for pair in zip(pictures(ours), pictures(pipeline(family)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("family", ["SD", "FLUX.1"])
def test_controlnet_residuals(meshes, family):
    pipe = pipeline(family)
    if family == "SD":
        controlnet = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(8, 8))
        kind, control = diffusers.StableDiffusionControlNetPipeline, {"image": IMAGE}
    else:
        controlnet = diffusers.FluxControlNetModel.from_transformer(pipe.transformer, 1, 1, 16, 4)
        kind, control = diffusers.FluxControlNetPipeline, {"control_image": IMAGE}
    pipe = kind.from_pipe(pipe, controlnet=lively(controlnet))
    wanted = picture(pipe, family, **control)
    assert relative_error(wanted, expected(family)) > 1e-2
    assert_close(picture(shard(pipe, meshes(2), policy="tensor", vae=False), family, **control), wanted)


@pytest.mark.parametrize("family", ["Z-Image", "Qwen-Image"])
def test_other_prompts_and_sizes_after_the_first(meshes, family):
    """These keep tables of positions from one call to the next."""
    ours, theirs = shard(pipeline(family), meshes(1), vae=False), pipeline(family)
    for changes in ({}, {"prompt": "the old lighthouse " * 4, "width": 48}):
        assert_close(picture(ours, family, **changes), picture(theirs, family, **changes))


@pytest.mark.parametrize("family", ["SD", "FLUX.2"])
def test_parts_that_were_loaded_as_none_come_from_files_and_go_back_to_none(meshes, saved, family):
    name = "unet" if family == "SD" else "transformer"
    pipe = shard(load(saved(family), **{name: None, "vae": None}), meshes(2), denoiser=saved(family) / name)
    assert isinstance(denoiser_of(pipe), diffusers.ModelMixin)
    assert_close(picture(pipe, family), expected(family))
    assert (denoiser_of(mb.unshard_pipeline(pipe)), pipe.vae, mb.sharded_parts(pipe)) == (None, None, {})


def test_a_pipeline_is_given_its_own_parts_back(meshes):
    pipe = pipeline("FLUX.1")
    transformer, weight = pipe.transformer, pipe.transformer.proj_out.weight.data_ptr()
    shard(pipe, meshes(2), "all")
    assert list(mb.sharded_parts(pipe)) == ["text_encoder", "text_encoder_2", "vae", "transformer"]
    with pytest.raises(mb.InputError, match="transformer is sharded already"):
        shard(pipe, meshes(2))
    with pytest.raises(mb.InputError, match="transformer has not run yet"):
        mb.sharded_parts(pipe)["transformer"].explain()

    mb.unshard_pipeline(pipe)
    assert not mb.sharded_parts(pipe)
    assert pipe.transformer is transformer and transformer.proj_out.weight.data_ptr() == weight
    np.testing.assert_array_equal(picture(pipe, "FLUX.1"), expected("FLUX.1"))


def test_copying_saving_offloading_and_changing_type(meshes, saved, tmp_path):
    pipe = shard(load(saved("FLUX.1"), transformer=None), meshes(2))
    assert_close(picture(copy.deepcopy(pipe), "FLUX.1"), expected("FLUX.1"))
    with pytest.raises(mb.InputError, match="is sharded, so it cannot be pickled"):
        pickle.dumps(pipe)
    pipe.save_pretrained(tmp_path)
    for name in ("transformer", "vae"):
        states = (getattr(each, name).state_dict() for each in (load(tmp_path), pipeline("FLUX.1")))
        torch.testing.assert_close(*states, rtol=0, atol=0)

    again = shard(load(tmp_path, transformer=None), meshes(2))
    again.save_pretrained(tmp_path)  # over the file that the devices have yet to read
    again.enable_model_cpu_offload(device="cpu")
    assert_close(picture(again, "FLUX.1"), expected("FLUX.1"))
    halved = picture(again.to(torch.bfloat16), "FLUX.1", generator=None, latents=torch.ones(1, 64, 16).bfloat16())
    assert 1e-4 < relative_error(halved, picture(load(tmp_path), "FLUX.1", latents=torch.ones(1, 64, 16))) < 3e-2


def test_moving_a_part_loads_nothing_again(meshes):
    """Offloading moves it for each picture. Wan's denoiser has buffers, which a move replaces."""
    transformer = shard(pipeline("Wan"), meshes(1), vae=False).transformer
    runner = transformer.forward.runner()
    assert transformer.to(torch.float64).to(torch.float32).forward.runner() is runner


def test_changes_to_a_sharded_part_are_followed_or_refused(meshes):
    ours, theirs = shard(pipeline("SD"), meshes(2)), pipeline("SD")
    picture(ours, "SD")
    for pipe in (ours, theirs):
        pipe.unet.conv_out.weight.data *= 2
        pipe.unet.conv_out.bias.data[1:] = 0.5
        pipe.vae.enable_slicing()
    wanted = picture(theirs, "SD")
    assert relative_error(wanted, expected("SD")) > 1e-2
    assert_close(picture(ours, "SD"), wanted)

    flux = shard(pipeline("FLUX.1"), meshes(2))
    flux.transformer.enable_cache(diffusers.FasterCacheConfig(current_timestep_callback=lambda: 0))
    with pytest.raises(mb.InputError, match=r"hook .*cannot be carried out"):
        picture(flux, "FLUX.1")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"denoiser": 3}, mb.InputError, "denoiser is 3"),
        ({"vae": "nowhere.safetensors"}, mb.ModelFileError, "nowhere"),
        ({"policies": {"unet": "tensor"}}, mb.InputError, "among the parts to shard"),
        ({"policies": {"vae": {"no.such.*": mb.MIRRORED}}}, mb.PolicyError, "no.such"),
    ],
)
def test_a_refusal_leaves_the_pipeline_as_it_was(meshes, options, error, message):
    pipe = pipeline("FLUX.1")
    with pytest.raises(error, match=message):
        shard(pipe, meshes(2), **options)
    assert not mb.sharded_parts(pipe)
    assert all(type(each) is torch.nn.Parameter for each in pipe.transformer.parameters())


def megabytes(module):
    return sum(each.nbytes for each in module.parameters()) / 1e6


def test_too_little_memory_is_refused_at_once():
    pipe = pipeline("SD")
    mesh = mb.Mesh("2xcpu", executor="inline", memory=f"{megabytes(pipe.unet) * 0.4:.2f}MB")
    with mesh, pytest.raises(mb.DeviceError, match=r"unet does not fit: its weights are [\d.]+ MB"):
        shard(pipe, mesh)


def test_parts_that_do_not_fit_together_take_turns():
    pipe = pipeline("FLUX.1")
    sizes = [megabytes(part) for part in (pipe.text_encoder, pipe.text_encoder_2, pipe.transformer, pipe.vae.decoder)]
    budget, held = 1.75, []
    assert sum(sizes) > budget

    def note(*arguments):
        held.append(sum(weights[0] for weights in mesh._dispatcher.call(mesh._dispatcher.executor).held.values()))
        return {}

    with mb.Mesh("cpu", executor="inline", memory=f"{budget}MB") as mesh, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        shard(pipe, mesh, "all")
        for _ in range(2):
            assert_close(picture(pipe, "FLUX.1", callback_on_step_end=note), expected("FLUX.1"))
            note()
    assert max(held) < budget * 1e6


@pytest.mark.parametrize(("family", "devices"), [("SD", 1), ("SD", 2), ("Wan", 1)])
@torch.no_grad()
def test_a_vae_that_does_not_fit_runs_in_exact_bands(family, devices):
    pipe = pipeline(family)
    latents = torch.randn(1, 4, *((48, 40) if family == "SD" else (1, 16, 12)))
    wanted = pipe.vae.decode(latents).sample.numpy()
    with mb.Mesh(f"{devices}xcpu", executor="inline", memory=f"{0.6 + 1.8 / devices}MB") as mesh:
        shard(pipe, mesh, denoiser=False, policy="rows")
        with pytest.warns(UserWarning, match=r"runs in \d+ bands"):
            assert_close(pipe.vae.decode(latents).sample.numpy(), wanted)
        assert max(each.memory_bytes for each in mesh._usage()) < (0.6 + 1.8 / devices) * 1e6


@pytest.mark.parametrize(("family", "sides"), [("SD", (48, 48)), ("Qwen-Image", (1, 24, 12))])
@torch.no_grad()
def test_a_vaes_memory_falls_with_the_number_of_devices(meshes, family, sides):
    latents, peaks = torch.randn(1, 4, *sides), []
    for devices in (1, 2, 3):
        vae = shard(pipeline(family), meshes(devices), denoiser=False, policy="rows").vae
        vae.decode(latents)
        plan = vae.decoder.forward.runner().last.compiled(0).plan
        peaks.append(max(program.peak_activation_bytes() for program in plan.programs) * devices)
    assert max(peaks) < 1.15 * peaks[0]


def test_a_device_that_dies_costs_one_step(ray_meshes):
    mesh, steps = ray_meshes(2), []

    def kill_after_the_first(pipe, step, timestep, tensors):
        steps.append(step)
        if step == 0:
            psutil.Process(mesh._pids()[1]).kill()
        return {}

    pipe = shard(pipeline("FLUX.1"), mesh, policy="tensor", vae=False)
    with pytest.warns(UserWarning, match="starting the devices again"):
        assert_close(picture(pipe, "FLUX.1", callback_on_step_end=kill_after_the_first), expected("FLUX.1"))
    assert steps == [0, 1]


def test_a_prompt_is_sent_and_worked_on_once_for_each_branch_of_guidance(meshes, monkeypatch):
    requests, run = [], Runtime.run

    def noting(runtime, request, *others):
        requests.append((request.is_prelude, "encoder_hidden_states" in request.inputs))
        return run(runtime, request, *others)

    pipe = shard(pipeline("Wan"), meshes(1), vae=False)
    monkeypatch.setattr(Runtime, "run", noting)
    picture(pipe, "Wan", num_inference_steps=3, output_type="latent")
    assert Counter(requests) == {(True, True): 2, (False, False): 6}


def test_auto_weighs_a_device_for_each_branch_of_guidance(meshes):
    pipe = shard(pipeline("SDXL"), meshes(1), vae=False)
    picture(pipe, "SDXL", output_type="latent")
    model = pipe.unet.forward.runner().model
    hardware = assumed(["cpu", "cpu"], [kind_of("cpu")] * 2, [0, 1])
    choice = fastest_layout(Layout.of("auto", model.types, (), 2), model.typical, hardware, [], None)
    predicted = {each.name: each.prediction for each in choice.candidates}
    # The branches exchange nothing, and each takes half the work.
    assert predicted["batch"].seconds < min(predicted[name].seconds for name in ("tensor", "rows", "sequence"))
    assert predicted["batch"].compute < 0.6 * predicted["device 0 alone"].compute
