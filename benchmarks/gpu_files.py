"""Seeded GGUF files for the GPU benchmarks. They are quick to make, since every block is a copy of the first."""

import re
from concurrent.futures import ThreadPoolExecutor

import diffusers
import gguf
import numpy as np
import torch

from benchmarks.diffusion_files import seeded_state
from meta_backend.compat import ggml
from testbed import original_names

_BLOCK = re.compile(r"((?:^|.*\.)(?:\w*blocks?|layers))\.0\.(.*)")


def repeated(tensors, depth_of):
    """`tensors` has the first block of each list. `depth_of` gives a list's length from its name."""
    found = {}
    for name, tensor in tensors.items():
        block = _BLOCK.fullmatch(name)
        is_shared = not block or "relative_attention_bias" in name
        names = [name] if is_shared else [f"{block[1]}.{at}.{block[2]}" for at in range(depth_of(block[1]))]
        found |= dict.fromkeys(names, tensor)
    return found


def quantized(matrix, type_name):
    kind, pieces = gguf.GGMLQuantizationType[type_name], matrix.split(256)
    with ThreadPoolExecutor() as pool:
        return np.vstack(list(pool.map(lambda rows: ggml.quantize(rows.float().numpy(), kind), pieces)))


def write_gguf(path, architecture, tensors, type_name, encode=quantized):
    """As in published files, only the blocks' matrices have that type."""
    writer, encoded = gguf.GGUFWriter(path, architecture), {}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or "relative_attention_bias" in name:
            writer.add_tensor(name, tensor.float().numpy())
            continue
        stored = type_name if re.search(r"(blocks?|layers)\.\d", name) else "BF16"
        if id(tensor) not in encoded:
            encoded[id(tensor)] = (quantized if stored == "BF16" else encode)(tensor, stored)
        writer.add_tensor(name, encoded[id(tensor)], raw_dtype=gguf.GGMLQuantizationType[stored])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Flux:
    """FLUX.1 with that many double and single blocks."""

    def __init__(self, double, single):
        self._depths = double, single
        first = self._empty(1, 1)
        self._state = seeded_state(first, torch.bfloat16)
        self._originals = original_names.flux(self._state, first.config)

    @staticmethod
    def _empty(double, single):
        with torch.device("meta"):
            return diffusers.FluxTransformer2DModel(num_layers=double, num_single_layers=single, guidance_embeds=True)

    def _whole(self, tensors):
        return repeated(tensors, lambda name: self._depths["single" in name])

    def module(self, dtype):
        """On the GPU, where each block has weights of its own."""
        module, on_gpu = self._empty(*self._depths), {name: x.cuda() for name, x in self._state.items()}
        module.load_state_dict({name: x.to(dtype, copy=True) for name, x in self._whole(on_gpu).items()}, assign=True)
        return module.eval()

    def save_config(self, folder):
        self._empty(*self._depths).save_config(folder)

    def write(self, path, type_name, encode=quantized):
        write_gguf(path, "flux", self._whole(self._originals), type_name, encode)

    @staticmethod
    def inputs(size, device):
        generator, side = torch.Generator().manual_seed(0), torch.arange(size / 16)
        places = torch.cartesian_prod(torch.zeros(1), side, side)
        shapes = {"hidden_states": (1, len(places), 64), "encoder_hidden_states": (1, 512, 4096)}
        inputs = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        inputs |= {"pooled_projections": torch.randn(1, 768, generator=generator), "img_ids": places}
        # BF16 holds both of these exactly, also after the model has multiplied them by 1,000.
        inputs |= {"txt_ids": torch.zeros(512, 3), "timestep": torch.tensor([0.5]), "guidance": torch.tensor([4.0])}
        return {name: x.to(device, torch.bfloat16) for name, x in inputs.items()}


def empty_pipeline(**parts):
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "transformer"))
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), **absent | parts)
