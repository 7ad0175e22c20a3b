"""A tiny seeded denoiser or VAE of each family, and its tensors as its authors would name them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import diffusers.quantizers.gguf.utils
import numpy as np
import torch
from file_forms import prefixed

import meta_backend as mb
from meta_backend.integrations.part_files import open_part
from meta_backend.io.tensors.converted_tensor import read_floats
from meta_backend.io.tensors.views import unrounded
from testbed import original_names

DENOISER_PREFIX = "model.diffusion_model."


@dataclass(frozen=True)
class Part:
    class_name: str
    name: str
    settings: dict
    to_original: Callable = lambda tensors, config: tensors

    @property
    def kind(self):
        return getattr(diffusers, self.class_name)


_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
_UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32, "sample_size": 8}
_VAE = {"block_out_channels": (32, 64), "layers_per_block": 1, "sample_size": 16}
_VAE |= {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
_FLUX = {"num_layers": 2, "num_single_layers": 2, "in_channels": 16, "joint_attention_dim": 32, **_HEADS}
PARTS = {
    "ddpm": Part(
        "UNet2DModel",
        "unet",
        {"block_out_channels": (32, 64), "layers_per_block": 1, "sample_size": 8}
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
    ),
    "sd15": Part(
        "UNet2DConditionModel",
        "unet",
        _UNET
        | {"block_out_channels": (32, 32, 64)}
        | {"down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D")}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D")},
        original_names.unet,
    ),
    "sdxl": Part(
        "UNet2DConditionModel",
        "unet",
        _UNET
        | {"block_out_channels": (64, 64), "attention_head_dim": (1, 1), "use_linear_projection": True}
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "transformer_layers_per_block": (1, 2)}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "addition_embed_type": "text_time"}
        | {"addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 6 * 256 + 32},
        original_names.unet,
    ),
    "sd3": Part(
        "SD3Transformer2DModel",
        "transformer",
        {"num_layers": 2, "joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32}
        | {"pos_embed_max_size": 8, "dual_attention_layers": (0,), "qk_norm": "rms_norm", **_HEADS},
        original_names.sd3,
    ),
    "flux": Part(
        "FluxTransformer2DModel",
        "transformer",
        _FLUX | {"pooled_projection_dim": 32, "guidance_embeds": True, "axes_dims_rope": (8, 12, 12)},
        original_names.flux,
    ),
    "klein": Part(
        "Flux2Transformer2DModel",
        "transformer",
        _FLUX | {"guidance_embeds": False, "axes_dims_rope": (8, 8, 8, 8)},
        original_names.flux,
    ),
    "z-image": Part(
        "ZImageTransformer2DModel",
        "transformer",
        {"dim": 96, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 32}
        | {"axes_dims": [8, 12, 12]},
        original_names.z_image,
    ),
    "qwen-image": Part(
        "QwenImageTransformer2DModel",
        "transformer",
        {"num_layers": 2, "joint_attention_dim": 32, "axes_dims_rope": (8, 12, 12), **_HEADS},
    ),
    "wan": Part(
        "WanTransformer3DModel",
        "transformer",
        {"num_layers": 2, "text_dim": 32, "ffn_dim": 96, **_HEADS},
        original_names.wan,
    ),
    "sd-vae": Part("AutoencoderKL", "vae", _VAE, original_names.vae),
    "flux-vae": Part(
        "AutoencoderKL",
        "vae",
        _VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False},
        original_names.vae,
    ),
    "klein-vae": Part("AutoencoderKLFlux2", "vae", _VAE, original_names.vae),
    "wan-vae": Part("AutoencoderKLWan", "vae", {"base_dim": 4}, original_names.wan_vae),
    "wan22-vae": Part(
        "AutoencoderKLWan",
        "vae",
        {"base_dim": 4, "decoder_base_dim": 8, "is_residual": True, "in_channels": 12, "out_channels": 12}
        | {"patch_size": 2},
        original_names.wan_vae,
    ),
    "qwen-vae": Part("AutoencoderKLQwenImage", "vae", {"base_dim": 4}, original_names.wan_vae),
}


@functools.cache
def seeded_part(family, **changes):
    """No two of its tensors are alike, so a mix-up cannot hide."""
    torch.manual_seed(0)
    model = PARTS[family].kind(**PARTS[family].settings | changes).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.03 * torch.randn_like(tensor)
    return model


def original_tensors(family, prefix="", **changes):
    model = seeded_part(family, **changes)
    tensors = PARTS[family].to_original(model.state_dict(), model.config)
    return prefixed({name: tensor.clone() for name, tensor in tensors.items()}, prefix)


def opened(path, family, **changes):
    """As a pipeline would open it whose own part has the family's settings, with those changes."""
    part = PARTS[family]
    return open_part(path, part.kind, part.settings | changes, part.name)


