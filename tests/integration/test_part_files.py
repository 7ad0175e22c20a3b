"""Denoisers and VAEs in every form that people have them in, against diffusers on the same file."""

import json
import pickle

import gguf
import numpy as np
import pytest
import torch
from file_forms import prefixed, save
from seeded_parts import (
    DENOISER_PREFIX,
    PARTS,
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
from support import finish_gguf, quantize, relative_error

import meta_backend as mb
from meta_backend.integrations.part_files import open_part
from meta_backend.io.tensors.converted_tensor import read_bytes, read_floats
from meta_backend.io.tensors.lazy_tensor import FileTensor, block_of

# diffusers' `from_single_file` does not read the others.
READ_BY_DIFFUSERS = [name for name in PARTS if name not in ("ddpm", "klein-vae", "wan22-vae", "qwen-vae")]
QKV = "double_blocks.0.img_attn.qkv.weight"
pytestmark = pytest.mark.filterwarnings("error:.*(not used|takes . channels|has no config)")


def write_gguf(path, tensors, type_name, reshapes=False, vectors=True):
    """Returns what the file's tensors stand for. With `reshapes`, it stores rows of 256 as ComfyUI-GGUF does."""
    writer, values = gguf.GGUFWriter(path, "any"), dict(tensors)
    kind = gguf.GGMLQuantizationType[type_name]
    for name, tensor in tensors.items():
        array = tensor.numpy()
        if reshapes and array.ndim > 1 and array.size % 256 == 0:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", array.shape)
            array = array.reshape(-1, 256)
        if array.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] or (array.ndim == 1 and not vectors):
            writer.add_tensor(name, array)
        else:
            data, decoded = quantize(array.reshape(-1, array.shape[-1]), type_name)
            writer.add_tensor(name, data.reshape(*array.shape[:-1], -1), raw_dtype=kind)
            values[name] = torch.tensor(decoded).reshape(tensor.shape)
    finish_gguf(writer)
    return values


@pytest.mark.parametrize("family", PARTS)
def test_original_names(family, tmp_path, monkeypatch):
    prefix = DENOISER_PREFIX if family in ("sd15", "sdxl", "sd3", "wan") else ""
    path = save(original_tensors(family, prefix), tmp_path / "model.safetensors")
    assert_holds(opened(path, family), seeded_part(family).state_dict())
    if family in READ_BY_DIFFUSERS:
        assert_holds(opened(path, family), loaded_by_diffusers(family, path, tmp_path, monkeypatch).state_dict())


def test_folders_with_variants_shards_and_old_names(tmp_path):
    unet, vae = seeded_part("ddpm"), seeded_part("klein-vae")
    unet.save_pretrained(tmp_path / "unet", variant="fp16", max_shard_size="1MB")
    vae.save_config(tmp_path / "vae")
    old = {name.replace("to_q", "query").replace("to_out.0", "proj_attn"): x for name, x in vae.state_dict().items()}
    save(old | {"bn.num_batches_tracked": torch.tensor(7)}, tmp_path / "vae/diffusion_pytorch_model.safetensors")
    assert opened(tmp_path, "ddpm").source == str(tmp_path / "unet")
    index = {"unet": ["diffusers", "UNet2DModel"], "vae": ["diffusers", "AutoencoderKLFlux2"]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))

    assert_holds(open_part(tmp_path, type(unet), None, "unet"), unet.state_dict())
    assert_holds(files := open_part(tmp_path / "vae", type(vae), None, "vae"), vae.state_dict())
    assert files.arrays == {"bn.num_batches_tracked": 7}
    with pytest.raises(mb.ModelFileError, match="has no transformer; its parts are unet, vae"):
        opened(tmp_path, "flux")
    with pytest.raises(mb.ModelFileError, match="holds a UNet2DModel, but the pipeline needs a UNet2DConditionModel"):
        opened(tmp_path, "sd15")
    with pytest.raises(mb.ModelFileError, match="one of several shards, so name its folder"):
        opened(max(tmp_path.glob("unet/*.safetensors")), "ddpm")


