"""Gives the tensors of diffusers' models the names and layouts of their authors' files.

The tests check each of these functions by reading its result back with diffusers.
"""

import re

import torch

_FLUX_STEM = {
    r"^x_embedder": "img_in",
    r"^context_embedder": "txt_in",
    r"^time_\w+\.timestep_embedder": "time_in",
    r"^time_\w+\.text_embedder": "vector_in",
    r"^time_\w+\.guidance_embedder": "guidance_in",
    r"_in\.linear_1": "_in.in_layer",
    r"_in\.linear_2": "_in.out_layer",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
}
_FLUX_BLOCKS = {
    r"^transformer_blocks": "double_blocks",
    r"^single_transformer_blocks": "single_blocks",
    r"^(single.*)\.norm\.linear": r"\1.modulation.lin",
    r"^(single.*)\.attn\.(to_qkv_mlp_proj|to_q)\.": r"\1.linear1.",
    r"^(single.*)\.(proj_out|attn\.to_out)": r"\1.linear2",
    r"^(single.*)\.attn\.norm_": r"\1.norm.",
    r"norm1\.linear": "img_mod.lin",
    r"norm1_context\.linear": "txt_mod.lin",
    r"attn\.to_q": "img_attn.qkv",
    r"attn\.add_q_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.norm_added_": "txt_attn.norm.",
    r"attn\.norm_": "img_attn.norm.",
    r"norm\.q\.weight": "norm.query_norm.scale",
    r"norm\.k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"net\.0\.proj|linear_in": "0",
    r"net\.2|linear_out": "2",
}
_SD3 = {
    r"^pos_embed\.pos_embed": "pos_embed",
    r"^pos_embed\.proj": "x_embedder.proj",
    r"^time_text_embed\.timestep_embedder": "t_embedder",
    r"^time_text_embed\.text_embedder": "y_embedder",
    r"linear_1": "mlp.0",
    r"linear_2": "mlp.2",
    r"^proj_out": "final_layer.linear",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    r"^transformer_blocks": "joint_blocks",
    r"norm1\.linear": "x_block.adaLN_modulation.1",
    r"norm1_context\.linear": "context_block.adaLN_modulation.1",
    r"(attn2?)\.to_q": r"x_block.\1.qkv",
    r"(attn2?)\.to_out\.0": r"x_block.\1.proj",
    r"attn\.add_q_proj": "context_block.attn.qkv",
    r"attn\.to_add_out": "context_block.attn.proj",
    r"attn\.norm_added_": "context_block.attn.ln_",
    r"(attn2?)\.norm_": r"x_block.\1.ln_",
    r"\.ff\.": ".x_block.mlp.",
    r"\.ff_context\.": ".context_block.mlp.",
    r"net\.0\.proj": "fc1",
    r"net\.2": "fc2",
}
_Z_IMAGE = {r"^all_(\w+)\.2-1": r"\1", r"to_q": "qkv", r"to_out\.0": "out", r"norm_([qk])\.": r"\1_norm."}
_WAN = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^scale_shift_table": "head.modulation",
    r"^proj_out": "head.head",
    r"scale_shift_table": "modulation",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"net\.0\.proj": "0",
    r"net\.2": "2",
    r"norm2": "norm3",
}
_UNET = {
    r"^time_embedding\.linear_1": "time_embed.0",
    r"^time_embedding\.linear_2": "time_embed.2",
    r"^add_embedding\.linear_1": "label_emb.0.0",
    r"^add_embedding\.linear_2": "label_emb.0.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets\.\d)\.norm1": r"\1.in_layers.0",
    r"(resnets\.\d)\.norm2": r"\1.out_layers.0",
    r"conv1": "in_layers.2",
    r"conv2": "out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    r"^mid_block\.attentions\.0": "middle_block.1",
    r"^mid_block\.resnets\.(\d)": lambda found: f"middle_block.{2 * int(found[1])}",
}
_VAE = {
    r"conv_norm_out": "norm_out",
    r"conv_shortcut": "nin_shortcut",
    r"down_blocks": "down",
    r"(down|up)samplers\.0": r"\1sample",
    r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"resnets": "block",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"group_norm": "norm",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
}
_WAN_VAE = {
    r"\.norm1\.": ".residual.0.",
    r"\.conv1\.": ".residual.2.",
    r"\.norm2\.": ".residual.3.",
    r"\.conv2\.": ".residual.6.",
    r"conv_shortcut": "shortcut",
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.(\d)": lambda found: f"middle.{2 * int(found[1])}",
}


