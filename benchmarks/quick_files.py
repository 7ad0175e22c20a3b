"""Seeded GGUF files in published shapes. They are quick to make, since every block is a copy of the first."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor

import diffusers
import gguf
import numpy as np
import torch
import transformers

from benchmarks.diffusion_files import seeded_state
from meta_backend.compat import ggml
from testbed import original_names

_BLOCK = re.compile(r"((?:^|.*\.)(?:\w*blocks?|layers))\.0\.(.*)")
_VOCABULARY = 256
_ENCODERS = {
    "T5-XXL": (
        transformers.T5EncoderModel,
        {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"},
        "num_layers",
    ),
    "Qwen3-4B": (
        transformers.Qwen3Model,
        {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8},
        "num_hidden_layers",
    ),
    "Gemma 3 12B": (
        transformers.Gemma3TextModel,
        {"hidden_size": 3840, "intermediate_size": 15360, "num_attention_heads": 16, "num_key_value_heads": 8},
        "num_hidden_layers",
    ),
}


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


def write_gguf(path, architecture, tensors, type_name, encode=quantized, rename=str, describe=None):
    """As in published files, only the blocks' matrices have that type. `describe` adds metadata to the writer."""
    writer, encoded = gguf.GGUFWriter(path, architecture), {}
    if describe:
        describe(writer)
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or "relative_attention_bias" in name:
            writer.add_tensor(rename(name), tensor.float().numpy())
            continue
        stored = type_name if re.search(r"(blocks?|layers)\.\d", name) else "BF16"
        if id(tensor) not in encoded:
            encoded[id(tensor)] = (quantized if stored == "BF16" else encode)(tensor, stored)
        writer.add_tensor(rename(name), encoded[id(tensor)], raw_dtype=gguf.GGMLQuantizationType[stored])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Encoder:
    """A text encoder with that many layers, and a small vocabulary."""

    def __init__(self, name, layers):
        kind, settings, depth_name = _ENCODERS[name]
        self._config = kind.config_class(**settings, **{depth_name: layers}, vocab_size=_VOCABULARY)
        with torch.device("meta"):
            first = kind(kind.config_class(**settings, **{depth_name: 1}, vocab_size=_VOCABULARY))
        tensors = seeded_state(first, torch.bfloat16)
        if kind is transformers.T5EncoderModel:
            del tensors["encoder.embed_tokens.weight"]
            tensors["encoder.block.0.layer.0.SelfAttention.q.weight"] /= 8  # T5 does not scale its scores
        self._tensors = repeated(tensors, lambda blocks: layers)

    def write(self, folder, type_name, encode=quantized):
        self._config.save_pretrained(folder)
        return write_gguf(folder / "model.gguf", "", self._tensors, type_name, encode)

    def write_for_llama(self, path, type_name):
        """A T5 under llama.cpp's names, and without a tokenizer."""
        config = self._config
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, config.num_layers)

        def describe(writer):
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(config.vocab_size)
            writer.add_context_length(512)
            writer.add_block_count(config.num_layers)
            writer.add_embedding_length(config.d_model)
            writer.add_feed_forward_length(config.d_ff)
            writer.add_head_count(config.num_heads)
            writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
            writer.add_relative_attn_buckets_count(config.relative_attention_num_buckets)

        rename = functools.partial(names.get_name, try_suffixes=(".weight",))
        write_gguf(path, "t5encoder", self._tensors, type_name, rename=rename, describe=describe)

    @staticmethod
    def input_ids(tokens):
        return np.random.default_rng(0).integers(3, _VOCABULARY, (1, tokens))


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
