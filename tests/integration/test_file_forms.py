"""One model in every form that people have it in, against transformers on the weights that the file holds."""

import copy
import json

import gguf
import pytest
import torch
from file_forms import (
    as_fp8,
    as_open_clip,
    as_wan,
    prefixed,
    random_blocks,
    save,
    save_gguf,
    save_llama_cpp_decoder,
    tensors_of,
)
from seeded_models import reference, sample_batch, seeded
from support import CODEBOOK_TYPES, gguf_names, quantize, relative_error, run_python

import meta_backend as mb
from meta_backend.io.tensors.converted_tensor import read_bytes, read_floats
from meta_backend.tasks.encoder_spec import EncoderSpec
from testbed.servers import hub_of

IDS, MASK = sample_batch()
DENOISER = {
    "model.diffusion_model.blocks.0.self_attn.q.weight": torch.zeros(4, 4),
    "vae.conv.weight": torch.zeros(1, 1, 1, 1, 1),
}


@pytest.fixture(scope="module")
def umt5():
    return seeded("umt5", d_model=256, d_kv=64, d_ff=512, num_layers=2)


def with_weights(model, values):
    model = copy.deepcopy(model)
    assert not model.load_state_dict({name: tensor.float() for name, tensor in values.items()}, strict=False)[1]
    return model


def error_of(mesh, path, model, field="last_hidden_state", precision="exact", **options):
    found = mb.load(path, mesh, "tensor", precision=precision, **options).encode(input_ids=IDS, attention_mask=MASK)
    return relative_error(getattr(found, field), reference(model, IDS, MASK)[field])


def llama_cpp_name(name):
    return gguf_names(2).get_name(name, try_suffixes=(".weight",))


def write_pipeline(folder, model):
    parts = {"text_encoder": ["transformers", "CLIPTextModel"], "text_encoder_2": ["transformers", "UMT5EncoderModel"]}
    model.save_pretrained(folder / "text_encoder_2", variant="fp16", max_shard_size="2MB")
    (folder / "model_index.json").write_text(json.dumps(parts | {"text_encoder_3": [None, None]}))


def write_form(form, model, folder):
    """The path, the options for `load`, and the values of the weights there."""
    tensors, path = tensors_of(model), folder / "any name"
    if form in ("float16", "bfloat16"):
        values = {name: tensor.to(getattr(torch, form)) for name, tensor in tensors.items()}
        return save(values, path), {}, values
    if form.startswith("float8") or "scale" in form:
        stored, values = as_fp8(tensors, scale_name=form) if "scale" in form else as_fp8(tensors, getattr(torch, form))
        return save(stored, path), {}, values
    if form == "wan":
        return save(as_wan(tensors), path), {}, tensors
    if form == "all-in-one":
        stored, values = as_fp8(tensors, scale_name="scale_weight")
        clip = prefixed(tensors_of(seeded("clip-g")), "text_encoders.clip_l.transformer.")
        everything = prefixed(stored, "text_encoders.t5xxl.transformer.") | clip | DENOISER
        return save(everything, path), {"component": "t5xxl"}, values
    if form in ("subfolder", "pipeline"):
        write_pipeline(folder, model)
        return (
            (folder / "text_encoder_2", {}, tensors)
            if form == "subfolder"
            else (folder, {"component": "text_encoder_2"}, tensors)
        )
    if form == "split gguf":
        values = save_gguf(tensors, folder / "m.gguf", "Q8_0", "t5encoder", rename=llama_cpp_name, per_part=8)
        return folder / "m-00002-of-00003.gguf", {}, values
    assert form == "stable-diffusion.cpp"
    return path, {}, save_gguf(tensors, path, "Q8_0", rename=lambda name: f"text_encoders.t5xxl.transformer.{name}")


# With the most that rounding the weights to that form changes this model's result.
FORMS = {"float16": 1e-3, "bfloat16": 1e-2, "float8_e4m3fn": 0.2, "float8_e5m2": 0.25, "scale_weight": 0.1}
FORMS |= {"weight_scale": 0.1, "all-in-one": 0.1, "wan": 1e-5, "subfolder": 1e-5, "pipeline": 1e-5}
FORMS |= {"split gguf": 3e-2, "stable-diffusion.cpp": 3e-2}


@pytest.mark.parametrize("form", FORMS)
def test_every_form(meshes, umt5, tmp_path, form):
    path, options, values = write_form(form, umt5, tmp_path)
    assert error_of(meshes(2), path, with_weights(umt5, values), **options) < 1e-5
    assert error_of(meshes(2), path, umt5, precision="default", **options) < FORMS[form]