def _renamed(tensors, renames):
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _fused(tensors):
    """Each query's projection takes in those of its keys and values, and in FLUX.1's single blocks the MLP's."""
    tensors = dict(tensors)
    for name in [name for name in tensors if re.search(r"\.(to_q|add_q_proj)\.", name)]:
        others = [re.sub(r"(to_|add_)q", rf"\1{letter}", name) for letter in "kv"]
        if name.startswith("single_"):
            others.append(name.replace("attn.to_q", "proj_mlp"))
        tensors[name] = torch.cat([tensors[name], *map(tensors.pop, others)])
    return tensors


def _shift_first(tensors, *layers):
    """diffusers has the scale before the shift."""
    return {name: x.roll(len(x) // 2, 0) if name.startswith(layers) else x for name, x in tensors.items()}


def flux(tensors, config):
    """For FLUX.1 and FLUX.2."""
    return _renamed(_shift_first(_fused(tensors), "norm_out."), _FLUX_STEM | _FLUX_BLOCKS)


def sd3(tensors, config):
    last = f"transformer_blocks.{config['num_layers'] - 1}.norm1_context."
    return _renamed(_shift_first(_fused(tensors), "norm_out.", last), _SD3)


def z_image(tensors, config):
    return _renamed(_fused(tensors), _Z_IMAGE)


def wan(tensors, config):
    return _renamed(tensors, _WAN)


def unet(tensors, config):
    per_level = config["layers_per_block"] + 1

    def place(found):
        side, level, kind, index = found[1], int(found[2]), found[3], int(found[4])
        first = level * per_level
        if kind == "downsamplers":
            return f"input_blocks.{first + per_level}.0.op"
        if kind == "upsamplers":
            slot = 2 if "CrossAttn" in config["up_block_types"][level] else 1
            return f"output_blocks.{first + per_level - 1}.{slot}.conv"
        block = f"input_blocks.{first + index + 1}" if side == "down" else f"output_blocks.{first + index}"
        return f"{block}.{1 if kind == 'attentions' else 0}"

    return _renamed(tensors, _UNET | {r"^(down|up)_blocks\.(\d)\.(\w+)\.(\d)(\.conv\b)?": place})


def vae(tensors, config):
    last = len(config["block_out_channels"]) - 1
    tensors = {name: x[..., None, None] if x.ndim == 2 else x for name, x in tensors.items()}
    return _renamed(tensors, _VAE | {r"up_blocks\.(\d)": lambda found: f"up.{last - int(found[1])}"})


def wan_vae(tensors, config):
    blocks = config["num_res_blocks"]
    if config.get("is_residual"):  # Wan 2.2
        places = {
            r"(down|up)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
            r"down_blocks\.(\d)\.downsampler": rf"downsamples.\1.downsamples.{blocks}",
            r"up_blocks\.(\d)\.upsampler": rf"upsamples.\1.upsamples.{blocks + 1}",
        }
    else:
        per_level = blocks + 2
        places = {
            r"down_blocks": "downsamples",
            r"up_blocks\.(\d)\.resnets\.(\d)": lambda found: f"upsamples.{int(found[1]) * per_level + int(found[2])}",
            r"up_blocks\.(\d)\.upsamplers\.0": lambda found: f"upsamples.{(int(found[1]) + 1) * per_level - 1}",
        }
    return _renamed(tensors, _WAN_VAE | places)
