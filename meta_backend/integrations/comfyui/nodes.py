"""The nodes. Saved workflows hold their names, their inputs' names and those inputs' order, so none may change."""

import inspect
import math
from typing import Any, ClassVar

import comfy.sd
import folder_paths

from meta_backend.backends.matmul_kernels import PRECISIONS
from meta_backend.errors import InputError
from meta_backend.integrations.comfyui import loading
from meta_backend.integrations.comfyui.meshes import mesh_for, plan_text
from meta_backend.integrations.comfyui.sharded_module import MeshSettings, sharded_modules

if "disable_dynamic" not in inspect.signature(comfy.sd.load_diffusion_model_state_dict).parameters:
    raise ImportError("this ComfyUI is too old for meta-backend's nodes; update it to 0.33 or later")

_MESH = "META_BACKEND_MESH"
_POLICIES = ["auto", "tensor", "sequence", "heads", "batch", "layers", "rows"]
_SUFFIXES = (".gguf", ".safetensors", ".sft")
_NONE = "none"
Inputs = dict[str, dict[str, Any]]


def _files(folder: str) -> list[str]:
    """ComfyUI's own list of that folder leaves GGUF out, and has pickles."""
    found = (folder_paths.recursive_search(path, [".git"])[0] for path in folder_paths.get_folder_paths(folder))
    return folder_paths.filter_files_extensions({name for names in found for name in names}, _SUFFIXES)


class _Node:
    CATEGORY, FUNCTION = "meta-backend", "run"
    TITLE: ClassVar[str]


class MetaBackendMesh(_Node):
    TITLE, RETURN_TYPES, RETURN_NAMES = "Mesh (meta-backend)", (_MESH,), ("mesh",)
    DESCRIPTION = "The devices that the loaders put their models on. They stay up from one run to the next."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        devices = "Such as cuda:0,cuda:1 or 2xcpu. `all` is the cluster that `meta-backend cluster start` has made."
        return {
            "required": {
                "devices": ("STRING", {"default": "auto", "tooltip": devices}),
                "policy": (_POLICIES, {"tooltip": "How to split the diffusion model. The other parts follow auto."}),
                "precision": (list(PRECISIONS), {"tooltip": "`exact` computes in float32. `fast` allows 8 bits."}),
                "memory": ("STRING", {"default": "", "tooltip": "A budget for each device: 8GB, or 8GB,12GB."}),
            }
        }

    def run(self, devices: str, policy: str, precision: str, memory: str) -> tuple[MeshSettings]:
        return (MeshSettings(mesh_for(devices, memory), policy, precision),)


class MetaBackendCheckpointLoader(_Node):
    TITLE, RETURN_TYPES = "Load Checkpoint (meta-backend)", ("MODEL", "CLIP", "VAE")
    DESCRIPTION = "Puts the three parts of an all-in-one file on a mesh."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"mesh": (_MESH,), "ckpt_name": (_files("checkpoints"),)}}

    def run(self, mesh: MeshSettings, ckpt_name: str) -> tuple[Any, ...]:
        return loading.load_checkpoint(folder_paths.get_full_path_or_raise("checkpoints", ckpt_name), mesh)


class MetaBackendDiffusionModelLoader(_Node):
    TITLE, RETURN_TYPES = "Load Diffusion Model (meta-backend)", ("MODEL",)
    DESCRIPTION = "Puts a GGUF or safetensors denoiser on a mesh."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"mesh": (_MESH,), "unet_name": (_files("diffusion_models"),)}}

    def run(self, mesh: MeshSettings, unet_name: str) -> tuple[Any]:
        return (loading.load_diffusion_model(folder_paths.get_full_path_or_raise("diffusion_models", unet_name), mesh),)


class MetaBackendTextEncoderLoader(_Node):
    TITLE, RETURN_TYPES = "Load Text Encoders (meta-backend)", ("CLIP",)
    DESCRIPTION = "Puts up to four text encoders on a mesh."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        files = _files("text_encoders")
        kinds = [name.lower() for name in comfy.sd.CLIPType.__members__]
        return {
            "required": {"mesh": (_MESH,), "type": (["sdxl", *kinds],), "clip_name1": (files,)},
            "optional": {f"clip_name{number}": ([_NONE, *files],) for number in (2, 3, 4)},
        }

    def run(self, mesh: MeshSettings, type: str, **names: str) -> tuple[Any]:
        given = [name for _, name in sorted(names.items()) if name != _NONE]
        paths = [folder_paths.get_full_path_or_raise("text_encoders", name) for name in given]
        kind = comfy.sd.CLIPType["STABLE_DIFFUSION" if type == "sdxl" else type.upper()]
        return (loading.load_text_encoders(paths, kind, mesh),)


class MetaBackendVAELoader(_Node):
    TITLE, RETURN_TYPES = "Load VAE (meta-backend)", ("VAE",)
    DESCRIPTION = "Puts a VAE on a mesh. A picture that is too large for it is decoded in bands, without seams."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {"mesh": (_MESH,), "vae_name": (_files("vae"),)}}

    def run(self, mesh: MeshSettings, vae_name: str) -> tuple[Any]:
        return (loading.load_vae(folder_paths.get_full_path_or_raise("vae", vae_name), mesh),)


class MetaBackendPlan(_Node):
    TITLE, RETURN_TYPES, OUTPUT_NODE = "Show Plan (meta-backend)", ("STRING",), True
    DESCRIPTION = "Shows each device's memory, and how the diffusion model was split for its last call."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        after = ("LATENT", {"tooltip": "The sampler's result, so that this node runs after the sampler."})
        return {"required": {"model": ("MODEL",)}, "optional": {"after": after}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        """NaN equals nothing, so the node always runs."""
        return math.nan

    def run(self, model: Any, after: Any = None) -> dict[str, Any]:
        if not (modules := sharded_modules(model.model)):
            raise InputError("this model is not on a mesh; load it with one of meta-backend's loaders")
        text = plan_text(modules.values())
        return {"ui": {"text": [text]}, "result": (text,)}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in _Node.__subclasses__()}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}
