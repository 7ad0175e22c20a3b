"""diffusers' functions that rename the tensors of original checkpoints. Importing this imports diffusers and torch.

They are not public. Each takes a dict of tensors, which it may empty, and returns a dict under diffusers' names.
"""

from collections.abc import Callable
from typing import Any

from diffusers.loaders import single_file_utils

Tensors = dict[str, Any]
Converter = Callable[[Tensors], Tensors]

convert_flux: Converter = single_file_utils.convert_flux_transformer_checkpoint_to_diffusers
convert_flux2: Converter = single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers
convert_sd3: Converter = single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers
convert_wan: Converter = single_file_utils.convert_wan_transformer_to_diffusers
convert_wan_vae: Converter = single_file_utils.convert_wan_vae_to_diffusers
convert_z_image: Converter = single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers


def convert_unet(tensors: Tensors, layers_per_block: int, embeds_sizes: bool) -> Tensors:
    """With `embeds_sizes`, the UNet is told the picture's size and crop, as SDXL's is."""
    config = {"layers_per_block": layers_per_block, "addition_embed_type": "text_time" if embeds_sizes else None}
    prefixed = {single_file_utils.LDM_UNET_KEY + name: tensor for name, tensor in tensors.items()}
    return single_file_utils.convert_ldm_unet_checkpoint(prefixed, config)


def convert_vae(tensors: Tensors, levels: int) -> Tensors:
    """`levels` is the number of resolutions."""
    config = {"down_block_types": [None] * levels, "up_block_types": [None] * levels}
    return single_file_utils.convert_ldm_vae_checkpoint(tensors, config)
