"""Has ComfyUI build its own MODEL, CLIP and VAE values from files, and then puts their modules on a mesh."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.sd
import folder_paths
import torch
from comfy.ldm.modules.attention import attention_pytorch
from comfy.ldm.modules.diffusionmodules.model import AttnBlock, pytorch_attention
from comfy.sd1_clip import SDClipModel

from meta_backend.api.torch_runner import RunnerOptions
from meta_backend.errors import ModelFileError
from meta_backend.integrations.comfyui import options
from meta_backend.integrations.comfyui.patcher import MeshPatcher, refuse_patches
from meta_backend.integrations.comfyui.sharded_module import MeshSettings, ModuleUse, ShardedModule
from meta_backend.integrations.comfyui.state_dicts import NoAllocation, read_headers


class _Layers(comfy.ops.disable_weight_init):
    """Where it has a GPU, ComfyUI makes these layers without weights, and fills those that a file lacks with zeros.

    It does neither to a subclass that has a loader of its own. So these get stand-ins on every host.
    """

    class Linear(comfy.ops.disable_weight_init.Linear):
        _load_from_state_dict = torch.nn.Module._load_from_state_dict

    class Embedding(comfy.ops.disable_weight_init.Embedding):
        _load_from_state_dict = torch.nn.Module._load_from_state_dict


# The devices choose their own arithmetic, so ComfyUI is to cast nothing.
_PLAIN = {"dtype": torch.float32, "custom_operations": _Layers}
_STEADY = ("context", "y", "guidance")
_CANCELLABLE = ModuleUse(raise_if_cancelled=comfy.model_management.throw_exception_if_processing_interrupted)


def load_checkpoint(path: str, settings: MeshSettings) -> tuple[Any, Any, Any]:
    """The CLIP or the VAE is None if the file has none, as with ComfyUI's own loader."""
    tensors, metadata = read_headers(path)
    with _building():
        found = comfy.sd.load_state_dict_guess_config(
            tensors,
            embedding_directory=folder_paths.get_folder_paths("embeddings"),
            model_options=dict(_PLAIN),
            te_model_options=dict(_PLAIN),
            metadata=metadata,
            disable_dynamic=True,
        )
    if found is None:
        raise _unknown(path, "checkpoint")
    model, clip, vae, _ = found
    has_vae = vae is not None and vae.first_stage_model is not None
    return (
        _model(model, path, settings),
        clip and _clip(clip, path, settings),
        _vae(vae, path, settings) if has_vae else vae,
    )


def load_diffusion_model(path: str, settings: MeshSettings) -> Any:
    tensors, metadata = read_headers(path)
    with _building():
        model = comfy.sd.load_diffusion_model_state_dict(tensors, dict(_PLAIN), metadata, disable_dynamic=True)
    if model is None:
        raise _unknown(path, "diffusion model")
    return _model(model, path, settings)


def load_text_encoders(paths: Sequence[str], kind: Any, settings: MeshSettings) -> Any:
    """`kind` is a member of ComfyUI's CLIPType."""
    files, embeddings = [read_headers(path).tensors for path in paths], folder_paths.get_folder_paths("embeddings")
    with _building():
        clip = comfy.sd.load_text_encoder_state_dicts(files, embeddings, kind, dict(_PLAIN), disable_dynamic=True)
    return _clip(clip, " with ".join(Path(path).name for path in paths), settings)


def load_vae(path: str, settings: MeshSettings) -> Any:
    tensors, metadata = read_headers(path)
    with _building():
        vae = comfy.sd.VAE(sd=tensors, metadata=metadata, dtype=torch.float32)
    if vae.first_stage_model is None:
        raise _unknown(path, "VAE")
    return _vae(vae, path, settings)


@contextlib.contextmanager
def _building() -> Iterator[None]:
    """Tensors that are made in inference mode could not be captured on another thread."""
    with torch.inference_mode(False), torch.no_grad(), NoAllocation():
        yield


def _unknown(path: str, what: str) -> ModelFileError:
    return ModelFileError(f"ComfyUI does not know {Path(path).name} as a {what}; use the loader for its kind of file")


def _model(stock: Any, path: str, settings: MeshSettings) -> Any:
    adapt = functools.partial(_for_the_denoiser, weakref.ref(stock.model))
    use = _CANCELLABLE._replace(runner=RunnerOptions(_STEADY, records=True), adapt=adapt)
    ShardedModule(stock.model.diffusion_model, Path(path).name, settings, use)
    return MeshPatcher.instead_of(stock)


def _for_the_denoiser(model: "weakref.ref[Any]", kwargs: dict[str, Any]) -> dict[str, Any]:
    given = kwargs.get("transformer_options", {})
    refuse_patches(given, getattr(model(), "current_patcher", None))
    return kwargs | {"transformer_options": options.for_devices(given) | {"optimized_attention_override": _attention}}


def _attention(chosen: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The devices have one fused attention. ComfyUI's other kinds cut it up, or call another library."""
    return attention_pytorch(*args, **kwargs)


def _clip(clip: Any, path: str, settings: MeshSettings) -> Any:
    # SD 1.5's files have no projection, and its denoiser reads no pooled output.
    use = _CANCELLABLE._replace(optional=["text_projection.weight"])
    for encoder in clip.cond_stage_model.modules():
        if isinstance(encoder, SDClipModel):
            ShardedModule(encoder.transformer, Path(path).name, settings._replace(policy="auto"), use)
    clip.patcher = MeshPatcher.instead_of(clip.patcher)
    return clip


def _vae(vae: Any, path: str, settings: MeshSettings) -> Any:
    model = vae.first_stage_model.to(torch.float32)
    halves = [half for name, half in model.named_children() if name.endswith(("encoder", "decoder"))]
    if not halves:
        raise ModelFileError(f"{Path(path).name} has no encoder or decoder to put on a mesh; use ComfyUI's Load VAE")
    for block in model.modules():
        if isinstance(block, AttnBlock):
            block.optimized_attention = pytorch_attention
    use = _CANCELLABLE._replace(runner=RunnerOptions(allows_bands=True, records=True))
    for half in halves:
        ShardedModule(half, Path(path).name, settings._replace(policy="auto"), use)
    vae.vae_dtype, vae.patcher = torch.float32, MeshPatcher.instead_of(vae.patcher)
    return vae