def assert_holds(files, expected):
    """The files' weights are exactly the float tensors of that state dict."""
    floats = {name: tensor.float().numpy() for name, tensor in expected.items() if tensor.is_floating_point()}
    assert files.weights.keys() == floats.keys()
    for name, weight in files.weights.items():
        found = read_floats(unrounded(weight))
        assert found.shape == floats[name].shape and np.array_equal(found, floats[name]), name


def loaded_by_diffusers(family, source, folder, monkeypatch, changes=None, **options):
    """With `from_single_file`, which is made to split FLUX.1's `linear1` at a width other than the published one."""
    split = torch.split

    def scaled_split(tensor, sizes, dim=0):
        return split(tensor, [size * tensor.shape[dim] // sum(sizes) for size in sizes], dim)

    seeded_part(family, **changes or {}).save_config(folder / "config")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "split", scaled_split)
        return PARTS[family].kind.from_single_file(str(source), config=str(folder / "config"), **options).eval()


def flux_from_gguf(path, monkeypatch, changes=None):
    """diffusers' own pipeline on those blocks. It would decode them in F16, an error of 3e-4, so it is told not to."""
    decoders = diffusers.quantizers.gguf.utils.dequantize_functions
    for kind, decode in decoders.items():
        monkeypatch.setitem(decoders, kind, functools.partial(decode, dtype=torch.float32))
    options = {"quantization_config": diffusers.GGUFQuantizationConfig(torch.float32), "dtype": torch.float32}
    return flux_pipeline(loaded_by_diffusers("flux", path, path.parent, monkeypatch, changes, **options))


class _UnetPipeline(diffusers.DiffusionPipeline):
    def __init__(self, unet):
        self.register_modules(unet=unet)


def sharded_unet(path, family, mesh):
    """The file in place of the family's own UNet."""
    pipeline = _UnetPipeline(seeded_part(family))
    return mb.shard_pipeline(pipeline, mesh, (), denoiser=path, policy="tensor", precision="exact").unet


def flux_pipeline(transformer):
    others = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=transformer, **others)


def unet_output(unet):
    generator = torch.Generator().manual_seed(1)
    latents, text = (torch.randn(shape, generator=generator) for shape in ((1, 4, 8, 8), (1, 5, 32)))
    with torch.no_grad():
        return unet(latents, torch.tensor([500]), text).sample.numpy()


def flux_latents(pipeline):
    """After two steps."""
    generator = torch.Generator().manual_seed(1)
    shapes = {"latents": (1, 16, 16), "prompt_embeds": (1, 5, 32), "pooled_prompt_embeds": (1, 32)}
    inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    pipeline.set_progress_bar_config(disable=True)
    result = pipeline(**inputs, height=64, width=64, num_inference_steps=2, output_type="latent").images
    return (result - inputs["latents"]).numpy()


def add_loras(pipeline, family, **changes):
    """Two, each on every linear layer of the blocks."""
    layers = seeded_part(family, **changes).named_modules()
    linear = {name: layer for name, layer in layers if isinstance(layer, torch.nn.Linear) and "blocks" in name}
    for seed in range(2):
        generator, tensors = torch.Generator().manual_seed(seed), {}
        for name, layer in linear.items():
            for kind, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4))):
                tensors[f"transformer.{name}.lora_{kind}.weight"] = 0.1 * torch.randn(shape, generator=generator)
        pipeline.load_lora_weights(tensors, adapter_name=f"lora{seed}")
    pipeline.set_adapters(["lora0", "lora1"], [1.0, 0.5])