@pytest.mark.parametrize("type_name", CODEBOOK_TYPES)
def test_iq_types(meshes, tmp_path, type_name):
    model = seeded("umt5", d_model=256, d_kv=64, d_ff=256, num_layers=1)
    quantizer = random_blocks if type_name.startswith(("IQ1", "IQ2")) else quantize
    values = save_gguf(
        tensors_of(model), tmp_path / "m.gguf", type_name, "t5encoder", rename=llama_cpp_name, quantizer=quantizer
    )
    for precision, bound in (("exact", 1e-5), ("default", 3e-2)):
        assert error_of(meshes(2), tmp_path / "m.gguf", with_weights(model, values), precision=precision) < bound


@pytest.mark.filterwarnings("ignore:.*has no settings")
def test_clips_without_settings_alone_and_in_an_sdxl_checkpoint(meshes, tmp_path):
    small = seeded("clip-l", hidden_size=128, num_attention_heads=2)
    large = seeded("clip-g", hidden_size=832, num_attention_heads=13, num_hidden_layers=2)
    first, second = prefixed(tensors_of(small), "text_model."), as_open_clip(tensors_of(large))
    both = prefixed(first, "conditioner.embedders.0.transformer.") | prefixed(second, "conditioner.embedders.1.model.")
    sdxl = save(both | DENOISER, tmp_path / "sdxl")
    (tmp_path / "config.json").write_text('{"model_type": "t5", "d_model": 7}')
    assert error_of(meshes(2), save(first, tmp_path / "l"), small, "pooler_output") < 1e-5
    assert error_of(meshes(2), save(tensors_of(large), tmp_path / "g"), large, "text_embeds") < 1e-5
    assert error_of(meshes(2), sdxl, small, component="clip_l") < 1e-5
    assert error_of(meshes(2), sdxl, large, "text_embeds", component="clip_g") < 1e-5
    with pytest.raises(mb.InputError, match=r"--component\): clip_l, clip_g"):
        EncoderSpec(sdxl)


_PUBLISHED = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {}),
        ("gemma3", {"hidden_size": 2560, "num_hidden_layers": 6, "sliding_window_pattern": 6, "sliding_window": 1024}),
        ("mistral", _PUBLISHED | {"vocab_size": 131072, "rms_norm_eps": 1e-5, "num_hidden_layers": 4}),
    ],
)
def test_decoders_without_settings(meshes, tmp_path, name, settings):
    model = seeded(name, **settings)
    layers = [3] if name == "mistral" else [-1]  # taken for the first layers of Mistral Small's 40
    with pytest.warns(UserWarning, match="sizes are not those of a known model. It is taken for"):
        found = mb.load(save(tensors_of(model), tmp_path / "m"), meshes(2), layers=layers).encode(input_ids=IDS)
    assert relative_error(found.hidden_states, reference(model, IDS)["hidden_states"][layers]) < 1e-5


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("llama", "llama"),
        ("mistral", "llama"),
        ("qwen3", "qwen3"),
        ("qwen2.5-vl", "qwen2vl"),
        ("qwen3-vl", "qwen3vl"),
        ("gemma3", "gemma3"),
    ],
)
def test_decoders_from_llama_cpp(meshes, tmp_path, name, architecture):
    model = seeded(name, **{"num_hidden_layers": 6, "sliding_window_pattern": 6} if name == "gemma3" else {})
    assert error_of(meshes(2), save_llama_cpp_decoder(model, tmp_path / "m.gguf", architecture), model) < 1e-5


@pytest.mark.parametrize(("form", "type_name"), [("bfloat16", "q8_0"), ("float16", "Q4_K"), ("weight_scale", "q5_1")])
def test_quantize_on_load_equals_quantizing_the_file(meshes, umt5, tmp_path, form, type_name):
    path, _, values = write_form(form, umt5, tmp_path)
    values = save_gguf({name: x.float() for name, x in values.items()}, tmp_path / "m.gguf", type_name.upper())
    table = gguf.quantize(values["shared.weight"].numpy(), gguf.GGMLQuantizationType.Q8_0)
    values["shared.weight"] = torch.tensor(gguf.dequantize(table, gguf.GGMLQuantizationType.Q8_0))
    assert error_of(meshes(3), path, with_weights(umt5, values), quantize=type_name) < 1e-5
    with pytest.raises(mb.InputError, match=f"is already {type_name.upper()}"):
        EncoderSpec(tmp_path / "m.gguf", quantize="q4_0")
    with pytest.raises(mb.InputError, match="must be one of q8_0"):
        EncoderSpec(path, quantize="int8")


