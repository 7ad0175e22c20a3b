"""The seeded files of `benchmarks.diffusion`, in the shapes of published models. Each is made once and kept."""

import contextlib
import re
import zlib

import diffusers
import gguf
import torch
from safetensors.torch import load_file, save_file

from meta_backend.compat import ggml
from testbed import original_names

LORAS, LORA_RANK = 4, 32
_VAE = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 512}
_VAE |= {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
_FLUX_VAE = _VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
PARTS = {
    "flux": (diffusers.FluxTransformer2DModel, {"num_layers": 2, "num_single_layers": 4, "guidance_embeds": True}),
    "unet": (diffusers.UNet2DConditionModel, {"cross_attention_dim": 768, "sample_size": 64}),
    "vae": (diffusers.AutoencoderKL, _VAE),
    "flux-vae": (diffusers.AutoencoderKL, _FLUX_VAE),
}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


def empty_module(part):
    kind, settings = PARTS[part]
    with torch.device("meta"):
        return kind(**settings)


def _seeded(name, shape, dtype):
    """Each layer keeps the size of its input, about."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) > 1:
        return (values * values[0].numel() ** -0.5).to(dtype)
    return (0.05 * values + name.endswith("weight")).to(dtype)


def seeded_state(module, dtype):
    return {name: _seeded(name, entry.shape, dtype) for name, entry in module.state_dict().items()}


def _originals(part, rename, dtype, prefix=""):
    module = empty_module(part)
    return {prefix + name: x.contiguous() for name, x in rename(seeded_state(module, dtype), module.config).items()}


def _clip(prefix=""):
    import transformers

    with torch.device("meta"):
        module = transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP_L))
    tensors = seeded_state(module, torch.float16)
    return {f"{prefix}text_model.{name.removeprefix('text_model.')}": tensor for name, tensor in tensors.items()}


class DiffusionFiles:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _staged(self, name):
        """A run that is interrupted leaves no file that looks whole."""
        partial = self.folder / f"partial-{name}"
        yield partial
        partial.rename(self.folder / name)

    def made(self, name, write):
        if not (self.folder / name).exists():
            print(f"making {name}", flush=True)
            with self._staged(name) as partial:
                write(partial)
        return self.folder / name

    def _safetensors(self, name, tensors):
        return self.made(f"{name}.safetensors", lambda path: save_file(tensors(), path))

    def config(self, part):
        """The folder of its config.json."""
        return self.made(f"{part}-config", lambda path: empty_module(part).save_config(path))

    def flux(self, type_name="BF16"):
        if type_name == "BF16":
            return self._safetensors("flux", lambda: _originals("flux", original_names.flux, torch.bfloat16))
        return self.made(f"flux-{type_name}.gguf", lambda path: self._write_gguf(path, type_name))

    def _write_gguf(self, path, type_name):
        """As in published files, only the matrices of the blocks are quantized."""
        writer, kind = gguf.GGUFWriter(path, "flux", use_temp_file=True), gguf.GGMLQuantizationType[type_name]
        for name, tensor in load_file(self.flux()).items():
            if tensor.ndim == 2 and "_blocks." in name:
                writer.add_tensor(name, ggml.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
            else:
                writer.add_tensor(name, (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def flux_vae(self):
        return self._safetensors("flux-vae", lambda: _originals("flux-vae", original_names.vae, torch.float16))

    def clip(self):
        return self._safetensors("clip", _clip)

    def sd15(self):
        """An all-in-one checkpoint in F16."""

        def tensors():
            unet = _originals("unet", original_names.unet, torch.float16, "model.diffusion_model.")
            vae = _originals("vae", original_names.vae, torch.float16, "first_stage_model.")
            return unet | vae | _clip("cond_stage_model.transformer.")

        return self._safetensors("sd15", tensors)

    def lora(self, index):
        """For every projection of attention and of the MLPs in FLUX's blocks."""

        def tensors():
            found = {}
            for name, layer in empty_module("flux").named_modules():
                if isinstance(layer, torch.nn.Linear) and re.search(r"blocks\.\d+\.(attn|ff|proj)", name):
                    down = _seeded(f"{index} down {name}", (LORA_RANK, layer.in_features), torch.bfloat16)
                    up = _seeded(f"{index} up {name}", (layer.out_features, LORA_RANK), torch.bfloat16)
                    found[f"transformer.{name}.lora_A.weight"] = down
                    found[f"transformer.{name}.lora_B.weight"] = 0.05 * up
            return found

        return self._safetensors(f"lora-{index}", tensors)
