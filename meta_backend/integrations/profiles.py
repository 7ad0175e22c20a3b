"""What each family of diffusers pipelines does with its text encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PipelineProfile:
    """What a pipeline reads of its encoder's results, so that the rest need not be computed."""

    layers: Sequence[int] | None = None
    """The hidden states that it reads. None stands for all."""
    drops_padding: bool = False
    width_key: str | None = None
    """The key in the denoiser's config for the width of the text that it takes, from the encoder that is not CLIP."""
    joined_layers: int = 1
    """How many hidden states lie side by side in that width."""
    sends_images: bool = False
    """Every prompt goes through the vision tower of the encoder that is not CLIP, along with an image."""


# By how a pipeline's class name starts. The first match counts.
_PROFILES = {
    "Flux2Klein": PipelineProfile((9, 18, 27), width_key="joint_attention_dim", joined_layers=3),
    "Flux2": PipelineProfile((10, 20, 30), width_key="joint_attention_dim", joined_layers=3),
    "Flux": PipelineProfile(width_key="joint_attention_dim"),
    "HunyuanVideoImageToVideo": PipelineProfile(sends_images=True),
    "LongCatImageEdit": PipelineProfile(sends_images=True),
    "QwenImageEdit": PipelineProfile(sends_images=True),
    "QwenImage": PipelineProfile((-1,), drops_padding=True, width_key="joint_attention_dim"),
    "StableDiffusion3": PipelineProfile((-2, -1), width_key="joint_attention_dim"),
    "StableDiffusion": PipelineProfile((-2, -1)),
    "Wan": PipelineProfile(drops_padding=True, width_key="text_dim"),
    "ZImage": PipelineProfile((-2,), drops_padding=True, width_key="cap_feat_dim"),
}


def profile_of(pipeline: Any) -> PipelineProfile:
    """A subclass counts as the pipeline of diffusers that it derives from."""
    name = next(kind.__name__ for kind in type(pipeline).__mro__ if kind.__module__.startswith("diffusers.pipelines."))
    return next((profile for start, profile in _PROFILES.items() if name.startswith(start)), PipelineProfile())
