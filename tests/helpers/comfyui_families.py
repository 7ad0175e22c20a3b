"""Small models of ComfyUI's other families, on two devices and in PyTorch. Run it in ComfyUI's folder, with its Python.

ComfyUI would know their files only at the published sizes, so its classes are built here. It prints a JSON line each.
"""

import dataclasses
import functools
import importlib
import json
import sys

import torch

sys.path.insert(0, ".")
importlib.import_module("comfy.cli_args").args.cpu = True

from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.lumina.model import NextDiT  # noqa: E402
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel  # noqa: E402
from comfy.ldm.wan.model import WanModel  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402
from comfy.text_encoders.llama import Llama2_, Qwen3_4BConfig  # noqa: E402

import meta_backend as mb  # noqa: E402
from meta_backend.integrations.comfyui import loading  # noqa: E402
from meta_backend.integrations.comfyui.sharded_module import MeshSettings, ModuleUse, ShardedModule  # noqa: E402

LAYERS = {"operations": loading._Layers, "dtype": torch.float32}
DENOISER = ModuleUse(adapt=functools.partial(loading._for_the_denoiser, lambda: None))


def denoiser(module, latents, **extras):
    x, context = torch.randn(latents), torch.randn(1, 9, 48)
    given = {"context": context, "control": None, **extras}
    return module, [module], DENOISER, lambda: module(x, torch.tensor([0.6]), transformer_options={}, **given)


def flux_2():
    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": None, "context_in_dim": 48, "hidden_size": 128}
    sizes |= {"mlp_ratio": 3, "num_heads": 4, "depth": 1, "depth_single_blocks": 1, "axes_dim": [8] * 4, "theta": 2000}
    kind = {"patch_size": 1, "qkv_bias": False, "guidance_embed": False, "txt_ids_dims": [3], "ops_bias": False}
    return denoiser(Flux(**sizes, **kind, global_modulation=True, mlp_silu_act=True, **LAYERS), (1, 16, 6, 8))


def z_image():
    sizes = {"in_channels": 16, "dim": 256, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 4, "cap_feat_dim": 48}
    kind = {"axes_dims": [16, 24, 24], "qk_norm": True, "z_image_modulation": True, "pad_tokens_multiple": 32}
    return denoiser(NextDiT(**sizes, **kind, **LAYERS), (1, 16, 12, 10), num_tokens=9)


def qwen_image():
    module = QwenImageTransformer2DModel(num_layers=2, num_attention_heads=2, joint_attention_dim=48, **LAYERS)
    return denoiser(module, (1, 16, 1, 8, 12))


def wan():
    return denoiser(WanModel(dim=256, ffn_dim=512, text_dim=48, num_heads=2, num_layers=2, **LAYERS), (1, 16, 3, 8, 6))


def wan_vae(frames):
    vae, z = WanVAE(dim=16, z_dim=16, temperal_downsample=[False, True, True]), torch.randn(1, 16, frames, 4, 6)
    return vae, [vae.decoder], ModuleUse(), lambda: vae.decode(z)


def qwen3():
    config = dataclasses.replace(
        Qwen3_4BConfig(), vocab_size=50, hidden_size=64, intermediate_size=128, num_hidden_layers=3
    )
    module, states = Llama2_(config, "cpu", torch.float32, loading._Layers), torch.randn(1, 9, 64)
    mask = torch.tensor([[1] * 7 + [0] * 2])
    return module, [module], ModuleUse(), lambda: module(None, mask, embeds=states.clone(), intermediate_output=-2)[1]


FAMILIES = {
    "FLUX.2": flux_2,
    "Z-Image": z_image,
    "Qwen-Image": qwen_image,
    "Wan": wan,
    "Wan's VAE, a picture": functools.partial(wan_vae, 1),
    "Wan's VAE, a video": functools.partial(wan_vae, 5),
    "Qwen3": qwen3,
}


@torch.no_grad()
def compare(build, mesh):
    torch.manual_seed(0)
    model, parts, use, call = build()
    for name, each in model.named_parameters():
        is_gain = each.squeeze().ndim == 1 and not name.endswith("bias")
        each.copy_(1 + 0.1 * torch.randn(each.shape) if is_gain else torch.randn(each.shape) / each[0].numel() ** 0.5)
    expected = call()
    policy = "rows" if isinstance(model, WanVAE) else "tensor"
    sharded = [ShardedModule(part, "the model", MeshSettings(mesh, policy, "exact"), use) for part in parts]
    error = torch.dist(call(), expected) / expected.norm()
    return {"error": float(error), "plan": "\n".join(str(each.explain()) for each in sharded)}


if __name__ == "__main__":
    with mb.Mesh("2xcpu", executor="inline") as mesh:
        for name, build in FAMILIES.items():
            print(json.dumps({"name": name} | compare(build, mesh)), flush=True)
