"""From the names of a model's authors, which ComfyUI and stable-diffusion.cpp keep, to those of diffusers.

diffusers does nearly all of this. What is here prepares its input, or covers files that it does not read.
"""

import re
from collections.abc import Iterable

from meta_backend.compat import diffusers_files
from meta_backend.compat.diffusers_files import Tensors

Renames = Iterable[tuple[str, str]]

_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
# Wan 2.2 groups the layers of its VAE by resolution, and diffusers converts only the flat lists of Wan 2.1.
_WAN_GROUP = re.compile(r"(encoder\.down|decoder\.up)samples\.\d+\.(down|up)samples\.")
_IN_WAN_GROUPS = (
    (r"\.(down|up)samples\.(\d+)\.\1samples\.\d+\.(resample|time_conv)\.", r".\1_blocks.\2.\1sampler.\3."),
    (r"\.(down|up)samples\.(\d+)\.\1samples\.", r".\1_blocks.\2.resnets."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
)


def indices(names: Iterable[str], pattern: str) -> list[int]:
    """The numbers that the pattern's group takes at the start of the names, in order."""
    compiled = re.compile(pattern)
    return sorted({int(found[1]) for name in names if (found := compiled.match(name))})


def with_current_attention_names(tensors: Tensors) -> Tensors:
    """Folders that early versions of diffusers saved have other names for attention without a context."""
    return _renamed(tensors, [(rf"(\.attentions\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in _OLD_ATTENTION.items()])


def from_ldm_unet(tensors: Tensors) -> Tensors:
    blocks = indices(tensors, r"input_blocks\.(\d+)\.")
    downsamplers = indices(tensors, r"input_blocks\.(\d+)\.0\.op\.")
    # The first block is the input's convolution.
    layers_per_block = min(downsamplers, default=len(blocks)) - 1
    return diffusers_files.convert_unet(tensors, layers_per_block, "label_emb.0.0.weight" in tensors)


def from_ldm_vae(tensors: Tensors) -> Tensors:
    # FLUX.2 keeps these two convolutions within its encoder and decoder, and adds the statistics of its latents.
    tensors = _renamed(tensors, [(r"^(?:encoder|decoder)\.((?:post_)?quant_conv\.)", r"\1")])
    statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
    levels = max(indices(tensors, r"decoder\.up\.(\d+)\.")) + 1
    return diffusers_files.convert_vae(tensors, levels) | statistics


def from_flux(tensors: Tensors) -> Tensors:
    # ComfyUI may save a norm's scale as its weight.
    return diffusers_files.convert_flux(_renamed(tensors, [(r"\.(query_norm|key_norm)\.weight$", r".\1.scale")]))


def from_wan_vae(tensors: Tensors) -> Tensors:
    grouped = {name: tensor for name, tensor in tensors.items() if _WAN_GROUP.match(name)}
    others = {name: tensor for name, tensor in tensors.items() if name not in grouped}
    return diffusers_files.convert_wan_vae(others) | _renamed(grouped, _IN_WAN_GROUPS)


def _renamed(tensors: Tensors, renames: Renames) -> Tensors:
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
