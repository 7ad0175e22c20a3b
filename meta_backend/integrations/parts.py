"""The places of a pipeline's denoisers and its VAE, and the modules that fill them from files."""

import inspect
import os
import typing
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from meta_backend.compat.torch_export import HOST
from meta_backend.errors import InputError
from meta_backend.integrations.own_files import has_own_files, own_folder, stored_class
from meta_backend.integrations.part_files import open_part
from meta_backend.integrations.stand_ins import StandIn
from meta_backend.io.checkpoints.model_folder import CONFIG
from meta_backend.io.checkpoints.model_source import Source

DENOISERS = ("unet", "transformer", "transformer_2")
VAE = "vae"


def chosen_parts(pipeline: Any, denoiser: object, vae: object) -> dict[str, Source | None]:
    """By name, the parts that those arguments of `shard_pipeline` ask for, each with the files that replace it."""
    chosen: dict[str, Source | None] = {}
    for argument, given, names in (("denoiser", denoiser, DENOISERS), ("vae", vae, (VAE,))):
        places = [name for name in names if name in pipeline.components]
        if given is False or given is None:
            continue
        if given is True:
            chosen |= dict.fromkeys(_at_hand(pipeline, places, argument))
        elif isinstance(given, str | os.PathLike) and places:
            if len(filled := [name for name in places if _is_at_hand(pipeline, name)]) > 1:
                raise InputError(f"this pipeline has the denoisers {filled}; give a dict from those names to files")
            chosen[places[0]] = given
        elif isinstance(given, Mapping) and given and given.keys() <= set(places):
            chosen |= given
        else:
            has = f"this pipeline has {places}" if places else f"{type(pipeline).__name__} has none"
            raise InputError(f"{argument} is {given!r}, but {has}; give True, False, a file, a folder or a hub name")
    return chosen


def _at_hand(pipeline: Any, places: list[str], argument: str) -> list[str]:
    """A pipeline that works on pixels has no VAE to shard."""
    found = [name for name in places if _is_at_hand(pipeline, name)]
    if found or (argument == VAE and not places):
        return found
    if not places:
        raise InputError(f"{type(pipeline).__name__} has no unet and no transformer; leave denoiser out")
    raise InputError(f"{places[0]} is None, and the pipeline has no files of it; give one, as {argument}=PATH")


def _is_at_hand(pipeline: Any, name: str) -> bool:
    return getattr(pipeline, name) is not None or has_own_files(pipeline, name)


def _declared_class(pipeline: Any, name: str) -> Any:
    annotation = inspect.signature(type(pipeline).__init__).parameters[name].annotation
    kinds = [each for each in (annotation, *typing.get_args(annotation)) if isinstance(each, type)]
    if found := next((each for each in kinds if issubclass(each, diffusers.ModelMixin)), None):
        return found
    raise InputError(f"{type(pipeline).__name__} does not say of which class its {name} is; load that part with it")


def module_from(pipeline: Any, name: str, source: Source | None, headers_only: bool = False) -> torch.nn.Module:
    """The part `name` from those files, or from the pipeline's own. Its weights stay there, behind stand-ins."""
    old = getattr(pipeline, name)
    folder = own_folder(pipeline) if old is None else None
    kind = type(old) if old is not None else stored_class(folder, name, diffusers) or _declared_class(pipeline, name)
    config = dict(old.config) if old is not None else folder and folder.child(name).json(CONFIG)
    if source is None and folder is None:
        raise InputError(f"{name} is None, and the pipeline has no files of it; give one")
    files = open_part(pipeline.name_or_path if source is None else source, kind, config or None, name, headers_only)

    with init_empty_weights():
        module = kind.from_config(files.config)
    dtype = pipeline.dtype if old is None else old.dtype
    device = pipeline.device if old is None else old.device
    state: dict[str, torch.Tensor] = {key: StandIn.of(weight, dtype) for key, weight in files.weights.items()}
    state |= {key: torch.tensor(array) for key, array in files.arrays.items()}
    module.load_state_dict(state, assign=True)
    return module.eval().requires_grad_(False).to(HOST if device.type == "meta" else device)