def test_an_all_in_one_checkpoint(tmp_path):
    tensors = original_tensors("sdxl", DENOISER_PREFIX) | original_tensors("sd-vae", "first_stage_model.")
    others = ("conditioner.embedders.0.weight", "model_ema.decay", "alphas_cumprod", "denoiser.sigmas")
    tensors = {name: tensor.half() for name, tensor in tensors.items()} | {name: torch.ones(1) for name in others}
    path = save(tensors, tmp_path / "model")
    for family in ("sdxl", "sd-vae"):
        assert_holds(opened(path, family), {name: x.half() for name, x in seeded_part(family).state_dict().items()})
    assert open_part(path, PARTS["sd-vae"].kind, None, "vae").config["scaling_factor"] == 0.13025

    path = save(tensors | {"v_pred": torch.ones(0), "control_model.weight": torch.ones(1)}, tmp_path / "more")
    with pytest.warns(UserWarning, match="'control_model.weight'"), pytest.warns(UserWarning, match="v_prediction"):
        opened(path, "sdxl")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sd15", {"layers_per_block": 2}),
        ("sdxl", {"transformer_layers_per_block": (1, 1), "mid_block_type": "UNetMidBlock2D"}),
        ("sd3", {"num_layers": 3, "qk_norm": None, "dual_attention_layers": ()}),
        ("flux", {"num_layers": 1, "num_single_layers": 3, "guidance_embeds": False}),
        ("klein", {"num_single_layers": 1, "num_attention_heads": 3}),
        ("z-image", {"n_layers": 1}),
        ("qwen-image", {"num_layers": 1}),
        ("wan", {"num_layers": 1, "ffn_dim": 32}),
        ("sd-vae", {"layers_per_block": 2}),
        ("klein-vae", {"decoder_block_out_channels": (32, 32)}),
        ("wan22-vae", {"decoder_base_dim": 4}),
    ],
)
def test_depth_and_width_follow_the_file(family, changes, tmp_path):
    files = opened(save(original_tensors(family, **changes), tmp_path / "model"), family)
    assert_holds(files, seeded_part(family, **changes).state_dict())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("sd15", {}),
        ("sdxl", {}),
        ("sd3", {}),
        ("flux", {"attention_head_dim": 128, "num_attention_heads": 1, "axes_dims_rope": (16, 56, 56)}),
        ("klein", {"attention_head_dim": 128, "num_attention_heads": 1, "axes_dims_rope": (32, 32, 32, 32)}),
        ("z-image", {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "axes_dims": (32, 48, 48)}),
        ("qwen-image", {"attention_head_dim": 128, "num_attention_heads": 1, "axes_dims_rope": (16, 56, 56)}),
        ("wan", {"attention_head_dim": 128, "num_attention_heads": 1}),
        ("qwen-vae", {}),
    ],
)
def test_a_config_is_worked_out_from_the_shapes(family, changes, tmp_path):
    def heads(module):
        return [layer.heads for layer in module.modules() if hasattr(layer, "heads")]

    model, part = seeded_part(family, **changes), PARTS[family]
    files = open_part(save(original_tensors(family, **changes), tmp_path / "model"), part.kind, None, part.name)
    assert_holds(files, model.state_dict())
    with torch.device("meta"):
        assert heads(part.kind.from_config(files.config)) == heads(model)


def test_what_no_shape_shows_is_not_guessed_in_silence(tmp_path):
    def without_config(family):
        part = PARTS[family]
        return open_part(save(original_tensors(family), tmp_path / "model"), part.kind, None, part.name)

    with pytest.warns(UserWarning, match="scale its latents as FLUX.1 does"):
        assert without_config("flux-vae").config["shift_factor"] == 0.1159
    with pytest.raises(mb.ModelFileError, match="has no config, which a DDPM UNet needs"):
        without_config("ddpm")
    with pytest.raises(mb.ModelFileError, match="heads of width 32, which RoPE's axes"):
        without_config("flux")
    seeded_part("flux").save_config(tmp_path)
    assert without_config("flux").config["axes_dims_rope"] == [8, 12, 12]


def test_comfyuis_own_marks(tmp_path):
    marked = original_tensors("qwen-image") | {"__index_timestep_zero__": torch.ones(0)}
    assert opened(save(prefixed(marked, DENOISER_PREFIX), tmp_path / "qwen"), "qwen-image").config["zero_cond_t"]
    tensors = {name.replace("_norm.scale", "_norm.weight"): x for name, x in original_tensors("flux").items()}
    assert_holds(opened(save(tensors, tmp_path / "flux"), "flux"), seeded_part("flux").state_dict())


