"""The config of a part whose file has none, or differs from the pipeline's own part in its depth or width."""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from meta_backend.errors import ModelFileError
from meta_backend.integrations.dialects.families import Family
from meta_backend.integrations.dialects.measuring import Config, MissingTensorError, Shapes
from meta_backend.integrations.dialects.part_tensors import lacking
from meta_backend.io.checkpoints.checkpoint import Checkpoint

_NEEDS_A_CONFIG = "give the pipeline that it belongs to, or put its config.json beside it"
# The VAEs of these models have the same tensors as those of others, but scale their latents differently.
_LATENT_SCALES = {
    "SD 1.5": {"scaling_factor": 0.18215, "sample_size": 512},
    "SDXL": {"scaling_factor": 0.13025, "sample_size": 1024},
    "SD3": {"scaling_factor": 1.5305, "shift_factor": 0.0609, "sample_size": 1024},
    "FLUX.1": {"scaling_factor": 0.3611, "shift_factor": 0.1159, "sample_size": 1024},
}
_DENOISER_MARKS = {"SDXL": ".label_emb.", "SD 1.5": ".input_blocks.", "SD3": ".joint_blocks.", "FLUX.1": ".img_in."}


def measured_config(
    part: Checkpoint, kind: Any, family: Family, shapes: Shapes, start: Mapping[str, Any] | None
) -> Config:
    """`start`, or else the published model's config, with every size that the shapes show."""
    if family.measure is None:
        raise ModelFileError(f"{part.source} has no config, which {family.label} needs; {_NEEDS_A_CONFIG}")
    config = _complete(kind, family.published if start is None else start)
    try:
        config |= family.measure(shapes, config)
    except MissingTensorError as error:
        raise lacking(part, family, list(error.args)) from None
    except ZeroDivisionError:
        raise ModelFileError(f"{part.source} has empty tensors; it is damaged") from None
    # diffusers would put the defaults back for the fields that this lists.
    config.pop("_use_default_values", None)
    if start is None and "scaling_factor" in config:
        config |= _latent_scales(part, config["latent_channels"])
    _check_unmeasured(part, config)
    return config


def check_interface(part: Checkpoint, kind: Any, family: Family, found: Config, own: Mapping[str, Any]) -> None:
    """The part must take and give what the pipeline's `own` part does."""
    ours, theirs = _complete(kind, found), _complete(kind, own)
    for config in (ours, theirs):
        if "out_channels" in config and config["out_channels"] is None:
            config["out_channels"] = config["in_channels"]
    for key in family.interface:
        if ours[key] != theirs[key]:
            raise ModelFileError(
                f"{part.source} is of another model than the pipeline: its {key} is {ours[key]}, and the pipeline "
                f"needs {theirs[key]}. Give a file of the pipeline's model, or the pipeline that this file belongs to"
            )
    if ours.get("in_channels") != theirs.get("in_channels"):
        warnings.warn(
            f"{part.source} takes {ours['in_channels']} channels, where the pipeline's own part takes "
            f"{theirs['in_channels']}; it works only in a pipeline that gives it those, such as one for inpainting",
            stacklevel=1,
        )


def _complete(kind: Any, config: Mapping[str, Any]) -> Config:
    parameters = inspect.signature(kind.__init__).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty} | dict(config)


def _latent_scales(part: Checkpoint, channels: int) -> Mapping[str, Any]:
    """An all-in-one file shows by its denoiser which model the VAE is for."""
    names = part.within("").names()
    for model, mark in _DENOISER_MARKS.items():
        if any(mark in name for name in names):
            return _LATENT_SCALES[model]
    model = "SD 1.5" if channels == 4 else "FLUX.1"
    warnings.warn(
        f"{part.source} has no config, so it is taken to scale its latents as {model} does; if not, {_NEEDS_A_CONFIG}",
        stacklevel=1,
    )
    return _LATENT_SCALES[model]


def _check_unmeasured(part: Checkpoint, config: Config) -> None:
    """Some fields that no shape shows must agree with ones that were measured."""
    axes, means = config.get("axes_dims_rope"), config.get("latents_mean")
    if axes and sum(axes) != config["attention_head_dim"]:
        problem = f"heads of width {config['attention_head_dim']}, which RoPE's axes {tuple(axes)} do not fill"
    elif means and len(means) != config.get("z_dim", len(means)):
        problem = f"{config['z_dim']} latent channels, whose means and deviations are not known"
    else:
        return
    raise ModelFileError(f"{part.source} has {problem}; {_NEEDS_A_CONFIG}")
