"""Writes a transformers model as the other tools do. Nothing here uses the package."""

import json
import re
import zlib

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from support import finish_gguf, quantize

_WAN = {
    r"encoder\.block\.(\d+)\.layer\.0\.layer_norm": r"blocks.\1.norm1",
    r"encoder\.block\.(\d+)\.layer\.1\.layer_norm": r"blocks.\1.norm2",
    r"encoder\.block\.(\d+)\..*relative_attention_bias": r"blocks.\1.pos_embedding.embedding",
    r"encoder\.block\.(\d+)\..*SelfAttention": r"blocks.\1.attn",
    r"encoder\.block\.(\d+)\..*wi_0": r"blocks.\1.ffn.gate.0",
    r"encoder\.block\.(\d+)\..*wi_1": r"blocks.\1.ffn.fc1",
    r"encoder\.block\.(\d+)\..*wo": r"blocks.\1.ffn.fc2",
    r"encoder\.final_layer_norm": "norm",
    "shared": "token_embedding",
}
_OPEN_CLIP = {
    r"text_model\.": "",
    r"embeddings\.position_embedding\.weight": "positional_embedding",
    r"embeddings\.": "",
    r"encoder\.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def tensors_of(model):
    unused = ("encoder.embed_tokens.weight", "lm_head.weight")
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if name not in unused}


def is_matrix(name, tensor):
    return tensor.ndim == 2 and re.search(r"\.(block|layers)\.", name) and "relative_attention_bias" not in name


def renamed(tensors, rules):
    def rename(name):
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    return {rename(name): tensor for name, tensor in tensors.items()}


def prefixed(tensors, prefix):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def as_wan(tensors):
    return renamed(tensors, _WAN)


def as_open_clip(tensors):
    tensors = renamed(tensors, _OPEN_CLIP)
    for name in [name for name in tensors if ".q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    tensors["text_projection"] = tensors.pop("text_projection.weight").T.contiguous()
    return tensors | {"logit_scale": torch.tensor(4.6)}


def as_fp8(tensors, dtype=torch.float8_e4m3fn, scale_name=None):
    """The file's tensors, and the values that they stand for."""
    if scale_name is None:
        stored = {name: tensor.to(dtype) for name, tensor in tensors.items()}
        return stored, {name: tensor.float() for name, tensor in stored.items()}
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if is_matrix(name, tensor):
            layer, scale = name.removesuffix("weight"), tensor.abs().max() / 416
            stored |= {name: (tensor / scale).to(dtype), layer + scale_name: scale}
            values[name] = stored[name].float() * scale
            if scale_name == "weight_scale":
                note = json.dumps({"format": "float8_e4m3fn"}).encode()
                stored[layer + "comfy_quant"] = torch.tensor(list(note), dtype=torch.uint8)
            else:
                stored |= {layer + "scale_input": torch.tensor(3.0), "scaled_fp8": torch.zeros(0, dtype=dtype)}
    return stored, values


def save(tensors, path):
    save_file(tensors, path)
    return path


def random_blocks(array, type_name):
    """As `quantize`, for an IQ1 or IQ2 type, whose quantizers take up to ten seconds to start.

    Any bytes are a valid block. Each block's scale gives its values the size of those in `array`.
    """
    kind = gguf.GGMLQuantizationType[type_name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    wanted = np.linalg.norm(array.reshape(-1, size), axis=1)
    rng = np.random.default_rng(zlib.crc32(array.tobytes()))
    blocks = rng.integers(256, size=(len(wanted), block_bytes), dtype=np.uint8)
    _set_scales(blocks, type_name, np.ones(len(blocks)))
    _set_scales(blocks, type_name, wanted / np.linalg.norm(gguf.dequantize(blocks, kind), axis=1))
    data = blocks.reshape(len(array), -1)
    return data, gguf.dequantize(data, kind)


def _set_scales(blocks, type_name, scales):
    words, bits = blocks.view(np.uint16), np.float16(scales).view(np.uint16)
    if type_name == "IQ1_M":  # it keeps the scale in the top four bits of its last four words
        nibbles = bits[:, None] >> np.uint16([0, 4, 8, 12])
        words[:, -4:] = (words[:, -4:] & 0x0FFF) | (nibbles << 12)
    else:
        words[:, 0] = bits


def save_gguf(
    tensors, path, type_name="F32", architecture=None, metadata=(), rename=str, per_part=0, quantizer=quantize
):
    """Returns the values that were stored. With no architecture there is no metadata, as from stable-diffusion.cpp."""
    writer, values = gguf.GGUFWriter(path, architecture or "", split_max_tensors=per_part), dict(tensors)
    if architecture is None:
        writer.kv_data[0].clear()
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if is_matrix(name, tensor) or (name == "shared.weight" and type_name.startswith("IQ")):
            data, decoded = quantizer(tensor.numpy(), type_name)
            writer.add_tensor(rename(name), data, raw_dtype=gguf.GGMLQuantizationType[type_name])
            values[name] = torch.tensor(decoded)
        else:
            writer.add_tensor(rename(name), tensor.numpy())
    finish_gguf(writer)
    return values


def save_llama_cpp_decoder(model, path, architecture, more_metadata=()):
    """With the changes that llama.cpp's converter makes to each family."""
    config, tensors = model.config.get_text_config(), {}
    for name, tensor in tensors_of(model).items():
        if not re.search("visual|vision|projector", name):
            name = name.replace("language_model.", "")
            if architecture == "gemma3" and name.endswith("norm.weight"):
                tensor = tensor + 1
            if architecture in ("llama", "mistral3") and re.search("[qk]_proj", name):
                tensor = tensor.reshape(-1, 2, config.head_dim // 2, tensor.shape[1]).swapaxes(1, 2).flatten(0, 2)
            tensors[name] = tensor
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    metadata = {"block_count": config.num_hidden_layers, "rope.freq_base": float(rope["rope_theta"])}
    metadata |= {"attention.head_count": config.num_attention_heads}
    metadata |= {"attention.layer_norm_rms_epsilon": config.rms_norm_eps}
    if rope["rope_type"] == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
        metadata |= {"attention.sliding_window": config.sliding_window}
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    known = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    metadata = {f"{architecture}.{key}": value for key, value in (metadata | dict(more_metadata)).items()}
    save_gguf(tensors, path, "F32", architecture, metadata, lambda n: names.get_name(n, (".weight", ".bias")) or n)
    return path


def add_vocabulary(source, path, metadata):
    """A GGUF with the tensors of another, and `tokenizer.ggml.` keys."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, value in metadata.items():
        writer.add_key_value(key if "." in key else f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data))
    finish_gguf(writer)
    return path
