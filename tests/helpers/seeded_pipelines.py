"""Whole diffusers pipelines of every family, with tiny seeded parts. Nothing here uses the package."""

import diffusers as d
import torch
from seeded_models import seeded
from tiny_tokenizers import clip_tokenizer, qwen_tokenizer

PROMPT = "a red fox in the snow!"
FAMILIES = ("DDPM", "SD", "SDXL", "SD3", "FLUX.1", "FLUX.2", "Z-Image", "Qwen-Image", "Wan")
_ROPE = {"attention_head_dim": 16, "num_attention_heads": 4}
_UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8, "sample_size": 16}
_CROSS = {
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}
_VIDEO_VAE = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1}
_VIDEO_VAE |= {"latents_mean": [0.1] * 4, "latents_std": [1.5] * 4}


def lively(module):
    """diffusers starts some weights as zeros or leaves them empty, and every norm as the identity."""
    for name, parameter in module.named_parameters():
        if parameter.squeeze().ndim <= 1:
            is_gain = name.endswith(("weight", "gamma"))
            parameter.data.normal_(1 if is_gain else 0, 0.1)
        else:
            parameter.data.normal_(0, 0.7 * parameter[0].numel() ** -0.5)
    return module.eval()


def _vae(kind=d.AutoencoderKL, **settings):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    sizes = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4, "latent_channels": 4}
    return lively(kind(**blocks, **sizes, sample_size=32, **settings))


def _clip(suffix="", name="clip-l"):
    return {f"text_encoder{suffix}": seeded(name), f"tokenizer{suffix}": clip_tokenizer()}


def _language_model(name, suffix="", **settings):
    return {f"text_encoder{suffix}": seeded(name, **settings), f"tokenizer{suffix}": qwen_tokenizer()}


def _ddpm():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return d.DDPMPipeline(lively(d.UNet2DModel(**_UNET, **blocks)), d.DDPMScheduler())


def _sd():
    unet = lively(d.UNet2DConditionModel(**_UNET, **_CROSS, cross_attention_dim=64, attention_head_dim=4))
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    scheduler = d.DDIMScheduler(steps_offset=1, clip_sample=False)
    return d.StableDiffusionPipeline(vae=_vae(), unet=unet, scheduler=scheduler, **_clip(), **unchecked)


def _sdxl():
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 72,
    }
    attention = {"cross_attention_dim": 128, "attention_head_dim": (2, 4), "use_linear_projection": True}
    unet = lively(d.UNet2DConditionModel(**_UNET, **_CROSS, **added, **attention))
    scheduler = d.EulerDiscreteScheduler(steps_offset=1)
    return d.StableDiffusionXLPipeline(vae=_vae(), unet=unet, scheduler=scheduler, **_clip(), **_clip("_2", "clip-g"))


def _flow(kind, transformer, vae, **encoders):
    return kind(transformer=lively(transformer), vae=vae, scheduler=d.FlowMatchEulerDiscreteScheduler(), **encoders)


def _sd3():
    transformer = d.SD3Transformer2DModel(
        sample_size=16, in_channels=4, out_channels=4, num_layers=2, joint_attention_dim=160, caption_projection_dim=64,
        pooled_projection_dim=48, pos_embed_max_size=24, qk_norm="rms_norm", dual_attention_layers=(0,), **_ROPE,
    )  # fmt: skip
    encoders = _clip("", "clip-g") | _clip("_2", "clip-g") | _language_model("t5", "_3", d_model=160)
    return _flow(d.StableDiffusion3Pipeline, transformer, _vae(shift_factor=0.1), **encoders)


def _flux_1():
    transformer = d.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=64, pooled_projection_dim=64,
        axes_dims_rope=(4, 4, 8), guidance_embeds=True, **_ROPE,
    )  # fmt: skip
    vae = _vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False)
    return _flow(d.FluxPipeline, transformer, vae, **_clip(), **_language_model("t5", "_2"))


def _flux_2():
    transformer = d.Flux2Transformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, joint_attention_dim=96, axes_dims_rope=(4, 4, 4, 4),
        guidance_embeds=False, **_ROPE,
    )  # fmt: skip
    vae = _vae(d.AutoencoderKLFlux2)
    vae.bn.running_mean.normal_(0, 0.1)
    encoder = _language_model("qwen3", num_hidden_layers=28, hidden_size=32, intermediate_size=32, head_dim=8)
    return _flow(d.Flux2KleinPipeline, transformer, vae, **encoder)


def _z_image():
    transformer = d.ZImageTransformer2DModel(
        in_channels=4, dim=96, n_layers=1, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=64,
        axes_dims=[8, 12, 12], axes_lens=[256, 32, 32],
    )  # fmt: skip
    return _flow(d.ZImagePipeline, transformer, _vae(shift_factor=0.1), **_language_model("qwen3"))


def _qwen_image():
    transformer = d.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=64, axes_dims_rope=(4, 6, 6), **_ROPE
    )
    vae = lively(d.AutoencoderKLQwenImage(**_VIDEO_VAE))
    return _flow(d.QwenImagePipeline, transformer, vae, **_language_model("qwen2.5-vl"))


def _wan():
    transformer = d.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=64, ffn_dim=96, num_layers=2, rope_max_seq_len=32, **_ROPE
    )
    return _flow(d.WanPipeline, transformer, lively(d.AutoencoderKLWan(**_VIDEO_VAE)), **_language_model("umt5"))


_BUILDERS = dict(zip(FAMILIES, (_ddpm, _sd, _sdxl, _sd3, _flux_1, _flux_2, _z_image, _qwen_image, _wan), strict=True))
_SHORT = {"max_sequence_length": 24}
_CALLS = {
    "SD3": _SHORT,
    "FLUX.1": _SHORT,
    "FLUX.2": _SHORT,
    "Qwen-Image": {"negative_prompt": "dusk", "height": 48},
    "Wan": _SHORT | {"negative_prompt": "dusk", "num_frames": 9, "height": 48},
}


def pipeline(family):
    torch.manual_seed(0)
    made = _BUILDERS[family]()
    made.set_progress_bar_config(disable=True)
    return made


def arguments(family, **changes):
    """For a small picture in two steps."""
    own = {"batch_size": 2} if family == "DDPM" else {"prompt": PROMPT, "height": 32, "width": 32}
    usual = {"num_inference_steps": 2, "output_type": "np", "generator": torch.Generator().manual_seed(0)}
    return own | usual | _CALLS.get(family, {}) | changes


def picture(pipe, family, **changes):
    return pipe(**arguments(family, **changes))[0]


def denoiser_of(pipe):
    return pipe.unet if "unet" in pipe.components else pipe.transformer


def lora_for(module, prefix, seed=0, rank=4):
    """For every linear layer and convolution of `module`, under diffusers' names."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, layer in module.named_modules():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            outputs, *inputs = layer.weight.shape
            down = torch.randn(rank, *inputs, generator=generator) * layer.weight[0].numel() ** -0.5
            up = torch.randn(outputs, rank, *[1] * len(inputs[1:]), generator=generator) * 0.1
            tensors |= {f"{prefix}.{name}.lora_A.weight": down, f"{prefix}.{name}.lora_B.weight": up}
    return tensors
