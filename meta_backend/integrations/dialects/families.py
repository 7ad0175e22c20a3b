"""The families of denoisers and VAEs whose original files are read."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from meta_backend.compat import diffusers_files
from meta_backend.compat.diffusers_files import Converter
from meta_backend.integrations.dialects import measuring, renaming
from meta_backend.integrations.dialects.measuring import Config, Shapes


@dataclass(frozen=True)
class Family:
    """Models that share their tensors' names. The marks are the starts of names that no other family has."""

    label: str
    classes: tuple[str, ...]
    """The classes of diffusers that run it."""
    mark: str
    """Under diffusers' names."""
    original_mark: str | None = None
    convert: Converter = dict
    """From the original names to those of diffusers."""
    measure: Callable[[Shapes, Config], Config] | None = None
    interface: tuple[str, ...] = ()
    """The fields of its config that the pipeline's other parts depend on."""
    published: Mapping[str, Any] = field(default_factory=dict)
    """What no shape shows, where the published models differ from the class's defaults."""
    harmless: tuple[str, ...] = ()
    """Patterns for tensors that the authors' code does not use either."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """Empty tensors by which ComfyUI's files turn on a field of the config."""

    def has_original_names(self, names: Collection[str]) -> bool:
        return self.original_mark is not None and any(name.startswith(self.original_mark) for name in names)

    def is_in(self, names: Collection[str]) -> bool:
        return self.has_original_names(names) or any(name.startswith(self.mark) for name in names)


# A file is of the first family whose mark it has.
FAMILIES = (
    Family(
        "a FLUX.2 transformer",
        ("Flux2Transformer2DModel",),
        mark="single_stream_modulation.linear.",
        original_mark="single_stream_modulation.lin.",
        convert=diffusers_files.convert_flux2,
        measure=measuring.flux2,
        interface=("joint_attention_dim", "out_channels"),
    ),
    Family(
        "a FLUX.1 transformer",
        ("FluxTransformer2DModel",),
        mark="single_transformer_blocks.0.proj_mlp.",
        original_mark="double_blocks.0.img_mod.lin.",
        convert=renaming.from_flux,
        measure=measuring.flux,
        interface=("joint_attention_dim", "pooled_projection_dim", "out_channels"),
    ),
    Family(
        "an SD3 transformer",
        ("SD3Transformer2DModel",),
        mark="pos_embed.proj.",
        original_mark="joint_blocks.0.",
        convert=diffusers_files.convert_sd3,
        measure=measuring.sd3,
        interface=("joint_attention_dim", "pooled_projection_dim", "out_channels"),
    ),
    Family(
        "a Z-Image transformer",
        ("ZImageTransformer2DModel",),
        mark="all_x_embedder.",
        original_mark="noise_refiner.0.attention.q_norm.",
        convert=diffusers_files.convert_z_image,
        measure=measuring.z_image,
        interface=("cap_feat_dim", "in_channels"),
        published={"axes_lens": [1536, 512, 512]},
        harmless=("norm_final.weight",),
    ),
    Family(
        "a Qwen-Image transformer",
        ("QwenImageTransformer2DModel",),
        mark="transformer_blocks.0.img_mod.",
        measure=measuring.qwen_image,
        interface=("joint_attention_dim", "out_channels"),
        flags={"__index_timestep_zero__": "zero_cond_t"},
    ),
    Family(
        "a Wan transformer",
        ("WanTransformer3DModel",),
        mark="condition_embedder.time_proj.",
        original_mark="head.modulation",
        convert=diffusers_files.convert_wan,
        measure=measuring.wan,
        interface=("text_dim", "out_channels"),
        harmless=("*.norm_added_q.weight",),
    ),
    Family(
        "a Stable Diffusion UNet",
        ("UNet2DConditionModel",),
        mark="down_blocks.1.attentions.0.transformer_blocks.",
        original_mark="input_blocks.0.0.",
        convert=renaming.from_ldm_unet,
        measure=measuring.unet,
        interface=("cross_attention_dim", "addition_embed_type", "out_channels"),
    ),
    Family("a DDPM UNet", ("UNet2DModel",), mark="mid_block.attentions.0.group_norm."),
    Family(
        "a VAE of Wan or Qwen-Image",
        ("AutoencoderKLWan", "AutoencoderKLQwenImage"),
        mark="decoder.norm_out.gamma",
        original_mark="decoder.head.0.gamma",
        convert=renaming.from_wan_vae,
        measure=measuring.wan_vae,
        interface=("z_dim",),
    ),
    Family(
        "a VAE of Stable Diffusion or FLUX",
        ("AutoencoderKL", "AutoencoderKLFlux2"),
        mark="decoder.conv_norm_out.",
        original_mark="decoder.up.0.block.",
        convert=renaming.from_ldm_vae,
        measure=measuring.vae,
        interface=("latent_channels",),
        # What training left in the published files.
        harmless=("loss.*", "model_ema.*"),
    ),
)


def family_of(kind: type) -> Family:
    """Any other class is read under diffusers' names, with a config that is known."""
    names = [base.__name__ for base in kind.__mro__]
    other = Family(f"a {kind.__name__}", (kind.__name__,), mark="")
    return next((family for family in FAMILIES if any(name in family.classes for name in names)), other)


def family_in(names: Collection[str]) -> Family | None:
    return next((family for family in FAMILIES if family.is_in(names)), None)
