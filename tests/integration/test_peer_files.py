"""Files that other projects' own code wrote. See `peers.py` for how to point these tests at that code."""

import runpy
import subprocess
import sys

import diffusers
import gguf
import pytest
import torch
from comfy_layouts import note_tensor
from file_forms import save
from peers import peer
from seeded_parts import (
    DENOISER_PREFIX,
    PARTS,
    assert_holds,
    loaded_by_diffusers,
    opened,
    original_tensors,
    sample_inputs,
    seeded_part,
)
from support import relative_error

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

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(tools / script), run_name="__main__")

    run("convert.py", "--src", source, "--dst", target)
    if not list(source.parent.glob("fix_5d_tensors_*")):
        return target
    run("fix_5d_tensors.py", "--src", target, "--dst", fixed := source.with_name("fixed.gguf"))
    return fixed


def values_in(path, originals):
    """As the gguf package decodes the file, in the shapes that the converter was given."""
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(
            originals[tensor.name].shape
        )
        for tensor in gguf.GGUFReader(path).tensors
    }


def assert_as_diffusers_reads_it(path, family, originals, monkeypatch):
    values = save(values_in(path, originals), path.with_name("values.safetensors"))
    assert_holds(opened(path, family), loaded_by_diffusers(family, values, path.parent, monkeypatch).state_dict())


@pytest.mark.parametrize(
    "family", ["sd15", "sdxl", "sd3", "flux", "klein", "z-image", "qwen-image", "wan", "sd-vae", "wan-vae"]
)
def test_stable_diffusion_cpp(family, tmp_path, monkeypatch):
    originals = original_tensors(family, DENOISER_PREFIX if family in ("sd15", "sdxl") else "")
    path = convert_with_sd_cpp(save(originals, tmp_path / "model.safetensors"), "q4_0")
    assert_as_diffusers_reads_it(path, family, originals, monkeypatch)


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux", "klein", "z-image", "wan"])
def test_comfyui_gguf(family, tmp_path, monkeypatch):
    originals = original_tensors(family)
    path = convert_with_comfyui_gguf(save(originals, tmp_path / "model.safetensors"), monkeypatch)
    values = values_in(path, originals)
    prefix = DENOISER_PREFIX if family == "sdxl" else ""
    named = save({prefix + name: tensor for name, tensor in values.items()}, tmp_path / "values.safetensors")
    assert_holds(opened(path, family), loaded_by_diffusers(family, named, tmp_path, monkeypatch).state_dict())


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
