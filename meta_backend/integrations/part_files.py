"""Opens the files of one part of a pipeline, such as its denoiser or its VAE. Only their headers are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from meta_backend.errors import ModelFileError
from meta_backend.integrations.dialects import part_tensors
from meta_backend.integrations.dialects.families import Family, family_of
from meta_backend.integrations.dialects.measuring import Shapes
from meta_backend.integrations.dialects.part_config import check_interface, measured_config
from meta_backend.integrations.dialects.stand_in import StandIn
from meta_backend.io.checkpoints.checkpoint import Checkpoint
from meta_backend.io.checkpoints.model_source import Source
from meta_backend.io.checkpoints.part_source import open_part_checkpoint
from meta_backend.io.tensors import views
from meta_backend.io.tensors.converted_tensor import Weight
from meta_backend.ir.dtypes import Shape

_GGML_RANK = 4


@dataclass(frozen=True)
class PartFiles:
    """A part of a pipeline as its files hold it, under diffusers' names and shapes."""

    config: dict[str, Any]
    """`kind.from_config(config)` builds the module that the tensors belong to."""
    weights: dict[str, Weight]
    """The float entries of that module's `state_dict()`. Only those of linear layers can be quantized."""
    source: str
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    """The other entries, such as counters."""


def open_part(
    source: Source, kind: Any, config: Mapping[str, Any] | None, name: str, headers_only: bool = False
) -> PartFiles:
    """Find a part's tensors, and the config that they fit.

    Args:
        source: A file, a folder or a hub name, of the part or of a whole pipeline.
        kind: The class of diffusers that the pipeline wants.
        config: That of the pipeline's own part, if it is known. Depth and width follow the file.
        name: The part's name in the pipeline, such as "transformer", "unet" or "vae".
        headers_only: Download no weights. The result is then good only for planning.

    Raises:
        ModelFileError: The source holds another model or a LoRA, or a tensor is missing, extra or misshapen.
    """
    family = family_of(kind)
    part = part_tensors.select_part(open_part_checkpoint(source, name, headers_only), name)
    tensors = part_tensors.converted_tensors(part, family)

    found = _stated_config(part, kind, config)
    module = None if found is None else _empty_module(part, kind, found)
    if found is None or not _fits(module, tensors):
        part_tensors.check_family(part, family, name)
        if found is None or (family.measure and not _has_own_config(part)):
            shapes = Shapes({key: tensor.shape for key, tensor in tensors.items()})
            found = measured_config(part, kind, family, shapes, found)
            module = None
    if config is not None:
        check_interface(part, kind, family, found, config)
    if module is None:
        module = _empty_module(part, kind, found)
    if flags := [key for flag, key in family.flags.items() if flag in part]:
        found |= dict.fromkeys(flags, True)
        found.pop("_use_default_values", None)
    _check_tensors(part, family, module, tensors)
    return _gathered(part, module, tensors, found, headers_only)


def _has_own_config(part: Checkpoint) -> bool:
    """Whether it is a folder with a config.json. The one beside a loose file may be that of another model."""
    return part.is_whole_folder and bool(part.settings)


def _stated_config(part: Checkpoint, kind: Any, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
    declared = part.settings.get("_class_name")
    is_of_kind = declared in [base.__name__ for base in kind.__mro__]
    if _has_own_config(part):
        if declared and not is_of_kind:
            raise ModelFileError(
                f"{part.source} holds a {declared}, but the pipeline needs a {kind.__name__}; "
                "give a folder of that model, or the pipeline that this folder belongs to"
            )
        return dict(part.settings)
    if given is not None:
        return dict(given)
    return dict(part.settings) if is_of_kind else None


def _empty_module(part: Checkpoint, kind: Any, config: Mapping[str, Any]) -> Any:
    if "quantization_config" in config:
        raise ModelFileError(
            f"{part.source} was quantized by another library (its config has a quantization_config); "
            "use the model in floats, or a GGUF of it"
        )
    try:
        with torch.device("meta"):
            return kind.from_config(dict(config))
    except (ValueError, TypeError, IndexError, AssertionError, ArithmeticError, RuntimeError) as error:
        raise ModelFileError(f"the sizes of {part.source} do not make a {kind.__name__}: {error}") from error


def _fits(module: Any, tensors: Mapping[str, StandIn]) -> bool:
    state = module.state_dict()
    return state.keys() == tensors.keys() and all(_is_shaped(tensors[key], tuple(state[key].shape)) for key in state)


def _is_shaped(tensor: StandIn, wanted: Shape) -> bool:
    """Converters add and drop dimensions of size 1, and stable-diffusion.cpp merges the first two of five."""
    if tensor.rows is not None:
        return tensor.shape == wanted
    forms = [wanted]
    if len(wanted) > _GGML_RANK:
        forms.append((wanted[0] * wanted[1], *wanted[2:]))
    return any(_squeezed(tensor.shape) == _squeezed(form) for form in forms)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _check_tensors(part: Checkpoint, family: Family, module: Any, tensors: Mapping[str, StandIn]) -> None:
    state = module.state_dict()
    # Only training reads a batch norm's counter, so converters drop it.
    if missing := [key for key in state if key not in tensors and not key.endswith(".num_batches_tracked")]:
        raise part_tensors.lacking(part, family, missing)
    used = {tensor.name for key, tensor in tensors.items() if key in state}
    if extra := [name for name in part_tensors.own_names(part, family) if name not in used]:
        raise part_tensors.unexpected(part, family, extra)
    for key, tensor in tensors.items():
        if key in state and not _is_shaped(tensor, wanted := tuple(state[key].shape)):
            part.require(tensor.name, part.any_shape(tensor.name))  # an unknown type explains a strange shape
            subject = "it" if tensor.rows is None else f"its rows for {key!r}"
            raise ModelFileError(
                f"{part.source}: tensor {part.prefix + tensor.name!r} has shape {part.any_shape(tensor.name)}, but the "
                f"rest of the model calls for {subject} to be {wanted}; it is damaged or mislabelled"
            )


def _gathered(
    part: Checkpoint, module: Any, tensors: Mapping[str, StandIn], config: dict[str, Any], headers_only: bool
) -> PartFiles:
    matrices = {f"{name}.weight" for name, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)}
    weights, arrays = {}, {}
    for key, entry in module.state_dict().items():
        shape = tuple(entry.shape)
        if entry.is_floating_point():
            weights[key] = _weight(part, tensors[key], shape, key in matrices)
        elif key in tensors and not headers_only:
            arrays[key] = part.array(tensors[key].name).reshape(shape)
        else:
            arrays[key] = np.zeros(shape, np.int64)
    part.refuse_stray_scales()
    return PartFiles(config, weights, part.source, arrays)


def _weight(part: Checkpoint, tensor: StandIn, shape: Shape, is_matrix: bool) -> Weight:
    weight = part.require(tensor.name, part.any_shape(tensor.name), is_matrix)
    if not is_matrix:
        weight = views.as_floats(weight)
    return views.reshaped(weight, shape) if tensor.rows is None else views.with_rows(weight, tensor.rows)
