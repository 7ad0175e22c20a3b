"""Seeded files for ComfyUI's model folders. It knows a model by its shapes, so they have the published ones: 21 GB."""

import functools
import zlib

import diffusers
import gguf
import torch
import transformers
from file_forms import as_open_clip
from safetensors.torch import save_file

from benchmarks.diffusion_files import PARTS
from meta_backend.compat import ggml
from testbed import original_names

_POOL = 1 << 27
_XL = {
    "block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20), "cross_attention_dim": 2048,
    "use_linear_projection": True, "addition_embed_type": "text_time", "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}  # fmt: skip
_XL_UNET = _XL | {
    "transformer_layers_per_block": (1, 2, 10),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
}
_XL_CONTROL = _XL | {"down_block_types": ("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D")}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "projection_dim": 768}
_CLIP_G = {"hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "projection_dim": 1280}
_T5 = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}
_FLUX = {"num_layers": 1, "num_single_layers": 2, "guidance_embeds": True}


@functools.cache
def _noise(dtype=torch.float16, divisor=1):
    """Drawing billions of numbers would take minutes, so each tensor is another piece of these."""
    return (torch.randn(2 * _POOL, generator=torch.Generator().manual_seed(0)) / divisor).to(dtype)


def _piece(name, shape, noise):
    start = zlib.crc32(name.encode()) % _POOL
    return noise[start : start + shape.numel()].reshape(shape)


def _seeded(name, shape):
    """Each layer keeps the size of its input, about."""
    values = _piece(name, torch.Size(shape), _noise())
    return values * values[0].numel() ** -0.5 if len(shape) > 1 else 0.05 * values + name.endswith("weight")


def _empty(kind, *args, **settings):
    with torch.device("meta"):
        return kind(*args, **settings)


def _state(module, prefix="", rename=lambda tensors, config: tensors):
    tensors = {name: _seeded(name, each.shape) for name, each in module.state_dict().items()}
    return {prefix + name: each.contiguous() for name, each in rename(tensors, module.config).items()}


def _vae(part, prefix=""):
    return _state(_empty(PARTS[part][0], **PARTS[part][1]), prefix, original_names.vae)


def _clip(settings=_CLIP_L, layers=12):
    config = transformers.CLIPTextConfig(**settings, num_hidden_layers=layers)
    return _empty(transformers.CLIPTextModelWithProjection, config)


def _clip_l(prefix):
    return {name: each for name, each in _state(_clip(), prefix).items() if "text_projection" not in name}


def _denoiser(family):
    if family == "flux":
        return _empty(diffusers.FluxTransformer2DModel, **_FLUX)
    return _empty(diffusers.UNet2DConditionModel, **(_XL_UNET if family == "sdxl" else PARTS["unet"][1]))


def _checkpoint(family):
    tensors = _state(_denoiser(family), "model.diffusion_model.", original_names.unet) | _vae(
        "vae", "first_stage_model."
    )
    if family == "sd15":
        return tensors | _clip_l("cond_stage_model.transformer.")
    big = {
        f"conditioner.embedders.1.model.{name}": each.contiguous()
        for name, each in as_open_clip(_state(_clip(_CLIP_G, 32))).items()
    }
    return tensors | _clip_l("conditioner.embedders.0.transformer.") | big


def _t5():
    """In FP8, as most people have it."""
    tensors = {}
    for name, each in _empty(transformers.T5EncoderModel, transformers.T5Config(**_T5)).state_dict().items():
        if each.ndim == 1 or "relative_attention_bias" in name:
            tensors[name] = _seeded(name, each.shape)
        elif "embed_tokens" not in name:
            divisor = 256 if name.endswith(".q.weight") else 64  # T5 does not scale its scores
            tensors[name] = _piece(name, each.shape, _noise(torch.float8_e4m3fn, divisor)).clone()
    return tensors