@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_fp8(scale_name, tmp_path, monkeypatch):
    stored, values = {}, {}
    for name, tensor in original_tensors("flux").items():
        scale = tensor.abs().max() / 400 if scale_name and tensor.ndim == 2 else torch.tensor(1.0)
        stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
        values[name] = stored[name].float() * scale
        if scale != 1:
            stored[name.replace("weight", scale_name)] = scale
    files = opened(save(stored, tmp_path / "fp8"), "flux")
    assert {weight.type.dtype.name for weight in files.weights.values() if len(weight.type.shape) == 2} == {"BF16"}
    reference = loaded_by_diffusers("flux", save(values, tmp_path / "values.safetensors"), tmp_path, monkeypatch)
    assert_holds(pickle.loads(pickle.dumps(files)), reference.state_dict())
    if scale_name:
        del stored[QKV.replace("weight", scale_name)]
        with pytest.raises(mb.ModelFileError, match=r"lacks 'double_blocks.0.img_attn.qkv.scale_weight'"):
            opened(save(stored, tmp_path / "incomplete"), "flux")


@pytest.mark.parametrize(
    ("family", "type_name", "reshapes"), [("flux", "Q4_0", False), ("wan", "Q8_0", False), ("sd15", "Q4_K", True)]
)
def test_ggufs(family, type_name, reshapes, meshes, tmp_path, monkeypatch):
    values = write_gguf(tmp_path / "model.gguf", original_tensors(family, DENOISER_PREFIX), type_name, reshapes)
    reference = loaded_by_diffusers(family, save(values, tmp_path / "values.safetensors"), tmp_path, monkeypatch)
    files = opened(tmp_path / "model.gguf", family)
    assert_holds(files, reference.state_dict())

    quantized = {name for name, weight in files.weights.items() if weight.type.dtype.block > 1}
    linear = {f"{name}.weight": x for name, x in reference.named_modules() if isinstance(x, torch.nn.Linear)}
    block = 256 if reshapes else 32
    assert quantized == {name for name, layer in linear.items() if layer.in_features % block == 0} != set()
    if reshapes:
        sharded = sharded_unet(tmp_path / "model.gguf", family, meshes(2))
        assert relative_error(unet_output(sharded), unet_output(reference)) < 1e-5


def test_a_quantized_flux_equals_diffusers_on_the_same_gguf(meshes, tmp_path, monkeypatch):
    tensors = original_tensors("flux")
    path = tmp_path / "model.gguf"
    write_gguf(path, tensors, "Q8_0", vectors=False)
    theirs = flux_from_gguf(path, monkeypatch)
    ours = flux_pipeline(seeded_part("flux"))
    mb.shard_pipeline(ours, meshes(2), (), denoiser=path, policy="tensor", precision="exact")
    assert relative_error(flux_latents(ours), flux_latents(theirs)) < 1e-5


