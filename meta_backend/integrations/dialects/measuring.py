"""Works out a model's config from the shapes of its tensors, under diffusers' names.

Each function is also given a config to start from, for what no shape shows, and returns only the fields that it found.
"""

import math
from collections.abc import Mapping
from typing import Any

from meta_backend.integrations.dialects.renaming import indices
from meta_backend.ir.dtypes import Shape

Config = dict[str, Any]
_SDXL_HEAD_WIDTH, _SDXL_SIZE_EMBEDDING = 64, 256
_Z_IMAGE_PATCH_AREA = 4


class MissingTensorError(Exception):
    """Its argument is the name of a tensor that a size is read from."""


class Shapes:
    """Sizes are counted from the end, because stable-diffusion.cpp drops the leading dimensions of size 1."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes = shapes

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def of(self, name: str, rank: int) -> Shape:
        if name not in self.shapes:
            raise MissingTensorError(name)
        shape = self.shapes[name]
        return (1,) * (rank - len(shape)) + shape

    def length(self, name: str) -> int:
        return math.prod(self.of(name, 1))

    def inputs(self, layer: str) -> int:
        return self.of(f"{layer}.weight", 2)[-1]

    def outputs(self, layer: str) -> int:
        return self.of(f"{layer}.weight", 2)[-2]

    def numbers(self, before: str, after: str = "") -> list[int]:
        """Each N for which a name starts with BEFORE.N.AFTER."""
        return indices(self.shapes, before.replace(".", r"\.") + r"\.(\d+)\." + after)

    def count(self, blocks: str) -> int:
        return max(self.numbers(blocks), default=-1) + 1


def flux(shapes: Shapes, start: Config) -> Config:
    return _flux_blocks(shapes) | {
        "pooled_projection_dim": shapes.inputs("time_text_embed.text_embedder.linear_1"),
        "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
    }


def flux2(shapes: Shapes, start: Config) -> Config:
    return _flux_blocks(shapes) | {
        "mlp_ratio": shapes.inputs("transformer_blocks.0.ff.linear_out") / shapes.outputs("x_embedder"),
        "timestep_guidance_channels": shapes.inputs("time_guidance_embed.timestep_embedder.linear_1"),
        "guidance_embeds": "time_guidance_embed.guidance_embedder.linear_1.weight" in shapes,
    }


def _flux_blocks(shapes: Shapes) -> Config:
    head_width = shapes.length("transformer_blocks.0.attn.norm_q.weight")
    return {
        "in_channels": shapes.inputs("x_embedder"),
        "out_channels": shapes.outputs("proj_out"),
        "num_layers": shapes.count("transformer_blocks"),
        "num_single_layers": shapes.count("single_transformer_blocks"),
        "attention_head_dim": head_width,
        "num_attention_heads": shapes.outputs("x_embedder") // head_width,
        "joint_attention_dim": shapes.inputs("context_embedder"),
    }


def sd3(shapes: Shapes, start: Config) -> Config:
    width, channels, _, patch = shapes.of("pos_embed.proj.weight", 4)[-4:]
    norm = "transformer_blocks.0.attn.norm_q.weight"
    head_width = shapes.length(norm) if norm in shapes else start["attention_head_dim"]
    return {
        "patch_size": patch,
        "in_channels": channels,
        "out_channels": shapes.outputs("proj_out") // patch**2,
        "num_layers": shapes.count("transformer_blocks"),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "joint_attention_dim": shapes.inputs("context_embedder"),
        "caption_projection_dim": width,
        "pooled_projection_dim": shapes.inputs("time_text_embed.text_embedder.linear_1"),
        "pos_embed_max_size": math.isqrt(shapes.length("pos_embed.pos_embed") // width),
        "dual_attention_layers": shapes.numbers("transformer_blocks", "attn2"),
        "qk_norm": (start["qk_norm"] or "rms_norm") if norm in shapes else None,
    }


def z_image(shapes: Shapes, start: Config) -> Config:
    width = shapes.outputs("cap_embedder.1")
    heads = width // sum(start["axes_dims"])
    return {
        "in_channels": shapes.inputs("all_x_embedder.2-1") // _Z_IMAGE_PATCH_AREA,
        "dim": width,
        "n_layers": shapes.count("layers"),
        "n_refiner_layers": shapes.count("noise_refiner"),
        "n_heads": heads,
        "n_kv_heads": heads,
        "cap_feat_dim": shapes.inputs("cap_embedder.1"),
    }


def qwen_image(shapes: Shapes, start: Config) -> Config:
    head_width = shapes.length("transformer_blocks.0.attn.norm_q.weight")
    return {
        "in_channels": shapes.inputs("img_in"),
        "out_channels": shapes.outputs("proj_out") // start["patch_size"] ** 2,
        "num_layers": shapes.count("transformer_blocks"),
        "attention_head_dim": head_width,
        "num_attention_heads": shapes.outputs("img_in") // head_width,
        "joint_attention_dim": shapes.inputs("txt_in"),
    }


def wan(shapes: Shapes, start: Config) -> Config:
    width, patch = shapes.inputs("proj_out"), shapes.of("patch_embedding.weight", 3)[-3:]
    image, image_keys = "condition_embedder.image_embedder.norm1.weight", "blocks.0.attn2.add_k_proj"
    return {
        "patch_size": list(patch),
        "num_attention_heads": width // start["attention_head_dim"],
        "in_channels": shapes.length("patch_embedding.weight") // width // math.prod(patch),
        "out_channels": shapes.outputs("proj_out") // math.prod(patch),
        "text_dim": shapes.inputs("condition_embedder.text_embedder.linear_1"),
        "freq_dim": shapes.inputs("condition_embedder.time_embedder.linear_1"),
        "ffn_dim": shapes.inputs("blocks.0.ffn.net.2"),
        "num_layers": shapes.count("blocks"),
        "image_dim": shapes.length(image) if image in shapes else None,
        "added_kv_proj_dim": shapes.inputs(image_keys) if f"{image_keys}.weight" in shapes else None,
    }


def unet(shapes: Shapes, start: Config) -> Config:
    widths = _level_widths(shapes, "down_blocks")
    found = _unet_blocks(shapes, len(widths)) | {
        "in_channels": shapes.of("conv_in.weight", 4)[1],
        "out_channels": shapes.length("conv_out.bias"),
        "block_out_channels": widths,
    }
    attentions = [name.removesuffix(".proj_in.weight") for name in shapes.shapes if name.endswith(".proj_in.weight")]
    if not attentions:
        raise MissingTensorError("down_blocks.1.attentions.0.proj_in.weight")
    found["cross_attention_dim"] = shapes.inputs(f"{attentions[0]}.transformer_blocks.0.attn2.to_k")
    is_xl = "add_embedding.linear_1.weight" in shapes
    found["addition_embed_type"] = "text_time" if is_xl else None
    if is_xl:
        found["addition_time_embed_dim"] = start["addition_time_embed_dim"] or _SDXL_SIZE_EMBEDDING
        found["projection_class_embeddings_input_dim"] = shapes.inputs("add_embedding.linear_1")
    guidance = "time_embedding.cond_proj"
    found["time_cond_proj_dim"] = shapes.inputs(guidance) if f"{guidance}.weight" in shapes else None
    if start["sample_size"] is None:  # no config was given
        found["sample_size"] = 128 if is_xl else 64
        found["use_linear_projection"] = is_xl or len(shapes.of(f"{attentions[0]}.proj_in.weight", 2)) == 2
        # Despite its name, this is the number of heads. SD 1 has the default.
        if found["use_linear_projection"]:
            found["attention_head_dim"] = [width // _SDXL_HEAD_WIDTH for width in widths]
    return found


def _unet_blocks(shapes: Shapes, levels: int) -> Config:
    """Distilled UNets leave out layers here and there, so each attention's depth is counted by itself."""

    def depths(block: str) -> list[int]:
        attentions = range(shapes.count(f"{block}.attentions"))
        return [shapes.count(f"{block}.attentions.{index}.transformer_blocks") for index in attentions]

    down = [depths(f"down_blocks.{level}") for level in range(levels)]
    up = [depths(f"up_blocks.{level}") for level in range(levels)]
    middle = depths("mid_block")
    middle_type = None
    if shapes.count("mid_block.resnets"):
        middle_type = "UNetMidBlock2DCrossAttn" if middle else "UNetMidBlock2D"
    # The middle block takes its depth from the last level's entry.
    entries = [*down[:-1], down[-1] or middle]
    return {
        "down_block_types": ["CrossAttnDownBlock2D" if level else "DownBlock2D" for level in down],
        "up_block_types": ["CrossAttnUpBlock2D" if level else "UpBlock2D" for level in up],
        "mid_block_type": middle_type,
        "layers_per_block": shapes.count("down_blocks.0.resnets"),
        "transformer_layers_per_block": list(map(_one_if_alike, entries)),
        "reverse_transformer_layers_per_block": list(map(_one_if_alike, up)),
    }