def test_quantize_falls_back_where_blocks_do_not_fit(tmp_path):
    seeded("qwen3", hidden_size=256, intermediate_size=40, head_dim=24).save_pretrained(tmp_path)
    types = EncoderSpec(tmp_path, quantize="q4_k").types
    found = [
        types[f"model.layers.0.{part}_proj.weight"].dtype.name for part in ("self_attn.q", "self_attn.o", "mlp.down")
    ]
    assert found == ["Q4_K", "Q8_0", "F32"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code(umt5, tmp_path, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1).view(dtype)
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    weight = EncoderSpec(save(tensors_of(umt5) | {name: codes}, tmp_path / "m")).weights[name]
    assert len(read_bytes(weight)) == 2 * codes.numel()
    torch.testing.assert_close(torch.tensor(read_floats(weight)), codes.float(), rtol=0, atol=0, equal_nan=True)


LAYER = "encoder.block.1.layer.1.DenseReluDense.wo."


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({LAYER + "weight": None, LAYER + "scale_weight": None}, f"lacks the tensor '{LAYER}weight'"),
        ({LAYER + "scale_weight": None}, f"lacks '{LAYER}scale_weight'"),
        ({LAYER + "weight_scale": torch.ones(1)}, f"scale '{LAYER}weight_scale'"),
        ({LAYER + "weight_scale_inv": torch.ones(1)}, f"scale '{LAYER}weight_scale_inv'"),
        ({LAYER + "scale_weight": torch.ones(256)}, f"scale '{LAYER}scale_weight'"),
        ({"shared.scale_weight": torch.ones(1)}, "scale 'shared.scale_weight'"),
        ({"nothing.scale_weight": torch.ones(1)}, "scale 'nothing.scale_weight'"),
        ({LAYER + "bias": torch.ones(256)}, f"unexpected tensor '{LAYER}bias'"),
        ({LAYER + "weight": torch.ones(512, 256)}, rf"'{LAYER}weight' has shape \(512, 256\).*\(256, 512\)"),
        ({LAYER + "weight": torch.ones(256, 256, dtype=torch.uint8)}, f"'{LAYER}weight' has the unsupported type U8"),
    ],
)
def test_a_faulty_tensor_is_named(umt5, tmp_path, change, message):
    tensors = as_fp8(tensors_of(umt5), scale_name="scale_weight")[0] | change
    with pytest.raises(mb.ModelFileError, match=message):
        EncoderSpec(save({name: x for name, x in tensors.items() if x is not None}, tmp_path / "m"))


def test_what_cannot_be_loaded_says_what_to_do(umt5, tmp_path):
    def refused(path, message, kind=mb.ModelFileError, **options):
        with pytest.raises(kind, match=message):
            EncoderSpec(path, **options).batch("text")

    torch.save(tensors_of(umt5), tmp_path / "m.pth")
    refused(tmp_path / "m.pth", "pickle files can run code, so convert it")
    refused(save(DENOISER, tmp_path / "m"), "no text encoder")
    refused(save(tensors_of(seeded("llama")), tmp_path / "m"), r"put its config\.json beside it")
    refused(save(tensors_of(umt5), tmp_path / "m"), r"has no tokenizer; give one with tokenizer= \(--tokenizer\)")
    refused(tmp_path / "m", "only one", mb.InputError, component="t5xxl")
    refused(write_form("pipeline", umt5, tmp_path)[0], r"--component\): text_encoder, text_encoder_2$", mb.InputError)
    seeded("qwen3", rope_parameters={"rope_type": "yarn", "factor": 2.0}).save_pretrained(tmp_path / "yarn")
    refused(tmp_path / "yarn", "unsupported RoPE settings")

    second, _, _ = write_form("split gguf", umt5, tmp_path)
    first = second.with_name("m-00001-of-00003.gguf")
    second.write_bytes(first.read_bytes())
    refused(first, "00002-of-00003.gguf is not part 2")
    second.unlink()
    refused(first, "00002-of-00003.gguf is missing")
    refused(first.rename(tmp_path / "alone.gguf"), "one of 3 parts")


def test_a_pipeline_and_a_split_file_on_the_hub(umt5, small, tmp_path):
    write_pipeline(tmp_path, umt5)
    write_form("split gguf", umt5, tmp_path)
    (tmp_path / "tokenizer_2").mkdir()
    (tmp_path / "tokenizer_2/spiece.model").symlink_to(small / "spiece.model")
    (tmp_path / "vae.safetensors").write_text("never needed")
    script = """
from meta_backend.tasks.encoder_spec import EncoderSpec
for recipe in EncoderSpec("us/pipe", component="text_encoder_2"), EncoderSpec("us/pipe/text_encoder_2"):
    print(len(recipe.weights), recipe.tokenizer.encode("a", "", None)[0])
recipe = EncoderSpec("us/pipe/m-00001-of-00003.gguf", tokenizer="us/pipe/tokenizer_2")
print(len(recipe.weights), recipe.tokenizer.encode("a", "", None)[0])
"""
    with hub_of(tmp_path) as (environment, fetched):
        done = run_python("-c", script, env=environment)
    assert done.stdout == "22 [3, 9, 1]\n" * 3, done.stderr
    assert len(fetched) == len(set(fetched))
    assert "vae.safetensors" not in fetched
