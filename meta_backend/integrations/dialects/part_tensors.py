"""Finds one part's tensors in a file that may hold a whole pipeline, and gives them diffusers' names."""

import re
import warnings

from meta_backend.errors import ModelFileError
from meta_backend.integrations.dialects.families import Family, family_in
from meta_backend.integrations.dialects.renaming import with_current_attention_names
from meta_backend.integrations.dialects.stand_in import ConversionError, StandIn
from meta_backend.io.checkpoints.checkpoint import Checkpoint, is_a_note
from meta_backend.io.checkpoints.settings import matches, named

_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "transformer.")
_VAE_PREFIXES = ("first_stage_model.", "vae.")
_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.", "text_encoder")
_PART_PREFIXES = (*_DENOISER_PREFIXES, *_VAE_PREFIXES, *_ENCODER_PREFIXES)
# What training left in all-in-one files: averaged weights, and the noise schedule that the scheduler computes again.
_LEFTOVERS = ("model_ema.*", "*betas", "*alphas_cumprod*", "posterior_*", "logvar", "*sigmas")
_SCHEDULER_FLAGS = {"v_pred": 'prediction_type="v_prediction"', "ztsnr": "rescale_betas_zero_snr=True"}
_IN_A_LORA = re.compile(r"\.(lora[._](A|B|up|down)|lokr_w|hada_w)")


def select_part(checkpoint: Checkpoint, name: str) -> Checkpoint:
    """The checkpoint, under the prefix that the part `name` has there."""
    names = checkpoint.names()
    is_vae = name in ("vae", "vqvae")
    prefixes: tuple[str, ...] = (f"{name}.", *(_VAE_PREFIXES if is_vae else (*_DENOISER_PREFIXES, "model.")))
    if checkpoint.is_whole_folder:  # diffusers saved it, with nothing else in it
        prefixes = ()
    part = checkpoint.within(next((each for each in prefixes if any(n.startswith(each) for n in names)), ""))
    if lora := next(filter(_IN_A_LORA.search, part.names()), None):
        raise ModelFileError(
            f"{checkpoint.source} is a LoRA, with tensors such as {part.prefix + lora!r}, and not a whole model; "
            f"give the {name} that it was made for, and add it with load_lora_weights (--lora)"
        )
    if not names:
        raise ModelFileError(f"{checkpoint.source} holds no tensors")
    if part.prefix:
        _warn_of_the_rest(part, [each for each in names if not each.startswith(part.prefix)], is_vae)
    return part


def check_family(part: Checkpoint, family: Family, name: str) -> None:
    """Call this when the names do not fit, to say what the file holds instead."""
    names = part.names()
    if family.is_in(names):
        return
    found = family_in(names) or family_in([each.removeprefix(p) for p in _PART_PREFIXES for each in names])
    content = found.label if found and found is not family else f"tensors such as {part.prefix + names[0]!r}"
    raise ModelFileError(
        f"{part.source} holds {content}, but the pipeline's {name} is {family.label}; "
        "give a file of that model, or the pipeline that this file belongs to"
    )


def own_names(part: Checkpoint, family: Family) -> list[str]:
    """The names of the part's tensors, less the notes on them and all that is known to play no part."""
    # stable-diffusion.cpp may put a VAE beside a denoiser that has no prefix.
    other_parts = () if part.prefix or part.is_whole_folder else _PART_PREFIXES
    names = [name for name in part.names() if not name.startswith(other_parts) and not is_a_note(name)]
    return [name for name in names if name not in family.flags and not matches(name, family.harmless)]


def converted_tensors(part: Checkpoint, family: Family) -> dict[str, StandIn]:
    """By diffusers' names. diffusers may leave out a tensor that it does not know."""
    tensors = {name: StandIn(name, part.any_shape(name)) for name in own_names(part, family)}
    if not family.has_original_names(tensors):
        return with_current_attention_names(tensors)
    try:
        converted = family.convert(dict(tensors))
    except ConversionError as error:
        raise ModelFileError(
            f"{part.source}: tensor {part.prefix + error.tensor.name!r} has shape {error.tensor.shape}, which does not "
            f"fit {family.label}; it is damaged or mislabelled"
        ) from None
    except KeyError as error:
        # diffusers has looked for a tensor in the file, or for a piece of a name in its own tables.
        key = str(error.args[0])
        if unknown := [name for name in tensors if f".{key}." in f".{name}"]:
            raise unexpected(part, family, unknown) from None
        raise lacking(part, family, [key]) from None
    except (IndexError, ValueError) as error:
        raise ModelFileError(f"{part.source} lacks whole blocks of {family.label}; it is incomplete") from error
    if absent := [name for name, tensor in converted.items() if tensor is None]:
        raise lacking(part, family, absent)
    return converted


def lacking(part: Checkpoint, family: Family, names: list[str]) -> ModelFileError:
    is_a_shard = re.search(r"-\d+-of-\d+\.safetensors$", part.source)
    advice = "it is one of several shards, so name its folder" if is_a_shard else "it is incomplete or another model"
    return ModelFileError(f"{part.source} lacks {named(names)}, which {family.label} needs; {advice}")


def unexpected(part: Checkpoint, family: Family, names: list[str]) -> ModelFileError:
    return ModelFileError(
        f"{part.source} has the unexpected tensor {named([part.prefix + name for name in names])}; it is a variant of "
        f"{family.label} that is not supported. If a tensor plays no part in the result, save the file without it"
    )


def _warn_of_the_rest(part: Checkpoint, names: list[str], is_vae: bool) -> None:
    for flag, setting in _SCHEDULER_FLAGS.items():
        if flag in names and not is_vae:
            warnings.warn(f"{part.source} is marked {flag!r}, so its scheduler needs {setting}", stacklevel=1)
    rest = [name for name in names if not name.startswith(_PART_PREFIXES) and name not in _SCHEDULER_FLAGS]
    unknown = [name for name in rest if not matches(name, _LEFTOVERS) and not is_a_note(name)]
    # Beside a VAE may lie a denoiser without a prefix.
    if unknown and not (is_vae and family_in(unknown)):
        warnings.warn(f"{part.source} also has {named(unknown)}, which is not used", stacklevel=1)