def _one_if_alike(depths: list[int]) -> int | list[int]:
    return depths if len(set(depths)) > 1 else max(depths, default=1)


def vae(shapes: Shapes, start: Config) -> Config:
    widths = _level_widths(shapes, "encoder.down_blocks")
    found = {
        "in_channels": shapes.of("encoder.conv_in.weight", 4)[1],
        "out_channels": shapes.length("decoder.conv_out.bias"),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "block_out_channels": widths,
        "layers_per_block": shapes.count("encoder.down_blocks.0.resnets"),
        "latent_channels": shapes.of("decoder.conv_in.weight", 4)[1],
        "use_quant_conv": "quant_conv.weight" in shapes,
        "use_post_quant_conv": "post_quant_conv.weight" in shapes,
        "mid_block_add_attention": shapes.count("decoder.mid_block.attentions") > 0,
    }
    if "decoder_block_out_channels" in start:
        found["decoder_block_out_channels"] = _level_widths(shapes, "decoder.up_blocks")[::-1]
    return found


def _level_widths(shapes: Shapes, blocks: str) -> list[int]:
    return [shapes.length(f"{blocks}.{level}.resnets.0.conv2.bias") for level in range(shapes.count(blocks) or 1)]


def wan_vae(shapes: Shapes, start: Config) -> Config:
    found = {"base_dim": shapes.length("encoder.conv_in.bias"), "z_dim": shapes.length("post_quant_conv.bias")}
    if "decoder_base_dim" in start:
        found["decoder_base_dim"] = shapes.length("decoder.conv_in.bias") // start["dim_mult"][-1]
    return found
