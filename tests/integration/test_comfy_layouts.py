"""ComfyUI's int8 and NVFP4 files, for denoisers and for text encoders."""

import copy
import functools
import json
import pickle

import numpy as np
import pytest
import torch
from comfy_layouts import int8, note_tensor, nvfp4, with_layout
from file_forms import save, tensors_of
from safetensors.torch import save_file
from seeded_models import reference, sample_batch, seeded
from seeded_parts import DENOISER_PREFIX, loaded_by_diffusers, opened, original_tensors
from support import relative_error

import meta_backend as mb
from meta_backend.io.checkpoints.state_dict import open_state_dict
from meta_backend.io.tensors.converted_tensor import read_bytes, read_floats
from meta_backend.io.tensors.lazy_tensor import block_of
from meta_backend.io.tensors.views import unrounded

LAYOUTS = {
    "int8": int8,
    "int8, rotated": functools.partial(int8, group=64),
    "nvfp4": nvfp4,
}
# F32 rounds a product or two, where the references use F64.
EXACT = 2e-7


def matrix(rows, columns):
    """Its rows differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(rows, columns, generator=generator) * (0.01 + 0.1 * torch.rand(rows, 1, generator=generator))


def layer_file(path, tensors, note):
    tensors = {"comfy_quant": note_tensor(note)} | tensors
    return save({f"layer.{kind}": tensor for kind, tensor in tensors.items() if tensor is not None}, path)


def layer_weight(path):
    checkpoint = open_state_dict(path)
    weight = checkpoint.require("layer.weight", (None, None))
    checkpoint.refuse_unused()
    return pickle.loads(pickle.dumps(weight))


@pytest.mark.parametrize(
    ("layout", "columns", "type_name", "bound"),
    [
        (int8, 1024, "Q8_0", 2**-11),  # an F16 scale
        (int8, 48, "BF16", 2**-8),
        (functools.partial(int8, per_row=False), 64, "Q8_0", 2**-11),
        (functools.partial(int8, group=256), 1024, "Q8_0", 7e-3),  # Q8_0's own error
        (functools.partial(int8, group=4), 64, "Q8_0", 7e-3),
        (nvfp4, 1024, "Q6_K", 2**-8),  # a scale of 8 bits
        (nvfp4, 96, "Q8_0", 7e-3),
    ],
)
def test_a_layer_and_its_parts(layout, columns, type_name, bound, tmp_path):
    tensors, note, values = layout(matrix(400, columns))
    weight = layer_weight(layer_file(tmp_path / "layer", tensors, note))
    assert weight.type.dtype.name == type_name
    assert relative_error(read_floats(weight), values.numpy()) < bound
    assert relative_error(read_floats(unrounded(weight)), values.numpy()) < EXACT

    rows, block = ((301, 400), (5, 133)), weight.type.dtype.block
    picked = np.concatenate([read_floats(weight)[start:stop] for start, stop in rows])
    assert np.array_equal(read_floats(weight.part(0, rows)), picked)
    assert np.array_equal(read_floats(block_of(weight, {0: rows, 1: ((block, columns),)})), picked[:, block:])
    assert np.array_equal(read_floats(weight.part(1, ((0, block),))), read_floats(weight)[:, :block])


def test_notes_in_the_metadata_and_with_defaults(tmp_path):
    tensors, note, _ = int8(matrix(16, 256), group=256)
    expected = read_bytes(layer_weight(layer_file(tmp_path / "usual", tensors, note)))
    nested = {"format": "int8_tensorwise", "params": {"convrot": True}}
    assert read_bytes(layer_weight(layer_file(tmp_path / "nested", tensors, nested))) == expected
    with pytest.warns(UserWarning, match="notes 'smoothing' for its layers, which is not applied"):
        layer_weight(layer_file(tmp_path / "unknown", tensors, note | {"smoothing": 0.5}))

    metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {"layer": note}})}
    for prefix in ("", DENOISER_PREFIX):
        save_file({f"{prefix}layer.{kind}": x for kind, x in tensors.items()}, tmp_path / "listed", metadata)
        assert read_bytes(open_state_dict(tmp_path / "listed").require(f"{prefix}layer.weight", (16, 256))) == expected


@pytest.mark.parametrize(
    ("layout", "change", "note_change", "message"),
    [
        (int8, {"comfy_quant": None}, {}, "unsupported type I8"),
        (int8, {"comfy_quant": note_tensor([1])}, {}, "damaged note layer.comfy_quant"),
        (int8, {}, {"format": "convrot_w4a4"}, "convrot_w4a4"),
        (int8, {"weight_scale": None}, {}, "without one float or 16 in layer.weight_scale"),
        (int8, {"weight_scale": torch.ones(16, 2)}, {}, "without one float or 16"),
        (int8, {"weight_scale": torch.full((16,), torch.inf)}, {}, "scale is not finite"),
        (int8, {"pre_quant_scale": torch.ones(64)}, {}, "scale 'layer.pre_quant_scale', which cannot be applied"),
        (int8, {}, {"convrot": True, "convrot_groupsize": 32}, "groups of 32"),
        (int8, {}, {"convrot": True}, "groups of 256"),
        (int8, {"weight": torch.ones(16, 64).to(torch.float8_e4m3fn)}, {"convrot": True}, "noted as.*convrot"),
        (nvfp4, {"weight_scale_2": None}, {}, "without one float in layer.weight_scale_2"),
        (nvfp4, {"weight_scale": torch.ones(16, 4).to(torch.float8_e4m3fn)}, {}, r"of shape \(128, 4\)"),
    ],
)
def test_a_faulty_layer_is_named(layout, change, note_change, message, tmp_path):
    tensors, note, _ = layout(matrix(16, 64))
    with pytest.raises(mb.ModelFileError, match=message):
        read_floats(layer_weight(layer_file(tmp_path / "layer", tensors | change, note | note_change)))


@pytest.mark.parametrize("layout", ["int8, rotated", "nvfp4"])
def test_a_denoiser(layout, tmp_path, monkeypatch):
    stored, values = with_layout(original_tensors("flux", DENOISER_PREFIX), LAYOUTS[layout])
    expected = loaded_by_diffusers("flux", save(values, tmp_path / "values.safetensors"), tmp_path, monkeypatch)
    files = opened(save(stored, tmp_path / "model"), "flux")
    assert files.weights["single_transformer_blocks.1.proj_mlp.weight"].type.dtype.name == "Q8_0"
    for name, tensor in expected.state_dict().items():
        assert relative_error(read_floats(unrounded(files.weights[name])), tensor.numpy()) < EXACT, name


@pytest.mark.parametrize("layout", ["int8", "int8, rotated", "nvfp4"])
def test_an_encoder(layout, meshes, tmp_path):
    model = copy.deepcopy(seeded("umt5", d_model=256, d_kv=64, d_ff=512, num_layers=1))
    stored, values = with_layout(tensors_of(model), LAYOUTS[layout])
    assert not model.load_state_dict(values, strict=False).unexpected_keys
    ids, mask = sample_batch()
    expected = reference(model, ids, mask)["last_hidden_state"]
    path = save(stored, tmp_path / "model")

    def error_at(precision):
        encoder = mb.load(path, meshes(2), "tensor", precision=precision)
        return relative_error(encoder.encode(input_ids=ids, attention_mask=mask).last_hidden_state, expected)

    assert error_at("exact") < 1e-5
    assert error_at("default") < 3e-2
