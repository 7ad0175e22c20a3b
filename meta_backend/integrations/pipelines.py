"""Puts the parts of a diffusers pipeline on a mesh, and takes them off again."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from meta_backend.client.models import RemoteEncoder
from meta_backend.errors import InputError
from meta_backend.io.checkpoints.model_source import Source

if TYPE_CHECKING:
    from meta_backend.api.mesh import Mesh
    from meta_backend.sharding.layout import Policy

try:
    import diffusers
    import torch
except ImportError as error:
    raise ImportError('shard_pipeline needs diffusers; run `pip install "meta-backend[diffusers]"`') from error

from meta_backend.compat.diffusers import offloading_renewed, patch_lora_loading, patch_saving, rebuild_around
from meta_backend.integrations.encoders import USAGE, checked_encoder, chosen_encoders
from meta_backend.integrations.lora_guard import lora_check_for
from meta_backend.integrations.saving import own_encoder, unsharded
from meta_backend.integrations.slots import Slot
from meta_backend.integrations.torch_encoder import sharded_encoders

Pipeline = TypeVar("Pipeline")


def shard_pipeline(
    pipeline: Pipeline,
    mesh: "Mesh | RemoteEncoder | None" = None,
    encoders: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    denoiser: bool | Source | Mapping[str, Source] = False,
    vae: bool | Source = False,
    policy: "Policy" = "auto",
    policies: "Mapping[str, Policy] | None" = None,
    layers: Sequence[int] | None = None,
    quantize: str | None = None,
    precision: str = "default",
    kernel: str | None = None,
) -> Pipeline:
    """Run parts of a diffusers pipeline on a mesh: its text encoders, and if you ask, its denoiser and its VAE.

    Args:
        pipeline: It is changed in place, and only if every part fits.
        mesh: The devices, or an encoder from `connect`, which needs none.
        encoders: "all", names such as "text_encoder_2", or a dict from names to what takes their place: a file, or
            an encoder from `load` or `connect`. The default is the largest, and `()` is none. One that the pipeline
            holds as None is read from the pipeline's own files.
        denoiser: True for the pipeline's own, which may be None as well. Or a file, a folder or a hub name to take
            its place, and for a pipeline with two denoisers a dict from their names to those.
        vae: The same for the VAE.
        policy: For every part that `policies` does not name.
        policies: A policy for "denoiser", "vae", or a part by its name in the pipeline.
        layers: The hidden states that the pipeline reads, if they are not its usual ones.
        quantize: As for `load`. It leaves the VAE as it is.
        precision, kernel: As for `load`.

    Returns:
        The same pipeline.

    Raises:
        InputError: A part is of the wrong kind or size for its place, or is sharded already. Or an encoder has an
            unfused LoRA, or is given images.
        ModelFileError: A part's files are missing, damaged or of another model.
        DeviceError: The devices cannot hold a part.

    Example:
        >>> pipe = FluxPipeline.from_pretrained("black-forest-labs/FLUX.1-dev", transformer=None, text_encoder_2=None)
        >>> mb.shard_pipeline(pipe, mb.Mesh("2xcpu"), denoiser="flux1-dev-Q4_K_S.gguf", vae=True)
    """
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(USAGE)
    parts: Mapping[str, Source | None] = {}
    if denoiser is not False or vae is not False:
        # Imported here, so that a pipeline whose encoders are all on a server loads neither Ray nor ggml.
        from meta_backend.integrations import parts as places
        from meta_backend.integrations.sharded_part import PartOptions, checked_part, sharded_together

        parts = places.chosen_parts(pipeline, denoiser, vae)
    chosen = chosen_encoders(pipeline, encoders, may_be_none=bool(parts))
    if isinstance(mesh, RemoteEncoder) and not parts:
        if list(chosen.values()) != [None]:
            raise InputError('one served encoder replaces one; for more, give encoders={"text_encoder": connect(...)}')
        chosen = dict.fromkeys(chosen, mesh)
    by_name = _policies(policy, {} if policies is None else policies, chosen, parts)

    checked = [
        checked_part(pipeline, PartOptions.of(name, mesh, by_name[name], quantize, precision, kernel), source)
        for name, source in parts.items()
    ]
    loaders = {
        name: checked_encoder(Slot(pipeline, name), source, mesh, by_name[name], layers, quantize, precision, kernel)
        for name, source in chosen.items()
    }
    replacements = {name: load(bool(parts)) for name, load in loaders.items()}

    patch_saving(unsharded)
    patch_lora_loading(pipeline, lora_check_for)
    with offloading_renewed(pipeline):
        _put_in(pipeline, sharded_together(checked) if checked else {}, replacements)
    return pipeline


def _policies(usual: "Policy", given: object, encoders: Collection[str], parts: Collection[str]) -> "dict[str, Policy]":
    denoisers = [name for name in parts if name != "vae"]
    known = [*encoders, *parts, *(["denoiser"] if denoisers else [])]
    if not isinstance(given, Mapping) or not given.keys() <= set(known):
        raise InputError(f"policies is {given!r}; give a dict whose keys are among the parts to shard: {known}")
    found = {name: given.get("denoiser", usual) if name in denoisers else usual for name in (*encoders, *parts)}
    return {name: given.get(name, policy) for name, policy in found.items()}


def _put_in(pipeline: Any, parts: Mapping[str, Any], encoders: Mapping[str, Any]) -> None:
    for name, encoder in encoders.items():
        setattr(pipeline, name, encoder)
    if new := {name: part for name, part in parts.items() if part is not getattr(pipeline, name)}:
        rebuild_around(pipeline, new)


def sharded_parts(pipeline: Any) -> dict[str, Any]:
    """Say which parts of a pipeline are sharded.

    Returns:
        Each of them by its name in the pipeline. It has `explain` and `sleep`, unless it is an encoder on a server.

    Example:
        >>> print(mb.sharded_parts(pipe)["transformer"].explain())
    """
    if not isinstance(pipeline, diffusers.DiffusionPipeline):
        raise InputError(f"give a diffusers pipeline, not {type(pipeline).__name__}")
    encoders = {name: each._handle.encoder for name, each in sharded_encoders(pipeline).items()}
    modules = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return encoders | {name: part._sharded for name, part in modules.items() if hasattr(part, "_sharded")}


def unshard_pipeline(pipeline: Pipeline) -> Pipeline:
    """Give a pipeline its own parts back, and free the devices. A part that it held as None is None again.

    Returns:
        The same pipeline.

    Raises:
        InputError: An encoder has LoRAs, or its original is gone. The pipeline is then left as it was.

    Example:
        >>> mb.unshard_pipeline(pipe)("a red fox")
    """
    found = sharded_parts(pipeline)
    encoders = {name: own_encoder(each) for name, each in sharded_encoders(pipeline).items()}
    with offloading_renewed(pipeline):
        _put_in(pipeline, {name: part._given_back() for name, part in found.items() if name not in encoders}, encoders)
    return pipeline
