"""Files that other projects' own code wrote. See `peers.py` for how to point these tests at that code."""

import runpy
import subprocess
import sys

import gguf
import pytest
import torch
from comfy_layouts import note_tensor
from file_forms import prefixed, save
from peers import peer
from seeded_parts import (
    DENOISER_PREFIX,
    add_loras,
    assert_holds,
    flux_from_gguf,
    flux_latents,
    flux_pipeline,
    loaded_by_diffusers,
    opened,
    original_tensors,
    seeded_part,
    sharded_unet,
    unet_output,
)
from support import relative_error

import meta_backend as mb
from meta_backend.io.checkpoints.state_dict import open_state_dict
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.views import unrounded


def convert_with_sd_cpp(source, type_name):
    target = source.with_suffix(".gguf")
    command = [peer("SD_CLI"), "-M", "convert", "-m", source, "-o", target, "--type", type_name]
    subprocess.run(command, check=True, capture_output=True, timeout=120)
    return target


def convert_with_comfyui_gguf(source, monkeypatch):
    tools, target = peer("COMFYUI_GGUF") / "tools", source.with_suffix(".gguf")
    monkeypatch.chdir(source.parent)  # it leaves 5-D tensors in a file there

    def run(script, *arguments, **names):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(tools / script), names, "__main__")

    run("convert.py", "--src", source, "--dst", target)
    if not list(source.parent.glob("fix_5d_tensors_*")):
        return target
    fixed = source.with_name("fixed.gguf")
    # This script calls int on an array of one element, which NumPy no longer allows.
    run("fix_5d_tensors.py", "--src", target, "--dst", fixed, int=lambda array: array.item())
    return fixed


def values_in(path, originals):
    """As the gguf package decodes the file, in the shapes that the converter was given."""
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(
            originals[tensor.name].shape
        )
        for tensor in gguf.GGUFReader(path).tensors
    }


def decoded_by_diffusers(path, family, originals, monkeypatch):
    """diffusers cannot load most of these GGUFs, so it gets their values. It finds a UNet only under the prefix."""
    prefix = DENOISER_PREFIX if family in ("sd15", "sdxl") else ""
    values = save(prefixed(values_in(path, originals), prefix), path.with_name("values.safetensors"))
    return loaded_by_diffusers(family, values, path.parent, monkeypatch)


@pytest.mark.parametrize(
    "family", ["sd15", "sdxl", "sd3", "flux", "klein", "z-image", "qwen-image", "wan", "sd-vae", "wan-vae"]
)
def test_stable_diffusion_cpp(family, meshes, tmp_path, monkeypatch):
    originals = original_tensors(family)
    path = convert_with_sd_cpp(save(originals, tmp_path / "model.safetensors"), "q4_0")
    expected = decoded_by_diffusers(path, family, originals, monkeypatch)
    assert_holds(opened(path, family), expected.state_dict())
    if family == "sd15":
        assert relative_error(unet_output(sharded_unet(path, family, meshes(2))), unet_output(expected)) < 1e-5


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "klein", "z-image", "wan"])
def test_comfyui_gguf(family, tmp_path, monkeypatch):
    originals = original_tensors(family)
    path = convert_with_comfyui_gguf(save(originals, tmp_path / "model.safetensors"), monkeypatch)
    assert_holds(opened(path, family), decoded_by_diffusers(path, family, originals, monkeypatch).state_dict())


@pytest.mark.parametrize("type_name", ["q4_K", "f16"])
def test_flux_equals_diffusers_on_the_same_gguf(type_name, meshes, tmp_path, monkeypatch):
    """ComfyUI-GGUF's converter writes only floats, and leaves the blocks to a patched llama.cpp."""
    wide = {"num_attention_heads": 8, "num_layers": 1, "num_single_layers": 1}
    source = save(original_tensors("flux", **wide), tmp_path / "model.safetensors")
    if type_name == "f16":
        path = convert_with_comfyui_gguf(source, monkeypatch)
    else:
        path = convert_with_sd_cpp(source, type_name)
    theirs = flux_from_gguf(path, monkeypatch, wide)
    ours = mb.shard_pipeline(flux_pipeline(seeded_part("flux")), meshes(2), (), denoiser=path, precision="exact")
    plain = flux_latents(theirs)
    assert relative_error(flux_latents(ours), plain) < 1e-5
    for pipeline in (ours, theirs):
        add_loras(pipeline, "flux", **wide)
    adapted = flux_latents(theirs)
    assert relative_error(flux_latents(ours), adapted) < 1e-5
    assert relative_error(adapted, plain) > 0.05


@pytest.mark.parametrize(
    ("layout", "options", "note"),
    [
        ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
        (
            "TensorWiseINT8Layout",
            {"per_channel": True, "convrot": True},
            {"format": "int8_tensorwise", "convrot": True},
        ),
        ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    ],
)
def test_comfy_kitchen(layout, options, note, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(peer("COMFY_KITCHEN"))
    import comfy_kitchen.tensor

    kind = getattr(comfy_kitchen.tensor, layout)
    codes, parameters = kind.quantize(torch.randn(208, 768, generator=torch.Generator().manual_seed(0)), **options)
    tensors = {f"layer.weight{suffix}": x for suffix, x in kind.state_dict_tensors(codes, parameters).items()}
    path = save(tensors | {"layer.comfy_quant": note_tensor(note)}, tmp_path / "layer")
    weight = unrounded(open_state_dict(path).require("layer.weight", (208, 768)))
    assert relative_error(read_floats(weight), kind.dequantize(codes, parameters).numpy()) < 1e-6