def test_blocks_come_straight_from_the_file(tmp_path):
    write_gguf(tmp_path / "model.gguf", original_tensors("flux"), "Q4_0")
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    weights = opened(tmp_path / "model.gguf", "flux").weights
    keys = weights["transformer_blocks.0.attn.to_k.weight"]
    assert isinstance(keys, FileTensor) and read_bytes(keys) == stored[QKV][64:128].tobytes()
    swapped = np.roll(stored["final_layer.adaLN_modulation.1.weight"], 64, axis=0)
    assert read_bytes(weights["norm_out.linear.weight"]) == swapped.tobytes()


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("flux", "norm_out.linear.weight"),
        ("sd15", "mid_block.attentions.0.transformer_blocks.0.attn1.to_q.weight"),
        ("sd15", "mid_block.resnets.0.conv1.weight"),
    ],
)
def test_a_devices_part_is_that_of_the_whole(family, name, tmp_path):
    write_gguf(tmp_path / "model.gguf", original_tensors(family), "Q4_0" if family == "flux" else "Q6_K", True)
    weight = pickle.loads(pickle.dumps(opened(tmp_path / "model.gguf", family).weights[name]))
    whole, count = read_floats(weight), weight.type.shape[0]
    rows, columns = ((count - 9, count), (3, count - 20)), ((32, 64),)
    picked = np.concatenate([whole[start:stop] for start, stop in rows])
    assert np.array_equal(read_floats(weight.part(0, rows)), picked)
    assert np.array_equal(read_floats(weight.part(1, columns)), whole[:, 32:])
    assert np.array_equal(read_floats(block_of(weight, {0: rows, 1: columns})), picked[:, 32:])
    *full, last = [chunk.tobytes() for chunk in weight.chunks(1000)]
    assert {len(chunk) for chunk in full} == {1000} and b"".join([*full, last]) == read_bytes(weight)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("flux", {QKV: None}, f"lacks '{QKV}', which a FLUX.1 transformer needs"),
        ("flux", {QKV: torch.ones(192, 32)}, rf"'{QKV}' has shape \(192, 32\).*to be \(64, 64\)"),
        ("flux", {QKV: torch.ones(100, 64)}, rf"'{QKV}' has shape \(100, 64\)"),
        ("flux", {QKV: torch.ones(192, 64, dtype=torch.int8)}, f"'{QKV}' has the unsupported type I8"),
        ("flux", {"pulid.weight": torch.ones(1)}, "unexpected tensor 'pulid.weight'"),
        ("flux", {"nothing.weight_scale": torch.ones(1)}, "scale 'nothing.weight_scale'"),
        ("flux", {"img_in.weight_scale": torch.ones(1)}, "scale 'img_in.weight_scale'"),
        ("klein", {"single_blocks.0.gate.weight": torch.ones(1)}, "unexpected tensor 'single_blocks.0.gate.weight'"),
        ("wan", {"blocks.1.ffn.0.bias": None}, "lacks 'blocks.1.ffn.net.0.proj.bias'"),
        ("wan", {"head.head.weight": None}, "lacks 'proj_out.weight'"),
        ("sd15", {"id_predictor.weight": torch.ones(1)}, "unexpected tensor 'id_predictor.weight'"),
        ("sd15", {"input_blocks.2.0.op.bias": None}, "lacks 'down_blocks.0.downsamplers.0.conv.bias'"),
        ("sd-vae", {"decoder.mid.attn_1.q.weight": torch.ones(64, 64, 3, 3)}, "'decoder.mid.attn_1.q.weight' has sh"),
    ],
)
def test_a_faulty_tensor_is_named(family, change, message, tmp_path):
    tensors = {name: tensor for name, tensor in (original_tensors(family) | change).items() if tensor is not None}
    with pytest.raises(mb.ModelFileError, match=message):
        opened(save(tensors, tmp_path / "model"), family)


@pytest.mark.parametrize(
    ("in_file", "wanted", "message"),
    [
        ("klein", "flux", "holds a FLUX.2 transformer, but the pipeline's transformer is a FLUX.1 transformer"),
        ("qwen-image", "z-image", "holds a Qwen-Image transformer"),
        ("sd-vae", "sd15", "holds a VAE of Stable Diffusion or FLUX, but the pipeline's unet"),
        ("wan-vae", "sd-vae", "holds a VAE of Wan"),
        ("sd15", "sdxl", "its addition_embed_type is None, and the pipeline needs text_time"),
        ("flux-vae", "sd-vae", "its latent_channels is 16, and the pipeline needs 4"),
    ],
)
def test_another_model_is_refused(in_file, wanted, message, tmp_path):
    with pytest.raises(mb.ModelFileError, match=message):
        opened(save(original_tensors(in_file), tmp_path / "model"), wanted)


def test_what_is_not_the_part_that_was_asked_for(tmp_path):
    for name in ("transformer.x_embedder.lora_A.weight", "lora_unet_img_in.lora_down.weight"):
        with pytest.raises(mb.ModelFileError, match=f"is a LoRA, with tensors such as '{name}'.*load_lora_weights"):
            opened(save({name: torch.ones(2, 16)}, tmp_path / "lora"), "flux")
    with pytest.raises(mb.ModelFileError, match=r"holds tensors such as 'shared.weight'"):
        opened(save({"shared.weight": torch.ones(2, 16)}, tmp_path / "t5"), "flux")
    with pytest.raises(mb.ModelFileError, match=r"holds a FLUX.1 transformer, but the pipeline's vae"):
        opened(save(original_tensors("flux", DENOISER_PREFIX), tmp_path / "flux"), "flux-vae")
    with pytest.warns(UserWarning, match="takes 9 channels, where the pipeline's own part takes 4"):
        opened(save(original_tensors("sd15", in_channels=9), tmp_path / "inpainting"), "sd15")