def _lora(family):
    """For the denoiser's attention, some of its other layers, and CLIP-L's attention."""
    parts = {"transformer" if family == "flux" else "unet": _denoiser(family), "text_encoder": _clip()}
    tensors = {}
    for prefix, module in parts.items():
        for name, layer in module.named_modules():
            if name.endswith(("to_q", "to_v", "add_k_proj", "proj_mlp", "resnets.0.conv1", "q_proj", "v_proj")):
                outputs, *inputs = layer.weight.shape
                up = _seeded(f"up {name}", (outputs, 4, *[1] * len(inputs[1:])))
                tensors |= {
                    f"{prefix}.{name}.lora_A.weight": _seeded(name, (4, *inputs)),
                    f"{prefix}.{name}.lora_B.weight": 0.3 * up,
                }
    return tensors


def _loha():
    """No side term can add this to SD 1.5, nor the difference of a bias."""
    layer = "lora_unet_input_blocks_1_1_proj_in"
    shapes = {"w1_a": (320, 4), "w1_b": (4, 320), "w2_a": (320, 4), "w2_b": (4, 320)}
    tensors = {f"{layer}.hada_{name}": 3 * _seeded(name, shape) for name, shape in shapes.items()}
    return tensors | {"diffusion_model.out.2.diff_b": torch.full((4,), 0.1)}


def _controlnet(family):
    if family == "flux":
        return _state(_empty(diffusers.FluxControlNetModel, **_FLUX | {"num_single_layers": 1}))
    return _state(
        _empty(diffusers.ControlNetModel, **(_XL_CONTROL if family == "sdxl" else {"cross_attention_dim": 768}))
    )


def _flux(is_quantized):
    """A GGUF's tensors, or the floats that they stand for."""
    tensors, kind = _state(_denoiser("flux"), "", original_names.flux), gguf.GGMLQuantizationType.Q4_K
    for name, each in tensors.items():
        if each.ndim == 2 and "_blocks." in name:
            blocks = ggml.quantize(each.float().numpy(), kind)
            yield name, blocks if is_quantized else torch.tensor(gguf.dequantize(blocks, kind))
        else:
            yield name, each.float().numpy() if is_quantized else each


def _write_flux_gguf(path):
    writer = gguf.GGUFWriter(path, "flux")
    for name, array in _flux(is_quantized=True):
        writer.add_tensor(name, array, raw_dtype=gguf.GGMLQuantizationType.Q4_K if array.dtype == "u1" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


_FAMILIES = ("sd15", "sdxl", "flux")
_TENSORS = {
    "checkpoints/sd15.safetensors": functools.partial(_checkpoint, "sd15"),
    "checkpoints/sd_xl_base_1.0.safetensors": functools.partial(_checkpoint, "sdxl"),
    "diffusion_models/flux1-dev-decoded.safetensors": lambda: dict(_flux(is_quantized=False)),
    "text_encoders/clip_l.safetensors": functools.partial(_clip_l, ""),
    "text_encoders/t5xxl_fp8_e4m3fn.safetensors": _t5,
    "vae/ae.safetensors": functools.partial(_vae, "flux-vae"),
    "loras/loha.safetensors": _loha,
    **{f"loras/{family}.safetensors": functools.partial(_lora, family) for family in _FAMILIES},
    **{f"controlnet/{family}.safetensors": functools.partial(_controlnet, family) for family in _FAMILIES},
}
_WRITERS = {
    name: functools.partial(lambda make, path: save_file(make(), path), make) for name, make in _TENSORS.items()
}
_WRITERS["diffusion_models/flux1-dev-Q4_K_S.gguf"] = _write_flux_gguf


def write_models(folder):
    """Those that the folder lacks. It stands for ComfyUI's `models`."""
    for name, write in _WRITERS.items():
        if not (path := folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(partial := path.with_suffix(".partial"))
            partial.rename(path)
    _noise.cache_clear()
